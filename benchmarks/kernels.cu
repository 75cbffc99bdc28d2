// How well each kind of data packs, and the phases of a pause and a resume that run kernels.
//
//   bench_kernels [bf16|random|file]...    Up to 16 MiB of a file, repeated, is a kind of data.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/cycles.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

/// What is repeated to fill a buffer.
using Pattern = std::vector<std::byte>;
constexpr std::size_t pattern_bytes = 16_MiB;

template <class Next>
Pattern generate(Next next) {
  Pattern bytes(pattern_bytes);
  for (std::size_t at = 0; at < pattern_bytes; at += sizeof next()) {
    const auto value = next();
    std::memcpy(&bytes[at], &value, sizeof value);
  }
  return bytes;
}

Pattern normal_bf16() {
  std::mt19937_64 random;
  std::normal_distribution<float> normal{0, 0.02F};
  return generate([&] {
    const float value = normal(random);
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return static_cast<std::uint16_t>((bits + 0x8000) >> 16);
  });
}

Pattern read_pattern(const std::string& path) {
  Pattern bytes(pattern_bytes);
  std::ifstream file{path, std::ios::binary};
  const auto size = static_cast<std::size_t>(
      file.read(reinterpret_cast<char*>(bytes.data()), pattern_bytes).gcount());
  if (size == 0) throw std::runtime_error("cannot read " + path);
  for (std::size_t at = size; at < pattern_bytes; ++at) bytes[at] = bytes[at - size];
  return bytes;
}

class KernelsBenchmark {
 public:
  KernelsBenchmark(int argc, char** argv) : harness_(argc, argv, {}) {}

  void run() {
    std::vector<Harness::Section> sections{
        {"bf16", [&] { measure(normal_bf16()); }},
        {"random", [&] { measure(generate(std::mt19937_64{})); }}};
    for (const std::string& name : harness_.chosen()) {
      if (name == "bf16" || name == "random") continue;
      sections.emplace_back(name, [this, name] { measure(read_pattern(name)); });
    }
    harness_.run(hardware(), sections, [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 2_GiB;

  void measure(const Pattern& pattern) {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    const vmm::Buffer buffer = arena.allocate(size, "data");
    auto* const data = static_cast<std::byte*>(buffer.data());
    for (std::size_t at = 0; at < size; at += pattern_bytes) {
      device_.copy(data + at, at == 0 ? pattern.data() : data, pattern_bytes);
    }
    const auto warm_up = [&](const vmm::TagOptions& options) {
      arena.configure("data", options);
      arena.pause();
      arena.resume();
    };

    warm_up({.retain = true, .pack = true});
    Timings scan;
    Timings pack;
    Timings unpack;
    vmm::Report paused;
    for (int i = 0; i < harness_.repeats(); ++i) {
      paused = arena.pause();
      stay_paused();
      const double out = link_.measure(Direction::to_host, size);
      const double in = link_.measure(Direction::to_device, size);
      scan.add(paused.scan_seconds, out);
      pack.add(paused.copy_seconds, out);
      unpack.add(arena.resume().copy_seconds, in);
      verify(data, pattern);
    }
    harness_.row("packed size", Samples{static_cast<double>(paused.saved_bytes)}, {"x", size});
    harness_.row("measure", scan);
    const double target = static_cast<double>(paused.saved_bytes) / size + 0.04;
    harness_.row("pack", pack, target);
    harness_.row("unpack", unpack, target);

    warm_up({.detect_changes = true});
    Timings digest;
    for (int i = 0; i < harness_.repeats(); ++i) {
      paused = arena.pause();
      stay_paused();
      digest.add(paused.scan_seconds, link_.measure(Direction::to_host, size));
      arena.resume();
      verify(data, pattern);
    }
    harness_.row("digest", digest);
  }

  void verify(const std::byte* data, const Pattern& pattern) const {
    for (std::size_t at = 0; at < size; at += pattern_bytes) {
      device_.copy(seen_.data(), data + at, pattern_bytes);
      if (std::memcmp(seen_.data(), pattern.data(), pattern_bytes) != 0) {
        throw std::runtime_error("the data did not survive the round trip");
      }
    }
  }

  Harness harness_;
  Device device_{0};
  Link link_{device_, size};
  Pinned seen_{device_, pattern_bytes};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::KernelsBenchmark>(argc, argv); }
