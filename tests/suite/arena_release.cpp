// Pauses that give back only some of the memory.

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/temporary_file.hpp"

namespace vmm::test {
namespace {

/// Buffers of one page each, with the seeds 1, 2, ...
std::vector<Buffer> pages_in(RealRig& rig, const char* tag, std::size_t count) {
  std::vector<Buffer> buffers;
  for (std::uint64_t seed = 1; seed <= count; ++seed) {
    buffers.push_back(rig.filled(rig.page, tag, seed));
  }
  return buffers;
}

void check_pages(const RealRig& rig, const std::vector<Buffer>& buffers) {
  std::uint64_t seed = 0;
  for (const Buffer& buffer : buffers) CHECK(holds(rig.gpu, buffer, ++seed));
}

TEST_CASE("a release gives back only what is asked, and a resume loads only that") {
  RealRig rig;
  rig.arena.configure("w", {.contents = GENERATE(Contents::keep, Contents::frozen)});
  const std::vector<Buffer> buffers = pages_in(rig, "w", 5);

  const Report first = rig.arena.release("w", rig.page + 1);
  CHECK(first.released_bytes == 2 * rig.page);
  CHECK(first.saved_bytes == 2 * rig.page);
  CHECK(rig.arena.is_paused("w"));
  CHECK_REFUSED(rig.arena.allocate(1, "w"), Cause::invalid_state, "is paused");
  for (std::size_t i = 0; i < buffers.size(); ++i) CHECK(rig.has_saved(buffers[i], i + 1));

  CHECK(rig.arena.release("w", 0).released_bytes == 0);
  CHECK(rig.arena.release("w", rig.page).saved_bytes == rig.page);
  CHECK(rig.arena.stats().resident_bytes == 2 * rig.page);
  CHECK(rig.arena.stats().paused_bytes == 3 * rig.page);
  CHECK(rig.arena.stats().backup_bytes == 3 * rig.page);

  const Report resume = rig.arena.resume();
  CHECK(resume.restored_bytes == 3 * rig.page);
  CHECK(resume.loaded_bytes == 3 * rig.page);
  check_pages(rig, buffers);

  rig.arena.release("w", rig.page);
  CHECK(rig.arena.pause().released_bytes == 4 * rig.page);
  rig.arena.resume();
  check_pages(rig, buffers);
}

TEST_CASE("a release takes first what is cheapest to bring back") {
  RealRig rig;
  rig.arena.configure("discarded", {.contents = Contents::discard});
  rig.arena.configure("packed", {.contents = Contents::frozen, .pack = true});
  const Bytes weights = weight_bytes(rig.page, 1);
  const TemporaryFile file{weights};
  const Buffer plain = rig.filled(weights, "plain");
  const Buffer packed = rig.filled(weights, "packed");
  const Buffer discarded = rig.arena.allocate(rig.page, "discarded");
  const Buffer loaded = rig.arena.allocate(rig.page, "loaded");
  rig.arena.load(loaded.data(), rig.page, {.path = file.path(), .immutable = true});
  rig.arena.pause("packed");
  rig.arena.resume();

  for (const char* next : {"discarded", "packed", "loaded", "plain"}) {
    CAPTURE(next);
    CHECK(rig.arena.stats(next).resident_bytes == rig.page);
    CHECK(rig.arena.release(Tags::all(), 1).released_bytes == rig.page);
    CHECK(rig.arena.stats(next).resident_bytes == 0);
  }
  rig.arena.resume();
  for (const Buffer* buffer : {&plain, &packed, &loaded}) CHECK(rig.has(*buffer, weights));
}

TEST_CASE("a release chooses among equally cheap chunks so as to give back no more than it must") {
  RealRig rig;
  const Buffer three = rig.filled(3 * rig.page, "w", 1);
  const Buffer one = rig.filled(rig.page, "w", 2);
  const Buffer four = rig.filled(4 * rig.page, "w", 3);
  const std::size_t pages = GENERATE(1U, 3U, 4U, 5U, 7U, 8U);
  CHECK(rig.arena.release("w", pages * rig.page).released_bytes == pages * rig.page);
}

TEST_CASE("a release can end inside a window") {
  RealRig rig;
  rig.arena.configure("w", {.pack = GENERATE(false, true), .verify = true});
  GrowableBuffer buffer = rig.arena.allocate_growable(4 * rig.page, "w");
  buffer.resize(buffer.capacity());
  const Bytes bytes = weight_bytes(buffer.size(), 1);
  rig.gpu.copy(buffer.data(), bytes.data(), bytes.size());

  CHECK(rig.arena.release("w", rig.page).released_bytes == rig.page);
  CHECK(rig.arena.release("w", rig.page).saved_bytes == 0);
  const Report resume = rig.arena.resume();
  CHECK(resume.kept_bytes == 2 * rig.page);
  CHECK(resume.loaded_bytes <= 2 * rig.page);
  CHECK(same_bytes(download(rig.gpu, buffer.data(), buffer.size()), bytes));
}

TEST_CASE("unkept bytes are filled after a release even where their memory stayed") {
  RealRig rig;
  rig.arena.configure("kv", {.contents = Contents::poison});
  const std::vector<Buffer> buffers = pages_in(rig, "kv", 3);
  for (const Buffer& buffer : buffers) rig.arena.mark(buffer.data(), 100, Mark::keep);
  rig.arena.release("kv", 1);
  rig.arena.resume();
  std::uint64_t seed = 0;
  for (const Buffer& buffer : buffers) {
    CHECK(holds(rig.gpu, buffer.data(), 100, ++seed));
    CHECK(is_filled(rig.gpu, byte_at(buffer.data(), 100), rig.page - 100, poison_byte));
  }
}

TEST_CASE("a resume after a release does not wait for other work on the device") {
  RealRig rig;
  const Stream other{rig.gpu};
  prepare_work();
  rig.arena.configure("w", {.retain = true});
  const std::vector<Buffer> buffers = pages_in(rig, "w", 2);
  rig.arena.release("w", 1);
  const Gate gate{other};
  rig.arena.resume();
  // ROCm's map waits for the device, whatever the library does.
  CHECK((gate.is_closed() || !(device_is_host || device_is_cuda)));
}

TEST_CASE("a release gives back a tag with aliases whole, and buffers can be freed after it") {
  RealRig rig;
  std::array views{rig.arena.allocate_growable(2 * rig.page, "kv"),
                   rig.arena.allocate_growable(2 * rig.page, "kv")};
  views[0].resize(2 * rig.page);
  upload(rig.gpu, views[0], 1);
  views[1].alias(0, views[0], 0, rig.page);
  std::vector<Buffer> buffers = pages_in(rig, "w", 3);

  CHECK(rig.arena.release(Tags::all(), 3 * rig.page).released_bytes == 3 * rig.page);
  CHECK(rig.arena.stats("kv").resident_bytes == 0);
  buffers.resize(1);
  CHECK(rig.arena.stats("w").resident_bytes + rig.arena.stats("w").paused_bytes == rig.page);
  rig.arena.resume();
  check_pages(rig, buffers);
  CHECK(holds(rig.gpu, views[0], 1));
  CHECK(holds(rig.gpu, views[1].data(), rig.page, 1));
}

TEST_CASE("a free on a stream gives back a released tag's memory at once") {
  RealRig rig;
  const Stream stream{rig.gpu};
  std::vector<Buffer> buffers = pages_in(rig, "w", 3);
  rig.arena.release("w", rig.page);
  for (Buffer& buffer : buffers) rig.arena.deallocate_async(std::move(buffer), stream);
  CHECK(rig.arena.stats() == Stats{});
}

TEST_CASE("a tag that was released in part cannot go on with other contents") {
  RealRig rig;
  const std::vector<Buffer> buffers = pages_in(rig, "w", 2);
  rig.arena.release_with("w", rig.page, {.contents = Contents::zero});
  CHECK_REFUSED(rig.arena.pause_with("w", {.contents = Contents::keep}), Cause::invalid_state,
                "other contents");
  CHECK(rig.arena.pause_with("w", {.contents = Contents::zero}).released_bytes == rig.page);
}

TEST_CASE("a tag that was released in part can be discarded, except for what is marked") {
  RealRig rig;
  const std::vector<Buffer> buffers = pages_in(rig, "w", 4);
  const Bytes first = download(rig.gpu, buffers[0].data(), rig.page);
  const Bytes last = download(rig.gpu, buffers[3].data(), rig.page);
  const Bytes unmarked = download(rig.gpu, buffers[2].data(), rig.page);
  for (const std::size_t i : {0U, 3U}) rig.arena.mark(buffers[i].data(), rig.page, Mark::keep);
  rig.arena.release("w", 2 * rig.page);
  const auto refuse = [] { throw Cancelled{}; };
  CHECK_THROWS_AS(rig.arena.pause_with("w", {.contents = Contents::discard, .confirm = refuse}),
                  Cancelled);
  rig.arena.resume();
  CHECK(rig.has(buffers[2], unmarked));

  rig.arena.release("w", 2 * rig.page);
  CHECK(rig.arena.pause_with("w", {.contents = Contents::discard}).released_bytes == 2 * rig.page);
  CHECK(rig.arena.stats().backup_bytes == 2 * rig.page);
  CHECK(rig.arena.resume().loaded_bytes == 2 * rig.page);
  CHECK(rig.has(buffers[0], first));
  CHECK(rig.has(buffers[3], last));
}

TEST_CASE("what a release left on the device is not given up for a file that has changed since") {
  RealRig rig;
  const Bytes bytes = pattern(rig.page, 1);
  const TemporaryFile file{bytes};
  GrowableBuffer buffer = rig.arena.allocate_growable(2 * rig.page, "w");
  buffer.resize(buffer.capacity());
  upload(rig.gpu, buffer.data(), rig.page, 2);
  std::byte* loaded = byte_at(buffer.data(), rig.page);
  rig.arena.load(loaded, rig.page, {.path = file.path(), .immutable = true});
  rig.arena.release("w", rig.page);
  file.overwrite(0, pattern(rig.page, 3));

  CHECK(rig.arena.pause().released_bytes == rig.page);
  CHECK(same_bytes(slice(rig.backup_of(buffer.data(), buffer.size()), rig.page, rig.page), bytes));
  rig.arena.resume();
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), rig.page, 2));
  CHECK(holds(rig.gpu, loaded, rig.page, 1));
}

TEST_CASE("a series of releases goes on rightly after frees and failures in between") {
  RealRig rig;
  std::vector<Buffer> buffers(12);
  for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i] = rig.filled(rig.page, "a", i);
  const auto release_two = [&](std::size_t live) {
    for (int i = 0; i < 2; ++i) {
      const Report report = rig.arena.release("a", 1);
      CHECK(report.released_bytes == rig.page);
      CHECK(report.saved_bytes == rig.page);
      CHECK(report.kept_bytes == live * rig.page);
    }
  };
  release_two(12);
  buffers.front().reset();
  buffers.back().reset();
  release_two(10);
  CHECK_THROWS_AS(rig.arena.release_with("a", 3 * rig.page, {.confirm = [] { throw Cancelled{}; }}),
                  Cancelled);
  while (rig.arena.stats().resident_bytes != 0) {
    CHECK(rig.arena.release("a", 1).released_bytes == rig.page);
  }
  CHECK(rig.arena.resume().loaded_bytes == 10 * rig.page);
  for (std::uint64_t seed = 1; seed < 11; ++seed) CHECK(holds(rig.gpu, buffers[seed], seed));
}

}  // namespace
}  // namespace vmm::test
