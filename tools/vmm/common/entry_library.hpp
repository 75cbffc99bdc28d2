#pragma once

#include <algorithm>
#include <array>
#include <atomic>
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
  static constexpr const char* shim_symbol = "vmm_run_enter";
  /// The CUDA runtime makes several of these calls for each kernel, and they need nothing from the
  /// shim. Each jumps through a target of its own, which the shim sets to the driver's function.
  static constexpr std::array<std::string_view, 7> direct_functions{
      "cuCtxGetCurrent",           "cuCtxSetCurrent",     "cuCtxGetDevice",
      "cuCtxGetDevice_v2",         "cuStreamIsCapturing", "cuStreamIsCapturing_ptsz",
      "cuDevicePrimaryCtxGetState"};
  /// The targets of the direct functions come first, and then the one that all others share.
  static constexpr std::size_t target_count = direct_functions.size() + 1;
  static constexpr std::size_t entry_point_size = 16;
  /// These entry points follow those of the exports, for what only `cuGetProcAddress` finds.
  static constexpr std::size_t spare_count = 1024;

  /// The names of the exports follow each other in order, each with a null at its end.
  [[nodiscard]] const char* first_name() const { return at(names_offset); }

  [[nodiscard]] void* entry_point(std::size_t number) const {
    return const_cast<char*>(at(code_offset)) + number * entry_point_size;
  }

  [[nodiscard]] static std::size_t target_index_of(std::string_view name) {
    const auto* const found = std::ranges::find(direct_functions, name);
    return static_cast<std::size_t>(found - direct_functions.begin());
  }

  /// If `name` is a direct function, its entry point jumps to `real` from now on.
  void bypass_shim_if_direct(std::string_view name, void* real) const {
    const std::size_t index = target_index_of(name);
    if (index == direct_functions.size()) return;
    auto* const targets = reinterpret_cast<void**>(const_cast<char*>(at(targets_offset)));
    std::atomic_ref{targets[index]}.store(real);
  }

  [[nodiscard]] const char* at(std::int64_t offset) const {
    return reinterpret_cast<const char*>(this) + offset;
  }

  FixedText<PATH_MAX> driver;  ///< The path of the real libcuda.so.1.
  FixedText<PATH_MAX> libvmm;
  std::uint32_t export_count = 0;
  std::uint32_t driver_imports_itself = 0;  ///< The loader resolves its uses of its own functions.
  std::int64_t names_offset = 0;            ///< From this object, like the next two.
  std::int64_t code_offset = 0;
  std::int64_t targets_offset = 0;
};

}  // namespace vmm::run
