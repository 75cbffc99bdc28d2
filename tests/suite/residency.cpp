#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <future>
#include <random>
#include <string>
#include <vector>

#include "suite/residency_rig.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a wake takes only the shortfall from idle models") {
  Quota quota{unlimited};
  RealRig rig{{.quota = quota}};
  ResidencyRig models{rig, quota, 10};
  models.add_asleep("c", 5);
  models.add("a", 2, {.priority = 0});
  models.add("b", 6, {.priority = 1}, {.contents = Contents::frozen, .pack = true});

  CHECK(models.is_intact("c"));
  CHECK(models.resident_pages("a") == 0);
  CHECK(models.resident_pages("b") == 5);
  CHECK_FALSE(models.residency.stats("b").is_awake);
  CHECK(models.residency.stats("a").saved_bytes == 2 * rig.page);
  CHECK(models.residency.stats("b").saved_bytes == rig.page);

  CHECK(models.is_intact("b"));
  CHECK(models.is_intact("b"));
  const ModelStats stats = models.residency.stats("b");
  CHECK(stats.loaded_bytes == rig.page);
  CHECK(stats.wakes == 1);
  CHECK(stats.evictions == 1);
  CHECK(stats.misses == 1);
  CHECK(stats.hits == 2);
  CHECK(stats.wait_seconds > 0);
  CHECK(models.is_intact("a"));
}

TEST_CASE("idle models make room for a leased model's growing cache") {
  Quota quota{unlimited};
  RealRig rig{{.quota = quota}};
  ResidencyRig models{rig, quota, 8};
  models.add("idle", 4);
  models.add("pinned", 2, {.pinned = true});
  models.residency.add("chat", {"chat", "chat/kv"});
  const Lease lease = models.residency.acquire("chat");
  GrowableBuffer cache = rig.arena.allocate_growable(16 * rig.page, "chat/kv");

  cache.resize(3 * rig.page);
  CHECK(models.resident_pages("idle") == 3);
  CHECK_OUT_OF(cache.resize(7 * rig.page), Resource::quota);
  CHECK(models.resident_pages("idle") == 3);
  const Buffer scratch = rig.arena.allocate(2 * rig.page, "scratch");
  CHECK(models.resident_pages("idle") == 1);
  CHECK(models.resident_pages("pinned") == 2);

  cache.resize(0);
  CHECK(models.is_intact("idle"));
}

TEST_CASE("a lease that ends in stream order keeps its model until the stream has passed") {
  Quota quota{unlimited};
  RealRig rig{{.quota = quota}};
  ResidencyRig models{rig, quota, 3};
  models.add_asleep("b", 2);
  models.add("a", 2);
  const Stream stream{rig.gpu};
  const Checker checker;
  Gate gate{stream};

  Lease lease = models.residency.acquire("a");
  checker.check(stream, models.buffers["a"][0].data(), rig.page, models.seed_of("a", 0));
  lease.end_after(stream);
  CHECK_FALSE(lease);
  CHECK_REFUSED(models.residency.acquire("b", {.timeout = Seconds{0.05}}), Cause::timed_out);
  CHECK(gate.is_closed());
  CHECK(models.resident_pages("a") == 2);

  gate.open();
  CHECK(models.is_intact("b"));
  CHECK(checker.finished() == 1);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("a captured graph replays under each lease") {
  Quota quota{unlimited};
  RealRig rig{{.quota = quota}};
  ResidencyRig models{rig, quota, 2};
  models.add("b", 2);
  models.add("a", 2);
  const Stream stream{rig.gpu};
  const Checker checker;
  Lease lease = models.residency.acquire("a");
  const Replay replay = capture(stream, [&] {
    checker.check(stream, models.buffers["a"][1].data(), rig.page, models.seed_of("a", 1));
    CHECK_REFUSED(lease.end_after(stream), Cause::invalid_state, "capturing");
    CHECK_OUT_OF(rig.arena.allocate_async(rig.page, stream, "a"), Resource::quota);
  });
  for (int i = 0; i < 3; ++i) {
    replay(stream);
    lease.end_after(stream);
    CHECK(models.is_intact("b"));
    lease = models.residency.acquire("a");
  }
  CHECK(checker.finished() == 3);
  CHECK(checker.mismatches() == 0);
}

/// Threads that acquire at random, and have the device check every byte under each lease.
class RandomRequests {
 public:
  using Watched = Faulty<DefaultBackend>;

  explicit RandomRequests(ResidencyRig<Watched>& models)
      : models_(models), names_(models.residency.models()) {}

  void serve(unsigned seed, NativeStream stream, int requests) {
    std::mt19937 random{seed};
    for (int i = 0; i < requests; ++i) {
      const std::string& name = names_[random() % names_.size()];
      try {
        request(name, static_cast<unsigned>(random() % 16), stream);
      } catch (const Error& error) {
        const std::string text = error.what();
        const bool is_injected = text.find("injected") != std::string::npos;
        if (!is_injected && text.find("is leased") == std::string::npos) throw;
        if (error.cause() == Cause::timed_out) throw;
        failures += is_injected ? 1 : 0;
      }
    }
  }

  const Checker checker;
  std::atomic<std::size_t> checks{0};
  std::atomic<std::size_t> failures{0};

 private:
  void request(const std::string& name, unsigned kind, NativeStream stream) {
    Residency<Watched>& residency = models_.residency;
    if (kind == 0) return residency.prefetch(name);
    if (kind == 1) return residency.sleep(name);
    if (kind == 2) return static_cast<void>(models_.rig.arena.pause(name));
    const AcquireOptions options{.timeout = Seconds{60}};
    Lease lease = kind % 2 == 0 ? residency.acquire(name, options)
                                : residency.acquire_streamed(name, options);
    const std::vector<Buffer>& buffers = models_.buffers.at(name);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      lease.block(stream, buffers[i]);
      checker.check(stream, buffers[i].data(), buffers[i].size(), models_.seed_of(name, i));
      ++checks;
    }
    if (kind >= 10) lease.end_after(stream);
  }

  ResidencyRig<Watched>& models_;
  const std::vector<std::string> names_;
};

