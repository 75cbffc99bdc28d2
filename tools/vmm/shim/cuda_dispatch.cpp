// Takes each call from its entry point to the driver, through the gate and any handler.

#include <pthread.h>

#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shim/cuda_supervisor.hpp"
#include "shim/handlers/handlers.hpp"
#include "shim/needs.hpp"

namespace vmm::run {
namespace {

/// One function of the driver.
struct Entry {
  enum class Role { ordinary, initialises, looks_up };

  void* real = nullptr;  ///< Null if this driver lacks it.
  Role role = Role::ordinary;
  Need need = Need::memory;
  Handler handler = nullptr;
  bool is_per_thread = false;
  bool may_take_device_memory = false;
};

class Entries {
 public:
  Entries() : entries_(export_count() + spare_count), used_(export_count()) {
    for (const Handlers& some :
         {allocation_handlers(), context_handlers(), mapping_handlers(), sharing_handlers()}) {
      handlers_.insert(handlers_.end(), some.begin(), some.end());
    }
    for (std::size_t i = 0; i < export_count(); ++i) {
      entries_[i] = describe(export_name(i), ::dlsym(driver(), export_name(i)));
      numbers_.emplace(entries_[i].real, i);
    }
  }

  const Entry& operator[](std::size_t number) const noexcept { return entries_[number]; }

  /// The entry point for what `cuGetProcAddress` has found. Its address says which version that is.
  void* entry_point_for(const char* name, void* real) {
    const std::lock_guard lock{mutex_};
    if (!numbers_.contains(real)) {
      if (used_ == entries_.size())
        throw std::length_error{"the driver has too many new functions"};
      // It may be a version with other arguments, so only the handlers for every version apply.
      entries_[used_] = describe(std::string{name} + "_v", real);
      numbers_[real] = used_++;
    }
    return entry_point(numbers_[real]);
  }

 private:
  [[nodiscard]] Entry describe(std::string_view name, void* real) const {
    Entry entry{.real = real, .is_per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds")};
    if (entry.is_per_thread) name.remove_suffix(std::string_view{"_ptsz"}.size());
    for (const auto& [pattern, handler] : handlers_) {
      const bool is_prefix =
          pattern.ends_with('*') && name.starts_with(pattern.substr(0, pattern.size() - 1));
      if (name == pattern || is_prefix) entry.handler = handler;
    }
    name = name.substr(0, name.rfind("_v"));
    entry.need = need_of(name);
    entry.may_take_device_memory = may_take_device_memory(name);
    if (name == "cuInit") entry.role = Entry::Role::initialises;
    if (name == "cuGetProcAddress") entry.role = Entry::Role::looks_up;
    return entry;
  }

  Handlers handlers_;
  std::vector<Entry> entries_;
  std::mutex mutex_;
  std::size_t used_;
  std::map<void*, std::size_t> numbers_;
};

Entries& entries() {
  static auto* const all = new Entries;
  return *all;
}

/// Null before the driver is initialised, and in a forked child, which the driver refuses.
std::atomic<Program*> running_program = nullptr;
std::atomic<bool> is_forked_child = false;

void start_program() {
  static auto* const program = new Program;
  static Supervisor* const supervisor = [] {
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
  // libvmm gets the driver's own functions, so that a sleep does not have to pass the gate.
  if (result == CUDA_SUCCESS && call.result<void*>(1) != nullptr && !is_in_libvmm(call.caller)) {
    call.result<void*>(1) =
        entries().entry_point_for(call.get<const char*>(0), call.result<void*>(1));
  }
  return result;
}

/// The driver takes memory of its own for code, stacks and streams, and does not say how much.
CUresult forward_unhandled(Program& program, const Entry& entry, const Call& call) {
  constexpr std::size_t step = std::size_t{64} << 20U;
  const auto result = static_cast<CUresult>(call.forward_to(entry.real));
  if (result != CUDA_ERROR_OUT_OF_MEMORY || !entry.may_take_device_memory) return result;
  const std::optional<int> ordinal = current_device_if_any();
  if (!ordinal) return result;
  throw Shortage{*ordinal, program.device(*ordinal).free_bytes() + step};
}

CUresult handle(const Entry& entry, const Call& call) {
  if (entry.real == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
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
    program->run(entry.need, [&] { result = forward_unhandled(*program, entry, call); });
  } else {
    program->run(entry.need, [&] { result = entry.handler(*program, with_function()); });
    watch_for_exit(*program);
  }
  return result;
}

}  // namespace

int dispatch(std::size_t entry, const Call& call) noexcept try {
  return handle(entries()[entry], call);
} catch (const Failure& failure) {
  return failure.code;
} catch (const std::bad_alloc&) {
  return CUDA_ERROR_OUT_OF_MEMORY;
} catch (const std::exception& error) {
  warn(error.what());
  return CUDA_ERROR_UNKNOWN;
}

int dispatch_query(Word w0, Word w1, Word w2, std::size_t entry) noexcept {
  Program* program = running_program.load(std::memory_order_acquire);
  if (program != nullptr && Gate::knows_this_thread()) {
    const Entry& query = entries()[entry];
    const Gate::Pass pass{program->gate, query.need};
    if (pass && query.real != nullptr && query.handler == nullptr) {
      return reinterpret_cast<int (*)(Word, Word, Word)>(query.real)(w0, w1, w2);
    }
  }
  return dispatch(entry, {{w0, w1, w2}, 0, 0, nullptr});
}

}  // namespace vmm::run
