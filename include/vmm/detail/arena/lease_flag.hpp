#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/error.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Whether the layer above has leased a tag, or a call is doing what a lease forbids. Whichever
/// comes first keeps the other out. A streamer's uses forbid the same, with or without a lease.
/// Lock-free.
class LeaseFlag {
 public:
  [[nodiscard]] bool try_lease() noexcept { return try_set(State::leased); }
  void end_lease() noexcept { state_ = State::clear; }

  [[nodiscard]] bool try_begin_use() noexcept {
    ++uses_;
    if (state_ != State::blocked) return true;
    --uses_;
    return false;
  }
  void end_use() noexcept { --uses_; }

 private:
  friend class LeaseBlock;

  enum class State { clear, leased, blocked };

  bool try_set(State wanted) noexcept {
    State expected = State::clear;
    return state_.compare_exchange_strong(expected, wanted);
  }

  std::atomic<State> state_{State::clear};
  std::atomic<int> uses_{0};
};

/// Keeps a tag from being leased. Only the holder of the tag's `TagLock` makes one.
class LeaseBlock {
 public:
  /// Throws if the tag is leased or in use.
  LeaseBlock(LeaseFlag& flag, std::string_view tag, std::string_view operation) : flag_(&flag) {
    const bool is_leased = !flag.try_set(LeaseFlag::State::blocked);
    if (!is_leased && flag.uses_ == 0) return;
    if (!is_leased) flag.state_ = LeaseFlag::State::clear;
    fail(Cause::invalid_state, std::string(operation) + ": " + quoted_tag(tag) +
                                   (is_leased ? " is leased" : " is in use by its streamer"));
  }
  LeaseBlock(LeaseBlock&& other) noexcept : flag_(std::exchange(other.flag_, nullptr)) {}
  LeaseBlock& operator=(LeaseBlock&&) = delete;
  ~LeaseBlock() {
    if (flag_ != nullptr) flag_->state_ = LeaseFlag::State::clear;
  }

  /// For a tag that is being removed. One that is made later under its name has another flag.
  void make_permanent() noexcept { flag_ = nullptr; }

 private:
  LeaseFlag* flag_;
};

}  // namespace vmm::detail
