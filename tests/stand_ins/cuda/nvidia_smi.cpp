// nvidia-smi, as far as a deep sleep needs it. It sees other processes only through
// VMM_CUDA_STAND_IN_SHARED.

#include <cstdio>
#include <string>
#include <string_view>

#include "stand_ins/cuda/driver/capacity.hpp"

int main(int count, char** arguments) {
  using namespace vmm::cuda_stand_in;
  using namespace vmm::literals;
  const bool is_csv =
      count == 3 && arguments[2] == std::string_view{"--format=csv,noheader,nounits"};
  const std::string_view query = is_csv ? arguments[1] : "";
  const bool lists_devices = query == "--query-gpu=uuid,memory.free,memory.total";
  if (!lists_devices && query != "--query-compute-apps=gpu_uuid,pid,used_memory") {
    std::puts("The stand-in for nvidia-smi does not know these arguments.");
    return 2;
  }
  for (int board = 0; board < board_count(); ++board) {
    const std::string name = name_of_board(board);
    if (lists_devices) {
      std::printf("%s, %zu, %zu\n", name.c_str(), capacity().free_on_board(board) / 1_MiB,
                  settings().capacity / 1_MiB);
    } else if (settings().lists_processes) {
      for (const Capacity::Use& use : capacity().uses_of(board)) {
        std::printf("%s, %d, %zu\n", name.c_str(), use.process, use.bytes / 1_MiB);
      }
    }
  }
  return 0;
}
