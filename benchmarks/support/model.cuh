#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda_machine.hpp"
#include "vmm/vmm.hpp"

namespace bench {

using namespace vmm::literals;
using Arena = vmm::PausableArena<vmm::Cuda>;

enum class Data { random, bf16 };

__device__ inline std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  return x ^ (x >> 32);
}

/// The word that belongs at an address: random bits, or two bf16 values from N(0, 0.02).
__device__ inline std::uint32_t word_for(const std::uint32_t* address, Data data) {
  const std::uint64_t bits = mix(reinterpret_cast<std::uint64_t>(address));
  if (data == Data::random) return static_cast<std::uint32_t>(bits);
  const float radius = 0.02F * sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  const float turn = static_cast<float>(bits & 0xffffff) * 0x1p-23F;
  return __bfloat16_as_ushort(__float2bfloat16(radius * cospif(turn))) |
         std::uint32_t{__bfloat16_as_ushort(__float2bfloat16(radius * sinpif(turn)))} << 16;
}

enum class Step { write, compare, invert };

static __device__ unsigned long long wrong_words;

static __global__ void visit_words(std::uint32_t* words, std::size_t count, Data data, Step step) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    const std::uint32_t word = word_for(words + i, data);
    if (step == Step::write) words[i] = word;
    if (step == Step::invert) words[i] = ~words[i];
    if (step == Step::compare && words[i] != word) atomicAdd(&wrong_words, 1ULL);
  }
}

using Bytes = std::span<std::byte>;

/// Throws if a comparison finds a wrong word.
inline void visit(const std::vector<Bytes>& runs, Data data, Step step) {
  for (const Bytes run : runs) {
    visit_words<<<1024, 256>>>(reinterpret_cast<std::uint32_t*>(run.data()), run.size() / 4, data,
                               step);
  }
  check(cudaGetLastError());
  unsigned long long wrong = 0;
  check(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
  if (wrong != 0) throw std::runtime_error(std::to_string(wrong) + " words came back wrong");
}

/// The attention and feed-forward weights of layers of 256 MiB.
inline std::vector<std::size_t> layer_sizes(std::size_t total) {
  std::vector<std::size_t> sizes;
  for (; total != 0; total -= sizes.back()) {
    sizes.push_back(std::min(total, sizes.size() % 2 == 0 ? 80_MiB : 176_MiB));
  }
  return sizes;
}

/// The tensors of as many layers of Llama 3 8B, in bf16, as it takes to reach `total`.
inline std::vector<std::size_t> llama_sizes(std::size_t total) {
  constexpr std::size_t layer_bytes = 416_MiB;
  std::vector<std::size_t> sizes;
  for (std::size_t size = 0; size < total; size += layer_bytes) {
    sizes.insert(sizes.end(),
                 {8_KiB, 32_MiB, 8_MiB, 8_MiB, 32_MiB, 8_KiB, 112_MiB, 112_MiB, 112_MiB});
  }
  return sizes;
}

/// Buffers in one tag, with contents that can be checked.
class Model {
 public:
  Model(Arena& arena, const std::string& tag, const std::vector<std::size_t>& sizes,
        Data data = Data::random)
      : data_(data) {
    for (const std::size_t size : sizes) {
      size_ += size;
      auto* bytes =
          static_cast<std::byte*>(buffers_.emplace_back(arena.allocate(size, tag)).data());
      if (!runs_.empty() && runs_.back().data() + runs_.back().size() == bytes) {
        runs_.back() = {runs_.back().data(), runs_.back().size() + size};
      } else {
        runs_.emplace_back(bytes, size);
      }
    }
    visit(runs_, data_, Step::write);
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] const std::vector<vmm::Buffer>& buffers() const { return buffers_; }

  /// Changes `bytes` in all, in 16 runs that start at odd places. A second call changes them back.
  void change(std::size_t bytes) {
    if (!changed_.empty()) {
      visit(changed_, data_, Step::invert);
      changed_.clear();
      return;
    }
    for (std::size_t i = 0; i < 16; ++i) {
      const vmm::Buffer& buffer = buffers_.at(i * buffers_.size() / 16);
      changed_.emplace_back(static_cast<std::byte*>(buffer.data()) + 1'000'004 * (i + 1),
                            bytes / 64 * 4);
    }
    visit(changed_, data_, Step::invert);
  }

  /// Checks every byte.
  void verify() const {
    visit(changed_, data_, Step::invert);
    visit(runs_, data_, Step::compare);
    visit(changed_, data_, Step::invert);
  }

 private:
  Data data_;
  std::size_t size_ = 0;
  std::vector<vmm::Buffer> buffers_;
  std::vector<Bytes> runs_;
  std::vector<Bytes> changed_;
};

}  // namespace bench
