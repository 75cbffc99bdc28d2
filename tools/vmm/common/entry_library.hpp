#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

#include "common/status.hpp"

namespace vmm::run {

/// What the entry library says about itself. That library is the libcuda.so.1 which `vmm run`
/// writes for the installed driver. It has an entry point for each of the driver's functions, which
/// jumps to the shim with the entry point's number as the bits of a third floating-point argument.
struct EntryLibrary {
  static constexpr const char* own_symbol = "vmm_run_entry_library";
  static constexpr const char* shim_symbol = "vmm_run_enter";
  static constexpr std::size_t entry_point_size = 16;
  /// These entry points follow those of the exports, for what only `cuGetProcAddress` finds.
  static constexpr std::size_t spare_count = 1024;

  /// The names of the exports follow each other in order, each with a null at its end.
  [[nodiscard]] const char* first_name() const { return at(names_offset); }

  [[nodiscard]] void* entry_point(std::size_t number) const {
    return const_cast<char*>(at(code_offset)) + number * entry_point_size;
  }

  [[nodiscard]] const char* at(std::int64_t offset) const {
    return reinterpret_cast<const char*>(this) + offset;
  }

  FixedText<PATH_MAX> driver;  ///< The path of the real libcuda.so.1.
  FixedText<PATH_MAX> libvmm;
  std::uint32_t export_count = 0;
  std::uint32_t driver_imports_itself = 0;  ///< The loader resolves its uses of its own functions.
  std::int64_t names_offset = 0;            ///< From this object, like the next.
  std::int64_t code_offset = 0;
};

}  // namespace vmm::run
