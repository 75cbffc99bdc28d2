#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// Where some bytes start in a file. Any offset will do.
struct FileRange {
  std::string path;
  std::uint64_t offset = 0;
  /// If set, it stands in for the file, and `path` only names it in errors. It fills `to` with the
  /// bytes at an offset, or throws. Several threads call it at once, in the load and in every
  /// resume, and it must not call the arena. It is kept while any byte is tied to it.
  std::function<void(std::uint64_t offset, std::span<std::byte> to)> read = {};
  /// A promise that nobody writes to the file while bytes are tied to it. It then backs them even
  /// where it cannot be protected from writers, as on a network file system. If the promise is
  /// broken while a tag is paused, the resume throws `Cause::damaged`.
  bool immutable = false;
};

/// Some bytes of one buffer, and where they come from.
struct LoadRange {
  void* data = nullptr;
  std::size_t size = 0;
  FileRange from = {};
};

}  // namespace vmm
