// The options that move fewer bytes or hide the copy, beside the link and `dd`.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "support/cycles.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

void run_dd(std::vector<std::string> words) {
  words.insert(words.begin(), {"dd", "bs=64M", "status=none"});
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](auto& w) { return w.data(); });
  pid_t child = 0;
  int status = 0;
  if (posix_spawnp(&child, "dd", nullptr, nullptr, arguments.data(), environ) != 0 ||
      waitpid(child, &status, 0) != child || status != 0) {
    throw std::runtime_error("dd failed");
  }
}

class OptionsBenchmark {
 public:
  OptionsBenchmark(int argc, char** argv)
      : harness_(argc, argv,
                 {{"--directory", "/var/tmp"}, {"--disk-size", "8g"}, {"--disk-repeats", "3"}}) {}

  void run() {
    harness_.run(hardware(), {{"frozen", [&] { frozen(); }},
                              {"changes", [&] { changes(); }},
                              {"packing", [&] { packing(); }},
                              {"swap", [&] { swaps(); }},
                              {"streamed", [&] { streamed(); }},
                              {"large", [&] { large_swap(); }},
                              {"disk", [&] { disk(); }}});
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  const Link& link() {
    if (!link_) link_.emplace(harness_, device_, size);
    return *link_;
  }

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

  void frozen() {
    const Link& l = link();
    Warm warm{device_, {.contents = vmm::Contents::frozen}};
    const Cycles cycles{warm.arena, warm.model, harness_.repeats()};
    harness_.row("frozen: later pause", cycles.pause, l.out, 0.06);
    print_phases(cycles.paused);
    harness_.row("frozen: resume", cycles.resume, l.in);
    print_phases(cycles.resumed);
  }

  void changes() {
    const Link& l = link();
    Warm warm{device_, {.detect_changes = true}};
    const Cycles none{warm.arena, warm.model, harness_.repeats()};
    harness_.row("nothing changed: later pause", none.pause, l.out, 0.10);
    print_phases(none.paused);
    const Cycles some{warm.arena, warm.model, harness_.repeats(),
                      [&] { warm.model.change(size / 100); }};
    harness_.row("1% changed, in 16 runs: later pause", some.pause, l.out, 0.15);
    print_phases(some.paused);
    warm.arena.configure("weights", {.detect_changes = true, .verify = true});
    harness_.row("resume with verify", Cycles{warm.arena, warm.model, harness_.repeats()}.resume,
                 l.in);
  }

  void packing() {
    const Link& l = link();
    {
      Warm warm{device_, {.retain = true, .pack = true}, Data::bf16};
      const Cycles later{warm.arena, warm.model, harness_.repeats()};
      harness_.row("packed bf16: later pause", later.pause, l.out, 0.78);
      print_phases(later.paused);
      harness_.row("packed bf16: resume", later.resume, l.in, 0.78);
      print_phases(later.resumed);
      const Cycles first{warm.arena, warm.model, harness_.repeats(),
                         [&] { warm.arena.drop_backups(); }};
      harness_.row("packed bf16: first pause", first.pause, l.out, 2.0);
      print_phases(first.paused);
      harness_.row("packed bf16: host bytes",
                   Samples{static_cast<double>(warm.arena.stats().backup_bytes)}, {"x", size},
                   0.72);
    }
    Warm warm{device_, {.retain = true, .pack = true}};
    const Cycles later{warm.arena, warm.model, harness_.repeats()};
    harness_.row("packing on, random bytes: later pause", later.pause, l.out, 1.12);
    harness_.row("packing on, random bytes: resume", later.resume, l.in, 1.12);
  }

  /// Swaps two models back and forth, after two swaps that get their backups.
  Samples swap_two(const vmm::TagOptions& options, Data data, std::size_t bytes, int repeats,
                   std::size_t limit = vmm::unlimited) {
    Arena arena{device_, {.quota = vmm::Quota{limit}, .kernels = vmm::gpu_kernels()}};
    const char* tags[] = {"a", "b"};
    for (const char* tag : tags) arena.configure(tag, options);
    const Model a{arena, "a", layer_sizes(bytes), data};
    arena.pause();
    const Model b{arena, "b", layer_sizes(bytes), data};
    arena.swap("b", "a");
    a.verify();
    Samples samples;
    for (int i = 0; i < repeats; ++i) {
      samples.time([&] { last_ = arena.swap(tags[i % 2], tags[1 - i % 2]); });
      (i % 2 == 0 ? b : a).verify();
    }
    return samples;
  }

  void swaps() {
    const Link& l = link();
    const int repeats = harness_.repeats();
    const Samples plain = swap_two({.retain = true}, Data::random, size, repeats);
    harness_.row("swap, plain", plain, l.both, 1.1);
    harness_.row("swap, plain, in L", plain, l.in);
    print_phases(last_);
    harness_.row("swap, plain, with room for one",
                 swap_two({.retain = true}, Data::random, size, repeats, size), l.both);
    print_phases(last_);
    const vmm::TagOptions frozen{.contents = vmm::Contents::frozen, .pack = true};
    harness_.row("swap, frozen and packed", swap_two(frozen, Data::bf16, size, repeats), l.in,
                 0.85);
    print_phases(last_);
    harness_.row("swap, frozen and packed, with room for one",
                 swap_two(frozen, Data::bf16, size, repeats, size), l.in);
    print_phases(last_);
  }

  void large_swap() {
    const Unit both = link().scaled(link().both, 48_GiB);
    const Samples samples = swap_two({.retain = true}, Data::random, 48_GiB, 3);
    harness_.row("swap of two 48 GiB models", samples, ms);
    harness_.row("swap of two 48 GiB models, in L2", samples, both);
    print_phases(last_);
  }

  /// The last layer is asked for first, so that the order must be heeded.
  void streamed() {
    const Link& l = link();
    Warm warm{device_, {.retain = true}};
    const auto& buffers = warm.model.buffers();
    const Arena::Order order{buffers[buffers.size() - 2].data(), buffers.back().data()};
    const vmm::Stream stream{device_};
    Samples first;
    Samples all;
    for (int i = 0; i < harness_.repeats(); ++i) {
      warm.arena.pause();
      stay_paused();
      std::optional<vmm::Transfer<vmm::Cuda>> transfer;
      all.time([&] {
        first.time([&] {
          transfer = warm.arena.resume_async("weights", order);
          for (const void* data : order) transfer->block(stream, data);
          stream.synchronize();
        });
        transfer->wait();
      });
      warm.model.verify();
    }
    harness_.row("streamed resume: the first 256 MiB", first, l.in, 0.10);
    harness_.row("streamed resume: all", all, l.in);
  }

  void disk() {
    const std::size_t bytes = vmm::parse_size(harness_.option("--disk-size")) / 64_MiB * 64_MiB;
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
    harness_.row("dd: write " + vmm::format_size(bytes), times[0], ms);
    harness_.row("dd: read", times[1], ms);
    harness_.row("disk: pause, by dd's time", times[2], {"x", times[0].median()}, 1 / 0.85);
    harness_.row("disk: resume, by dd's time", times[3], {"x", times[1].median()}, 1 / 0.85);
    harness_.row("disk: host memory", Samples{most_held - before}, mib, 512);
  }

  Harness harness_;
  Device device_{0};
  std::optional<Link> link_;
  vmm::Report last_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::OptionsBenchmark>(argc, argv); }
