// Files as backups, releases and saving ahead, beside the link.

#include <cstddef>
#include <string>

#include "support/cycles.cuh"
#include "support/dd.hpp"
#include "support/model_file.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

class FewerBytesBenchmark {
 public:
  FewerBytesBenchmark(int argc, char** argv)
      : harness_(argc, argv,
                 {{"--directory", "/var/tmp"}, {"--disk-size", "8g"}, {"--disk-repeats", "3"}}) {}

  void run() {
    harness_.run(hardware(),
                 {{"file", [&] { file(); }},
                  {"cold", [&] { cold(); }},
                  {"release", [&] { release(); }},
                  {"ahead", [&] { ahead(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  void clear(const Model& model) const {
    for (const vmm::Buffer& buffer : model.buffers()) {
      device_.fill(buffer.data(), std::byte{0}, buffer.size());
    }
  }

  void file() {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    const Model model{arena, "weights", layer_sizes(size)};
    const ModelFile file{device_, model, harness_.option("--directory")};
    const double held_before = process_bytes();
    Timings loads;
    for (int i = 0; i < harness_.repeats(); ++i) {
      clear(model);
      const double copy = link_.measure(Direction::to_device, size);
      loads.add(seconds_of([&] { arena.load_all(file.ranges()); }), copy);
      model.verify();
    }
    harness_.row("file in the page cache: load", loads, 1.25);

    const Cycles writable{link_, arena, model, Timed::both, harness_.repeats()};
    harness_.row("file in the page cache: resume", writable.resume, 1.25);
    print_phases(writable.resumed);
    harness_.row("file: pause of a writable tag", writable.pause, 0.05);
    print_phases(writable.paused);
    arena.freeze("weights");
    const Cycles frozen{link_, arena, model, Timed::pause, harness_.repeats()};
    harness_.row("file: pause of a frozen tag", frozen.pause, 0.05);
    arena.pause();
    harness_.row("file: host memory while paused", Samples{process_bytes() - held_before}, mib,
                 128);
  }

  void cold() {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    const Model model{arena, "weights",
                      layer_sizes(vmm::parse_size(harness_.option("--disk-size")))};
    const ModelFile file{device_, model, harness_.option("--directory")};
    const auto time_cold = [&](const auto& work) {
      file.drop_from_page_cache();
      return seconds_of(work);
    };
    Timings loads{"x"};
    Timings resumes{"x"};
    for (int i = 0; i < std::stoi(harness_.option("--disk-repeats")); ++i) {
      const double dd =
          time_cold([&] { run_dd({"if=" + file.path(), "of=/dev/null", "iflag=direct"}); });
      clear(model);
      loads.add(time_cold([&] { arena.load_all(file.ranges()); }), dd);
      model.verify();
      arena.pause();
      resumes.add(time_cold([&] { arena.resume(); }), dd);
      model.verify();
    }
    harness_.reference_row("dd: read " + vmm::format_size(model.size()), loads.copy_seconds, ms);
    harness_.row("cold file: load, by dd's time", loads, 1 / 0.9);
    harness_.row("cold file: resume, by dd's time", resumes, 1 / 0.9);
  }

  void release() {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    arena.configure("weights", {.contents = vmm::Contents::frozen, .pack = true});
    const Model model{arena, "weights", layer_sizes(size), Data::bf16};
    arena.pause();
    arena.resume();
    Timings resumes;
    vmm::Report last;
    for (int i = 0; i < harness_.repeats(); ++i) {
      arena.release("weights", size / 4);
      stay_paused();
      const double copy = link_.measure(Direction::to_device, size);
      resumes.add(seconds_of([&] { last = arena.resume(); }), copy);
      model.verify();
    }
    harness_.row("frozen and packed: resume after a quarter was released", resumes, 0.23);
    print_phases(last);
  }

  void ahead() {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    Model model{arena, "weights", layer_sizes(size)};
    Timings saves;
    const Cycles cycles{link_, arena, model, Timed::pause, harness_.repeats(), [&] {
                          arena.drop_backups();
                          const double copy = link_.measure(Direction::to_host, size);
                          saves.add(seconds_of([&] { arena.save_ahead(); }), copy);
                          model.change(size / 100);
                        }};
    harness_.row("saving ahead", saves);
    harness_.row("first pause after that, with 1% changed", cycles.pause, 0.10);
    print_phases(cycles.paused);
  }

  Harness harness_;
  Device device_{0};
  Link link_{device_, size};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::FewerBytesBenchmark>(argc, argv); }
