#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "common/python.hpp"
#include "vmm.h"

namespace vmm::python {

/// A Python function that stands in for a file. libvmm's own threads call it, so its exception
/// waits here for the thread whose call has failed.
class FileCallback {
 public:
  /// Sets the callbacks of `file`, which then share the result until libvmm releases them. So pass
  /// `file` to `vmm_load_all`, once.
  static std::shared_ptr<FileCallback> attach(vmm_file& file, Ref function);

  /// The exception for which one of these returned `code`, or null.
  static Ref take_failure(int code);

  explicit FileCallback(Ref function);
  FileCallback(const FileCallback&) = delete;
  FileCallback& operator=(const FileCallback&) = delete;
  ~FileCallback();

 private:
  static int read(std::uint64_t offset, void* to, std::size_t size, void* user) noexcept;
  static void release(void* user) noexcept;
  static int destroy_released(void* unused) noexcept;

  /// Those that libvmm has released, as a list.
  static inline std::atomic<FileCallback*> released{nullptr};

  const Ref function_;
  const int code_;
  Ref failure_;
  std::shared_ptr<FileCallback> self_;  // libvmm's share.
  FileCallback* next_released_ = nullptr;
};

}  // namespace vmm::python
