#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>

#include "shim/cuda_work_marks.hpp"
#include "shim/gate.hpp"
#include "shim/model/objects.hpp"

namespace vmm::run {

/// A sleep cannot begin yet, and may later.
struct HeldUp : std::runtime_error {
  using runtime_error::runtime_error;
};

/// What one attempt to sleep waits for.
struct SleepTerms {
  /// It is asked while the program is busy, and last of all once nothing can use it.
  std::function<bool()> is_wanted;
  Time give_up_at = now() + forever;
  // For the log.
  const char* reason = "idle";
  std::string taker = {};
};

/// Brings the program to a point with no call in flight, no capture, and no work on its devices.
///
/// What is in flight may be waiting for a call that the closed gate refuses: a kernel for a later
/// copy, or a host function for a mutex that the caller holds. So nothing here waits without a
/// bound. Waiting threads may make one call each from time to time. If that is not enough the drain
/// backs off, and leaves the program alone at least until what held it up has ended.
class Drain {
 public:
  Drain(Gate& gate, const Objects& objects) noexcept : gate_(gate), objects_(objects) {}

  /// One attempt, which throws `HeldUp`, or is false if it is no longer wanted. `allowed` is what
  /// the gate allows now. The caller has the gate's lock, and opens the gate afterwards.
  bool attempt(Need allowed, const SleepTerms& terms) {
    refuse_capture();
    if (!calls_.have_ended() || !marks_.are_reached() || now() < not_before_) throw HeldUp{reason_};
    calls_ = {};
    if (now() > not_before_ + memory_span) patience_ = first_patience;
    is_attempting_ = true;
    const AtEnd end_attempt{[&] { is_attempting_ = false; }};
    gate_.close();

    const Time start = now();
    const Time end = std::clamp(terms.give_up_at, start + first_interval, start + patience_);
    Duration interval = first_interval;
    // Only calls that need memory can give work to a device.
    bool needs_marks = allowed == Need::memory;
    for (Time admit_at = start + interval; !is_drained(needs_marks);) {
      if (!terms.is_wanted()) return false;
      if (now() > end) {
        back_off(interval > first_interval ? now() - start : Duration{});
        // It may just have long kernels or much work queued, which the next attempt must outlast.
        if (now() >= start + patience_) patience_ = std::min(4 * patience_, most_patience);
        throw HeldUp{reason_};
      }
      if (now() > admit_at && gate_.admit_waiters(allowed)) {
        needs_marks = allowed == Need::memory;
        interval *= 2;
        admit_at = now() + interval;
      }
      std::this_thread::sleep_for(
          std::chrono::microseconds{now() < start + first_interval ? 100 : 1000});
    }
    patience_ = first_patience;
    return terms.is_wanted();
  }

  // These two are thread-safe.

  /// Whether work that has outlasted an attempt is still on a device.
  [[nodiscard]] bool has_found_work() {
    if (is_attempting_ || marks_.empty() || LIBVMM(vmm_deep_sleep_is_asleep)()) return false;
    return !marks_.are_reached() && !is_attempting_;  // A new attempt has marks of its own.
  }

  void forget_context(CUcontext context) { marks_.forget(context); }

 private:
  static constexpr Duration first_interval = std::chrono::milliseconds{20};
  static constexpr Duration first_patience = std::chrono::seconds{1};
  static constexpr Duration most_patience = std::chrono::seconds{64};
  /// Failures that are older than this say nothing of the next attempt.
  static constexpr Duration memory_span = std::chrono::minutes{2};

  /// Waiting for a device would cancel it.
  void refuse_capture() const {
    if (objects_.has_capture()) throw HeldUp{"a graph capture has not ended"};
  }

  bool is_drained(bool& needs_marks) {
    reason_ = "a call of the driver has not returned";
    if (!gate_.is_empty()) return false;
    refuse_capture();
    reason_ = "a kernel, a host function or other work on the GPU has not ended";
    if (!marks_.are_reached()) return false;
    if (std::exchange(needs_marks, false)) marks_.add(objects_.live_contexts());
    return marks_.are_reached();
  }

  /// The program gets as long as it was held back.
  void back_off(Duration held_back) {
    calls_ = gate_.calls_in_flight();
    not_before_ = now() + held_back;
  }

  Gate& gate_;
  const Objects& objects_;
  WorkMarks marks_;
  std::atomic<bool> is_attempting_ = false;
  Gate::Calls calls_;
  const char* reason_ = "";
  Duration patience_ = first_patience;
  Time not_before_{};
};

}  // namespace vmm::run
