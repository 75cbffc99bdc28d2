// Pause and resume with plain copies, beside the link and the plain method.

#include <cstddef>
#include <string>
#include <thread>
#include <vector>

#include "support/cycles.cuh"

namespace bench {
namespace {

class PauseBenchmark {
 public:
  PauseBenchmark(int argc, char** argv) : harness_(argc, argv, {{"--max-size", "64g"}}) {}

  void run() {
    harness_.run(hardware(),
                 {{"first", [&] { first(); }},
                  {"llama", [&] { llama(); }},
                  {"later", [&] { later(); }},
                  {"discard", [&] { discard(); }},
                  {"small", [&] { small(); }},
                  {"variants", [&] { variants(); }},
                  {"sizes", [&] { sizes(); }},
                  {"baseline", [&] { baseline(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  /// Each pause is a new arena's first.
  void first() {
    Timings pause;
    Samples held;
    Timings resume;
    Samples returned;
    vmm::Report reports[2];
    for (int i = 0; i < harness_.repeats(); ++i) {
      Arena arena{device_};
      const Model model{arena, "weights", layer_sizes(size)};
      const double before = process_bytes();
      const double pausing = seconds_of([&] { reports[0] = arena.pause(); });
      held.add(process_bytes() - before);
      stay_paused();
      pause.add(pausing, link_.measure(Direction::to_host, size));
      const double copy = link_.measure(Direction::to_device, size);
      resume.add(seconds_of([&] { reports[1] = arena.resume(); }), copy);
      returned.time([&] {
        while (arena.host_bytes() != 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
      });
      if (process_bytes() - before > 0.02 * size) throw std::runtime_error("host memory was kept");
      model.verify();
    }
    harness_.row("first pause, nothing prepared", pause, 1.4);
    print_phases(reports[0]);
    harness_.row("host memory while paused, by the bytes kept", held, {"x", size}, 1.02);
    harness_.row("resume, backup returned", resume, 1.15);
    print_phases(reports[1]);
    harness_.row("host memory back after", returned, ms, 1000);
  }

  void llama() {
    Arena arena{device_};
    const Model model{arena, "weights", llama_sizes(size)};
    const Cycles first{
        link_, arena, model, Timed::pause, harness_.repeats(), [&] { arena.drop_backups(); }};
    harness_.row("first pause, Llama-shaped buffers", first.pause, 1.4);
    print_phases(first.paused);
  }

  void later() {
    Arena arena{device_};
    const Model model{arena, "weights", layer_sizes(size)};
    const Cycles prepared{link_, arena, model, Timed::pause, harness_.repeats(), [&] {
                            arena.drop_backups();
                            arena.prepare();
                          }};
    harness_.row("pause after prepare", prepared.pause, 1.08);
    arena.configure("weights", {.retain = true});
    arena.prepare();
    const Cycles retained{link_, arena, model, Timed::both, harness_.repeats()};
    harness_.row("pause, backup retained", retained.pause, 1.08);
    print_phases(retained.paused);
    harness_.row("resume, backup retained", retained.resume, 1.08);
    print_phases(retained.resumed);
    harness_.row("the same, the instant that the pause ends",
                 immediate_resumes(link_, arena, model, harness_.repeats()));
  }

  void discard() {
    if (40_GiB > max_size_) return;
    Arena arena{device_};
    arena.configure("kv", {.contents = vmm::Contents::discard});
    const Model model{arena, "kv", std::vector<std::size_t>(32, 40_GiB / 32)};
    Samples samples;
    vmm::Report reports[2];
    for (int i = 0; i < harness_.repeats(); ++i) {
      samples.time([&] {
        reports[0] = arena.pause();
        reports[1] = arena.resume();
      });
      for (const vmm::Buffer& layer : model.buffers()) {
        device_.fill(layer.data(), std::byte{1}, layer.size());
      }
    }
    harness_.row("pause + resume of 40 GiB, discarded", samples, ms, 100);
    for (const vmm::Report& report : reports) print_phases(report);
  }

  void small() {
    constexpr std::size_t count = 100'000;
    constexpr std::size_t live = count * 4_KiB;
    struct Result {
      Samples first;
      Samples later;
      std::size_t resident;
    };
    const auto measure = [&](const std::vector<std::size_t>& buffers) {
      Arena arena{device_};
      arena.configure("many", {.retain = true});
      const Model model{arena, "many", buffers};
      const Cycles cold{
          link_, arena, model, Timed::pause, harness_.repeats(), [&] { arena.drop_backups(); }};
      const Cycles warm{link_, arena, model, Timed::pause, harness_.repeats()};
      return Result{cold.pause.seconds, warm.pause.seconds, arena.stats().resident_bytes};
    };
    const Result one = measure({live});
    const Result many = measure(std::vector<std::size_t>(count, 4_KiB));
    harness_.row("100,000 of 4 KiB: resident", Samples{static_cast<double>(many.resident)}, mib,
                 (1.1 * live + 64_MiB) / mib.size);
    harness_.row("one buffer of that size: first pause", one.first, ms);
    harness_.row("one buffer of that size: later pause", one.later, ms);
    harness_.row("100,000 of 4 KiB: first pause", many.first, {"x", one.first.median()}, 2);
    harness_.row("100,000 of 4 KiB: later pause", many.later, {"x", one.later.median()}, 2);
  }

  /// First cycles, and then later ones with the backup retained.
  void both_cycles(const std::string& name, const vmm::ArenaOptions& options, std::size_t bytes,
                   int repeats) {
    Arena arena{device_, options};
    arena.configure("weights", {.retain = true});
    const Model model{arena, "weights", layer_sizes(bytes)};
    const Cycles cold{link_, arena, model, Timed::pause, repeats, [&] { arena.drop_backups(); }};
    const Cycles warm{link_, arena, model, Timed::both, repeats};
    harness_.row(name + ": first pause", cold.pause);
    harness_.row(name + ": later pause", warm.pause);
    harness_.row(name + ": resume", warm.resume);
  }

  void variants() {
    both_cycles("2 threads", {.threads = 2}, size, harness_.repeats());
    both_cycles("no huge pages", {.huge_pages = false}, size, harness_.repeats());
  }

  void sizes() {
    for (const std::size_t bytes : {1_GiB, 4_GiB, 16_GiB, 64_GiB}) {
      if (bytes > max_size_) break;
      both_cycles(vmm::format_size(bytes), {}, bytes, bytes > size ? few() : harness_.repeats());
    }
  }

  /// For what takes seconds each time.
  [[nodiscard]] int few() const { return std::min(harness_.repeats(), 3); }

  /// `cudaMallocHost`, a blocking copy and an unmap, one buffer at a time.
  void baseline() {
    std::vector<vmm::Region<vmm::Cuda>> regions;
    std::vector<Bytes> runs;
    for (const std::size_t bytes : layer_sizes(size)) {
      regions.emplace_back(device_, bytes).commit();
      runs.emplace_back(static_cast<std::byte*>(regions.back().data()), bytes);
    }
    visit(runs, Data::random, Step::write);
    std::vector<void*> backups(runs.size());
    Timings pause;
    Timings resume;
    for (int repeat = 0; repeat < few(); ++repeat) {
      const double pausing = seconds_of([&] {
        for (std::size_t i = 0; i < runs.size(); ++i) {
          check(cudaMallocHost(&backups[i], runs[i].size()));
          check(cudaMemcpy(backups[i], runs[i].data(), runs[i].size(), cudaMemcpyDefault));
          regions[i].decommit();
        }
      });
      stay_paused();
      pause.add(pausing, link_.measure(Direction::to_host, size));
      const double copy = link_.measure(Direction::to_device, size);
      const double resuming = seconds_of([&] {
        for (std::size_t i = 0; i < runs.size(); ++i) {
          regions[i].commit();
          check(cudaMemcpy(runs[i].data(), backups[i], runs[i].size(), cudaMemcpyDefault));
          check(cudaFreeHost(backups[i]));
        }
      });
      resume.add(resuming, copy);
      visit(runs, Data::random, Step::compare);
    }
    harness_.reference_row("plain method: pause", pause.ratios, {pause.unit, 1});
    harness_.reference_row("plain method: resume", resume.ratios, {resume.unit, 1});
  }

  Harness harness_;
  std::size_t max_size_ = max_size_of(harness_, size);
  Device device_{0};
  Link link_{device_, size};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::PauseBenchmark>(argc, argv); }
