#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <vector>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/settings.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::cuda_stand_in {

/// The memory in use on each device. With `VMM_CUDA_STAND_IN_SHARED` that of other processes counts
/// too: each has a row in that file, and a lock on the row's number for as long as it lives.
class Capacity {
 public:
  struct Use {
    pid_t process;
    std::size_t bytes;
  };

  Capacity() {
    const char* path = settings().shared_file;
    file_ = {path != nullptr ? ::open(path, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR)
                             : ::memfd_create("capacity", MFD_CLOEXEC),
             "open"};
    require(::ftruncate(file_.get(), sizeof(Rows)) == 0, CUDA_ERROR_OPERATING_SYSTEM);
    void* mapped =
        ::mmap(nullptr, sizeof(Rows), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    require(mapped != MAP_FAILED, CUDA_ERROR_OPERATING_SYSTEM);
    rows_ = static_cast<Rows*>(mapped);
    own_ = rows_->count++;
    require(own_ < rows_->used.size(), CUDA_ERROR_OPERATING_SYSTEM);
    struct flock lock = lock_of(own_);
    require(::fcntl(file_.get(), F_SETLK, &lock) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  }

  /// Refuses if that exceeds the capacity.
  void take(int device, std::size_t size) {
    require(size <= settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
    used_in(own_, board_of(device)) += size;
    const bool fits = used_by_all(board_of(device)) <= settings().capacity;
    if (!fits) give_back(device, size);
    require(fits, CUDA_ERROR_OUT_OF_MEMORY);
  }

  void give_back(int device, std::size_t size) { used_in(own_, board_of(device)) -= size; }

  /// For a checkpoint: gives back all of this process's memory, and remembers how much it was.
  void put_aside() {
    for (int board = 0; board < max_devices; ++board) {
      aside_.at(static_cast<std::size_t>(board)) = used_in(own_, board).exchange(0);
    }
  }

  /// Undoes `put_aside` if there is room on every board. Returns whether there was.
  [[nodiscard]] bool take_back() {
    bool fits = true;
    for (int board = 0; board < max_devices; ++board) {
      used_in(own_, board) = aside_.at(static_cast<std::size_t>(board));
      fits = fits && used_by_all(board) <= settings().capacity;
    }
    if (!fits) put_aside();
    return fits;
  }

  /// The processes that have memory on the board. NVML has a row apart from the driver's, and only
  /// this kind of query shows it the locks of its own process.
  [[nodiscard]] std::vector<Use> uses_of(int board) const {
    std::vector<Use> uses;
    for (std::size_t row = 0; row < rows_->count; ++row) {
      const std::size_t bytes = used_in(row, board);
      if (bytes == 0) continue;
      struct flock lock = lock_of(row);
      if (row == own_) {
        uses.push_back({::getpid(), bytes});
      } else if (::fcntl(file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) {
        uses.push_back({lock.l_pid, bytes});
      }
    }
    return uses;
  }

  [[nodiscard]] std::size_t used_by_all(int board) const {
    std::size_t bytes = 0;
    for (const Use& use : uses_of(board)) bytes += use.bytes;
    return bytes;
  }

  [[nodiscard]] std::size_t free_on_board(int board) const {
    return settings().capacity - std::min(used_by_all(board), settings().capacity);
  }

  [[nodiscard]] std::size_t free_bytes(int device) const { return free_on_board(board_of(device)); }

  /// On all devices.
  [[nodiscard]] std::size_t used_by_this_process() const {
    std::size_t bytes = 0;
    for (const auto& used : rows_->used.at(own_)) bytes += used;
    return bytes;
  }

 private:
  struct Rows {
    std::atomic<std::size_t> count;
    std::array<std::array<std::atomic<std::size_t>, max_devices>, 16384> used;
  };

  static struct flock lock_of(std::size_t row) {
    return {.l_type = F_WRLCK,
            .l_whence = SEEK_SET,
            .l_start = static_cast<off_t>(row),
            .l_len = 1,
            .l_pid = 0};
  }

  [[nodiscard]] std::atomic<std::size_t>& used_in(std::size_t row, int board) const {
    return rows_->used.at(row).at(static_cast<std::size_t>(board));
  }

  detail::FileDescriptor file_;
  Rows* rows_ = nullptr;
  std::size_t own_ = 0;
  std::array<std::size_t, max_devices> aside_{};
};

/// It needs the driver's lock.
inline Capacity& capacity() { return immortal<Capacity>(); }

}  // namespace vmm::cuda_stand_in
