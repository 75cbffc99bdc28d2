#include "runtime_calls.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <utility>

#include "common/python.hpp"
#include "interrupt_watch.hpp"
#include "loaded_library.hpp"
#include "vmm.h"

namespace vmm::torch {
namespace {

/// The runtime's functions take no floating-point arguments, and a callee ignores the words that it
/// does not expect. So passing on this many words forwards any of them.
template <class... Words>
using FunctionOf = std::uintptr_t (*)(Words...);
template <std::size_t>
using Word = std::uintptr_t;
constexpr auto argument_words = std::make_index_sequence<16>{};

constexpr std::uintptr_t cuda_error_unknown = 999;
constexpr std::size_t most_functions = 256;

std::array<void*, most_functions> runtime_functions{};
std::atomic<int> running_calls{0};
std::atomic<bool> has_python_ended{false};
/// From a Ctrl-C that has ended a wait until the main thread runs Python again. All its calls fail
/// meanwhile, so that PyTorch's own checks see the failure, and wait no more.
std::atomic<bool> is_main_thread_interrupted{false};

bool is_main_thread() noexcept { return ::syscall(SYS_gettid) == ::getpid(); }

bool is_failing_calls() noexcept { return is_main_thread_interrupted && is_main_thread(); }

bool start_failing_calls() noexcept {
  const auto stop = [](void* /*unused*/) {
    is_main_thread_interrupted = false;
    return 0;
  };
  is_main_thread_interrupted = true;
  if (Py_AddPendingCall(stop, nullptr) != 0) is_main_thread_interrupted = false;
  return is_main_thread_interrupted;
}

/// It waits for room, since PyTorch also calls the runtime in destructors, where an error would end
/// the process. Once Python has ended, libvmm looks after the calls that wait.
template <class GivesUp>
bool end_sleep_unless(GivesUp gives_up) noexcept {
  while (!has_python_ended) {
    const vmm_status status = vmm_deep_sleep_end();
    if (status != VMM_OUT_OF_MEMORY) return status == VMM_OK;
    std::this_thread::sleep_for(std::chrono::milliseconds{500});
    if (gives_up()) return false;
  }
  return true;
}

bool end_sleep() noexcept {
  return end_sleep_unless([] { return false; });
}

/// Python acts on Ctrl-C only once the main thread's call has returned.
bool end_sleep_unless_interrupted() noexcept {
  if (!is_main_thread()) return end_sleep();
  const InterruptWatch watch;
  return end_sleep_unless([] { return InterruptWatch::is_interrupted() && start_failing_calls(); });
}

/// A function is not told under which name it was called, so each needs a wrapper of its own.
template <std::size_t index, class... Words>
std::uintptr_t call_awake(Words... words) {
  ++running_calls;
  const bool is_awake =
      !is_failing_calls() && (!vmm_deep_sleep_is_asleep() || end_sleep_unless_interrupted());
  const auto function = reinterpret_cast<FunctionOf<Words...>>(runtime_functions[index]);
  const std::uintptr_t result = is_awake ? function(words...) : cuda_error_unknown;
  --running_calls;
  return result;
}

template <std::size_t index, std::size_t... words>
void* wrapper_at(std::index_sequence<words...> /*unused*/) {
  const FunctionOf<Word<words>...> wrapper = call_awake<index, Word<words>...>;
  return reinterpret_cast<void*>(wrapper);
}

void* wrapper_of(void* function) {
  static const auto wrappers = []<std::size_t... indices>(std::index_sequence<indices...>) {
    return std::array{wrapper_at<indices>(argument_words)...};
  }(std::make_index_sequence<most_functions>{});
  auto* const entry = std::ranges::find_if(
      runtime_functions, [&](void* known) { return known == function || known == nullptr; });
  if (entry == runtime_functions.end()) throw std::runtime_error{"it calls too many functions"};
  *entry = function;
  return wrappers[static_cast<std::size_t>(entry - runtime_functions.begin())];
}

bool needs_driver(std::string_view name) {
  // From CUDA 13 on, nvcc turns a launch with `<<<...>>>` into these two.
  if (name == "__cudaGetKernel" || name == "__cudaLaunchKernel") return true;
  // The names and texts of errors come from tables, and are no status that could report a failure.
  return name.starts_with("cuda") && !name.starts_with("cudaGetError");
}

}  // namespace

void wrap_runtime_calls(const std::string& path) {
  static std::once_flag once;
  std::call_once(once, Py_AtExit, [] { has_python_ended = true; });

  // Python loads its extensions with RTLD_NOW, so each import has its final address.
  void* const handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  link_map* library = nullptr;
  if (handle == nullptr || ::dlinfo(handle, RTLD_DI_LINKMAP, &library) != 0) return;
  LoadedLibrary{library->l_ld}.redirect([](std::string_view name, void* function) {
    return function != nullptr && needs_driver(name) ? wrapper_of(function) : nullptr;
  });
}

void end_sleep_for_running_calls() noexcept {
  if (running_calls != 0) end_sleep();
}

}  // namespace vmm::torch
