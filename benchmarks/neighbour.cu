// How long another model's decode steps stall during a pause and a resume.

#include <cstddef>
#include <string>

#include "support/cycles.cuh"
#include "support/model_file.cuh"
#include "support/neighbour.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

class NeighbourBenchmark {
 public:
  NeighbourBenchmark(int argc, char** argv) : harness_(argc, argv, {{"--directory", "/var/tmp"}}) {}

  void run() {
    harness_.run(hardware(),
                 {{"retained", [&] { in_host_memory("backup retained", {.retain = true}); }},
                  {"returned", [&] { in_host_memory("backup returned", {}); }},
                  {"packed", [&] { in_host_memory("packed", {.retain = true, .pack = true}); }},
                  {"file", [&] { in_file(); }},
                  {"launches", [&] { launches_after_resume(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  void in_host_memory(const std::string& name, const vmm::TagOptions& options) {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    arena.configure("weights", options);
    const Model model{arena, "weights", layer_sizes(size), Data::bf16};
    arena.pause();
    arena.resume();
    measure(name, arena, model, [&] {
      if (!options.retain) arena.drop_backups();
    });
  }

  void in_file() {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    const Model model{arena, "weights", layer_sizes(size)};
    const ModelFile file{device_, model, harness_.option("--directory")};
    arena.load_all(file.ranges());
    measure("file", arena, model, [] {});
  }

  /// The first requests after a wake, of an engine that launches many small kernels, run while the
  /// backup is being unpinned. They take long enough that the rest before that hardly counts. Under
  /// a cap on host memory, unpinning goes at full speed.
  void launches_after_resume() {
    harness_.row("launches just after a resume, by later ones", launch_times({}), {"x", 1}, 1.1);
    harness_.row("the same, under a cap", launch_times({.max_host_bytes = 2 * size}), {"x", 1});
  }

  Samples launch_times(const vmm::ArenaOptions& options) {
    const auto request_seconds = [] {
      return seconds_of([] {
        for (int step = 0; step < 500; ++step) {
          for (int i = 0; i < 500; ++i) spin<<<1, 1>>>(0);
          check(cudaDeviceSynchronize());
        }
      });
    };
    Arena arena{device_, options};
    const Model model{arena, "weights", layer_sizes(size)};
    Samples relative;
    for (int i = 0; i < harness_.repeats(); ++i) {
      arena.pause();
      arena.resume();
      const double first = request_seconds();
      arena.drop_backups();
      relative.add(first / request_seconds());
      model.verify();
    }
    return relative;
  }

  /// `settle` waits for what a resume has left to the background, whose stalls count too.
  template <class Settle>
  void measure(const std::string& name, Arena& arena, const Model& model, const Settle& settle) {
    settle();
    Timings pauses;
    Timings resumes;
    Samples pause_stalls;
    Samples resume_stalls;
    for (int i = 0; i < harness_.repeats(); ++i) {
      double seconds = 0;
      pause_stalls.add(
          neighbour_.longest_stall_during([&] { seconds = arena.pause().total_seconds; }));
      stay_paused();
      pauses.add(seconds, link_.measure(Direction::to_host, size));
      const double copy = link_.measure(Direction::to_device, size);
      resume_stalls.add(neighbour_.longest_stall_during([&] {
        seconds = arena.resume().total_seconds;
        settle();
      }));
      resumes.add(seconds, copy);
      model.verify();
    }
    harness_.row(name + ": pause", pauses);
    harness_.row(name + ": longest stall in the pause", pause_stalls, ms, 3);
    harness_.row(name + ": resume", resumes);
    harness_.row(name + ": longest stall in the resume", resume_stalls, ms, 3);
  }

  Harness harness_;
  Device device_{0};
  Link link_{device_, size};
  Neighbour neighbour_{device_};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::NeighbourBenchmark>(argc, argv); }
