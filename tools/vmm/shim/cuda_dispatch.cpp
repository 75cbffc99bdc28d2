// Takes each call from its entry point to the driver, through the gate and any handler.

#include <pthread.h>

#include <atomic>
#include <bit>
#include <exception>
#include <map>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shim/cuda_supervisor.hpp"
#include "shim/driver_functions.hpp"
#include "shim/handlers/handlers.hpp"
#include "shim/libvmm_references.hpp"

namespace vmm::run {
namespace {

/// One function of the driver.
struct Entry {
  enum class Role { ordinary, initialises, looks_up, lacks_handler };

  [[nodiscard]] bool is_only_forwarded() const {
    return handler == nullptr && role == Role::ordinary;
  }

  void* real = nullptr;
  Role role = Role::ordinary;
  Need need = Need::memory;
  Handler handler = nullptr;
  bool is_per_thread = false;
  bool is_retried = false;
  std::string_view name;
};

/// They have the numbers of their entry points.
class Entries {
 public:
  Entries() : entries_(library_.export_count + EntryLibrary::spare_count) {
    for (const Handlers& some :
         {allocation_handlers(), context_handlers(), copy_handlers(), graph_handlers(),
          mapping_handlers(), pointer_handlers(), pool_handlers(), sharing_handlers()}) {
      handlers_.insert(handlers_.end(), some.begin(), some.end());
    }
    const char* name = library_.first_name();
    for (std::size_t i = 0; i < library_.export_count; ++i) {
      entries_[i] = describe(name, function_in(driver(), name, not_supported));
      exported_.emplace(entries_[i].real, i);
      library_.bypass_shim_if_direct(name, entries_[i].real);
      name += std::string_view{name}.size() + 1;
    }
  }

  const Entry& operator[](std::size_t number) const noexcept { return entries_[number]; }

  /// The entry point for what `cuGetProcAddress` has found. NVIDIA's driver gives one of its
  /// exports, so the address says which version that is. Any other is of an unknown version.
  void* entry_point_for(const char* name, cuuint64_t flags, void* real) {
    if (const auto found = exported_.find(real); found != exported_.end()) {
      return library_.entry_point(found->second);
    }
    const bool is_per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
    const std::pair key{name + std::string{is_per_thread ? "_v?_ptsz" : "_v?"}, real};
    const std::lock_guard lock{mutex_};
    if (!others_.contains(key)) {
      const std::size_t number = library_.export_count + others_.size();
      if (number == entries_.size())
        throw std::length_error{"the driver has too many functions that it does not export"};
      entries_[number] = describe(others_.emplace(key, number).first->first.first, real);
    }
    return library_.entry_point(others_[key]);
  }

 private:
  [[nodiscard]] Entry describe(std::string_view name, void* real) const {
    const bool is_per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds");
    if (is_per_thread) name.remove_suffix(std::string_view{"_ptsz"}.size());
    Entry entry{.real = real, .need = need_of(name), .is_per_thread = is_per_thread, .name = name};
    for (const auto& [pattern, handler] : handlers_) {
      const bool is_prefix =
          pattern.ends_with('*') && name.starts_with(pattern.substr(0, pattern.size() - 1));
      if (name == pattern || is_prefix) entry.handler = handler;
    }
    const FunctionGroup* group = group_of(name);
    entry.is_retried = group != nullptr && group->treatment == Treatment::retried;
    const std::string_view function = without_version(name);
    if (function == "cuInit") {
      entry.role = Entry::Role::initialises;
    } else if (function == "cuGetProcAddress") {
      entry.role = Entry::Role::looks_up;
    } else if (group == nullptr && entry.handler == nullptr && has_handled_version(function)) {
      entry.role = Entry::Role::lacks_handler;
    }
    return entry;
  }

  static std::string_view without_version(std::string_view name) {
    return name.substr(0, name.rfind("_v"));
  }

  [[nodiscard]] bool has_handled_version(std::string_view function) const {
    return std::ranges::any_of(handlers_, [&](const NamedHandler& each) {
      return without_version(each.name) == function;
    });
  }

