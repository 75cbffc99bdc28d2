// More models than fit: a residency, beside evicting whole models by LRU.

#include <algorithm>
#include <cstddef>
#include <list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "support/link.cuh"
#include "support/reading.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

constexpr vmm::Contents frozen = vmm::Contents::frozen;

class ResidencyBenchmark {
 public:
  ResidencyBenchmark(int argc, char** argv) : harness_(argc, argv, {{"--requests", "200"}}) {}

  void run() {
    harness_.run(
        hardware(),
        {{"hit", [&] { hit(); }}, {"switch", [&] { switch_two(); }}, {"trace", [&] { trace(); }}});
  }

 private:
  static constexpr std::size_t gibibytes[] = {2, 2, 3, 4, 4, 6, 6, 8, 8, 10, 12, 16};
  static constexpr std::size_t model_count = std::size(gibibytes);

  static std::string name_of(std::size_t model) { return "model " + std::to_string(model); }

  void hit() {
    Arena arena{device_};
    vmm::Residency residency{arena};
    for (std::size_t i = 0; i < model_count; ++i)
      residency.add(name_of(i), {name_of(i), name_of(i) + "/kv"});
    constexpr int pairs = 1'000'000;
    Samples samples;
    for (int i = 0; i < harness_.repeats(); ++i) {
      const auto acquire_and_end = [&] {
        for (int pair = 0; pair < pairs; ++pair) residency.acquire("model 7").end();
      };
      samples.add(seconds_of(acquire_and_end) / pairs);
    }
    harness_.row("acquire and end, of a model that is awake", samples, us, 1);
  }

  static Model add_model(Arena& arena, vmm::Residency<vmm::Cuda>& residency, std::size_t index,
                         std::size_t size) {
    arena.configure(name_of(index), {.contents = frozen, .pack = true});
    residency.add(name_of(index), name_of(index));
    const vmm::Lease lease = residency.acquire(name_of(index));
    return {arena, name_of(index), layer_sizes(size), Data::bf16};
  }

  /// The room is that of an H100 with 80 GB but a little, and is bounded in each of three ways.
  void switch_two() {
    constexpr std::size_t size = 48_GiB;
    constexpr std::size_t spare = 256_MiB;
    Link link{device_, 256_MiB};
    const vmm::RawAllocation ballast{device_,
                                     std::max(device_.memory_info().free, 78_GiB + 2_MiB) - 78_GiB};
    vmm::Quota quota{device_.memory_info().free - spare};
    Arena arena{device_, {.quota = quota, .kernels = vmm::gpu_kernels()}};
    vmm::Residency residency{arena};
    const Model models[] = {add_model(arena, residency, 0, size),
                            add_model(arena, residency, 1, size)};
    std::size_t next = 1;
    const auto measure = [&](int switches) {
      Timings timings;
      for (int i = 0; i < switches; ++i) {
        next = 1 - next;
        vmm::Lease<vmm::Cuda> lease;
        const double seconds = seconds_of([&] { lease = residency.acquire(name_of(next)); });
        models[next].verify();
        timings.add(seconds, 6 * link.measure(Direction::to_device, size / 6));
      }
      return timings;
    };
    measure(2);  // These save what goes.
    const Timings under_quota = measure(harness_.repeats());
    harness_.row("switch of two frozen, packed 48 GiB models", under_quota.seconds, ms);
    harness_.row("device memory given back for it",
                 Samples{static_cast<double>(arena.stats().paused_bytes)}, mib);
    harness_.row("the switch under a quota, in L of one model", under_quota, 0.30);
    quota.set_limit(vmm::unlimited);
    arena.set_margin(spare);
    harness_.row("the switch with a margin instead", measure(harness_.repeats()), 0.30);
    arena.set_margin(0);
    harness_.row("the switch with neither", measure(harness_.repeats()), 0.30);
  }

  /// The model of rank r is asked for in proportion to 1 / r. Ranks do not depend on sizes.
  [[nodiscard]] std::vector<std::size_t> make_requests() const {
    std::mt19937 random{1};
    std::vector<std::size_t> ranks(model_count);
    std::iota(ranks.begin(), ranks.end(), 1);
    std::ranges::shuffle(ranks, random);
    std::vector<double> weights;
    weights.reserve(model_count);
    for (const std::size_t rank : ranks) weights.push_back(1 / static_cast<double>(rank));
    std::discrete_distribution<std::size_t> choose{weights.begin(), weights.end()};
    std::vector<std::size_t> requests(std::stoul(harness_.option("--requests")));
    std::ranges::generate(requests, [&] { return choose(random); });
    return requests;
  }

