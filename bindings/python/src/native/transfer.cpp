#include "transfer.hpp"

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "callback_scope.hpp"
#include "file_callback.hpp"
#include "finishing.hpp"

namespace vmm::python {
namespace {

using TransferHandle = Handle<vmm_transfer, vmm_transfer_destroy>;

struct StartedTransfer {
  std::weak_ptr<TransferHandle> handle;
  const vmm_arena* arena;
  TransferTags tags;
};

/// Those that exit and copies have to wait for.
std::vector<StartedTransfer>& started_transfers() {
  static auto* list = new std::vector<StartedTransfer>;
  return *list;
}

/// Also true where there is nothing to wait for, as in a forked child.
bool is_over(const vmm_transfer* transfer) {
  bool done = false;
  return vmm_transfer_is_done(transfer, &done) != VMM_OK || done;
}

/// Lets signal handlers run meanwhile, which a wait in libvmm would not. It asks less often the
/// longer it has waited, and so adds at most 2% to that time.
void wait_interruptibly(const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration signal_interval = std::chrono::milliseconds{20};
  const auto start = Clock::now();
  while (!is_done()) {
    refuse_if_threads_were_stopped();
    if (PyErr_CheckSignals() != 0) throw PythonError{};
    without_gil([&] {
      const auto until = Clock::now() + signal_interval;
      while (!is_done() && Clock::now() < until) {
        std::this_thread::sleep_for(std::min((Clock::now() - start) / 50, signal_interval));
      }
    });
  }
}

void wait_interruptibly(const vmm_transfer* transfer) {
  wait_interruptibly([&] { return is_over(transfer); });
}

class Transfer {
 public:
  Transfer(Held<Arena> arena, std::unique_ptr<PauseOptions> options)
      : arena_(std::move(arena)), options_(std::move(options)) {
    arena_->callbacks.transfer_begins();
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  /// Waits for the end.
  ~Transfer() {
    if (has_ended_) return;
    if (get() != nullptr) {
      const vmm_status status = without_gil([&] { return vmm_transfer_wait(get(), nullptr); });
      if (status == VMM_CANCELLED) take_callback_failure();
    }
    end();
  }

  void start(TransferTags tags, const std::function<vmm_status(vmm_transfer**)>& call) {
    std::erase_if(started_transfers(), [](const auto& one) { return one.handle.expired(); });
    acquire(*handle_, call);
    started_transfers().push_back({handle_, arena_->get(), std::move(tags)});
  }

  void block(void* stream, const void* data, std::size_t size) {
    refuse_if_threads_were_stopped();
    const vmm_status status =
        without_gil([&] { return vmm_transfer_block_range(get(), stream, data, size); });
    if (status == VMM_CANCELLED && take_callback_failure()) throw_exception(failure_);
    check(status);
  }

  /// Every failed call raises the same exception object.
  Ref wait() {
    // libvmm refuses a callback's wait for its own transfer, which here would never end.
    if (CallbackScope::depth() == 0) wait_interruptibly(get());
    auto report = sized<vmm_report>();
    const vmm_status status = without_gil([&] { return vmm_transfer_wait(get(), &report); });
    if (status == VMM_OK) {
      end();
      return dictionary_of(report);
    }
    if (status != VMM_CANCELLED || !take_callback_failure()) {
      const Ref error = last_error();
      if (!is_over(get())) throw_exception(error);
      if (!failure_) failure_ = error;
    }
    end();
    throw_exception(failure_);
  }

  [[nodiscard]] vmm_transfer* get() const { return handle_->get(); }

  void traverse(Visitor& visit) const {
    visit(arena_.object());
    visit(failure_);
    if (options_) options_->traverse(visit);
  }

  /// The collector runs anywhere, such as under a lock that a hook needs, so it must not wait. The
  /// new reference also keeps it from clearing the callbacks.
  void collected(PyObject* object) const noexcept {
    if (!is_over(get())) finish_on_new_thread([&] { return Ref::share(object); });
  }

  static void dropped(std::unique_ptr<Transfer> transfer) noexcept {
    if (is_over(transfer->get())) return;
    if (CallbackScope::depth() == 0 && Py_IsInitialized() != 0) return;
    finish_on_new_thread([&] { return Object<Transfer>::wrap(std::move(transfer)); });
    [[maybe_unused]] const Transfer* kept_for_good = transfer.release();
  }

 private:
  bool take_callback_failure() {
    const int code = vmm_last_error()->code;
    if (!failure_) failure_ = arena_->callbacks.take_failure(code);
    if (!failure_) failure_ = FileCallback::take_failure(code);
    return static_cast<bool>(failure_);
  }

  void end() noexcept {
    if (std::exchange(has_ended_, true)) return;
    arena_->callbacks.transfer_ends();
  }

  Held<Arena> arena_;
  std::unique_ptr<PauseOptions> options_;
  std::shared_ptr<TransferHandle> handle_ = std::make_shared<TransferHandle>();
  Ref failure_;
  bool has_ended_ = false;
};

void block_stream(const Held<Transfer>& transfer, void* stream, const void* data,
                  std::size_t size) {
  transfer->block(stream, data, size);
}

bool is_done(const Held<Transfer>& transfer) {
  return ask<bool>(vmm_transfer_is_done, transfer->get());
}

Ref wait_for_report(const Held<Transfer>& transfer) { return transfer->wait(); }

void finish(const Held<Transfer>& transfer) {
  without_gil([&] { return vmm_transfer_wait(transfer->get(), nullptr); });
}

/// Transfers end while their callbacks can still run.
void at_exit() {
  CallbackScope::exit_begins();
  for (const auto& one : std::vector{started_transfers()}) {
    if (const auto handle = one.handle.lock()) wait_interruptibly(handle->get());
  }
}

}  // namespace

Ref start_transfer(const Held<Arena>& arena, TransferTags tags,
                   std::unique_ptr<PauseOptions> options,
                   const std::function<vmm_status(vmm_transfer**)>& start) {
  Ref object = Object<Transfer>::wrap(std::make_unique<Transfer>(arena, std::move(options)));
  Object<Transfer>::of(object.get()).start(std::move(tags), start);
  return object;
}

void wait_for_transfers(const Arena& arena, const std::string& tag, const void* data) {
  if (CallbackScope::depth() != 0) return;  // libvmm refuses a callback's wait.
  for (const StartedTransfer& one : std::vector{started_transfers()}) {
    const auto handle = one.handle.lock();
    if (!handle || one.arena != arena.get() || is_over(handle->get())) continue;
    const bool is_paused = ask<bool>(vmm_is_paused, arena.get(), tag.c_str());
    const Tags& changed = is_paused ? one.tags.in : one.tags.out;
    if (changed && std::ranges::count(*changed, tag) == 0) continue;
    wait_interruptibly([&] {
      bool is_writable = false;
      return vmm_is_writable(arena.get(), data, &is_writable) != VMM_OK || is_writable ||
             is_over(handle->get());
    });
  }
}

void define_transfer(PyObject* module) {
  Object<Transfer>::define(module, "vmm._native.Transfer",
                           {bind<block_stream>("block"), bind<is_done>("is_done"),
                            bind<wait_for_report>("wait"), bind<finish>("finish")});
  static PyMethodDef handler = bind<at_exit>("at_exit");
  run_at_exit(module, handler);
}

}  // namespace vmm::python
