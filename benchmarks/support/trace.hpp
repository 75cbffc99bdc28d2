#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <random>
#include <vector>

#include "vmm/size.hpp"

namespace bench {

/// What a server with four streams asks of its allocator. Each request has a KV cache of 16 to
/// 2,048 tokens and some small tables, which live for 20 to 200 steps. Each step has activations
/// for its prompt and its batch, which it frees in another order.
class Trace {
 public:
  static constexpr std::size_t streams = 4;

  struct Call {
    std::size_t block;
    std::size_t size;  ///< Zero frees the block.
    std::size_t stream;
  };

  Trace(std::size_t steps, unsigned seed) : random_(seed) {
    for (std::size_t step = 0; step < steps * streams; ++step) run_step(step);
    for (const auto& entry : endings_) free(entry.second);
  }

  [[nodiscard]] const std::vector<Call>& calls() const { return calls_; }
  [[nodiscard]] std::size_t blocks() const { return blocks_; }
  [[nodiscard]] std::size_t peak_live() const { return peak_; }

 private:
  void run_step(std::size_t step) {
    using namespace vmm::literals;
    const std::size_t stream = step % streams;
    std::size_t tokens = between(8, 64);
    if (random_() % 4 == 0) {
      const std::size_t prompt = between(16, 2048);
      const std::size_t end = step + streams * between(20, 200);
      endings_.emplace(end, allocate(prompt * 128_KiB, stream));
      for (int i = 0; i < 3; ++i) endings_.emplace(end, allocate(between(256, 64_KiB), stream));
      tokens += prompt;
    }
    std::vector<Call> activations;
    for (const std::size_t width : {8_KiB, 12_KiB, 8_KiB, 56_KiB, 28_KiB, 8_KiB, std::size_t{16}}) {
      activations.push_back(allocate(tokens * width, stream));
    }
    std::shuffle(activations.begin(), activations.end(), random_);
    for (const Call& call : activations) free(call);
    for (; !endings_.empty() && endings_.begin()->first <= step; endings_.erase(endings_.begin())) {
      free(endings_.begin()->second);
    }
  }

  /// Uniform in the logarithm.
  std::size_t between(double least, double most) {
    return static_cast<std::size_t>(
        least * std::pow(most / least, std::uniform_real_distribution<>{}(random_)));
  }

  Call allocate(std::size_t size, std::size_t stream) {
    peak_ = std::max(peak_, live_ += size);
    return calls_.emplace_back(Call{blocks_++, size, stream});
  }

  void free(Call made) {
    live_ -= made.size;
    calls_.push_back({made.block, 0, made.stream});
  }

  std::mt19937_64 random_;
  std::vector<Call> calls_;
  std::multimap<std::size_t, Call> endings_;
  std::size_t blocks_ = 0;
  std::size_t live_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace bench
