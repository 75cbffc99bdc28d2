#pragma once

#include <cstddef>
#include <cstdint>

#include "support/device.hpp"

// The seam between work.hpp and each backend's folder. Tests do not use it.

namespace vmm::test {

/// Words that both the host and the device can reach.
struct Signal {
  unsigned open = 0;
  unsigned expired = 0;
  unsigned wrong = 0;
  unsigned finished = 0;
};

struct Job {
  enum class Kind { write, check, wait, fault };

  Kind kind = Kind::wait;
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::uint64_t seed = 0;
  Signal* signal = nullptr;  ///< A wait without one lasts the whole time.
  std::uint64_t nanoseconds = 0;
};

/// Called once. Readies the backend, and gives `count` signals that last until exit.
Signal* start_backend(std::size_t count);

/// How long a gate holds if nobody opens it.
std::uint64_t gate_seconds();

void enqueue(NativeStream stream, const Job& job);

void run_on_cpu(const Job& job);

}  // namespace vmm::test
