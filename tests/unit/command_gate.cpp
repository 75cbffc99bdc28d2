// The gate of `vmm run`, which every call of the driver passes.

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <thread>
#include <vector>

#include "shim/driver_functions.hpp"
#include "shim/gate.hpp"

namespace vmm::run {
namespace {

bool lets_through(Gate& gate, Need need) { return static_cast<bool>(Gate::Pass{gate, need}); }

TEST_CASE("no call is in flight while the gate is closed") {
  Gate gate;
  bool is_resident = true;  // Not atomic, so that TSan reports a call beside a sleep.
  std::atomic<int> calls = 0;
  std::atomic<int> faults = 0;
  const auto call_until = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) {
      if (const Gate::Pass pass{gate, Need::memory}) ++(is_resident ? calls : faults);
    }
  };
  for (int round = 0; round < 10;
       ++round) {  // Later threads take over the records of earlier ones.
    std::vector<std::jthread> callers(3);
    for (std::jthread& caller : callers) caller = std::jthread{call_until};
    for (int sleep = 0; sleep < 20; ++sleep) {
      for (const int before = calls; calls == before;) std::this_thread::yield();
      gate.close();
      while (!gate.is_empty()) std::this_thread::yield();
      is_resident = false;
      std::this_thread::yield();
      is_resident = true;
      gate.open(Need::memory);
    }
  }
  CHECK(faults == 0);
}

TEST_CASE("a closed gate is not empty until the call in flight has ended") {
  Gate gate;
  {
    const Gate::Pass in_flight{gate, Need::memory};
    gate.close();
    CHECK_FALSE(gate.is_empty());
  }
  CHECK(gate.is_empty());
  CHECK_FALSE(lets_through(gate, Need::context));
  gate.open(Need::memory);
  CHECK(lets_through(gate, Need::memory));
}

TEST_CASE("a waiter that is admitted at a closed gate makes one call") {
  Gate gate;
  gate.close();
  const Gate::Waiter waiter{gate, Need::memory};
  CHECK_FALSE(gate.admit_waiters(Need::progress));
  CHECK_FALSE(waiter.may_pass());
  REQUIRE(gate.admit_waiters(Need::memory));
  CHECK_FALSE(gate.is_empty());
  CHECK(lets_through(gate, Need::memory));
  CHECK_FALSE(lets_through(gate, Need::memory));
  CHECK(gate.is_empty());
}

TEST_CASE("the gate of a sleeping program lets queries through") {
  Gate gate;
  gate.open(Need::progress);
  CHECK_FALSE(lets_through(gate, need_of("cuLaunchKernel")));
  CHECK_FALSE(lets_through(gate, need_of("cuSomethingNew")));
  CHECK(lets_through(gate, need_of("cuEventQuery")));
  CHECK(lets_through(gate, need_of("cuStreamSynchronize")));
}

}  // namespace
}  // namespace vmm::run
