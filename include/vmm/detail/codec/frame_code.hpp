#pragma once

// Chooses the width of a frame's values, and ranks its symbols, from a sample of 4 KiB.

#include <cstdint>

#include "vmm/detail/codec/rice_code.hpp"
#include "vmm/detail/codec/threads.hpp"

namespace vmm::detail::coding {

static_assert(columns == symbol_count, "each thread ranks one symbol");

/// What the threads share while they choose.
struct Ranking {
  std::uint32_t counts[symbol_count];
  std::uint32_t weights[symbol_count];
  SymbolTable ranks;
};

/// Neighbouring threads look at different tiles and rows, to cover the frame.
VMM_PORTABLE Cell sample_cell(const Frame& frame, std::uint32_t thread) {
  const std::uint32_t row = thread % (whole_tiles(frame) * tile_rows);
  return load_cell(frame.data, frame.size, row * columns + thread);
}

/// Cells of zeros are not counted. Most lie in tiles of zeros, which are not coded.
template <class Threads>
VMM_PORTABLE void count_symbols(const PerThread<Threads, Cell>& sample, std::uint32_t value_bits,
                                Ranking& ranking) {
  Threads::step([&](std::uint32_t symbol) { ranking.counts[symbol] = 0; });
  Threads::step([&](std::uint32_t thread) {
    if (difference(sample[thread], {}) == 0) return;
    for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
      VMM_UNROLL
      for (const std::uint32_t word : sample[thread].words) {
        shared_increment(ranking.counts[word >> bit & symbol_mask]);
      }
    }
  });
}

/// How many symbols weigh more than this one, or as much and are lower.
VMM_PORTABLE std::uint32_t rank_of(std::uint32_t symbol, const std::uint32_t* weights) {
  const std::uint32_t weight = weights[symbol];
  std::uint32_t rank = 0;
  for (std::uint32_t other = 0; other < symbol_count; ++other) {
    rank += weights[other] + (other < symbol ? 1 : 0) > weight ? 1 : 0;
  }
  return rank;
}

/// How likely a symbol is in the whole frame. The sample says little about rare ones, but exponents
/// cluster. So the counts of its neighbours are added to its own: an eighth of the nearest, and
/// half as much with each further step. Zero counts once more, since any data may hold some.
VMM_PORTABLE std::uint32_t weight_of(std::uint32_t symbol, const std::uint32_t* counts) {
  constexpr std::uint32_t reach = 12;
  std::uint32_t weight = (counts[symbol] + (symbol == 0 ? 1 : 0)) << (reach + 2);
  for (std::uint32_t distance = 1; distance <= reach; ++distance) {
    const std::uint32_t neighbours =
        counts[(symbol - distance) & symbol_mask] + counts[(symbol + distance) & symbol_mask];
    weight += neighbours << (reach - distance);
  }
  return weight;
}

/// About how many bits the sample would be coded in. `used_bits` are those set in any word of it.
template <class Threads>
VMM_PORTABLE std::uint32_t estimate_bits(const PerThread<Threads, Cell>& sample,
                                         std::uint32_t used_bits, std::uint32_t value_bits,
                                         Ranking& ranking) {
  count_symbols<Threads>(sample, value_bits, ranking);
  PerThread<Threads, std::uint32_t> counts;
  PerThread<Threads, std::uint32_t> rank_sums;
  Threads::step([&](std::uint32_t symbol) {
    counts[symbol] = ranking.counts[symbol];
    rank_sums[symbol] = counts[symbol] == 0 ? 0 : counts[symbol] * rank_of(symbol, ranking.counts);
  });
  const std::uint32_t count = Threads::prefix_sum(counts);
  const std::uint32_t rank_sum = Threads::prefix_sum(rank_sums);

  const std::uint32_t remainder_bits = best_remainder_bits(rank_sum, count);
  const std::uint32_t planes = count_ones(planes_to_store(used_bits, value_bits, remainder_bits));
  // Each quotient is rounded down, by about a half, and ends with one more bit.
  const std::uint32_t unary_bits = ((rank_sum + count / 2) >> remainder_bits) + count / 2;
  return planes * (count * value_bits / word_bits) + unary_bits;
}

/// For a frame with a whole tile. Sets `ranking.ranks`, and returns the width of a value in bits.
template <class Threads>
VMM_PORTABLE std::uint32_t choose_code(const Frame& frame, Ranking& ranking) {
  PerThread<Threads, Cell> sample;
  PerThread<Threads, std::uint32_t> bits;
  Threads::step([&](std::uint32_t thread) {
    sample[thread] = sample_cell(frame, thread);
    bits[thread] = difference(sample[thread], {});
  });
  const std::uint32_t used_bits = Threads::bitwise_or(bits);

  std::uint32_t best_value_bits = word_bits;
  std::uint32_t least = ~0U;
  VMM_NO_UNROLL
  for (std::uint32_t value_bits = word_bits; value_bits >= symbol_bits; value_bits /= 2) {
    const std::uint32_t estimate = estimate_bits<Threads>(sample, used_bits, value_bits, ranking);
    if (estimate >= least) continue;
    least = estimate;
    best_value_bits = value_bits;
    Threads::step(
        [&](std::uint32_t symbol) { ranking.weights[symbol] = weight_of(symbol, ranking.counts); });
  }
  Threads::step([&](std::uint32_t symbol) {
    ranking.ranks[symbol] = static_cast<std::uint8_t>(rank_of(symbol, ranking.weights));
  });
  return best_value_bits;
}

}  // namespace vmm::detail::coding
