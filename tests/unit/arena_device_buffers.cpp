// Packed blocks pass through device memory where there is room, and do without it elsewhere.

#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

constexpr std::size_t packed_model_bytes = 8 * SmallRig::window;

/// Launches of the packing and unpacking kernels, by where the packed bytes were.
std::atomic<int> launches_on_device = 0;
std::atomic<int> launches_on_host = 0;

Kernels counting_kernels() {
  using detail::PackedOn;
  launches_on_device = launches_on_host = 0;
  Kernels kernels = detail::host_kernels();
  kernels.pack = [](detail::Frame* frames, std::size_t count, PackedOn where, void* stream) {
    ++(where == PackedOn::device ? launches_on_device : launches_on_host);
    detail::host_kernels().pack(frames, count, where, stream);
  };
  kernels.unpack = [](detail::Frame* frames, std::size_t count, PackedOn where, void* stream) {
    ++(where == PackedOn::device ? launches_on_device : launches_on_host);
    detail::host_kernels().unpack(frames, count, where, stream);
  };
  return kernels;
}

TEST_CASE("packed blocks pass through device memory, which is free again after each call") {
  SmallRig rig{{.kernels = counting_kernels()}};
  rig.arena.configure("w", {.pack = true, .verify = GENERATE(false, true)});
  Bytes bytes = weight_bytes(packed_model_bytes + rig.page, 1);
  std::fill_n(bytes.begin() + SmallRig::window / 2, 3 * rig.page, std::byte{7});
  const Buffer buffer = rig.filled(bytes, "w");

  rig.arena.pause();
  CHECK(rig.faults.bytes(Object::handle) == 0);
  CHECK(same_bytes(rig.backup_of(buffer.data(), buffer.size()), bytes));
  rig.arena.resume();
  CHECK(rig.faults.bytes(Object::handle) == rig.arena.stats().resident_bytes);
  CHECK(rig.has(buffer, bytes));
  CHECK(launches_on_device == 17);
  CHECK(launches_on_host == 1);  // The first seventh of a load.
}

TEST_CASE("a packed tag takes no further device memory from a full device, or from the margin") {
  SmallRig rig{{.kernels = counting_kernels()}};
  rig.arena.configure("w", {.pack = true});
  const Bytes bytes = weight_bytes(packed_model_bytes, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const std::size_t margin = GENERATE(0U, 1U) * packed_model_bytes;
  rig.faults.set_memory(packed_model_bytes + margin + rig.page);
  rig.arena.set_margin(margin);

  rig.arena.pause();
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
  CHECK(launches_on_device == 0);
  CHECK(launches_on_host == 16);
}

TEST_CASE("a packed tag that may overflow comes back to the device if it just fits") {
  SmallRig rig;
  rig.arena.configure("w", {.pack = true, .overflow = true});
  Bytes bytes(packed_model_bytes);
  const Bytes weights = weight_bytes(rig.page, 1);
  for (std::size_t at = 0; at < bytes.size(); at += SmallRig::window) {
    std::ranges::copy(weights, &bytes[at]);
  }
  const Buffer buffer = rig.filled(bytes, "w");
  rig.arena.pause();
  rig.faults.set_memory(packed_model_bytes + 16 * rig.page);  // With the driver's headroom.
  rig.arena.resume();
  CHECK(rig.arena.stats().offloaded_bytes == 0);
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("a packed tag that passes through device memory survives any failure", "[slow]") {
  Bytes bytes = weight_bytes(2_KiB, 1);
  bytes.resize(16_KiB);
  const bool fails_resume = GENERATE(false, true);
  sweep({small_machine}, [&](Trial& trial) {
    Rig<small::Fake> rig{{.kernels = counting_kernels(), .threads = 1}};
    rig.arena.configure("w", {.contents = Contents::discard, .pack = true});
    const Buffer buffer = rig.arena.allocate(packed_model_bytes, "w");
    const auto start_of = [&](std::size_t window) {
      return static_cast<std::byte*>(buffer.data()) + window * SmallRig::window;
    };
    for (std::size_t window = 0; window < 8; ++window) {  // Little is kept, to save time.
      rig.gpu.copy(start_of(window), bytes.data(), bytes.size());
      rig.arena.mark(start_of(window), bytes.size(), Mark::keep);
    }
    if (fails_resume) rig.arena.pause();
    trial.attempt([&] { fails_resume ? rig.arena.resume() : rig.arena.pause(); });
    rig.arena.resume();
    if (trial.faults.injected() == 0) CHECK(launches_on_device == 15);
    for (std::size_t window = 0; window < 8; ++window) {
      CHECK(same_bytes(download(rig.gpu, start_of(window), bytes.size()), bytes));
    }
  });
}

}  // namespace
}  // namespace vmm::test
