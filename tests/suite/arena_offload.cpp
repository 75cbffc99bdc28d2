// Offloading on the real backend. Each case is also a question to its driver.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "suite/arena_rig.hpp"
#include "vmm/imported_buffer.hpp"

namespace vmm::test {
namespace {

/// Skips the case where the driver cannot offload.
struct OffloadRig : RealRig {
  explicit OffloadRig(ArenaOptions options = {}) : RealRig(std::move(options)) {
    if (!gpu.capabilities().offloading) SKIP("the driver cannot offload");
  }

  /// Four chunks of one page, which hold `pattern(size, seed)`.
  [[nodiscard]] Buffer in_pages(std::string_view tag, std::uint64_t seed) {
    Buffer buffer = arena.allocate_with(4 * page, tag, {.chunk_size = page});
    upload(gpu, buffer, seed);
    return buffer;
  }
};

TEST_CASE("a tag can be offloaded exactly where the device says so") {
  RealRig rig;
  const Buffer buffer = rig.filled(rig.page, "experts", 1);
  if (rig.gpu.capabilities().offloading) {
    CHECK(rig.arena.offload("experts").offloaded_bytes == rig.page);
  } else {
    CHECK_REFUSED(rig.arena.offload("experts"), Cause::unavailable, "offloading needs");
  }
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("kernels and a graph go on working while memory moves to the host and back") {
  OffloadRig rig;
  const Buffer buffer = rig.in_pages("experts", 1);
  const Stream stream{rig.gpu};
  const Checker checker;
  const Replay check_and_write = capture(stream, [&] {
    checker.check(stream, buffer.data(), buffer.size(), 1);
    write_pattern(stream, buffer.data(), buffer.size(), 2);
  });
  const auto replay = [&] {
    check_and_write(stream);
    stream.synchronize();
    CHECK(holds(rig.gpu, buffer, 2));
    write_pattern(stream, buffer.data(), buffer.size(), 1);
  };

  rig.arena.offload("experts", 2 * rig.page);
  CHECK(rig.arena.stats().offloaded_bytes == 2 * rig.page);
  replay();
  rig.arena.offload("experts");
  CHECK(rig.arena.stats().resident_bytes == 0);
  replay();
  rig.arena.resume("experts");
  CHECK(rig.arena.stats().offloaded_bytes == 0);
  replay();
  stream.synchronize();
  CHECK(checker.finished() == 3);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("one copy or fill can cover both device memory and offloaded memory") {
  OffloadRig rig;
  const Buffer buffer = rig.in_pages("mixed", 1);
  const Buffer other = rig.in_pages("other", 2);
  const std::size_t first = GENERATE(0U, 1U);
  for (const std::size_t index : {first, first + 2}) {
    rig.arena.offload_range(byte_at(buffer.data(), index * rig.page), 1);
  }
  CHECK(holds(rig.gpu, buffer, 1));
  rig.arena.copy(buffer.data(), other.data(), buffer.size());
  CHECK(holds(rig.gpu, buffer, 2));
  rig.arena.fill(buffer.data(), std::byte{7}, buffer.size());
  rig.arena.copy(other.data(), buffer.data(), buffer.size());
  CHECK(is_filled(rig.gpu, other.data(), other.size(), std::byte{7}));
  upload(rig.gpu, buffer, 3);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 3));
}

TEST_CASE("an offload, its way back and a free wait for running work") {
  OffloadRig rig;
  Buffer buffer = rig.in_pages("kv", 1);
  const Stream stream{rig.gpu};
  const auto write_slowly = [&](std::uint64_t seed) {
    delay(stream, std::chrono::milliseconds{20});
    write_pattern(stream, buffer.data(), buffer.size(), seed);
  };
  write_slowly(2);
  rig.arena.offload("kv");
  CHECK(holds(rig.gpu, buffer, 2));
  write_slowly(3);
  rig.arena.resume("kv");
  CHECK(holds(rig.gpu, buffer, 3));

  rig.arena.offload("kv");
  const Checker checker;
  delay(stream, std::chrono::milliseconds{20});
  checker.check(stream, buffer.data(), buffer.size(), 3);
  buffer = {};
  CHECK(checker.finished() == 1);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("a pause copies only what is not offloaded") {
  OffloadRig rig;
  rig.arena.configure("w", {.contents = GENERATE(Contents::keep, Contents::frozen)});
  const Buffer buffer = rig.in_pages("w", 1);
  rig.arena.offload("w", 3 * rig.page);

  const Report paused = rig.arena.pause();
  CHECK(paused.saved_bytes == rig.page);
  CHECK(paused.kept_bytes == 4 * rig.page);
  CHECK(rig.arena.stats().paused_bytes == rig.page);
  CHECK(rig.arena.stats().offloaded_bytes == 3 * rig.page);
  CHECK(rig.has_saved(buffer, 1));

  CHECK(rig.arena.resume_with("w", {.keep_offloaded = true}).loaded_bytes == rig.page);
  CHECK(rig.arena.stats().offloaded_bytes == 3 * rig.page);
  CHECK(holds(rig.gpu, buffer, 1));

  rig.arena.pause();
  CHECK(rig.arena.resume().restored_bytes == 4 * rig.page);
  // Now the backup has to have what the earlier ones left out.
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE(
    "a tag that may overflow is resumed beyond its quota, and comes back when there is room") {
  Quota quota;
  OffloadRig rig{{.quota = quota}};
  const bool packs = GENERATE(false, true);
  rig.arena.configure("kv", {.pack = packs, .verify = packs, .overflow = true});
  const Buffer buffer = rig.arena.allocate_with(4 * rig.page, "kv", {.chunk_size = rig.page});
  const Bytes bytes = weight_bytes(buffer.size(), 1);
  rig.gpu.copy(buffer.data(), bytes.data(), bytes.size());
  rig.arena.pause();

  quota.set_limit(rig.page);
  const Report report = rig.arena.resume();
  CHECK(report.restored_bytes == rig.page);
  CHECK(report.offloaded_bytes == 3 * rig.page);
  CHECK(rig.has(buffer, bytes));

  quota.set_limit(3 * rig.page);
  CHECK(rig.arena.resume().restored_bytes == 2 * rig.page);
  CHECK(rig.arena.stats().offloaded_bytes == rig.page);
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("a buffer that is partly offloaded can be exported, and then cannot move") {
  OffloadRig rig;
  rig.arena.set_properties("shared", {.shareable = true, .rdma = rig.gpu.capabilities().rdma});
  const Buffer buffer = rig.arena.allocate_with(
      2 * rig.page, "shared", {.offloaded_bytes = rig.page, .chunk_size = rig.page});
  CHECK(is_filled(rig.gpu, buffer.data(), buffer.size(), std::byte{0}));
  upload(rig.gpu, buffer, 1);
  {
    const ImportedBuffer imported{rig.gpu, rig.arena.export_buffer(buffer.data())};
    CHECK(holds(rig.gpu, imported, 1));
    CHECK_REFUSED(rig.arena.offload("shared"), Cause::invalid_state, "is exported");
    CHECK_REFUSED(rig.arena.resume("shared"), Cause::invalid_state, "is exported");
  }
  CHECK(rig.arena.resume("shared").restored_bytes == rig.page);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("the CPU sees what kernels write to offloaded memory") {
  OffloadRig rig;
  const Buffer buffer = rig.in_pages("kv", 1);
  rig.arena.offload("kv", 2 * rig.page);
  CHECK(rig.arena.view_offloaded(buffer.data(), buffer.size()).empty());
  const std::size_t offset = 2 * rig.page + 8;
  const auto view = [&] {
    return rig.arena.view_offloaded(byte_at(buffer.data(), offset), rig.page);
  };
  if (!device_is_host && !device_is_cuda) {
    CHECK_REFUSED(view(), Cause::unavailable, "cannot let the CPU read");
    return;
  }
  const std::span<const std::byte> bytes = view();
  CHECK(same_bytes(bytes, slice(pattern(buffer.size(), 1), offset, rig.page - 8)));
  const Stream stream{rig.gpu};
  write_pattern(stream, buffer.data(), buffer.size(), 2);
  stream.synchronize();
  CHECK(same_bytes(bytes, slice(pattern(buffer.size(), 2), offset, rig.page - 8)));
}

}  // namespace
}  // namespace vmm::test
