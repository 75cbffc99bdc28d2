#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// Some bytes of device memory.
struct ByteRange {
  const void* data = nullptr;
  std::size_t size = 0;
};

/// For one call of `pause_with`, `swap_with` or `prepare_with`. Nothing of it is kept.
struct PauseOptions {
  /// For an allocator that is built on the arena's buffers. It lists the bytes that hold nothing,
  /// in any order; they are not saved, and come back unspecified. It runs after `before_unmap`,
  /// while `is_writable` is false for the tags, so an allocator that asks that after each
  /// allocation never hands out what it has listed. If it throws, the call fails.
  std::function<std::vector<ByteRange>()> find_unused = {};
};

}  // namespace vmm
