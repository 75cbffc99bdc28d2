// Frozen tags, change detection, verification and packing.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <vector>

#include "suite/arena_rig.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a frozen tag is saved once and is read-only from its first pause on") {
  RealRig rig;
  rig.arena.configure("w", {.contents = Contents::frozen});
  const Buffer large = rig.filled(rig.page + 7, "w", 1);
  const Buffer small = rig.filled(512, "w", 2);
  CHECK_FALSE(rig.arena.is_frozen("w"));

  for (const std::size_t copied : {large.size() + small.size(), std::size_t{0}}) {
    const Report report = rig.arena.pause();
    CHECK(report.saved_bytes == copied);
    CHECK(report.kept_bytes == large.size() + small.size());
    rig.arena.resume();
    CHECK(rig.arena.is_frozen("w"));
    CHECK_THROWS_AS(rig.gpu.fill(large.data(), std::byte{0}, 16), Error);
    CHECK_THROWS_AS(upload(rig.gpu, small, 3), Error);
    CHECK(holds(rig.gpu, large, 1));
    CHECK(holds(rig.gpu, small, 2));
  }
  CHECK_REFUSED(rig.arena.allocate(1, "w"), Cause::invalid_state, "\"w\" is frozen");
  CHECK_REFUSED(rig.arena.mark(small.data(), 1, Mark::skip), Cause::invalid_state, "is frozen");
}

TEST_CASE("an update between unfreeze and freeze is saved") {
  RealRig rig;
  const Buffer buffer = rig.filled(rig.page, "w", 1);
  const Stream stream{rig.gpu};
  rig.arena.freeze("w");
  CHECK_THROWS_AS(upload(rig.gpu, buffer, 2), Error);
  rig.arena.pause();
  rig.arena.resume();

  rig.arena.unfreeze("w");
  CHECK(rig.arena.stats().backup_bytes == rig.page);
  delay(stream, std::chrono::milliseconds{10});
  write_pattern(stream, buffer.data(), buffer.size(), 2);
  rig.arena.freeze("w");
  CHECK(rig.arena.pause().saved_bytes == buffer.size());
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 2));
  CHECK(rig.arena.pause().saved_bytes == 0);
}

