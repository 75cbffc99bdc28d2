#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "suite/arena_rig.hpp"
#include "support/temporary_file.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::test {

/// For a `TemporaryFile`. Leases work on tmpfs, while a container's /tmp is often on overlayfs.
inline constexpr const char* leasable_name = "/dev/shm/vmm-test";

inline void require_file_leases() {
  const TemporaryFile file{{}, leasable_name};
  const detail::FileDescriptor opened{::open(file.path().c_str(), O_RDONLY | O_CLOEXEC), "open"};
  if (::fcntl(opened.get(), F_SETLEASE, F_RDLCK) != 0) SKIP("this system has no file leases");
}

/// Writes new bytes over all of a file, and leaves its size and its time of modification.
inline void overwrite_unnoticeably(const TemporaryFile& file, std::uint64_t seed) {
  const auto time = std::filesystem::last_write_time(file.path());
  file.overwrite(0, pattern(std::filesystem::file_size(file.path()), seed));
  std::filesystem::last_write_time(file.path(), time);
}

/// Tag "w": a growable buffer of five pages, of which the first is in no file. The rest come from
/// two parts of a file, in the opposite order and at odd offsets.
struct FileRig : RealRig {
  explicit FileRig(TagOptions options = {}, ArenaOptions arena_options = {},
                   const std::string& name = leasable_name)
      : RealRig(std::move(arena_options)), file(in_file, name) {
    arena.configure("w", std::move(options));
    buffer = arena.allocate_growable(5 * page, "w");
    buffer.resize(buffer.capacity());
    upload(gpu, buffer.data(), page, 2);
  }

  void load() {
    arena.load(byte_at(buffer.data(), page), 2 * page, {file.path(), 2 * page + 9});
    arena.load(byte_at(buffer.data(), 3 * page), 2 * page, {file.path(), 1});
  }

  [[nodiscard]] Bytes expected() const {
    Bytes bytes = pattern(page, 2);
    for (const std::size_t offset : {2 * page + 9, std::size_t{1}}) {
      const Bytes part = slice(in_file, offset, 2 * page);
      bytes.insert(bytes.end(), part.begin(), part.end());
    }
    return bytes;
  }

  [[nodiscard]] Comparison is_intact() const {
    return same_bytes(download(gpu, buffer.data(), buffer.size()), expected());
  }

  const Bytes in_file = pattern(5 * page, 1);
  const TemporaryFile file;
  GrowableBuffer<DefaultBackend> buffer;
};

}  // namespace vmm::test