TEST_CASE("threads that acquire at random always find their bytes, whatever fails") {
  Quota quota{unlimited};
  const Machine machine{.granularity = device_is_host ? 64_KiB : 0};
  WatchedRig<DefaultBackend> rig{{.quota = quota}, machine};
  ResidencyRig models{rig, quota, 9};
  models.add("a", 2);
  models.add("b", 3, {.priority = 1}, {.contents = Contents::frozen});
  models.add("c", 4, {.minimum_stay = Seconds{0.002}}, {.detect_changes = true, .verify = true});
  models.add("d", 5, {}, {.contents = Contents::frozen, .pack = true});
  models.add("e", 1, {.idle_timeout = Seconds{0.001}}, {.retain = true});
  models.add("f", 6);

  RandomRequests requests{models};
  std::vector<Stream<Faulty<DefaultBackend>>> streams;
  std::vector<std::future<void>> threads;
  streams.reserve(6);
  threads.reserve(6);
  for (unsigned i = 0; i < 6; ++i) {
    const NativeStream stream = streams.emplace_back(rig.gpu);
    threads.push_back(
        std::async(std::launch::async, [&, i, stream] { requests.serve(i, stream, 150); }));
  }
  // Not `unregister_host`: a GPU's driver would then refuse the next memory at the same address.
  constexpr std::array calls{
      Call::memory_info, Call::synchronize_device, Call::create, Call::reserve,
      Call::map,         Call::set_access,         Call::unmap,  Call::register_host,
      Call::copy,        Call::create_event,       Call::record, Call::synchronize_event};
  std::mt19937 random{1};
  for (std::future<void>& thread : threads) {
    while (thread.wait_for(std::chrono::milliseconds{1}) != std::future_status::ready) {
      const std::size_t injected = rig.faults.injected();
      rig.faults.fail_nth(calls[random() % calls.size()], 1 + random() % 20);
      while (rig.faults.injected() == injected &&
             thread.wait_for(std::chrono::milliseconds{1}) != std::future_status::ready) {
      }
    }
  }
  rig.faults.heal();
  for (std::future<void>& thread : threads) thread.get();
  models.residency.sleep("a");  // This waits for a prefetch that may have met a failure.
  rig.gpu.synchronize();

  CHECK(requests.failures != 0);
  CHECK(requests.checker.finished() == requests.checks);
  CHECK(requests.checker.mismatches() == 0);
  for (const std::string& name : models.residency.models()) {
    CHECK(models.residency.stats(name).wakes != 0);
    CHECK(models.residency.stats(name).leases == 0);
    CHECK(models.is_intact(name));
  }
}

}  // namespace
}  // namespace vmm::test
