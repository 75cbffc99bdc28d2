#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace vmm::test {

/// Waits for what another thread is bound to bring about. Gives up after half a minute.
/// It is enough that the condition holds once.
inline bool comes_true(const std::function<bool()>& condition) {
  for (int ms = 0; ms < 30'000; ++ms) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  return false;
}

}  // namespace vmm::test
