#pragma once

// The boards in the machine, numbered in the order of the PCI bus as NVML numbers them, and which
// of them CUDA shows as its devices. NVML reads this before the driver is initialised.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <sstream>
#include <string>

namespace vmm::cuda_stand_in {

inline constexpr int max_devices = 8;

inline const char* text_from_environment(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as the real driver does.
}

inline std::size_t number_from_environment(const char* name, std::size_t otherwise) {
  const char* text = text_from_environment(name);
  return text != nullptr && *text != '\0' ? std::stoull(text) : otherwise;
}

inline int board_count() {
  const std::size_t count = number_from_environment("VMM_CUDA_STAND_IN_DEVICES", 1);
  return count < max_devices ? static_cast<int>(count) : max_devices;
}

/// Then each board has one MIG instance, with all of its memory, and CUDA's devices are those.
inline bool uses_mig() { return number_from_environment("VMM_CUDA_STAND_IN_MIG", 0) != 0; }

inline std::string name_of_board(int board) {
  return "GPU-00000000-0000-0000-0000-00000000000" + std::to_string(board);
}

inline std::string name_of_mig_instance(int board) {
  return "MIG-01000000-0000-0000-0000-00000000000" + std::to_string(board);
}

/// CUDA puts the fastest board first, unless it is told to follow the bus.
inline int board_in_cuda_order(int index) {
  const char* order = text_from_environment("CUDA_DEVICE_ORDER");
  const bool is_reversed = number_from_environment("VMM_CUDA_STAND_IN_LAST_IS_FASTEST", 0) != 0 &&
                           (order == nullptr || std::string{order} != "PCI_BUS_ID");
  return is_reversed ? board_count() - 1 - index : index;
}

/// The board that an entry of CUDA_VISIBLE_DEVICES names, or -1.
inline int board_named(const std::string& entry) {
  for (int index = 0; index < board_count(); ++index) {
    const int board = board_in_cuda_order(index);
    if (entry == std::to_string(index) || entry == name_of_board(board)) return board;
    if (uses_mig() && entry == name_of_mig_instance(board)) return board;
  }
  return -1;
}

struct VisibleBoards {
  int count = 0;
  std::array<int, max_devices> boards{};  ///< By the ordinal of the device.
};

/// The list in CUDA_VISIBLE_DEVICES ends at the first entry that names no board.
inline VisibleBoards visible_boards() {
  VisibleBoards visible;
  const auto add = [&](int board) {
    visible.boards.at(static_cast<std::size_t>(visible.count++)) = board;
  };
  const char* list = text_from_environment("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    for (int index = 0; index < board_count(); ++index) add(board_in_cuda_order(index));
    return visible;
  }
  std::istringstream entries{list};
  for (std::string entry; std::getline(entries, entry, ',') && board_named(entry) >= 0;) {
    const int board = board_named(entry);
    if (std::count(visible.boards.data(), visible.boards.data() + visible.count, board) != 0) {
      return {};
    }
    add(board);
  }
  return visible;
}

}  // namespace vmm::cuda_stand_in