  [[nodiscard]] vmm::ArenaOptions room_for_half() const {
    const std::size_t total =
        std::accumulate(std::begin(gibibytes), std::end(gibibytes), std::size_t{0});
    return {.quota = vmm::Quota{total * 1_GiB / 2}, .kernels = vmm::gpu_kernels()};
  }

  void first_token(const Model& model, const vmm::Lease<vmm::Cuda>& lease) const {
    for (const vmm::Buffer& buffer : model.buffers()) {
      if (lease) lease.block(stream_, buffer);
      read_once(buffer.data(), buffer.size(), stream_);
    }
    stream_.synchronize();
  }

  struct Served {
    Samples times;
    Samples times_if_awake;                 ///< Of the requests that loaded nothing.
    std::vector<std::size_t> loaded_bytes;  ///< By each of the others, as stored.
  };

  /// The requests' times, with only a plain copy of the loaded bytes in place of each wake.
  [[nodiscard]] Samples bare_times_of(const Served& served) const {
    Link link{device_, 256_MiB};
    Samples times = served.times_if_awake;
    for (const std::size_t bytes : served.loaded_bytes)
      times.add(link.measure(Direction::to_device, bytes));
    return times;
  }

  // These two start with every model paused, and its backup memory ready.

  Served serve_with_residency(const std::vector<std::size_t>& requests) const {
    Arena arena{device_, room_for_half()};
    vmm::Residency residency{arena};
    std::vector<Model> models;
    for (std::size_t i = 0; i < model_count; ++i) {
      models.push_back(add_model(arena, residency, i, gibibytes[i] * 1_GiB));
      residency.sleep(name_of(i));
    }
    Served served;
    for (const std::size_t i : requests) {
      const vmm::Stats stats = arena.stats(name_of(i));
      const std::size_t to_load =
          stats.backup_bytes * (stats.paused_bytes / 1_MiB) / (models[i].size() / 1_MiB);
      vmm::Lease<vmm::Cuda> lease;
      const double seconds = seconds_of([&] {
        lease = residency.acquire_streamed(name_of(i));
        first_token(models[i], lease);
      });
      lease.wait();
      models[i].verify();
      served.times.add(seconds);
      if (to_load == 0) {
        served.times_if_awake.add(seconds);
      } else {
        served.loaded_bytes.push_back(to_load);
      }
    }
    return served;
  }

  Samples serve_by_lru(Arena& arena, const std::vector<Model>& models, const vmm::Quota& room,
                       const std::vector<std::size_t>& requests) const {
    std::list<std::size_t> awake;
    Samples times;
    for (const std::size_t i : requests) {
      times.time([&] {
        if (awake.remove(i) == 0) {
          for (; room.available() < models[i].size(); awake.pop_back())
            arena.pause(name_of(awake.back()));
          arena.resume(name_of(i));
        }
        awake.push_front(i);
        first_token(models[i], {});
      });
      models[i].verify();
    }
    return times;
  }

  void report(const std::string& server, const Samples& times) {
    harness_.reference_row(server + ": mean", Samples{times.mean()}, ms);
    harness_.reference_row(server + ": p50", Samples{times.median()}, ms);
    harness_.reference_row(server + ": p99", Samples{times.percentile(99)}, ms);
  }

  void trace() {
    const std::vector<std::size_t> requests = make_requests();
    const Served served = serve_with_residency(requests);
    const Samples& ours = served.times;
    const Samples bare = bare_times_of(served);
    report("residency", ours);
    report("plain copies of what it loads", bare);

    const vmm::ArenaOptions options = room_for_half();
    Arena arena{device_, options};
    std::vector<Model> models;
    for (std::size_t i = 0; i < model_count; ++i) {
      arena.configure(name_of(i), {.retain = true});
      models.emplace_back(arena, name_of(i), layer_sizes(gibibytes[i] * 1_GiB), Data::bf16);
      arena.pause(name_of(i));
    }
    const Samples both_ways = serve_by_lru(arena, models, options.quota, requests);
    report("LRU, copying out and in", both_ways);
    arena.pause();
    for (std::size_t i = 0; i < model_count; ++i) arena.freeze(name_of(i));
    const Samples inwards = serve_by_lru(arena, models, options.quota, requests);
    report("LRU, copying in only", inwards);
    harness_.row("mean, by LRU's that copies out and in", Samples{ours.mean()},
                 {"x", both_ways.mean()}, 1.0 / 3);
    harness_.reference_row("the same for the plain copies", Samples{bare.mean()},
                           {"x", both_ways.mean()});
    harness_.row("mean, by LRU's that copies in only", Samples{ours.mean()}, {"x", inwards.mean()});
  }

  Harness harness_;
  Device device_;
  vmm::Stream<vmm::Cuda> stream_{device_};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::ResidencyBenchmark>(argc, argv); }
