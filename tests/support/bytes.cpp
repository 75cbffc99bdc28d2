#include "support/bytes.hpp"

#include <algorithm>
#include <cstring>

#include "support/pattern.hpp"

namespace vmm::test {

void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed) {
  std::byte* data = bytes.data();
  const std::size_t words = bytes.size() / 8;
  for (std::size_t i = 0; i < words; ++i) {
    const std::uint64_t word = pattern_word(seed, i);
    std::memcpy(data + 8 * i, &word, 8);
  }
  if (const std::size_t rest = bytes.size() % 8; rest != 0) {
    const std::uint64_t word = pattern_word(seed, words);
    std::memcpy(data + 8 * words, &word, rest);
  }
}

Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  fill_pattern(bytes, seed);
  return bytes;
}

Comparison same_bytes(std::span<const std::byte> got, std::span<const std::byte> wanted) {
  using std::to_string;
  if (got.size() != wanted.size()) {
    return {to_string(got.size()) + " bytes, not " + to_string(wanted.size())};
  }
  if (got.empty() || std::memcmp(got.data(), wanted.data(), got.size()) == 0) return {};
  const auto [bad, good] = std::mismatch(got.begin(), got.end(), wanted.begin());
  return {"byte " + to_string(bad - got.begin()) + " of " + to_string(got.size()) + " is " +
          to_string(static_cast<int>(*bad)) + ", not " + to_string(static_cast<int>(*good))};
}

}  // namespace vmm::test
