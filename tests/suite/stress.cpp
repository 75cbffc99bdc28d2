#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <random>
#include <utility>
#include <vector>

#include "support/device.hpp"
#include "support/work.hpp"
#include "vmm/event.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

/// One thread's share of the stress test. Every block has a pattern of its own, which is checked
/// just before the free, so a block that is reused too early spoils a check.
class Churn {
 public:
  Churn(VmmAllocator<DefaultBackend>& allocator, const Checker& checker, std::uint64_t seed)
      : allocator_(allocator), checker_(checker), random_(seed), next_seed_(seed << 16U) {
    for (int i = 0; i < 4; ++i) streams_.emplace_back(allocator.device());
  }

  void run(int steps) {
    for (int step = 0; step < steps; ++step) {
      const std::size_t roll = pick(100);
      if (live_.empty() || (roll < 45 && live_.size() < most_live)) {
        allocate();
      } else if (roll < 80) {
        free_one();
      } else if (roll < 88) {
        read_elsewhere();
      } else if (roll < 97) {
        delay(streams_[pick(streams_.size())], std::chrono::microseconds{pick(2000)});
      } else if (roll < 99) {
        allocator_.trim();
      } else {
        replace_stream();
      }
    }
    while (!live_.empty()) free_one();
  }

  static constexpr std::size_t most_live = 4;

 private:
  struct Live {
    Buffer buffer;
    std::size_t stream = 0;
    std::uint64_t seed = 0;
  };

  std::size_t pick(std::size_t count) { return random_() % count; }

  /// Large blocks get a pattern at their start only, which keeps the test quick.
  static std::size_t patterned(const Live& live) { return std::min(live.buffer.size(), 8_KiB); }

  void allocate() {
    const std::size_t page = allocator_.device().granularity();
    const std::size_t size = pick(4) == 0 ? page / 2 * (1 + pick(2)) : 1 + pick(8_KiB);
    const char* tag = pick(4) == 0 ? "a" : "b";
    Live live{.buffer = {}, .stream = pick(streams_.size()), .seed = ++next_seed_};
    live.buffer = pick(8) == 0 ? allocator_.allocate(size, tag)
                               : allocator_.allocate_async(size, streams_[live.stream], tag);
    write_pattern(streams_[live.stream], live.buffer.data(), patterned(live), live.seed);
    live_.push_back(std::move(live));
  }

  void free_one() {
    std::swap(live_[pick(live_.size())], live_.back());
    Live& live = live_.back();
    checker_.check(streams_[live.stream], live.buffer.data(), patterned(live), live.seed);
    if (pick(32) != 0) allocator_.deallocate_async(std::move(live.buffer), streams_[live.stream]);
    live_.pop_back();
  }

  void read_elsewhere() {
    const Live& live = live_[pick(live_.size())];
    const auto& reader = streams_[pick(streams_.size())];
    order(streams_[live.stream], reader);
    checker_.check(reader, live.buffer.data(), patterned(live), live.seed);
    allocator_.record_use(live.buffer.data(), reader);
  }

  void replace_stream() {
    const std::size_t index = pick(streams_.size());
    Stream fresh{allocator_.device()};
    if (std::ranges::any_of(live_, [&](const Live& l) { return l.stream == index; })) {
      order(streams_[index], fresh);
    }
    streams_[index] = std::move(fresh);
  }

  void order(NativeStream earlier, NativeStream later) {
    Event event{allocator_.device()};
    event.record(earlier);
    event.block(later);
  }

  VmmAllocator<DefaultBackend>& allocator_;
  const Checker& checker_;
  std::mt19937_64 random_;
  std::uint64_t next_seed_;
  std::vector<Stream<DefaultBackend>> streams_;
  std::vector<Live> live_;
};

TEST_CASE("blocks freed and reused across many streams and threads keep their patterns") {
  const auto gpu = open_device();
  const Checker checker;
  // A live block can keep two pages, so the tighter quota is just enough.
  for (const std::size_t threads : {1UL, 3UL}) {
    for (const bool tight : {false, true}) {
      CAPTURE(threads, tight);
      const Quota quota{tight ? 2 * Churn::most_live * threads * gpu.granularity() : unlimited};
      VmmAllocator allocator{gpu, {.quota = quota}};
      std::vector<std::future<void>> workers;
      workers.reserve(threads);
      for (std::size_t i = 0; i < threads; ++i) {
        const std::uint64_t seed = 10 * threads + 2 * i + (tight ? 1 : 0);
        workers.push_back(std::async(std::launch::async,
                                     [&, seed] { Churn{allocator, checker, seed}.run(1000); }));
      }
      for (auto& worker : workers) worker.get();
      gpu.synchronize();
      CHECK(checker.mismatches() == 0);
      CHECK(allocator.stats().resident_bytes == allocator.stats().cached_bytes);
      allocator.trim();
      CHECK(allocator.stats() == Stats{});
      CHECK(quota.used() == 0);
    }
  }
  CHECK(checker.finished() > 2000);
}

}  // namespace
}  // namespace vmm::test
