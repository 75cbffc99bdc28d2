// The helpers that other tests rely on to order their threads.

#include "unit/waiting_thread.hpp"

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <future>

#include "support/comes_true.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a condition that holds only once has come true") {
  int readings = 0;
  CHECK(comes_true([&] { return ++readings == 3; }));
}

TEST_CASE("a call does not count as waiting while another thread works for it") {
  Breakpoint after_work;
  std::atomic<bool> has_worked = false;
  WaitingThread caller{[&] {
    std::async(std::launch::async, [&] {
      const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds{50};
      while (std::chrono::steady_clock::now() < end) {
      }
      has_worked = true;
    }).get();
    after_work.stop();
  }};
  CHECK(has_worked);
  CHECK_FALSE(caller.has_ended());
  after_work.let_go();
  caller.join();
}

}  // namespace
}  // namespace vmm::test
