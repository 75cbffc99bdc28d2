#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "vmm/tag_options.hpp"

namespace vmm {

/// Some bytes of device memory.
struct ByteRange {
  const void* data = nullptr;
  std::size_t size = 0;
};

/// For one call of `pause_with` or another function whose name ends so. Nothing of it is kept.
struct PauseOptions {
  /// For an allocator that is built on the arena's buffers. It lists the bytes that hold nothing,
  /// in any order; they are not saved, and come back unspecified. It runs after `before_unmap`,
  /// while `is_writable` is false for the tags, so an allocator that asks that after each
  /// allocation never hands out what it has listed. If it throws, the call fails.
  std::function<std::vector<ByteRange>()> find_unused = {};
  /// Stands in for each tag's `TagOptions::contents`; marks still override it. It cannot be
  /// `frozen`, and for a frozen tag it can only be `keep`. A tag that has been released in part
  /// goes on with the contents that it began with, or with `discard`, which also drops what was
  /// saved of it.
  std::optional<Contents> contents = {};
  /// For agreeing with other processes. It is called once, when all that is left cannot fail, even
  /// if there is nothing to do. If it throws, the call fails; a pause or a release has then lost
  /// nothing, not even contents that it was to discard, and `prepare_with` and `save_ahead_with`
  /// give back the storage that they got.
  std::function<void()> confirm = {};
};

}  // namespace vmm
