#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <optional>
#include <vector>

#include "vmm/detail/arena/operation_observer.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// Keeps some operations in step, and stops them all when one fails. Thread-safe.
class StageBarrier {
 public:
  explicit StageBarrier(std::size_t members) : stages_(members, Stage::started) {}

  /// Returns once all have come as far. Throws if one fails first.
  void arrive_and_wait(std::size_t member, Stage stage) {
    std::unique_lock lock{mutex_};
    // Once one has been stopped, none may find that all have arrived.
    if (!first_to_fail_) stages_[member] = stage;
    changed_.notify_all();
    const auto have_all_arrived = [&] { return std::ranges::min(stages_) >= stage; };
    changed_.wait(lock, [&] { return have_all_arrived() || first_to_fail_; });
    if (!have_all_arrived()) fail_for_another();
  }

  /// After the last stage, lets those go on that wait for it.
  void confirm() noexcept {
    const std::lock_guard lock{mutex_};
    is_confirmed_ = true;
    changed_.notify_all();
  }

  /// Throws if one fails first.
  void wait_for_confirmation() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return is_confirmed_ || first_to_fail_; });
    if (!is_confirmed_) fail_for_another();
  }

  void report_failure(std::size_t member) noexcept {
    const std::lock_guard lock{mutex_};
    if (!first_to_fail_) first_to_fail_ = member;
    changed_.notify_all();
  }

  [[nodiscard]] std::optional<std::size_t> first_to_fail() const {
    const std::lock_guard lock{mutex_};
    return first_to_fail_;
  }

 private:
  [[noreturn]] static void fail_for_another() {
    fail(Cause::invalid_state, "another arena of the group has failed");
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Stage> stages_;
  std::optional<std::size_t> first_to_fail_;
  bool is_confirmed_ = false;
};

}  // namespace vmm::detail
