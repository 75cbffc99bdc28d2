#pragma once

// Forbids and allows access to many storages at once. Python owns the table, and a weak reference
// to each storage in it.

#include <algorithm>
#include <cstdint>
#include <span>

#include "layout.hpp"

namespace vmm::torch {

struct StorageRow {
  void* impl;
  const void* address;  ///< Where its memory was when it was listed.
  std::uint64_t is_forbidden;
  std::uint64_t flags_before;

  [[nodiscard]] bool is_in_place() const noexcept { return Storage{impl}.address() == address; }
};

/// Leaves out the storages that have other memory by now.
inline void forbid(std::span<StorageRow> rows) noexcept {
  for (StorageRow& row : rows) {
    if (row.is_forbidden != 0 || !row.is_in_place()) continue;
    row.flags_before = Storage{row.impl}.flags();
    row.is_forbidden = 1;
    Storage{row.impl}.set_flags(layout.forbidding_flags);
  }
}

inline void allow(std::span<StorageRow> rows) noexcept {
  for (StorageRow& row : rows) {
    if (row.is_forbidden != 0) Storage{row.impl}.set_flags(row.flags_before);
    row.is_forbidden = 0;
  }
}

[[nodiscard]] inline bool are_in_place(std::span<const StorageRow> rows) noexcept {
  return std::ranges::all_of(rows, &StorageRow::is_in_place);
}

}  // namespace vmm::torch
