// Buffers that are loaded from files, which are then their backups.

#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/temporary_file.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::test {
namespace {

FileRange immutable_range(const TemporaryFile& file, std::uint64_t offset) {
  return {.path = file.path(), .offset = offset, .immutable = true};
}

/// A buffer of a few batches that is loaded from an odd offset. The file is declared immutable, so
/// that it is the backup on any file system, and nothing protects it.
struct LoadedRig : RealRig {
  static constexpr std::size_t size = 5_MiB + 77;
  static constexpr std::size_t offset = 1001;

  explicit LoadedRig(TagOptions options = {}) {
    arena.configure("w", std::move(options));
    buffer = arena.allocate(size, "w");
    load_report = arena.load(buffer.data(), size, immutable_range(file, offset));
  }

  const Bytes in_file = pattern(offset + size + 5, 1);
  const TemporaryFile file{in_file};
  Bytes expected = slice(in_file, offset, size);
  Buffer buffer;
  Report load_report;
};

TEST_CASE("a tag that its file backs is paused without a copy, and resumed from the file") {
  LoadedRig rig{{.contents = GENERATE(Contents::keep, Contents::frozen)}};
  CHECK(rig.load_report.loaded_bytes == rig.size);
  CHECK(rig.has(rig.buffer, rig.expected));
  for (int cycle = 0; cycle < 2; ++cycle) {
    const Report pause = rig.arena.pause();
    CHECK(pause.kept_bytes == rig.size);
    CHECK(pause.saved_bytes == 0);
    CHECK(rig.arena.host_bytes() == 0);
    CHECK(rig.arena.stats().resident_bytes == 0);
    CHECK(same_bytes(rig.backup_of(byte_at(rig.buffer.data(), 3), rig.size - 4),
                     slice(rig.expected, 3, rig.size - 4)));
    CHECK(rig.arena.view_backup(rig.buffer.data(), 1).empty());
    CHECK(rig.arena.resume().loaded_bytes == rig.size);
    CHECK(rig.has(rig.buffer, rig.expected));
  }
}

TEST_CASE("what was changed after a load is saved as usual") {
  LoadedRig rig{{.pack = GENERATE(false, true)}};
  rig.arena.pause();
  rig.arena.resume();
  rig.expected[1_MiB + 1] ^= std::byte{1};
  rig.gpu.copy(rig.buffer.data(), rig.expected.data(), rig.size);
  CHECK(rig.arena.pause().saved_bytes == detail::frame_bytes);
  CHECK(same_bytes(rig.backup_of(rig.buffer.data(), rig.size), rig.expected));
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
}

TEST_CASE("ranges of several files can share a buffer with bytes that were never loaded") {
  RealRig rig;
  const Bytes first = pattern(700_KiB, 1);
  const Bytes second = pattern(700_KiB, 2);
  const TemporaryFile a{first};
  const TemporaryFile b{second, "vmm \"%s\" \n\xc3\xa9"};
  Bytes expected = pattern(2_MiB, 3);
  const Buffer buffer = rig.filled(expected, "w");
  const Buffer small = rig.arena.allocate(100, "w");
  const auto part = [&](std::size_t at, std::size_t size, const TemporaryFile& file,
                        std::size_t from) {
    std::copy_n((&file == &a ? first : second).data() + from, size, expected.data() + at);
    return LoadRange{byte_at(buffer.data(), at), size, immutable_range(file, from)};
  };
  rig.arena.load_all(std::vector{part(600_KiB + 1, 1, b, 9), part(1, 600_KiB, a, 7),
                                 part(1_MiB + 3, 500_KiB, b, 0), part(0, 0, a, 700_KiB),
                                 LoadRange{small.data(), 100, immutable_range(a, 1)}});
  CHECK(rig.arena.pause().saved_bytes == 2_MiB - 1100_KiB - 1);
  rig.arena.resume();
  CHECK(rig.has(buffer, expected));

  const LoadRange again = part(300_KiB, 10, b, 50);  // Inside a frame of the first load.
  rig.arena.load(again.data, again.size, again.from);
  rig.arena.pause();
  rig.arena.resume();
  CHECK(rig.has(buffer, expected));
  CHECK(rig.has(small, slice(first, 1, 100)));
}

TEST_CASE("a file still backs its tag after it is replaced, renamed or deleted") {
  LoadedRig rig;
  const TemporaryFile other{pattern(rig.in_file.size(), 2)};
  rig.arena.pause();
  std::filesystem::rename(other.path(), rig.file.path());
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
  std::filesystem::remove(rig.file.path());
  CHECK(rig.arena.pause().saved_bytes == 0);
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
}

TEST_CASE("an immutable file that is damaged during a pause fails each resume until it is mended") {
  LoadedRig rig{{.contents = GENERATE(Contents::keep, Contents::frozen)}};
  const bool truncates = GENERATE(false, true);
  rig.arena.pause();
  if (truncates) {
    std::filesystem::resize_file(rig.file.path(), 4_MiB);
  } else {
    rig.file.overwrite(4_MiB, Bytes{~rig.in_file[4_MiB]});
  }
  const char* reason = truncates ? "is truncated" : "has changed since it was loaded";
  CHECK_REFUSED(rig.arena.resume(), Cause::damaged, reason);
  CHECK_REFUSED(rig.arena.resume_async().wait(), Cause::damaged, rig.file.path().c_str());
  CHECK_REFUSED(rig.backup_of(rig.buffer.data(), rig.size), Cause::damaged, reason);
  CHECK(rig.arena.is_paused("w"));
  CHECK(rig.arena.stats().resident_bytes == 0);

  rig.file.overwrite(0, rig.in_file);
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
}

TEST_CASE("a file that is rewritten while its tag is awake loses nothing") {
  LoadedRig rig{{.contents = GENERATE(Contents::keep, Contents::frozen)}};
  const Buffer never_loaded = rig.filled(100, "w", 2);
  rig.arena.pause();
  rig.arena.resume();
  rig.file.overwrite(0, pattern(rig.in_file.size(), 3));
  CHECK(rig.arena.pause().saved_bytes >= rig.size);
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
  CHECK(holds(rig.gpu, never_loaded, 2));
}

TEST_CASE("work that is blocked on a buffer never sees bytes from a changed file") {
  LoadedRig rig;
  const Stream stream{rig.gpu};
  rig.arena.pause();
  rig.file.overwrite(rig.offset, Bytes{~rig.expected[0]});
  const Transfer transfer = rig.arena.resume_async();
  CHECK_REFUSED(transfer.block(stream, rig.buffer), Cause::damaged);
  CHECK_REFUSED(transfer.wait(), Cause::damaged);
}

TEST_CASE("a callback can stand in for the file, and is kept only while bytes are tied to it") {
  RealRig rig;
  auto bytes = std::make_shared<Bytes>(pattern(3_MiB, 1));
  const std::weak_ptr<Bytes> watch = bytes;
  std::atomic<bool> fails{false};
  Buffer buffer = rig.arena.allocate(2_MiB + 1, "w");
  rig.arena.load(buffer.data(), buffer.size(),
                 {"remote", 5, [&fails, bytes](std::uint64_t offset, std::span<std::byte> to) {
                    if (fails) throw Cancelled{};
                    std::copy_n(bytes->data() + offset, to.size(), to.data());
                  }});
  const Bytes expected = slice(*bytes, 5, buffer.size());
  CHECK(rig.arena.pause().saved_bytes == 0);

  fails = true;
  CHECK_THROWS_AS(rig.arena.resume(), Cancelled);
  fails = false;
  (*bytes)[5] ^= std::byte{1};
  CHECK_REFUSED(rig.arena.resume(), Cause::damaged, "\"remote\" has changed");
  (*bytes)[5] ^= std::byte{1};
  rig.arena.resume();
  CHECK(rig.has(buffer, expected));

  bytes.reset();
  CHECK_FALSE(watch.expired());
  buffer.reset();
  CHECK(watch.expired());
}

TEST_CASE("a file takes one descriptor however often it is loaded from") {
  RealRig rig;
  const TemporaryFile file{pattern(1_KiB, 1)};
  const auto descriptors = [&] {
    std::size_t count = 0;
    for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
      std::error_code closed;
      count += std::filesystem::equivalent(entry, file.path(), closed) ? 1 : 0;
    }
    return count;
  };
  std::vector<Buffer> buffers;
  for (std::size_t i = 0; i < 20; ++i) {
    buffers.push_back(rig.arena.allocate(10, "w"));
    rig.arena.load(buffers.back().data(), 10, immutable_range(file, i));
  }
  CHECK(descriptors() == 1);
  rig.arena.pause();
  buffers.clear();
  CHECK(descriptors() == 0);
}

