#include "vmm/detail/codec/digest.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <set>
#include <span>
#include <type_traits>
#include <vector>

#include "samples.hpp"

namespace vmm::test::samples {
namespace {

using detail::Digest;
using detail::digest_of;
using detail::DigestKey;
using Words = std::vector<std::uint32_t>;

static_assert(std::is_trivially_copyable_v<DigestKey>);

DigestKey seeded_key(Random& random) {
  DigestKey key;
  std::memcpy(&key, noise(sizeof key, random).data(), sizeof key);
  return key;
}

bool differ_in_every_word(const Digest& a, const Digest& b) {
  return std::ranges::equal(a.words, b.words, [](auto x, auto y) { return x != y; });
}

/// One round as docs/coding.md defines it, written without the library's helpers.
Words round_by_definition(const Words& input, std::size_t width,
                          std::span<const detail::coding::Cell> key) {
  std::vector<std::uint64_t> sums(4 * width);
  for (std::size_t word = 0; word < input.size(); word += 2) {
    const std::size_t cell = word / 4;
    for (std::size_t i = 0; i < 4; ++i) {
      const std::uint32_t* pair = &key[cell / width + i].words[word % 4];
      const std::uint32_t a = input[word] + pair[0];
      const std::uint32_t b = input[word + 1] + pair[1];
      sums[cell % width * 4 + i] += std::uint64_t{a} * b;
    }
  }
  Words output(2 * sums.size());
  std::memcpy(output.data(), sums.data(), 4 * output.size());
  return output;
}

Digest digest_by_definition(const DigestKey& key, const Bytes& bytes) {
  Words words((bytes.size() + 15) / 16 * 4);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  words = round_by_definition(round_by_definition(words, 256, key.first), 16, key.second);
  words.insert(words.end(), {static_cast<std::uint32_t>(bytes.size()), 0, 0, 0});
  Digest digest;
  std::memcpy(digest.words, round_by_definition(words, 1, key.third).data(), sizeof digest);
  return digest;
}

}  // namespace

TEST_CASE("the digest is the function whose collision bound is proved", "[digest]") {
  Random random{1};
  const DigestKey key = seeded_key(random);
  const Bytes bytes = noise(GENERATE(as<std::size_t>{}, 1, 16, 4097, full - 1, full), random);
  CHECK(digest_of(key, bytes) == digest_by_definition(key, bytes));
}

TEST_CASE("the digest does not depend on the address or on neighbouring bytes", "[digest]") {
  Random random{2};
  const DigestKey key = seeded_key(random);
  const Bytes bytes = noise(GENERATE(1U, 31U, 9000U), random);
  for (std::size_t offset = 0; offset <= 16; ++offset) {
    Bytes memory = noise(bytes.size() + 32, random);
    const std::span<std::byte> placed = std::span{memory}.subspan(offset, bytes.size());
    std::ranges::copy(bytes, placed.begin());
    CHECK(digest_of(key, placed) == digest_of(key, bytes));
  }
}

TEST_CASE("flipping one bit changes every word of the digest", "[digest]") {
  Random random{3};
  const DigestKey key = seeded_key(random);
  const std::size_t size = GENERATE(as<std::size_t>{}, 21, full);
  Bytes bytes = GENERATE(as<decltype(&zeros)>{}, zeros, noise)(size, random);
  const Digest original = digest_of(key, bytes);
  std::vector<std::size_t> bits{0, 8 * size - 1};
  std::generate_n(std::back_inserter(bits), 60, [&] { return random() % (8 * size); });
  for (const std::size_t bit : bits) {
    bytes[bit / 8] ^= std::byte{1} << bit % 8;
    CHECK(differ_in_every_word(digest_of(key, bytes), original));
    bytes[bit / 8] ^= std::byte{1} << bit % 8;
  }
}

TEST_CASE("exchanging words, cells or rows changes the digest", "[digest]") {
  Random random{4};
  const DigestKey key = seeded_key(random);
  const Bytes bytes = noise(full, random);
  const std::ptrdiff_t length = GENERATE(4, 8, 16, 128, 4096, 65536);
  Bytes exchanged = bytes;
  std::swap_ranges(exchanged.begin(), exchanged.begin() + length, exchanged.begin() + length);
  CHECK(differ_in_every_word(digest_of(key, exchanged), digest_of(key, bytes)));
}

TEST_CASE("runs of zeros of different lengths have different digests", "[digest]") {
  Random random{5};
  const DigestKey key = seeded_key(random);
  constexpr std::size_t lengths = 100;
  std::set<std::uint64_t> seen;
  for (std::size_t size = 0; size < lengths; ++size) {
    seen.insert(digest_of(key, Bytes(size)).words[0]);
  }
  CHECK(seen.size() == lengths);
}

TEST_CASE("random keys differ in every cell", "[digest]") {
  const DigestKey a = detail::random_digest_key();
  const DigestKey b = detail::random_digest_key();
  const auto differ = [](const auto& x, const auto& y) { return difference(x, y) != 0; };
  CHECK(std::ranges::equal(a.first, b.first, differ));
  CHECK(std::ranges::equal(a.second, b.second, differ));
  CHECK(std::ranges::equal(a.third, b.third, differ));
}

TEST_CASE("more than a frame cannot be digested", "[digest]") {
  CHECK_THROWS_AS(digest_of(DigestKey{}, Bytes(full + 1)), Error);
}

}  // namespace vmm::test::samples
