// Pause and resume with plain copies, beside the link and the plain method.

#include <cstddef>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "support/cycles.cuh"

namespace bench {
namespace {

class PauseBenchmark {
 public:
  PauseBenchmark(int argc, char** argv) : harness_(argc, argv, {}) {}

  void run() {
    harness_.run(hardware(), {{"first", [&] { first(); }},
                              {"later", [&] { later(); }},
                              {"discard", [&] { discard(); }},
                              {"small", [&] { small(); }},
                              {"variants", [&] { variants(); }},
                              {"sizes", [&] { sizes(); }},
                              {"baseline", [&] { baseline(); }}});
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  const Link& link() {
    if (!link_) link_.emplace(harness_, device_, size);
    return *link_;
  }

  /// Each pause is a new arena's first.
  void first() {
    const Link& l = link();
    Samples pause;
    Samples held;
    Samples resume;
    Samples returned;
    vmm::Report reports[2];
    for (int i = 0; i < harness_.repeats(); ++i) {
      Arena arena{device_};
      const Model model{arena, "weights", layer_sizes(size)};
      const double before = process_bytes();
      pause.time([&] { reports[0] = arena.pause(); });
      held.add(process_bytes() - before);
      stay_paused();
      resume.time([&] { reports[1] = arena.resume(); });
      returned.time([&] {
        while (arena.host_bytes() != 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
      });
      if (process_bytes() - before > 0.02 * size) throw std::runtime_error("host memory was kept");
      model.verify();
    }
    harness_.row("first pause, nothing prepared", pause, l.out, 2.5);
    print_phases(reports[0]);
    harness_.row("host memory while paused, by the bytes kept", held, {"x", size}, 1.02);
    harness_.row("resume, backup returned", resume, l.in, 1.15);
    print_phases(reports[1]);
    harness_.row("host memory back after", returned, ms, 1000);
  }

  void later() {
    const Link& l = link();
    Arena arena{device_};
    const Model model{arena, "weights", layer_sizes(size)};
    const Cycles prepared{arena, model, harness_.repeats(), [&] {
                            arena.drop_backups();
                            arena.prepare();
                          }};
    harness_.row("pause after prepare", prepared.pause, l.out, 1.08);
    arena.configure("weights", {.retain = true});
    arena.prepare();
    const Cycles retained{arena, model, harness_.repeats()};
    harness_.row("pause, backup retained", retained.pause, l.out, 1.08);
    print_phases(retained.paused);
    harness_.row("resume, backup retained", retained.resume, l.in, 1.08);
    print_phases(retained.resumed);
    Samples at_once;
    for (int i = 0; i < harness_.repeats(); ++i) {
      arena.pause();
      at_once.time([&] { arena.resume(); });
      model.verify();
    }
    harness_.row("the same, the instant that the pause ends", at_once, l.in);
  }

  void discard() {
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
      return Result{Cycles{arena, model, harness_.repeats(), [&] { arena.drop_backups(); }}.pause,
                    Cycles{arena, model, harness_.repeats()}.pause, arena.stats().resident_bytes};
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
    const Unit out = link().scaled(link().out, bytes);
    const Unit in = link().scaled(link().in, bytes);
    Arena arena{device_, options};
    arena.configure("weights", {.retain = true});
    const Model model{arena, "weights", layer_sizes(bytes)};
    const Cycles cold{arena, model, repeats, [&] { arena.drop_backups(); }};
    const Cycles warm{arena, model, repeats};
    harness_.row(name + ": first pause", cold.pause, out);
    harness_.row(name + ": later pause", warm.pause, out);
    harness_.row(name + ": resume", warm.resume, in);
  }

  void variants() {
    both_cycles("2 threads", {.threads = 2}, size, harness_.repeats());
    both_cycles("no huge pages", {.huge_pages = false}, size, harness_.repeats());
  }

  void sizes() {
    for (const std::size_t bytes : {1_GiB, 4_GiB, 16_GiB, 64_GiB}) {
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
    Samples pause;
    Samples resume;
    for (int repeat = 0; repeat < few(); ++repeat) {
      pause.time([&] {
        for (std::size_t i = 0; i < runs.size(); ++i) {
          check(cudaMallocHost(&backups[i], runs[i].size()));
          check(cudaMemcpy(backups[i], runs[i].data(), runs[i].size(), cudaMemcpyDefault));
          regions[i].decommit();
        }
      });
      resume.time([&] {
        for (std::size_t i = 0; i < runs.size(); ++i) {
          regions[i].commit();
          check(cudaMemcpy(runs[i].data(), backups[i], runs[i].size(), cudaMemcpyDefault));
          check(cudaFreeHost(backups[i]));
        }
      });
      visit(runs, Data::random, Step::compare);
    }
    harness_.row("plain method: pause", pause, link().out);
    harness_.row("plain method: resume", resume, link().in);
  }

  Harness harness_;
  Device device_{0};
  std::optional<Link> link_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::PauseBenchmark>(argc, argv); }
