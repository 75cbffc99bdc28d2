#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <list>
#include <mutex>
#include <vector>

#include "shim/cuda_libraries.hpp"
#include "shim/signals.hpp"

namespace vmm::run {

/// The end of the work that a context has been given so far. It can be polled, which the driver's
/// own wait for a context cannot. A context that has failed counts as having ended its work.
class WorkMark {
 public:
  /// No capture may be in progress, or begin before this returns. A later one is not disturbed.
  explicit WorkMark(CUcontext context) : context_(context) {
    if (!record_event()) wait_on_thread();
  }
  WorkMark(const WorkMark&) = delete;
  WorkMark& operator=(const WorkMark&) = delete;
  /// The context must still exist. Where a thread waits for the work, this waits for that thread.
  ~WorkMark() {
    if (event_ != nullptr) in_context([&] { return REAL(cuEventDestroy)(event_); });
    if (thread_ended_.valid()) thread_ended_.wait();
  }

  [[nodiscard]] CUcontext context() const noexcept { return context_; }

  [[nodiscard]] bool is_reached() const {
    if (event_ == nullptr) return thread_ended_.wait_for(Duration{}) == std::future_status::ready;
    return in_context([&] { return REAL(cuEventQuery)(event_); }) != CUDA_ERROR_NOT_READY;
  }

 private:
  /// In any other mode a query would break another thread's capture.
  template <class Call>
  CUresult in_context(Call call) const {
    if (const CUresult result = REAL(cuCtxPushCurrent)(context_)) return result;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    REAL(cuThreadExchangeStreamCaptureMode)(&mode);
    const CUresult result = call();
    REAL(cuThreadExchangeStreamCaptureMode)(&mode);
    REAL(cuCtxPopCurrent)(nullptr);
    return result;
  }

  /// False for a driver before 555, or if there is no room for an event.
  bool record_event() {
    // Toolkits before 12.5 do not declare it.
    const auto record = reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(
        Function<in_driver, "cuCtxRecordEvent">::get());
    CUevent event = nullptr;
    in_context([&] {
      if (const CUresult result = REAL(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING))
        return result;
      if (record(context_, event) != CUDA_SUCCESS) return REAL(cuEventDestroy)(event);
      event_ = event;
      return CUDA_SUCCESS;
    });
    return event_ != nullptr;
  }

  /// The driver looks for captures when its wait begins, so the thread is given time to get there.
  void wait_on_thread() {
    std::promise<void> begun;
    std::promise<void> ended;
    const std::future<void> thread_begun = begun.get_future();
    thread_ended_ = ended.get_future();
    start_detached_thread(
        [context = context_, begun = std::move(begun), ended = std::move(ended)]() mutable {
          const bool has_context = REAL(cuCtxSetCurrent)(context) == CUDA_SUCCESS;
          begun.set_value();
          if (has_context) REAL(cuCtxSynchronize)();
          REAL(cuCtxSetCurrent)(nullptr);
          ended.set_value();
        });
    thread_begun.wait();
    thread_ended_.wait_for(std::chrono::milliseconds{20});
  }

  CUcontext context_;
  CUevent event_ = nullptr;
  std::future<void> thread_ended_;
};

/// The marks that have not been reached yet. It is thread-safe.
class WorkMarks {
 public:
  void add(const std::vector<CUcontext>& contexts) {
    const std::lock_guard lock{mutex_};
    for (CUcontext context : contexts) marks_.emplace_back(context);
  }

  [[nodiscard]] bool empty() {
    const std::lock_guard lock{mutex_};
    return marks_.empty();
  }

  [[nodiscard]] bool are_reached() {
    const std::lock_guard lock{mutex_};
    marks_.remove_if([](const WorkMark& mark) { return mark.is_reached(); });
    return marks_.empty();
  }

  /// For a context that is about to end.
  void forget(CUcontext context) {
    std::list<WorkMark> gone;  // Destroying one can wait, so it follows the unlocking.
    const std::lock_guard lock{mutex_};
    const auto found = std::ranges::find(marks_, context, &WorkMark::context);
    if (found != marks_.end()) gone.splice(gone.end(), marks_, found);
  }

 private:
  std::mutex mutex_;
  std::list<WorkMark> marks_;
};

}  // namespace vmm::run
