#pragma once

#include <algorithm>
#include <chrono>

#include "common/system.hpp"

namespace vmm::run {

/// When to try again after failures in a row. The delay starts at a second, and doubles.
class RetryDelay {
 public:
  explicit RetryDelay(Duration longest) noexcept : longest_(longest) {}

  [[nodiscard]] bool is_over() const noexcept { return now() >= end_; }

  void note_failure() noexcept {
    end_ = now() + next_;
    next_ = std::min(2 * next_, longest_);
  }

  void reset() noexcept { *this = RetryDelay{longest_}; }

 private:
  Duration longest_;
  Duration next_ = std::chrono::seconds{1};
  Time end_{};
};

}  // namespace vmm::run
