#pragma once

#include <cstddef>

#include "common/registry.hpp"
#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The most that the processes of a group may allocate on one device. It is thread-safe.
class Limit {
 public:
  Limit(std::size_t bytes, DeviceStatus& status) noexcept : bytes_(bytes), status_(status) {}

  /// It may be `unlimited`.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// Counts bytes against the limit, or throws. Processes add first and look afterwards, so they
  /// need no lock, and together never go over.
  void charge(std::size_t bytes) {
    if (bytes > bytes_ || bytes > unlimited / 2) throw exceeded_by(bytes);
    status_.charged += bytes;
    try {
      if (bytes_ != unlimited && charged_by_group() > bytes_) throw exceeded_by(bytes);
    } catch (...) {
      uncharge(bytes);
      throw;
    }
  }
  void uncharge(std::size_t bytes) noexcept { status_.charged -= bytes; }

  [[nodiscard]] std::size_t charged_by_group() const {
    return run::charged_by_group(Token{settings().group}, status_.uuid);
  }

 private:
  [[nodiscard]] static Failure exceeded_by(std::size_t bytes) {
    return {CUDA_ERROR_OUT_OF_MEMORY, format_size(bytes) + " would exceed the limit"};
  }

  const std::size_t bytes_;
  DeviceStatus& status_;
};

}  // namespace vmm::run
