#include "vmm/detail/codec/packing.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>

#include "samples.hpp"

namespace vmm::test::samples {
namespace {

constexpr std::byte packing_guard{0xa5};

/// Unpacks between guard bytes, and checks that they survive whether or not it throws. Gives
/// nothing if the packed bytes were refused as damaged.
std::optional<Bytes> unpack(Packed packed, std::size_t size, std::size_t offset = 0) {
  constexpr std::size_t margin = 64;
  Bytes memory(margin + offset + size + margin, packing_guard);
  const std::span<std::byte> data = std::span{memory}.subspan(margin + offset, size);
  detail::Frame frame = frame_over(data);
  frame.packed = packed.bytes.data();
  frame.packed_size = static_cast<std::uint32_t>(packed.bytes.size());
  frame.pattern = packed.pattern;

  std::optional<Bytes> result;
  try {
    detail::unpack_frame(frame);
    result.emplace(data.begin(), data.end());
  } catch (const Error& error) {
    CHECK(error.cause() == Cause::damaged);
  }
  std::ranges::fill(data, packing_guard);
  CHECK((memory == Bytes(memory.size(), packing_guard)));
  return result;
}

struct ReversedThreads : detail::coding::SerialThreads {
  template <class Work>
  static void step(Work work) {
    for (std::uint32_t thread = detail::coding::columns; thread > 0; --thread) work(thread - 1);
  }
};

double packed_ratio(const Bytes& data) {
  return static_cast<double>(pack(data).bytes.size()) / static_cast<double>(data.size());
}

}  // namespace

// Comparisons of bytes are in parentheses, so that a failure does not print whole frames.

TEST_CASE("any data comes back from packing, and never grows past its last cell", "[packing]") {
  for (const Sample& sample : assortment(GENERATE(1U, 2U))) {
    INFO(sample.name);
    const Packed packed = pack(sample.bytes, sample.offset);
    CHECK(packed.bytes.size() % 16 == 0);
    CHECK(packed.bytes.size() <= (sample.bytes.size() + 15) / 16 * 16);
    CHECK((unpack(packed, sample.bytes.size(), sample.offset) == sample.bytes));
  }
}

TEST_CASE("every 16-bit value survives in a coded tile", "[packing]") {
  Random random{3};
  std::size_t count = 0;
  const Bytes data = generate(2 * full, [&] {
    const std::size_t index = count++;
    return index % 4 == 0 ? static_cast<std::uint16_t>(index / 4) : normal_bf16(random);
  });
  for (const Bytes& half :
       {Bytes(data.begin(), data.begin() + full), Bytes(data.begin() + full, data.end())}) {
    CHECK(packed_ratio(half) < 0.85);
    CHECK((unpack(pack(half), full) == half));
  }
}

TEST_CASE("bf16 weights take the faster decoder, and a run of outliers survives it", "[packing]") {
  Random random{4};
  Bytes data = bf16(full, random);
  // The low halves of one cell, whose four quotients follow each other.
  for (std::size_t word = 0; word < 4; ++word) data[tile + 4 * word + 1] = std::byte{0x7e};
  const Packed packed = pack(data);
  detail::coding::Directory directory{};
  std::memcpy(&directory, packed.bytes.data(), sizeof directory);
  CHECK(std::ranges::all_of(directory.tiles, detail::coding::has_halves));
  CHECK((unpack(packed, full) == data));
}

TEST_CASE("packed bytes depend on neither the address nor what they overwrite", "[packing]") {
  for (const Sample& sample : assortment(4)) {
    INFO(sample.name);
    CHECK((pack(sample.bytes, 0, std::byte{0}) == pack(sample.bytes, 7, std::byte{0xff})));
  }
}

TEST_CASE("a frame that repeats one value packs to nothing", "[packing]") {
  const std::uint64_t pattern =
      GENERATE(as<std::uint64_t>{}, 0, 0xabababababababab, 0x3f803f803f803f80, 0x7fc000017fc00001,
               0x0123456789abcdef);
  const std::size_t size = GENERATE(as<std::size_t>{}, 8, 13, tile + 3, full);
  const Packed packed = pack(generate(size, [&] { return pattern; }), GENERATE(0U, 3U));
  CHECK(packed.bytes.empty());
  CHECK(packed.pattern == pattern);
}

TEST_CASE("one stray byte anywhere in a repeating frame is kept", "[packing]") {
  Random random{5};
  constexpr std::size_t size = 2 * tile + 5;
  Bytes data = GENERATE(as<decltype(&zeros)>{}, zeros, repeated)(size, random);
  data[GENERATE(as<std::size_t>{}, 0, 7, 8, tile - 1, tile, size - 1)] ^= std::byte{0x10};
  CHECK((unpack(pack(data), size) == data));
}

TEST_CASE("each type of float is recognised, and packs nearly to its entropy", "[packing]") {
  const auto [kind, most] = GENERATE(table<Kind, double>({{{"bf16", bf16}, 0.675},
                                                          {{"widened bf16", widened_bf16}, 0.34},
                                                          {{"fp32", fp32}, 0.84},
                                                          {{"squares", squares}, 0.84},
                                                          {{"fp16", fp16}, 0.86},
                                                          {{"fp8", fp8}, 0.84}}));
  INFO(kind.name);
  Random random{6};
  for (int i = 0; i < 2; ++i) CHECK(packed_ratio(kind.make(full, random)) <= most);
  // All but one tile, with the rest stored plain.
  CHECK(packed_ratio(kind.make(full - 1, random)) <= (most * 15 + 1) / 16);
}

TEST_CASE("weights that are half zeros pack better than others", "[packing]") {
  Random random{7};
  const Bytes pruned =
      generate(full, [&] { return random() % 2 == 0 ? std::uint16_t{0} : normal_bf16(random); });
  CHECK(packed_ratio(pruned) < packed_ratio(bf16(full, random)));
}

TEST_CASE("the order in which threads take a step does not matter", "[packing]") {
  namespace coding = detail::coding;
  Random random{14};
  for (const Kind& kind : kinds) {
    INFO(kind.name);
    Bytes data = kind.make(2 * tile + 9, random);
    const Packed expected = pack(data);
    const auto memory = std::make_unique<coding::PackingMemory>();
    detail::Frame frame = frame_over(data);
    coding::measure<ReversedThreads>(frame, memory->ranking);
    Packed packed{Bytes(frame.packed_size), frame.pattern};
    frame.packed = packed.bytes.data();
    CHECK(coding::pack<ReversedThreads>(frame, *memory));
    CHECK((packed == expected));

    Bytes unpacked(data.size(), packing_guard);
    frame.data = unpacked.data();
    CHECK(coding::unpack<ReversedThreads>(frame, *std::make_unique<coding::UnpackingMemory>()) ==
          coding::Damage::none);
    CHECK((unpacked == data));
  }
}

TEST_CASE("noise is stored as it is", "[packing]") {
  Random random{8};
  const Bytes data = noise(full, random);
  CHECK((pack(data).bytes == data));
}

TEST_CASE("each tile of a mixed frame is stored in the form that suits it", "[packing]") {
  Random random{GENERATE(9U, 11U, 12U)};
  Bytes data;
  for (const auto make : {zeros, bf16, noise, zeros}) {
    const Bytes quarter = make(full / 4, random);
    data.insert(data.end(), quarter.begin(), quarter.end());
  }
  CHECK(packed_ratio(data) <= (0.708 + 1) / 4);
}

TEST_CASE("packing refuses data that has outgrown its measure", "[packing]") {
  Random random{10};
  Bytes data = bf16(full, random);
  detail::Frame frame = frame_over(data);
  detail::measure_frame(frame);
  Bytes packed(frame.packed_size);
  frame.packed = packed.data();
  std::ranges::copy(noise(tile, random), data.begin());
  CHECK(!detail::pack_frame(frame));
}

TEST_CASE("a packed frame of the wrong length is refused", "[packing]") {
  Random random{11};
  Packed packed = pack(bf16(full, random));
  const std::size_t size = packed.bytes.size();
  for (const std::size_t wrong : {size + 16, size - 1, size - 64, std::size_t{16}, full + 16}) {
    Packed resized = packed;
    resized.bytes.resize(wrong);
    CHECK(!unpack(resized, full).has_value());
  }
  CHECK(!unpack(packed, full - tile).has_value());
  CHECK(!unpack(packed, full + tile).has_value());
}

TEST_CASE("a packed frame that contradicts itself is refused", "[packing]") {
  Random random{12};
  Packed packed = pack(bf16(tile, random));
  detail::coding::TileHeader header{};
  std::memcpy(&header, packed.bytes.data(), sizeof header);
  const std::span<std::byte> quotients =
      std::span{packed.bytes}.subspan(detail::coding::directory_bytes + unary_start(header) / 8);

  SECTION("an unknown width of value") { header.value_bits = GENERATE(as<std::uint8_t>{}, 0, 12); }
  SECTION("another width of value") { header.value_bits = 32; }
  SECTION("a remainder as long as a symbol") { header.remainder_bits = 8; }
  SECTION("more planes than fit") { header.planes = ~0U; }
  SECTION("too many quotients") { std::ranges::fill(quotients, std::byte{0xff}); }
  SECTION("no quotients") { std::ranges::fill(quotients, std::byte{0}); }
  SECTION("one quotient too few or too many") { quotients[100] ^= std::byte{1}; }
  std::memcpy(packed.bytes.data(), &header, sizeof header);
  CHECK(!unpack(packed, tile).has_value());
}

TEST_CASE("unpacking randomly damaged bytes stays inside its buffers", "[packing]") {
  Random random{13};
  constexpr std::size_t size = 5 * tile + 9;
  const Packed sound = pack(mixed(size, random));
  constexpr int trials = 300;
  int refused = 0;
  for (int trial = 0; trial < trials; ++trial) {
    Packed packed = sound;
    const std::size_t reach = trial % 2 == 0 ? detail::coding::directory_bytes : sound.bytes.size();
    for (int hit = 0; hit <= trial % 8; ++hit) {
      packed.bytes[random() % reach] = static_cast<std::byte>(random());
    }
    if (!unpack(packed, size, random() % 16).has_value()) ++refused;
  }
  CHECK(refused > 0);
  CHECK(refused < trials);  // Some damage must get as far as the decoder.
}

}  // namespace vmm::test::samples
