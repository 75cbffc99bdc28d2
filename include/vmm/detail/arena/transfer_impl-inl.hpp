#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/arena/transfer_impl.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/base/start_thread.hpp"

namespace vmm::detail {

struct TransferImpl::State {
  explicit State(std::unique_ptr<Operation> to_run) : operation(std::move(to_run)) {
    operation->detach();
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (thread.joinable()) thread.join();
    if (failure && !was_waited_for) {
      operation->device().quietly([&] { std::rethrow_exception(failure); });
    }
  }

  void run() noexcept {
    const Process::ExitGuard guard;
    running_thread = std::this_thread::get_id();
    try {
      report = operation->run();
    } catch (...) {
      failure = std::current_exception();
    }
    running_thread = std::thread::id{};
    const std::lock_guard lock{mutex};
    done = true;
    ended.notify_all();
  }

  std::unique_ptr<Operation> operation;
  std::mutex mutex;
  std::condition_variable ended;
  bool done = false;
  bool was_waited_for = false;
  Report report;
  std::exception_ptr failure;
  std::thread thread;
  std::atomic<std::thread::id> running_thread;
};

VMM_INLINE TransferImpl::TransferImpl(std::unique_ptr<Operation> operation)
    : state_(make_process_local<State>(std::move(operation))) {
  state_->thread = start_thread([state = state_.get()] { state->run(); });
}

VMM_INLINE TransferImpl::State& TransferImpl::state() const {
  if (!state_) fail(Cause::invalid_state, "this transfer was moved from");
  check_usable(state_->operation->device());
  return *state_;
}

VMM_INLINE TransferImpl::State& TransferImpl::state_to_wait_for() const {
  if (state().running_thread == std::this_thread::get_id()) {
    fail(Cause::invalid_state, "a callback cannot wait for the transfer that runs it");
  }
  return *state_;
}

VMM_INLINE void TransferImpl::block(StreamHandle stream, ByteRange range) const {
  if (range.data != nullptr && range.size != 0) state_to_wait_for().operation->block(stream, range);
}

VMM_INLINE bool TransferImpl::is_done() const {
  const std::lock_guard lock{state().mutex};
  return state_->done;
}

VMM_INLINE Report TransferImpl::wait() const {
  std::unique_lock lock{state_to_wait_for().mutex};
  state_->ended.wait(lock, [&] { return state_->done; });
  state_->was_waited_for = true;
  if (state_->failure) std::rethrow_exception(state_->failure);
  return state_->report;
}

}  // namespace vmm::detail