TEST_CASE("change detection copies only the frames that changed") {
  RealRig rig;
  rig.arena.configure("w", {.detect_changes = true});
  Bytes bytes = pattern(rig.page + 3, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const auto cycle = [&] {
    const std::size_t saved = rig.arena.pause().saved_bytes;
    rig.arena.resume();
    CHECK(rig.has(buffer, bytes));
    return saved;
  };
  const auto flip = [&](std::size_t at) {
    bytes[at] ^= std::byte{1};
    rig.gpu.copy(byte_at(buffer.data(), at), &bytes[at], 1);
  };

  CHECK(cycle() == bytes.size());
  CHECK(cycle() == 0);
  flip(detail::frame_bytes + 1);
  flip(bytes.size() - 1);
  CHECK(cycle() == detail::frame_bytes + 3);
}

TEST_CASE("verify catches a damaged backup and leaves the tag paused") {
  RealRig rig;
  rig.arena.configure("w", {.verify = true});
  const Buffer buffer = rig.filled(300_KiB, "w", 1);
  rig.arena.pause();
  auto& stored = const_cast<std::byte&>(rig.arena.view_backup(buffer.data(), 300_KiB).back());

  stored ^= std::byte{4};
  CHECK_REFUSED(rig.arena.resume(), Cause::damaged, "in tag \"w\" are not what was saved");
  CHECK(rig.arena.stats().resident_bytes == 0);
  stored ^= std::byte{4};
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("packing is lossless at odd sizes and offsets") {
  RealRig rig;
  rig.arena.configure("w", {.contents = Contents::poison,
                            .pack = true,
                            .verify = true,
                            .storage = GENERATE(Storage::host, Storage::disk)});
  const Bytes bytes = weight_bytes(700'001, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const std::vector<detail::Range> kept{
      {1, 2}, {7, 40'000}, {40'002, 300'001}, {300'018, 600'000}, {600'006, 700'001}};
  Bytes wanted(bytes.size(), poison_byte);
  for (const detail::Range range : kept) {
    rig.arena.mark(byte_at(buffer.data(), range.begin), range.size(), Mark::keep);
    std::copy_n(&bytes[range.begin], range.size(), &wanted[range.begin]);
  }

  const Report report = rig.arena.pause();
  CHECK(report.saved_bytes < report.kept_bytes * 9 / 10);
  for (const detail::Range range : kept) {
    CHECK(same_bytes(rig.backup_of(byte_at(buffer.data(), range.begin), range.size()),
                     {&bytes[range.begin], range.size()}));
  }
  CHECK(rig.arena.view_backup(byte_at(buffer.data(), 7), 100).empty());
  CHECK(rig.arena.resume().loaded_bytes == report.saved_bytes);
  CHECK(rig.has(buffer, wanted));
}

TEST_CASE("a packed tag follows its data from weights to one value to noise and back") {
  constexpr std::size_t size = 512_KiB;
  RealRig rig;
  rig.arena.configure("w", {.retain = true, .detect_changes = GENERATE(false, true), .pack = true});
  const Buffer buffer = rig.arena.allocate(size, "w");
  const auto host_bytes_for = [&](const Bytes& bytes) {
    rig.gpu.copy(buffer.data(), bytes.data(), size);
    rig.arena.pause();
    rig.arena.resume();
    CHECK(rig.has(buffer, bytes));
    return rig.arena.stats().backup_bytes;
  };

  CHECK(host_bytes_for(weight_bytes(size, 1)) <= size * 3 / 4);
  CHECK(host_bytes_for(Bytes(size)) == 0);
  CHECK(host_bytes_for(Bytes(size, std::byte{0x5a})) == 0);
  CHECK(host_bytes_for(pattern(size, 2)) == size);
  CHECK(host_bytes_for(weight_bytes(size, 3)) <= size * 3 / 4);
}

TEST_CASE("a packed backup that has outgrown its memory gets room to grow again") {
  constexpr std::size_t size = 2_MiB;
  constexpr std::size_t noise_in_each_step = size / 32;
  RealRig rig;
  rig.arena.configure("w", {.retain = true, .pack = true});
  const Buffer buffer = rig.arena.allocate(size, "w");
  std::vector<std::size_t> saved;
  std::vector<std::size_t> held;
  for (std::size_t step = 0; step < 3; ++step) {
    Bytes bytes = weight_bytes(size, 1);
    std::ranges::copy(pattern(step * noise_in_each_step, 2), bytes.begin());
    rig.gpu.copy(buffer.data(), bytes.data(), size);
    saved.push_back(rig.arena.pause().saved_bytes);
    held.push_back(rig.arena.stats().backup_bytes);
    rig.arena.resume();
    CHECK(rig.has(buffer, bytes));
  }
  REQUIRE(saved[1] > held[0]);
  REQUIRE(saved[2] - saved[1] > held[0] - saved[0]);  // More than the room that it had at first.
  CHECK(held[2] == held[1]);
  CHECK(held[1] < saved[1] * 104 / 100);
}

TEST_CASE("data that does not shrink is stored plain") {
  RealRig rig;
  rig.arena.configure("w", {.pack = true});
  const Buffer buffer = rig.filled(256_KiB, "w", 1);
  CHECK(rig.arena.pause().saved_bytes == 256_KiB);
  CHECK(same_bytes(rig.arena.view_backup(buffer.data(), 256_KiB), pattern(256_KiB, 1)));
}

TEST_CASE("two frozen and packed models that do not fit together take turns") {
  const Quota quota;
  RealRig rig{{.quota = quota}};
  quota.set_limit(rig.page);
  const Bytes first_bytes = weight_bytes(300_KiB, 1);
  const Bytes second_bytes = weight_bytes(300_KiB, 2);
  for (const char* tag : {"first", "second"}) {
    rig.arena.configure(tag, {.contents = Contents::frozen, .pack = true});
  }
  const Buffer first = rig.filled(first_bytes, "first");
  rig.arena.pause();
  const Buffer second = rig.filled(second_bytes, "second");

  CHECK(rig.arena.swap("second", "first").saved_bytes != 0);
  CHECK(rig.has(first, first_bytes));
  CHECK(rig.arena.swap("first", "second").saved_bytes == 0);
  CHECK(rig.has(second, second_bytes));
  CHECK(quota.used() == rig.page);
}

}  // namespace
}  // namespace vmm::test
