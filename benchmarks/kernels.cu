// How well each kind of data packs, and how long its pause and resume take.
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
        {"bf16", [&] { measure("bf16", normal_bf16()); }},
        {"random", [&] { measure("random", generate(std::mt19937_64{})); }}};
    for (const std::string& name : harness_.chosen()) {
      if (name == "bf16" || name == "random") continue;
      sections.emplace_back(name, [this, name] { measure(name, read_pattern(name)); });
    }
    harness_.run(hardware(), sections, [&] { link_.report(harness_); });
  }

 private:
  static constexpr std::size_t size = 8_GiB;

  void measure(const std::string& name, const Pattern& pattern) {
    Arena arena{device_, {.kernels = vmm::gpu_kernels()}};
    const vmm::Buffer buffer = arena.allocate(size, "data");
    auto* const data = static_cast<std::byte*>(buffer.data());
    for (std::size_t at = 0; at < size; at += pattern_bytes) {
      device_.copy(data + at, at == 0 ? pattern.data() : data, pattern_bytes);
    }
    arena.configure("data", {.retain = true, .pack = true});
    arena.pause();
    arena.resume();

    Timings pauses;
    Timings resumes;
    vmm::Report paused;
    vmm::Report resumed;
    for (int i = 0; i < harness_.repeats(); ++i) {
      const double pausing = seconds_of([&] { paused = arena.pause(); });
      stay_paused();
      pauses.add(pausing, link_.measure(Direction::to_host, size));
      const double copy = link_.measure(Direction::to_device, size);
      resumes.add(seconds_of([&] { resumed = arena.resume(); }), copy);
    }
    verify(data, pattern);  // Nothing rewrites the data, so a wrong byte from any cycle shows.
    const double target = static_cast<double>(paused.saved_bytes) / size + 0.04;
    harness_.row(name + ": packed size", Samples{static_cast<double>(paused.saved_bytes)},
                 {"x", size});
    harness_.row(name + ": pause", pauses, target);
    print_phases(paused);
    harness_.row(name + ": resume", resumes, target);
    print_phases(resumed);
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
