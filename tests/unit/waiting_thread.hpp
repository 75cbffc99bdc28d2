#pragma once

#include <unistd.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <utility>

#include "support/comes_true.hpp"

namespace vmm::test {

/// How often each other thread has gone to sleep, as text. Nothing if one of them is not asleep.
inline std::optional<std::string> sleeps_of_other_threads() {
  std::string sleeps;
  for (const auto& thread : std::filesystem::directory_iterator{"/proc/self/task"}) {
    if (thread.path().filename() == std::to_string(::gettid())) continue;
    std::ifstream status{thread.path() / "status"};
    bool is_asleep = false;
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("State:\tS")) is_asleep = true;
      if (line.starts_with("Pid:") || line.starts_with("voluntary_ctxt_switches:")) sleeps += line;
    }
    if (!is_asleep) return std::nullopt;
  }
  return sleeps;
}

/// The threads are read one by one, and one may wake another meanwhile. Two equal readings show
/// that none did.
inline bool are_other_threads_asleep() {
  const std::optional<std::string> first = sleeps_of_other_threads();
  return first && first == sleeps_of_other_threads();
}

/// Starts a call on another thread, and returns once the call waits or has ended. That its thread
/// sleeps is not enough, since it may go on as soon as another thread has finished a copy or
/// unlocked a mutex. So all other threads must sleep.
class WaitingThread {
 public:
  explicit WaitingThread(std::function<void()> call)
      : result_(std::async(std::launch::async, [this, call = std::move(call)] {
          has_begun_ = true;
          call();
        })) {
    REQUIRE(comes_true([&] { return has_ended() || (has_begun_ && are_other_threads_asleep()); }));
  }

  [[nodiscard]] bool has_ended() const {
    return result_.wait_for(std::chrono::seconds{0}) == std::future_status::ready;
  }
  /// Throws what the call threw.
  void join() { result_.get(); }

 private:
  std::atomic<bool> has_begun_{false};
  std::future<void> result_;
};

/// Stops the first thread that calls `stop`, until `let_go`. After a minute the thread goes on and
/// `let_go` fails the test, so that a test that fails before `let_go` can still join the thread.
class Breakpoint {
 public:
  void stop() {
    if (reached_.exchange(true)) return;
    timed_out_ = released_.wait_for(std::chrono::minutes{1}) == std::future_status::timeout;
  }
  [[nodiscard]] bool is_reached() const {
    return comes_true([&] { return reached_.load(); });
  }
  void let_go() {
    CHECK_FALSE(timed_out_);
    release_.set_value();
  }

 private:
  std::atomic<bool> reached_{false};
  std::atomic<bool> timed_out_{false};
  std::promise<void> release_;
  std::future<void> released_ = release_.get_future();
};

}  // namespace vmm::test
