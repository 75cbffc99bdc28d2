// Any bytes unpack or are called damaged, and whatever is packed unpacks to itself. Each buffer has
// its exact size, so that AddressSanitizer sees one byte too many.

#include <vector>

#include "fuzz/input.hpp"
#include "vmm/detail/codec/packing.hpp"

namespace vmm::fuzz {
namespace {

using detail::Frame;
using Block = std::vector<std::byte>;
namespace coding = detail::coding;

/// Mostly a few tiles, which is quick, and now and then up to a whole frame.
std::uint32_t take_frame_size(Input& input) {
  const std::size_t most = input.take<std::uint8_t>() == 0xa7 ? detail::frame_bytes
                                                              : std::size_t{3} * coding::tile_bytes;
  return static_cast<std::uint32_t>(1 + input.take<std::uint32_t>() % most);
}

/// A few bytes of input become whole tiles: runs that each repeat a short motif.
Block take_runs(Input& input, std::size_t size) {
  Block block(size);
  for (std::size_t at = 0; at < size && !input.rest().empty();) {
    const std::size_t length = std::min<std::size_t>(input.take<std::uint16_t>(), size - at);
    const auto motif = input.take_bytes(input.take<std::uint8_t>());
    std::size_t done = std::min(motif.size(), length);
    std::copy_n(motif.begin(), done, &block[at]);
    for (; done != 0 && done < length; done *= 2) {
      std::memcpy(&block[at + done], &block[at], std::min(done, length - done));
    }
    at += length;
  }
  return block;
}

/// Empty if the bytes are called damaged.
Block unpacked(Frame frame, Block packed, std::size_t misalignment) {
  Block data(misalignment + frame.size);
  frame.data = data.data() + misalignment;
  frame.packed = packed.data();
  frame.packed_size = static_cast<std::uint32_t>(packed.size());
  try {
    unpack_frame(frame);
  } catch (const Error& error) {
    ensure(error.cause() == Cause::damaged, "bad bytes are called damaged");
    return {};
  }
  return {frame.data, frame.data + frame.size};
}

void unpack_anything(Input& input, Frame frame, std::size_t misalignment) {
  // Chance rarely finds the one size that a directory implies, so that is offered too.
  auto size = static_cast<std::uint32_t>(input.take<std::uint16_t>() * 16U);
  const auto directory = input.take<coding::Directory>();
  if (size > 2 * frame.size) {
    std::uint32_t stored = 0;
    for (std::uint32_t tile = 0; tile < coding::whole_tiles(frame); ++tile) {
      stored += directory.tiles[tile].size;
    }
    size = coding::tiled_size(frame, stored);
  }
  Block packed = take_runs(input, size);
  if (size != 0) std::memcpy(packed.data(), &directory, std::min(size, coding::directory_bytes));
  unpacked(frame, std::move(packed), misalignment);
}

void round_trip(Input& input, Frame frame, std::size_t misalignment) {
  const auto victim = input.take<std::uint32_t>();
  const auto damage = input.take<std::byte>();
  Block data = take_runs(input, misalignment + frame.size);
  frame.data = data.data() + misalignment;
  measure_frame(frame);
  ensure(frame.packed_size <= coding::padded(frame.size), "packing adds only padding");
  Block packed(frame.packed_size);
  frame.packed = packed.data();
  ensure(pack_frame(frame), "it packs to the size that was measured");
  const Block again = unpacked(frame, packed, misalignment);
  ensure(again.size() == frame.size && std::memcmp(again.data(), frame.data, frame.size) == 0,
         "what was packed unpacks to itself");

  if (packed.empty() || damage == std::byte{0}) return;
  packed[victim % packed.size()] ^= damage;
  unpacked(frame, std::move(packed), misalignment);
}

}  // namespace

extern "C" int fuzz_frames(const std::uint8_t* data, std::size_t size) {
  Input input{data, size};
  const auto choice = input.take<std::uint8_t>();
  Frame frame;
  frame.size = take_frame_size(input);
  (choice < 128 ? unpack_anything : round_trip)(input, frame, choice % 16U);
  return 0;
}

}  // namespace vmm::fuzz
