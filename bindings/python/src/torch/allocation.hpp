#pragma once

// Every allocation of PyTorch's goes through here, so none is ever given paused or frozen memory.

#include <cstddef>
#include <functional>

#include "torch_library.hpp"

namespace vmm::torch {

/// One attempt of PyTorch's allocator, for a size.
using AskTorch = std::function<DataPtr(std::size_t)>;

/// Gets a block where the open scopes want it.
[[nodiscard]] DataPtr allocate(std::size_t size, const AskTorch& ask_torch);

/// Says whether a block is to be kept from a new tensor although it is
/// writable.
using BlockTest = bool (*)(int device, const void* block);
void avoid_blocks(BlockTest test) noexcept;

/// For the pools that vmm makes.
[[nodiscard]] SegmentFunctions segment_functions() noexcept;

/// PyTorch's own `empty_cache`, with nothing of vmm's in its way. `{0, 0}` means every pool.
/// Returns whether anything was in its way.
bool empty_cache(PoolId pool = {});

/// A placeholder is a block that PyTorch offered for a new tensor, but is paused or to be avoided.
/// vmm keeps it, so that PyTorch offers another. They can be freed at any time. Returns whether
/// there were any.
bool free_placeholders();

}  // namespace vmm::torch
