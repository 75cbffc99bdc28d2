#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>

#include "cuda_stand_in/driver/call.hpp"
#include "cuda_stand_in/driver/settings.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::cuda_stand_in {

/// The memory in use on each device. With `VMM_CUDA_STAND_IN_SHARED` that of other processes counts
/// too: each has a row in that file, and a lock on the row's number for as long as it lives.
class Capacity {
 public:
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
    used_in(own_, device) += size;
    const bool fits = used_by_all(device) <= settings().capacity;
    if (!fits) give_back(device, size);
    require(fits, CUDA_ERROR_OUT_OF_MEMORY);
  }

  void give_back(int device, std::size_t size) { used_in(own_, device) -= size; }

  [[nodiscard]] std::size_t used_by_all(int device) const {
    std::size_t bytes = 0;
    for (std::size_t row = 0; row < rows_->count; ++row) {
      struct flock lock = lock_of(row);
      const bool lives =
          row == own_ || (::fcntl(file_.get(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
      if (lives) bytes += used_in(row, device);
    }
    return bytes;
  }

  /// On all devices.
  [[nodiscard]] std::size_t used_by_this_process() const {
    std::size_t bytes = 0;
    for (const auto& used : rows_->used.at(own_)) bytes += used;
    return bytes;
  }

 private:
  struct Rows {
    std::atomic<std::size_t> count;
    std::array<std::array<std::atomic<std::size_t>, max_devices>, 1024> used;
  };

  static struct flock lock_of(std::size_t row) {
    return {.l_type = F_WRLCK,
            .l_whence = SEEK_SET,
            .l_start = static_cast<off_t>(row),
            .l_len = 1,
            .l_pid = 0};
  }

  [[nodiscard]] std::atomic<std::size_t>& used_in(std::size_t row, int device) const {
    return rows_->used.at(row).at(static_cast<std::size_t>(device));
  }

  detail::FileDescriptor file_;
  Rows* rows_ = nullptr;
  std::size_t own_ = 0;
};

}  // namespace vmm::cuda_stand_in
