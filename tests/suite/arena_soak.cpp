#include <poll.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/child.hpp"

namespace vmm::test {
namespace {

/// Tries again for as long as the other process has the memory.
template <class Function>
auto with_patience(Function call) {
  for (int attempt = 0;; ++attempt) {
    try {
      return call();
    } catch (const OutOfMemory&) {
      if (attempt == 10'000) throw;
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }
}

TEST_CASE("child: keep taking and returning memory", "[.child]") {
  pollfd parent{.fd = parent_socket(), .events = POLLIN, .revents = 0};
  const auto gpu = open_device();
  send_number(parent.fd, 0);
  std::uint64_t rounds = 0;
  for (; ::poll(&parent, 1, 5) == 0; ++rounds) {
    std::vector<RawAllocation<DefaultBackend>> taken;
    try {
      taken.emplace_back(gpu, 8_MiB);
      // Now and then nearly all of a GPU, so that the parent runs short.
      while (device_is_cuda && rounds % 200 == 100) taken.emplace_back(gpu, 256_MiB);
    } catch (const OutOfMemory&) {
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    }
  }
  send_number(parent.fd, rounds);
}

TEST_CASE("a thousand pause cycles beside threads and another process lose and leak nothing",
          "[.soak]") {
  require_device();
  Child rival{"child: keep taking and returning memory"};
  Faults faults;
  const Checker checker;
  {
    Rig<Faulty<DefaultBackend>> rig;
    rig.arena.configure("frozen", {.contents = Contents::frozen, .pack = true});
    const Bytes weights = weight_bytes(100_KiB, 1);
    const Buffer frozen = rig.filled(weights, "frozen");
    const Buffer plain = rig.filled(rig.page + 5, "plain", 2);
    const Buffer ballast = rig.arena.allocate(device_is_cuda ? 512_MiB : rig.page, "plain");
    rig.arena.mark(ballast.data(), ballast.size(), Mark::skip);
    receive_number(rival.socket());

    std::atomic<bool> stop{false};
    const auto allocate_until_stopped = [&](std::uint64_t seed) {
      const Stream stream = with_patience([&] { return Stream{rig.gpu}; });
      while (!stop) {
        const std::size_t size = 1 + ++seed * 7919 % 100_KiB;
        Buffer buffer = with_patience([&] { return rig.arena.allocate_async(size, stream); });
        write_pattern(stream, buffer.data(), size, seed);
        checker.check(stream, buffer.data(), size, seed);
        with_patience([&] { rig.arena.deallocate_async(std::move(buffer), stream); });
        stream.synchronize();
        if (seed % 64 == 0) rig.arena.trim();
        std::this_thread::sleep_for(std::chrono::milliseconds{2});
      }
    };
    std::vector<std::future<void>> threads(8);
    for (std::uint64_t i = 0; i < threads.size(); ++i) {
      threads[i] = std::async(std::launch::async, allocate_until_stopped, i << 24U);
    }
    const auto cycles = [&] {
      for (int cycle = 0; cycle < 1000; ++cycle) {
        with_patience([&] { return rig.arena.pause({"frozen", "plain"}); });
        with_patience([&] { return rig.arena.resume(); });
      }
    };
    CHECK_NOTHROW(cycles());
    stop = true;
    for (auto& thread : threads) CHECK_NOTHROW(thread.get());
    send_number(rival.socket(), 0);
    CHECK(receive_number(rival.socket()) != 0);

    CHECK(rig.has(frozen, weights));
    CHECK(holds(rig.gpu, plain, 2));
    CHECK(rig.arena.stats().resident_bytes == faults.bytes(Object::handle));
    CHECK(rig.reports.messages().empty());
  }
  CHECK(checker.finished() != 0);
  CHECK(checker.mismatches() == 0);
  CHECK_BLANK(faults.leaks());
  CHECK_BLANK(rival.finish());
}

}  // namespace
}  // namespace vmm::test