  const EntryLibrary& library_ = vmm_run_entry_library;
  Handlers handlers_;
  std::vector<Entry> entries_;
  std::map<void*, std::size_t> exported_;
  std::mutex mutex_;
  std::map<std::pair<std::string, void*>, std::size_t> others_;
};

Entries& entries() {
  static auto* const all = new Entries;
  return *all;
}

/// Null before the driver is initialised, and in a forked child, which the driver refuses.
std::atomic<Program*> running_program = nullptr;
std::atomic<bool> is_forked_child = false;
/// It is set before `running_program`, and is quicker to read than `entries()`.
const Entries* running_entries = nullptr;

void start_program() {
  static auto* const program = new Program;
  static Supervisor* const supervisor = [] {
    running_entries = &entries();
    auto* const started = new Supervisor{*program};
    ::pthread_atfork(nullptr, nullptr, [] {
      running_program = nullptr;
      is_forked_child = true;
      supervisor->close_in_forked_child();
    });
    return started;
  }();
  running_program = program;
}

/// The exit must begin before the handlers of the driver and of libvmm's first arena.
void watch_for_exit(Program& program) {
  static std::atomic<int> handlers = 0;
  const int wanted = program.has_arena() ? 2 : 1;
  if (handlers.load(std::memory_order_relaxed) >= wanted) return;
  handlers = wanted;
  program.register_exit_handler();
}

CUresult look_up(const DriverCall& call) {
  const CUresult result = call.forward();
  if (result != CUDA_SUCCESS || call.result<void*>(1) == nullptr) return result;
  const auto* const name = call.get<const char*>(0);
  void*& function = call.result<void*>(1);
  // libvmm gets the driver's own functions, so that a sleep does not have to pass the gate.
  function = is_in_libvmm(call.caller)
                 ? LibvmmReferences::function_for(name, function)
                 : entries().entry_point_for(name, call.get<cuuint64_t>(3), function);
  return result;
}

void warn_once_of_new_version(const Entry& entry) {
  static std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  warn(std::string{entry.name} +
       " is newer than this release of vmm, and may not know the memory that vmm manages");
}

CUresult handle(const Entry& entry, const Call& call) {
  if (entry.role == Entry::Role::lacks_handler) warn_once_of_new_version(entry);
  const auto with_function = [&] { return DriverCall{call, entry.real, entry.is_per_thread}; };
  if (entry.role == Entry::Role::looks_up) return look_up(with_function());
  CUresult result = CUDA_SUCCESS;
  Program* program = running_program.load(std::memory_order_acquire);
  if (program == nullptr) {
    result = with_function().forward();
    if (entry.role == Entry::Role::initialises && result == CUDA_SUCCESS && !is_forked_child) {
      start_program();
      watch_for_exit(*running_program);
    }
  } else if (entry.handler == nullptr) {
    program->run(entry.need, [&] {
      result = entry.is_retried ? forward_with_room(*program, with_function())
                                : with_function().forward();
    });
  } else {
    program->run(entry.need, [&] { result = entry.handler(*program, with_function()); });
    watch_for_exit(*program);
  }
  return result;
}

/// Not inlined, so that calls which do not come here do not pay for the copy of the arguments.
[[gnu::noinline]] int dispatch(VMM_ANY_PARAMETERS, double number, double caller) noexcept try {
  const Call call{{VMM_WORDS()}, f0, f1, std::bit_cast<const void*>(caller)};
  return handle(entries()[std::bit_cast<std::size_t>(number)], call);
} catch (const Failure& failure) {
  return failure.code;
} catch (const std::bad_alloc&) {
  return CUDA_ERROR_OUT_OF_MEMORY;
} catch (const std::exception& error) {
  warn(error.what());
  return CUDA_ERROR_UNKNOWN;
}

/// Most calls need only to pass the gate. False if this one needs more.
template <class... Arguments>
bool try_to_forward(int& result, double number, Arguments... arguments) noexcept {
  Program* program = running_program.load(std::memory_order_acquire);
  if (program == nullptr || !Gate::knows_this_thread()) return false;
  const Entry& entry = (*running_entries)[std::bit_cast<std::size_t>(number)];
  if (!entry.is_only_forwarded()) return false;
  const Gate::Pass pass{program->gate, entry.need};
  if (!pass) return false;
  result = reinterpret_cast<int (*)(Arguments...)>(entry.real)(arguments...);
  return result != CUDA_ERROR_OUT_OF_MEMORY || !entry.is_retried;
}

}  // namespace

/// The entry library jumps here.
extern "C" [[gnu::visibility("default"), gnu::flatten]] int vmm_run_enter(VMM_ANY_PARAMETERS,
                                                                          double number) noexcept {
  if (int result = 0; try_to_forward(result, number, VMM_WORDS(), f0, f1)) return result;
  // Both travel in registers, so the arguments on the stack can stay where they are.
  return dispatch(VMM_WORDS(), f0, f1, number, std::bit_cast<double>(__builtin_return_address(0)));
}

}  // namespace vmm::run
