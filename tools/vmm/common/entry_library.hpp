#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/status.hpp"

namespace vmm::run {

/// What the entry library says about itself. That library is the libcuda.so.1 which `vmm run`
/// writes for the installed driver. It has an entry point for each of the driver's functions, which
/// jumps to the shim with the entry point's number as the bits of a third floating-point argument.
struct EntryLibrary {
  static constexpr const char* own_symbol = "vmm_run_entry_library";
  /// The shim's functions. The second is for the frequent queries.
  static constexpr std::array shim_symbols{"vmm_run_enter", "vmm_run_enter_query"};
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

/// The CUDA runtime makes several of these calls for each kernel. Each has at most three arguments,
/// so passing them on takes a fraction of the time.
inline bool is_frequent_query(std::string_view name) {
  constexpr std::array<std::string_view, 7> names{
      "cuCtxGetCurrent",           "cuCtxSetCurrent",     "cuCtxGetDevice",
      "cuCtxGetDevice_v2",         "cuStreamIsCapturing", "cuStreamIsCapturing_ptsz",
      "cuDevicePrimaryCtxGetState"};
  return std::ranges::find(names, name) != names.end();
}

}  // namespace vmm::run
