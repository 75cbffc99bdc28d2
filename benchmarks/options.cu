// The options that move fewer bytes or hide the copy, beside the link and `dd`.

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "support/cycles.cuh"
#include "support/dd.hpp"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

class OptionsBenchmark {
 public:
  OptionsBenchmark(int argc, char** argv)
      : harness_(argc, argv,
                 {{"--directory", "/var/tmp"},
                  {"--disk-size", "8g"},
                  {"--disk-repeats", "3"},
                  {"--max-size", "64g"}}) {}

  void run() {
    harness_.run(hardware(),
                 {{"frozen", [&] { frozen(); }},
                  {"changes", [&] { changes(); }},
                  {"packing", [&] { packing(); }},
                  {"swap", [&] { swaps(); }},
                  {"streamed", [&] { streamed(); }},
                  {"large", [&] { large_swap(); }},
                  {"disk", [&] { disk(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  /// An arena with one model, which has been through a first cycle.
  struct Warm {
    Warm(const Device& device, vmm::TagOptions options, Data data = Data::random)
        : arena(device, {.kernels = vmm::gpu_kernels()}),
          model(arena, "weights", layer_sizes(size), data) {
      arena.configure("weights", std::move(options));
      arena.pause();
      arena.resume();
    }

    Arena arena;
    Model model;
  };

  Cycles run_cycles(Warm& warm, Timed timed, const std::function<void()>& before = [] {}) {
    return {link_, warm.arena, warm.model, timed, harness_.repeats(), before};
  }

  void frozen() {
    Warm warm{device_, {.contents = vmm::Contents::frozen}};
    const Cycles cycles = run_cycles(warm, Timed::both);
    harness_.row("frozen: later pause", cycles.pause, 0.06);
    print_phases(cycles.paused);
    harness_.row("frozen: resume", cycles.resume);
    print_phases(cycles.resumed);
  }

  void changes() {
    Warm warm{device_, {.detect_changes = true}};
    const Cycles none = run_cycles(warm, Timed::pause);
    harness_.row("nothing changed: later pause", none.pause, 0.10);
    print_phases(none.paused);
    const Cycles some = run_cycles(warm, Timed::pause, [&] { warm.model.change(size / 100); });
    harness_.row("1% changed, in 16 runs: later pause", some.pause, 0.15);
    print_phases(some.paused);
    warm.arena.configure("weights", {.detect_changes = true, .verify = true});
    harness_.row("resume with verify", run_cycles(warm, Timed::resume).resume);
  }

  void packing() {
    {
      Warm warm{device_, {.retain = true, .pack = true}, Data::bf16};
      const Cycles later = run_cycles(warm, Timed::both);
      const double target = static_cast<double>(later.paused.saved_bytes) / size + 0.05;
      harness_.row("packed bf16: later pause", later.pause, target);
      print_phases(later.paused);
      harness_.row("packed bf16: resume", later.resume, target);
      print_phases(later.resumed);
      harness_.row("packed bf16: resume, the instant that the pause ends",
                   immediate_resumes(link_, warm.arena, warm.model, harness_.repeats()), target);
      const Cycles first = run_cycles(warm, Timed::pause, [&] { warm.arena.drop_backups(); });
      harness_.row("packed bf16: first pause", first.pause, 1.15);
      print_phases(first.paused);
      harness_.row("packed bf16: host bytes",
                   Samples{static_cast<double>(warm.arena.stats().backup_bytes)}, {"x", size},
                   0.72);
      const vmm::RawAllocation ballast{device_, device_.memory_info().free - 128_MiB};
      const Cycles direct = run_cycles(warm, Timed::both);
      harness_.row("packed bf16, on a full device: later pause", direct.pause, target);
      print_phases(direct.paused);
      harness_.row("packed bf16, on a full device: resume", direct.resume, target);
    }
    Warm warm{device_, {.retain = true, .pack = true}};
    const Cycles later = run_cycles(warm, Timed::both);
    harness_.row("packing on, random bytes: later pause", later.pause, 1.12);
    harness_.row("packing on, random bytes: resume", later.resume, 1.12);
  }

  struct Swaps {
    Timings by_l;
    Timings by_l2{.unit = "L2"};
  };

  /// What leaves room for only one model.
  enum class Limit { none, quota, device };

  /// Swaps two models back and forth, after two swaps that get their backups. L2 is measured only
  /// where a swap copies both ways.
  Swaps swap_two(const vmm::TagOptions& options, Data data, std::size_t bytes, int repeats,
                 Limit limit = Limit::none) {
    const vmm::Quota quota{limit == Limit::quota ? bytes : vmm::unlimited};
    Arena arena{device_, {.quota = quota, .kernels = vmm::gpu_kernels()}};
    std::optional<vmm::RawAllocation<vmm::Cuda>> ballast;
    if (limit == Limit::device)
      ballast.emplace(device_, device_.memory_info().free - bytes - 256_MiB);
    const char* tags[] = {"a", "b"};
    for (const char* tag : tags) arena.configure(tag, options);
    const Model a{arena, "a", layer_sizes(bytes), data};
    arena.pause();
    const Model b{arena, "b", layer_sizes(bytes), data};
    arena.swap("b", "a");
    a.verify();
    Swaps timings;
    for (int i = 0; i < repeats; ++i) {
      const double seconds = seconds_of([&] { last_ = arena.swap(tags[i % 2], tags[1 - i % 2]); });
      stay_paused();
      if (options.contents != vmm::Contents::frozen) {
        timings.by_l2.add(seconds, link_.measure(Direction::both, bytes));
      }
      timings.by_l.add(seconds, link_.measure(Direction::to_device, bytes));
      (i % 2 == 0 ? b : a).verify();
    }
    return timings;
  }

  void swaps() {
    const int repeats = harness_.repeats();
    const Swaps plain = swap_two({.retain = true}, Data::random, size, repeats);
    harness_.row("swap, plain", plain.by_l2, 1.1);
    harness_.row("swap, plain, in L", plain.by_l);
    print_phases(last_);
    harness_.row("swap, plain, with room for one",
                 swap_two({.retain = true}, Data::random, size, repeats, Limit::quota).by_l2);
    print_phases(last_);
    harness_.row("swap, plain, on a full device",
                 swap_two({.retain = true}, Data::random, size, repeats, Limit::device).by_l2);
    print_phases(last_);
    const vmm::TagOptions frozen{.contents = vmm::Contents::frozen, .pack = true};
    harness_.row("swap, frozen and packed", swap_two(frozen, Data::bf16, size, repeats).by_l, 0.85);
    print_phases(last_);
    harness_.row("swap, frozen and packed, with room for one",
                 swap_two(frozen, Data::bf16, size, repeats, Limit::quota).by_l);
    print_phases(last_);
  }

  void large_swap() {
    if (48_GiB > max_size_) return;
    const Timings timings = swap_two({.retain = true}, Data::random, 48_GiB, 3).by_l2;
    harness_.row("swap of two 48 GiB models", timings.seconds, ms);
    harness_.row("swap of two 48 GiB models, in L2", timings);
    print_phases(last_);
  }

  /// The last layer is asked for first, so that the order must be heeded.
  void streamed() {
    Warm warm{device_, {.retain = true}};
    const auto& buffers = warm.model.buffers();
    const Arena::Order order{buffers[buffers.size() - 2].data(), buffers.back().data()};
    const vmm::Stream stream{device_};
    Timings first;
    Timings all;
    for (int i = 0; i < harness_.repeats(); ++i) {
      warm.arena.pause();
      stay_paused();
      std::optional<vmm::Transfer<vmm::Cuda>> transfer;
      const double copy = link_.measure(Direction::to_device, size);
      double until_first = 0;
      const double until_all = seconds_of([&] {
        until_first = seconds_of([&] {
          transfer = warm.arena.resume_async("weights", order);
          for (const void* data : order) transfer->block(stream, data);
          stream.synchronize();
        });
        transfer->wait();
      });
      first.add(until_first, copy);
      all.add(until_all, copy);
      warm.model.verify();
    }
    harness_.row("streamed resume: the first 256 MiB", first, 0.10);
    harness_.row("streamed resume: all", all);
  }

  void disk() {
    const std::size_t bytes = vmm::parse_size(harness_.option("--disk-size")) / 64_MiB * 64_MiB;
    if (bytes > max_size_) return;
    const std::string& directory = harness_.option("--directory");
    const std::string file = directory + "/vmm-dd-" + std::to_string(getpid());
    double most_held = 0;
    Arena arena{device_, {.on_progress = [&](std::size_t, std::size_t) {
                  most_held = std::max(most_held, process_bytes());
                }}};
    arena.configure("weights", {.storage = vmm::Storage::disk, .directory = directory});
    const Model model{arena, "weights", layer_sizes(bytes)};
    const double before = process_bytes();
    Samples times[4];
    for (int i = 0; i < std::stoi(harness_.option("--disk-repeats")); ++i) {
      times[0].time([&] {
        run_dd({"if=/dev/zero", "of=" + file, "oflag=direct",
                "count=" + std::to_string(bytes / 64_MiB)});
      });
      times[1].time([&] { run_dd({"if=" + file, "of=/dev/null", "iflag=direct"}); });
      std::remove(file.c_str());
      times[2].time([&] { arena.pause(); });
      times[3].time([&] { arena.resume(); });
      model.verify();
      arena.drop_backups();
    }
    harness_.reference_row("dd: write " + vmm::format_size(bytes), times[0], ms);
    harness_.reference_row("dd: read", times[1], ms);
    harness_.row("disk: pause, by dd's time", times[2], {"x", times[0].median()}, 1 / 0.85);
    harness_.row("disk: resume, by dd's time", times[3], {"x", times[1].median()}, 1 / 0.85);
    harness_.row("disk: host memory", Samples{most_held - before}, mib, 512);
  }

  Harness harness_;
  std::size_t max_size_ = max_size_of(harness_, size);
  Device device_{0};
  Link link_{device_, size};
  vmm::Report last_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::OptionsBenchmark>(argc, argv); }
