#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/report.hpp"

namespace vmm {

template <Backend B>
class PausableArena;

/// A pause, resume or swap that runs on a thread of its own, as do its hooks and callbacks. It may
/// outlive the arena, and all its calls are thread-safe. Destroying it waits for the end; a failure
/// that `wait` never threw then goes to the device's handler. Its own callbacks must not destroy
/// it.
template <Backend B>
class Transfer {
 public:
  Transfer(Transfer&&) noexcept = default;
  Transfer& operator=(Transfer&&) noexcept = default;
  ~Transfer() = default;

  /// Holds back later work on `stream` until the buffer that `data` points into has arrived. It
  /// returns once the buffer's copies are queued; from disk or with `verify`, once they are done.
  ///
  /// If the transfer fails after this has returned, the tags count as paused but keep their memory,
  /// so that the work does not fault. The next pause or resume takes it back.
  void block(typename B::Stream stream, const void* data) const {
    if (data != nullptr) state_to_wait_for().operation->block(stream, data);
  }
  void block(typename B::Stream stream, const Buffer& buffer) const {
    block(stream, buffer.data());
  }

  /// Whether `wait` would return or throw at once.
  [[nodiscard]] bool is_done() const {
    const std::lock_guard lock{state().mutex};
    return state_->done;
  }

  /// Returns or throws what the blocking call would have, as often as it is asked.
  Report wait() const {  // NOLINT(modernize-use-nodiscard)
    std::unique_lock lock{state_to_wait_for().mutex};
    state_->ended.wait(lock, [&] { return state_->done; });
    state_->seen = true;
    if (state_->failure) std::rethrow_exception(state_->failure);
    return state_->report;
  }

 private:
  friend class PausableArena<B>;

  struct State {
    explicit State(std::unique_ptr<detail::Operation<B>> claimed) : operation(std::move(claimed)) {
      operation->hand_to({});
    }
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State() {
      if (thread.joinable()) thread.join();
      if (failure && !seen) operation->device().quietly([&] { std::rethrow_exception(failure); });
    }

    void run() noexcept {
      const detail::Process::Errand errand;
      runner = std::this_thread::get_id();
      try {
        report = operation->run();
      } catch (...) {
        failure = std::current_exception();
      }
      runner = std::thread::id{};
      const std::lock_guard lock{mutex};
      done = true;
      ended.notify_all();
    }

    std::unique_ptr<detail::Operation<B>> operation;
    std::mutex mutex;
    std::condition_variable ended;
    bool done = false;
    bool seen = false;
    Report report;
    std::exception_ptr failure;
    std::thread thread;
    std::atomic<std::thread::id> runner;
  };

  explicit Transfer(std::unique_ptr<detail::Operation<B>> operation)
      : state_(detail::make_process_local<State>(std::move(operation))) {
    // Last, so that a call which throws has not begun.
    state_->thread = detail::start_thread([state = state_.get()] { state->run(); });
  }

  [[nodiscard]] State& state() const {
    if (!state_) detail::fail(Cause::invalid_state, "this transfer was moved from");
    static_cast<void>(state_->operation->device().context());
    return *state_;
  }

  [[nodiscard]] State& state_to_wait_for() const {
    if (state().runner == std::this_thread::get_id()) {
      detail::fail(Cause::invalid_state, "a callback cannot wait for the transfer that runs it");
    }
    return *state_;
  }

  std::shared_ptr<State> state_;
};

}  // namespace vmm
