// What the driver and the kernel allow, with no library in between: the least that a first pause, a
// pause with nothing to copy, a switch and a transfer by kernels can take, and the least that
// pinning stalls a neighbour. It also times the library's first pauses, for comparison.

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <thread>

#include "support/bare_memory.cuh"
#include "support/cycles.cuh"
#include "support/neighbour.cuh"
#include "support/reading.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

constexpr std::size_t size = 8_GiB;
constexpr std::size_t usual_piece = 64_MiB;
/// About as large as a packed block of bf16.
constexpr std::size_t packed_piece = 44_MiB;
/// What `size` of bf16 packs to: about 0.67 of it.
constexpr std::size_t packed_size = 125 * packed_piece;

__global__ void copy_words(uint4* to, const uint4* from, std::size_t count) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    to[i] = from[i];
  }
}

class LimitsBenchmark {
 public:
  LimitsBenchmark(int argc, char** argv) : harness_(argc, argv, {}) {}

  void run() {
    harness_.run(hardware(),
                 {{"pinning", [&] { pinning(); }},
                  {"first", [&] { first_pauses(); }},
                  {"kernels", [&] { kernels(); }},
                  {"stalling", [&] { stalling(); }},
                  {"releasing", [&] { releasing(); }},
                  {"switching", [&] { switching(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  /// `timed` returns its own seconds.
  template <class Timed>
  void row(const std::string& name, Direction direction, Timed timed) {
    Timings timings;
    for (int i = 0; i < harness_.repeats(); ++i) {
      const double seconds = timed();
      stay_paused();
      timings.add(seconds, link_.measure(direction, size));
    }
    harness_.reference_row(name, timings.ratios, {timings.unit, 1});
  }

  void pinning() {
    row("touching new host memory", Direction::to_host, [&] {
      std::optional<FreshPages> pages;
      return seconds_of([&] { pages.emplace(size, usual_piece).wait_until_touched(); });
    });
    row("pinning it, once it is touched", Direction::to_host, [&] {
      FreshPages pages{size, usual_piece};
      pages.wait_until_touched();
      return seconds_of([&] {
        for (std::size_t at = 0; at < size; at += usual_piece) pages.pin_next();
      });
    });
  }

  /// Touches, pins and copies `bytes`, all overlapped, and then gives back the device memory.
  double bare_first_pause(std::size_t bytes, std::size_t piece) {
    chunks_.each(Chunks::create, Chunks::map);
    stay_paused();
    std::optional<FreshPages> pages;
    return seconds_of([&] {
      pages.emplace(bytes, piece);
      for (std::size_t at = 0; at < bytes; at += piece) {
        check(cuMemcpyDtoHAsync(pages->pin_next(), chunks_.base() + at, piece, stream_));
      }
      stream_.synchronize();
      chunks_.each(Chunks::unmap, Chunks::release);
    });
  }

  /// The speed of pinning drifts, so the library and the bare calls alternate.
  void compare_first_pauses(const std::string& name, bool pack, double target) {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    arena.configure("weights", {.retain = true, .pack = pack});
    const Model model{arena, "weights", layer_sizes(size), Data::bf16};
    Timings bare;
    Timings ours;
    for (int i = 0; i < harness_.repeats(); ++i) {
      const double bare_seconds =
          pack ? bare_first_pause(packed_size, packed_piece) : bare_first_pause(size, usual_piece);
      stay_paused();
      const double copy = link_.measure(Direction::to_host, size);
      bare.add(bare_seconds, copy);
      ours.add(seconds_of([&] { arena.pause(); }), copy);
      arena.resume();
      model.verify();
      arena.drop_backups();
    }
    harness_.reference_row(name + ", by bare calls", bare.ratios, {bare.unit, 1});
    harness_.row(name + ", by the library", ours, target);
  }

  void first_pauses() {
    compare_first_pauses("a first pause", false, 1.4);
    compare_first_pauses("a first pause of the packed size", true, 1.15);
  }

  /// With no room for device buffers, the codec's kernels cross the link themselves.
  void kernels() {
    const Pinned host{device_, packed_size};
    void* const data = reinterpret_cast<void*>(chunks_.base());
    const auto copy = [&](void* to, const void* from) {
      copy_words<<<2048, 256, 0, stream_>>>(
          static_cast<uint4*>(to), static_cast<const uint4*>(from), packed_size / sizeof(uint4));
      check(cudaGetLastError());
      stream_.synchronize();
    };
    row("a kernel writes the packed size, and all is released", Direction::to_host, [&] {
      chunks_.each(Chunks::create, Chunks::map);
      stay_paused();
      return seconds_of([&] {
        copy(host.data(), data);
        chunks_.each(Chunks::unmap, Chunks::release);
      });
    });
    chunks_.each(Chunks::create, Chunks::map);
    row("a kernel reads the packed size, into mapped memory", Direction::to_device,
        [&] { return seconds_of([&] { copy(data, host.data()); }); });
    chunks_.each(Chunks::unmap, Chunks::release);
  }

  void stalling() {
    Neighbour neighbour{device_};
    Samples alone;
    for (int i = 0; i < harness_.repeats(); ++i) {
      alone.add(neighbour.longest_stall_during(
          [] { std::this_thread::sleep_for(std::chrono::milliseconds{400}); }));
    }
    harness_.reference_row("longest stall, with nothing else at work", alone, ms);
    for (const std::size_t piece : {usual_piece, 16_MiB}) stalls_by_pieces(neighbour, piece);
  }

  /// It copies nothing, and sleeps after each call, so that the neighbour gets the driver's lock.
  void stalls_by_pieces(Neighbour& neighbour, std::size_t piece) {
    const auto for_each_piece = [&](auto call) {
      for (std::size_t at = 0; at < size; at += piece) {
        call();
        std::this_thread::sleep_for(std::chrono::microseconds{1});
      }
    };
    Samples pinning_stalls;
    Samples unpinning_stalls;
    Timings timings;
    for (int i = 0; i < harness_.repeats(); ++i) {
      std::optional<FreshPages> pages;
      double seconds = 0;
      pinning_stalls.add(neighbour.longest_stall_during([&] {
        seconds = seconds_of([&] {
          pages.emplace(size, piece);
          for_each_piece([&] { pages->pin_next(); });
        });
      }));
      unpinning_stalls.add(
          neighbour.longest_stall_during([&] { for_each_piece([&] { pages->unpin_last(); }); }));
      timings.add(seconds, link_.measure(Direction::to_host, size));
    }
    const std::string name = "pieces of " + vmm::format_size(piece) + ": ";
    harness_.reference_row(name + "touching and pinning", timings.ratios, {timings.unit, 1});
    harness_.reference_row(name + "longest stall in that", pinning_stalls, ms);
    harness_.reference_row(name + "longest stall in unpinning", unpinning_stalls, ms);
  }

  void releasing() {
    row("reading every byte, unmapping and releasing", Direction::to_host, [&] {
      chunks_.each(Chunks::create, Chunks::map);
      auto* const data = reinterpret_cast<std::byte*>(chunks_.base());
      visit({Bytes{data, size}}, Data::random, Step::write);
      return seconds_of([&] {
        read_once(data, size, nullptr);
        check(cudaDeviceSynchronize());
        chunks_.each(Chunks::unmap, Chunks::release);
      });
    });
  }

  /// On a full device, one model's memory goes and another's is loaded.
  void switching() {
    const Pinned host{device_, 256_MiB};
    const auto load = [&](Chunks::Chunk chunk) {
      check(cuMemcpyHtoDAsync(chunk.address, host.data(), chunk.size, stream_));
    };
    chunks_.each(Chunks::create, Chunks::map);
    const vmm::RawAllocation ballast{device_, device_.memory_info().free - 256_MiB};
    const auto switch_row = [&](const std::string& name, auto steps) {
      row(name, Direction::to_device, [&] {
        return seconds_of([&] {
          steps();
          stream_.synchronize();
        });
      });
    };
    switch_row("releasing, and creating each chunk as it is loaded", [&] {
      chunks_.each(Chunks::unmap, Chunks::release);
      chunks_.each(Chunks::create, Chunks::map, load);
    });
    switch_row("releasing, creating all, and loading", [&] {
      chunks_.each(Chunks::unmap, Chunks::release);
      chunks_.each(Chunks::create, Chunks::map);
      chunks_.each(load);
    });
    switch_row("mapping the same chunks again as they are loaded", [&] {
      chunks_.each(Chunks::unmap);
      chunks_.each(Chunks::map, load);
    });
    chunks_.each(Chunks::unmap, Chunks::release);
  }

  Harness harness_;
  Device device_{0};
  Link link_{device_, size};
  vmm::Stream<vmm::Cuda> stream_{device_};
  Chunks chunks_{size};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::LimitsBenchmark>(argc, argv); }
