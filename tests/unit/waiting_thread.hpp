#pragma once

#include <unistd.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <fstream>
#include <functional>
#include <future>
#include <string>
#include <utility>

#include "suite/arena_rig.hpp"

namespace vmm::test {

/// Starts a call on another thread, and returns once that thread sleeps or the call has ended.
class WaitingThread {
 public:
  explicit WaitingThread(std::function<void()> call)
      : result_(std::async(std::launch::async, [this, call = std::move(call)] {
          id_ = ::gettid();
          call();
        })) {
    REQUIRE(comes_true([&] { return has_ended() || is_asleep(); }));
  }

  [[nodiscard]] bool has_ended() const {
    return result_.wait_for(std::chrono::seconds{0}) == std::future_status::ready;
  }
  /// Throws what the call threw.
  void join() { result_.get(); }

 private:
  [[nodiscard]] bool is_asleep() const {
    std::string status;
    std::getline(std::ifstream{"/proc/self/task/" + std::to_string(id_) + "/stat"}, status);
    return status.find(") S ") != std::string::npos;
  }

  std::atomic<pid_t> id_{0};
  std::future<void> result_;
};

/// Stops the first thread that calls `stop`, until `let_go`.
class Breakpoint {
 public:
  void stop() {
    if (!reached_.exchange(true)) released_.wait(false);
  }
  [[nodiscard]] bool is_reached() const {
    return comes_true([&] { return reached_.load(); });
  }
  void let_go() {
    released_ = true;
    released_.notify_all();
  }

 private:
  std::atomic<bool> reached_{false};
  std::atomic<bool> released_{false};
};

}  // namespace vmm::test
