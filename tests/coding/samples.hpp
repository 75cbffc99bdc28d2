#pragma once

// Seeded data for the tests of the digest and the codec, on the CPU and on a GPU.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "vmm/detail/codec/frame.hpp"
#include "vmm/detail/codec/packing.hpp"

namespace vmm::test::samples {

using Bytes = std::vector<std::byte>;
using Random = std::mt19937_64;

inline constexpr std::size_t full = detail::frame_bytes;
inline constexpr std::size_t tile = detail::coding::tile_bytes;

/// `size` bytes of consecutive results of `next()`.
template <class Next>
Bytes generate(std::size_t size, Next next) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size;) {
    const auto value = next();
    const std::size_t count = std::min(sizeof value, size - at);
    std::memcpy(&bytes[at], &value, count);
    at += count;
  }
  return bytes;
}

/// The bits of a float from N(0, 0.02), as in a layer's weights.
inline std::uint32_t normal_bits(Random& random) {
  const float value = std::normal_distribution<float>{0, 0.02F}(random);
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline std::uint16_t normal_bf16(Random& random) {
  return static_cast<std::uint16_t>((normal_bits(random) + 0x8000) >> 16);
}

inline Bytes zeros(std::size_t size, Random&) { return Bytes(size); }

inline Bytes noise(std::size_t size, Random& random) {
  return generate(size, [&] { return random(); });
}

inline Bytes bf16(std::size_t size, Random& random) {
  return generate(size, [&] { return normal_bf16(random); });
}

inline Bytes fp32(std::size_t size, Random& random) {
  return generate(size, [&] { return normal_bits(random); });
}

inline Bytes widened_bf16(std::size_t size, Random& random) {
  return generate(size, [&] { return std::uint32_t{normal_bf16(random)} << 16; });
}

/// The bits of a value from N(0, `deviation`) in a smaller type of float, rounded toward zero.
template <class Bits>
Bits normal_small_float(Random& random, float deviation, int exponent_bits) {
  const int mantissa_bits = static_cast<int>(sizeof(Bits)) * 8 - 1 - exponent_bits;
  const int least_exponent = 2 - (1 << (exponent_bits - 1));
  const float value = std::normal_distribution<float>{0, deviation}(random);
  const int exponent = std::max(std::ilogb(value), least_exponent);
  const int significand = static_cast<int>(std::ldexp(std::abs(value), mantissa_bits - exponent));
  const int sign = value < 0 ? 1 << (exponent_bits + mantissa_bits) : 0;
  return static_cast<Bits>(sign + ((exponent - least_exponent) << mantissa_bits) + significand);
}

inline std::uint16_t normal_fp16(Random& random) {
  return normal_small_float<std::uint16_t>(random, 0.02F, 5);
}

/// As e4m3, scaled so that the largest weights reach the end of its range.
inline std::uint8_t normal_fp8(Random& random) {
  return normal_small_float<std::uint8_t>(random, 64, 4);
}

inline Bytes fp16(std::size_t size, Random& random) {
  return generate(size, [&] { return normal_fp16(random); });
}

inline Bytes fp8(std::size_t size, Random& random) {
  return generate(size, [&] { return normal_fp8(random); });
}

/// Small squares, as in Adam's second moment: no sign, and a wider spread of exponents.
inline Bytes squares(std::size_t size, Random& random) {
  return generate(size, [&] {
    const float gradient = std::normal_distribution<float>{0, 1e-4F}(random);
    return gradient * gradient;
  });
}

/// A few bytes among zeros, which a sample mostly misses.
inline Bytes sparse(std::size_t size, Random& random) {
  Bytes bytes(size);
  for (std::size_t i = 0; i <= size / 500; ++i) {
    bytes[random() % size] = static_cast<std::byte>(random());
  }
  return bytes;
}

/// Weights among which up to a half are zeros, denormals, infinities and NaNs of either sign.
inline Bytes special_values(std::size_t size, Random& random) {
  const std::uint64_t percent = 1 + random() % 50;
  return generate(size, [&] {
    if (random() % 100 >= percent) return normal_bf16(random);
    const std::uint64_t sign_and_mantissa = random() & (random() % 2 == 0 ? 0x8000 : 0x807f);
    return static_cast<std::uint16_t>(sign_and_mantissa | (random() % 2 == 0 ? 0 : 0x7f80));
  });
}

/// Exponents around 0 and 255, so that the search for near symbols wraps.
inline Bytes extreme_exponents(std::size_t size, Random& random) {
  return generate(size, [&] {
    const std::uint64_t exponent = (252 + random() % 8) % 256;
    return static_cast<std::uint16_t>(exponent << 7 | (random() & 0x807f));
  });
}

/// Weights with so much noise among them that some tiles just shrink and others just do not.
inline Bytes borderline(std::size_t size, Random& random) {
  return generate(size, [&] {
    return random() % 1000 < 622 ? static_cast<std::uint16_t>(random()) : normal_bf16(random);
  });
}

inline Bytes repeated(std::size_t size, Random& random) {
  return generate(size, [value = random()] { return value; });
}

inline Bytes repeated_but_last(std::size_t size, Random& random) {
  Bytes bytes = repeated(size, random);
  bytes.back() ^= std::byte{1};
  return bytes;
}

/// Runs of zeros, weights and noise that ignore the borders of tiles.
inline Bytes mixed(std::size_t size, Random& random) {
  constexpr decltype(&zeros) makers[] = {zeros, bf16, noise, fp32};
  Bytes bytes;
  for (std::size_t run = 0; bytes.size() < size; ++run) {
    const Bytes more = makers[run % std::size(makers)](2 * tile + random() % tile / 4 * 4, random);
    bytes.insert(bytes.end(), more.begin(), more.end());
  }
  bytes.resize(size);
  return bytes;
}

struct Kind {
  const char* name;
  Bytes (*make)(std::size_t size, Random&);
};

inline constexpr Kind kinds[] = {
    {"zeros", zeros},
    {"noise", noise},
    {"bf16", bf16},
    {"fp32", fp32},
    {"widened bf16", widened_bf16},
    {"fp16", fp16},
    {"fp8", fp8},
    {"squares", squares},
    {"sparse", sparse},
    {"special values", special_values},
    {"extreme exponents", extreme_exponents},
    {"borderline", borderline},
    {"repeated", repeated},
    {"repeated but for the last byte", repeated_but_last},
    {"mixed", mixed},
};

/// Bytes to be placed `offset` bytes past an aligned address.
struct Sample {
  std::string name;
  Bytes bytes;
  std::size_t offset;
};

/// Every kind of data, at sizes on and around the borders of cells, tiles and frames.
inline std::vector<Sample> assortment(std::uint64_t seed) {
  Random random{seed};
  std::vector<Sample> all;
  for (const Kind& kind : kinds) {
    const auto add = [&](std::size_t size, std::size_t offset) {
      all.push_back({std::string(kind.name) + ", " + std::to_string(size) + " bytes at offset " +
                         std::to_string(offset),
                     kind.make(size, random), offset});
    };
    for (const std::size_t size : {1U, 8U, 9U, 16U, 17U, 4097U}) add(size, random() % 2 * 5);
    for (const std::size_t size : {tile - 1, tile, tile + 1, 2 * tile + 16, full}) add(size, 0);
    add(tile + random() % (3 * tile), 1 + random() % 15);
    add(1 + random() % (full - 16), random() % 16);
  }
  return all;
}

/// A frame over `data`, with no packed bytes yet.
inline detail::Frame frame_over(std::span<std::byte> data) {
  detail::Frame frame;
  frame.data = data.data();
  frame.size = static_cast<std::uint32_t>(data.size());
  return frame;
}

/// All that is kept of a frame. The bytes are an allocation of their own, so that a sanitizer sees
/// any access outside them.
struct Packed {
  Bytes bytes;
  std::uint64_t pattern = 0;

  friend bool operator==(const Packed&, const Packed&) = default;
};

/// Packs on the CPU, over memory that held `stale`.
inline Packed pack(const Bytes& data, std::size_t offset = 0, std::byte stale = {}) {
  Bytes placed(offset + data.size());
  std::memcpy(&placed[offset], data.data(), data.size());
  detail::Frame frame = frame_over(std::span{placed}.subspan(offset));
  detail::measure_frame(frame);
  Packed packed{Bytes(frame.packed_size, stale), frame.pattern};
  frame.packed = packed.bytes.data();
  if (!detail::pack_frame(frame)) throw std::logic_error("it does not pack as it was measured");
  return packed;
}

}  // namespace vmm::test::samples
