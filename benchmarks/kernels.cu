// Times each kernel beside a plain pinned copy, launched as the arena launches them, and checks the
// round trip.
//
//   bench_kernels [file]...    Up to 16 MiB of each file, repeated, is a further kind of data.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>
#include <fstream>
#include <memory>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/cuda_machine.hpp"
#include "support/cuda_pinned.hpp"
#include "support/harness.hpp"
#include "vmm/coding/gpu_kernels.cuh"

namespace {

using namespace vmm::literals;
using bench::check;
using vmm::detail::Frame;
using vmm::detail::frame_bytes;
using Bytes = std::vector<std::byte>;

constexpr std::size_t total_bytes = 2_GiB;
constexpr std::size_t sample_bytes = 16_MiB;  // Repeated to fill the total.
constexpr std::size_t frame_count = total_bytes / frame_bytes;
constexpr std::size_t piece_frames = 64_MiB / frame_bytes;
constexpr int repetitions = 3;

/// The best time of `work` and all that it launches, in milliseconds.
template <class Work>
double best_ms(Work work) {
  bench::Samples samples;
  check(cudaDeviceSynchronize());
  for (int i = 0; i < repetitions; ++i) {
    samples.time([&] {
      work();
      check(cudaDeviceSynchronize());
    });
  }
  return samples.least() / bench::ms.size;
}

void print_row(const char* name, double ms, std::size_t bytes_moved, double copy_ms) {
  std::printf("  %-18s %8.2f ms %8.1f GB/s %7.3f L\n", name, ms,
              static_cast<double>(bytes_moved) / ms / 1e6, ms / copy_ms);
}

class Bench {
 public:
  Bench() {
    check(cudaMalloc(&device_, total_bytes));
    for (cudaStream_t& stream : streams_) {
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    }
    kernels_.load();
  }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {
    for (const cudaStream_t stream : streams_) cudaStreamDestroy(stream);
    cudaFree(device_);
  }

  void run(const char* name, const Bytes& sample) {
    fill(sample);
    const double out = best_ms([&] { copy(host_, device_, total_bytes); });
    const double in = best_ms([&] { copy(device_, host_, total_bytes); });

    const auto digest = [&](Frame* frames, std::size_t count, void* stream) {
      kernels_.digest(frames, count, key_, stream);
    };
    const double digest_all = best_ms([&] { digest(frames_, frame_count, streams_[0]); });
    const double digest_pieces = best_ms([&] { by_piece(digest); });
    const double measure = best_ms([&] { kernels_.measure(frames_, frame_count, streams_[0]); });
    const std::size_t packed_bytes = lay_out();
    std::memset(host_, 0xa5, packed_bytes);
    const double pack = best_ms([&] { by_piece(kernels_.pack); });
    check(cudaMemset(device_, 0xa5, total_bytes));
    const double unpack = best_ms([&] { by_piece(kernels_.unpack); });
    verify(sample);

    std::printf("%s: %s, packed to %.4f\n", name, vmm::format_size(total_bytes).c_str(),
                static_cast<double>(packed_bytes) / total_bytes);
    print_row("copy to host", out, total_bytes, out);
    print_row("copy to device", in, total_bytes, in);
    print_row("digest", digest_all, total_bytes, out);
    print_row("digest, by piece", digest_pieces, total_bytes, out);
    print_row("measure", measure, total_bytes, out);
    print_row("pack", pack, packed_bytes, out);
    print_row("unpack", unpack, packed_bytes, in);
  }

 private:
  static void copy(void* to, const void* from, std::size_t size) {
    check(cudaMemcpy(to, from, size, cudaMemcpyDefault));
  }

  void fill(const Bytes& sample) {
    copy(device_, sample.data(), sample_bytes);
    for (std::size_t at = sample_bytes; at < total_bytes; at += sample_bytes) {
      copy(device_ + at, device_, sample_bytes);
    }
    for (std::size_t i = 0; i < frame_count; ++i) {
      Frame& frame = *std::construct_at(frames_ + i);
      frame.data = device_ + i * frame_bytes;
      frame.size = frame_bytes;
    }
  }

  /// Puts the measured frames back to back, and gives their total size.
  std::size_t lay_out() {
    std::size_t size = 0;
    for (Frame& frame : std::span{frames_, frame_count}) {
      frame.packed = host_ + size;
      size += frame.packed_size;
    }
    return size;
  }

  template <class Launch>
  void by_piece(Launch launch) {
    for (std::size_t piece = 0; piece < frame_count / piece_frames; ++piece) {
      launch(frames_ + piece * piece_frames, piece_frames, streams_[piece % 2]);
    }
  }

  void verify(const Bytes& sample) {
    copy(host_, device_, total_bytes);
    for (std::size_t at = 0; at < total_bytes; at += sample_bytes) {
      if (std::memcmp(host_ + at, sample.data(), sample_bytes) != 0) {
        throw std::runtime_error("the data did not survive the round trip");
      }
    }
    const std::span<const std::byte> last = std::span{sample}.last(frame_bytes);
    if (frames_[frame_count - 1].digest != vmm::detail::digest_of(key_, last)) {
      throw std::runtime_error("the digest differs from the CPU's");
    }
  }

  vmm::Kernels kernels_ = vmm::gpu_kernels();
  vmm::detail::DigestKey key_ = vmm::detail::random_digest_key();
  bench::Device gpu_{0};
  bench::Pinned backup_{gpu_, total_bytes};
  bench::Pinned table_{gpu_, frame_count * sizeof(Frame)};
  std::byte* host_ = backup_.data();
  Frame* frames_ = reinterpret_cast<Frame*>(table_.data());
  std::byte* device_ = nullptr;
  cudaStream_t streams_[2] = {};
};

template <class Next>
Bytes generate(Next next) {
  Bytes bytes(sample_bytes);
  for (std::size_t at = 0; at < sample_bytes; at += sizeof next()) {
    const auto value = next();
    std::memcpy(&bytes[at], &value, sizeof value);
  }
  return bytes;
}

Bytes normal_bf16() {
  std::mt19937_64 random;
  std::normal_distribution<float> normal{0, 0.02F};
  return generate([&] {
    const float value = normal(random);
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return static_cast<std::uint16_t>((bits + 0x8000) >> 16);
  });
}

Bytes read_sample(const char* path) {
  Bytes bytes(sample_bytes);
  std::ifstream file{path, std::ios::binary};
  const auto size = static_cast<std::size_t>(
      file.read(reinterpret_cast<char*>(bytes.data()), sample_bytes).gcount());
  if (size == 0) throw std::runtime_error(std::string("cannot read ") + path);
  for (std::size_t at = size; at < sample_bytes; ++at) bytes[at] = bytes[at - size];
  return bytes;
}

}  // namespace

int main(int argc, char** argv) try {
  Bench kernels;
  std::puts("L is the plain copy in the same direction. Pack and unpack count packed bytes.");
  kernels.run("bf16 N(0, 0.02)", normal_bf16());
  kernels.run("random bytes", generate(std::mt19937_64{}));
  for (int i = 1; i < argc; ++i) kernels.run(argv[i], read_sample(argv[i]));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