TEST_CASE("bytes that a tag does not keep are not read from the file again") {
  LoadedRig rig{{.contents = Contents::zero}};
  rig.arena.mark(rig.buffer.data(), 1_MiB + 10, Mark::keep);
  CHECK(rig.arena.pause().saved_bytes == 10);
  CHECK(rig.arena.resume().loaded_bytes == 1_MiB + 10);
  std::fill(rig.expected.begin() + 1_MiB + 10, rig.expected.end(), std::byte{0});
  CHECK(rig.has(rig.buffer, rig.expected));
}

TEST_CASE("a load that cannot work names the cause and changes nothing") {
  LoadedRig rig;
  const std::string& path = rig.file.path();
  void* data = rig.buffer.data();
  const auto load = [&](void* to, std::size_t size, const FileRange& from) {
    rig.arena.load_all(std::vector<LoadRange>{{data, 1, {path, 0}}, {to, size, from}});
  };
  void* rest = byte_at(data, 1);
  CHECK_REFUSED(load(rest, 1, {path + ".gone"}), Cause::system, ".gone\" (No such file");
  CHECK_REFUSED(load(rest, 1, {"/"}), Cause::invalid_argument, "not a regular file");
  CHECK_REFUSED(load(rest, 1, {path + std::string(1, '\0')}), Cause::invalid_argument, "null");
  CHECK_REFUSED(load(rest, 2, {path, rig.in_file.size() - 1}), Cause::invalid_argument, "too few");
  CHECK_REFUSED(load(rest, 2, {path, UINT64_MAX}), Cause::invalid_argument, "too few");
  CHECK_REFUSED(load(rest, rig.size, {path}), Cause::invalid_argument, "lie outside");
  CHECK_REFUSED(load(&rig, 1, {path}), Cause::invalid_argument, "not in a live buffer");
  CHECK_REFUSED(load(data, 2, {path}), Cause::invalid_argument, "overlap");
  const GrowableBuffer growable = rig.arena.allocate_growable(rig.page, "w");
  CHECK_REFUSED(load(growable.data(), 1, {path}), Cause::invalid_argument, "not all committed");
  rig.arena.freeze("w");
  CHECK_REFUSED(load(rest, 1, {path}), Cause::invalid_state, "\"w\" is frozen");
  rig.arena.pause();
  CHECK_REFUSED(load(rest, 1, {path}), Cause::invalid_state, "\"w\" is paused");
  rig.arena.resume();
  CHECK(rig.has(rig.buffer, rig.expected));
}

}  // namespace
}  // namespace vmm::test
