// Frames that a codec's kernels cannot encode or decode.

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstring>

#include "unit/arena_small.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::test {
namespace {

constexpr std::size_t late_write_bytes = 16_KiB;

/// Set to make the next launch of the kernels below go wrong.
std::atomic<bool> disturbs_next_launch = false;

/// The usual kernels, but zeros are written to a frame after it was measured.
Kernels with_late_write() {
  Kernels kernels = detail::host_kernels();
  kernels.pack = [](detail::Frame* frames, std::size_t count, detail::PackedOn where,
                    void* stream) {
    if (disturbs_next_launch.exchange(false)) std::memset(frames->data, 0, late_write_bytes);
    detail::host_kernels().pack(frames, count, where, stream);
  };
  return kernels;
}

/// The usual kernels, but a frame's packed bytes seem to have been cut short.
Kernels with_truncated_frame() {
  Kernels kernels = detail::host_kernels();
  kernels.unpack = [](detail::Frame* frames, std::size_t count, detail::PackedOn where,
                      void* stream) {
    if (disturbs_next_launch.exchange(false)) frames[count - 1].packed_size -= 16;
    detail::host_kernels().unpack(frames, count, where, stream);
  };
  return kernels;
}

TEST_CASE("a write between measuring and packing fails the pause, and loses nothing") {
  SmallRig rig{{.kernels = with_late_write()}};
  rig.arena.configure(
      "w", {.retain = true, .pack = true, .storage = GENERATE(Storage::host, Storage::disk)});
  Bytes bytes = weight_bytes(2 * rig.page, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  if (GENERATE(false, true)) {  // The extent then still has a sound frame from before.
    rig.arena.pause();
    rig.arena.resume();
  }

  disturbs_next_launch = true;
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "written to while they were being saved");
  std::memset(bytes.data(), 0, late_write_bytes);
  CHECK(rig.has(buffer, bytes));
  rig.arena.pause();
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("a frame that cannot be unpacked fails the resume, and leaves the tag paused") {
  SmallRig rig{{.kernels = with_truncated_frame()}};
  rig.arena.configure("w", {.pack = true,
                            .verify = GENERATE(false, true),
                            .storage = GENERATE(Storage::host, Storage::disk)});
  const Bytes bytes = weight_bytes(2 * rig.page, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  rig.arena.pause();

  disturbs_next_launch = true;
  CHECK_REFUSED(rig.arena.resume(), Cause::damaged, "in tag \"w\" are not what was saved");
  CHECK(rig.arena.stats().resident_bytes == 0);
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
}

}  // namespace
}  // namespace vmm::test
