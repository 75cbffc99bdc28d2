#pragma once

// Numbers PyTorch's allocations, so that Python can tell which blocks are younger than a graph, and
// whether anything has been allocated since it last looked. Any thread may call these.

#include <cstdint>

namespace vmm::torch {

/// Gives the block the next number, which starts at 1.
void log_allocation(const void* block);
[[nodiscard]] std::uint64_t allocation_count() noexcept;

void count_allocation_in_scope() noexcept;
[[nodiscard]] std::uint64_t allocation_count_in_scopes() noexcept;

/// While it is off, allocations are only counted. Turning it off forgets the blocks.
enum class Logging { off = 0, on = 1 };  // Python gives a `bool`.
void set_logging(Logging logging);

/// Zero for a block that was allocated before logging was turned on.
[[nodiscard]] std::uint64_t allocation_number_of(const void* block);

}  // namespace vmm::torch
