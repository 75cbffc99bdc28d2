#pragma once

#include <atomic>
#include <cstddef>

#include "common/group_ledger.hpp"
#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The most that the processes of a group may allocate on one device. It is thread-safe.
class Limit {
 public:
  Limit(std::size_t bytes, DeviceStatus& status)
      : bytes_(bytes),
        status_(status),
        ledger_(bytes != unlimited ? &GroupLedger::of(Token{settings().group}) : nullptr) {}

  /// It may be `unlimited`.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// Counts bytes against the limit, or throws.
  void charge(std::size_t bytes) {
    if (bytes > bytes_ || bytes > unlimited / 2) throw exceeded_by(bytes);
    if (ledger_ != nullptr && !ledger_->try_charge(column(), bytes, bytes_))
      throw exceeded_by(bytes);
    status_.charged += bytes;
  }

  void uncharge(std::size_t bytes) noexcept {
    if (ledger_ != nullptr && bytes != 0) ledger_->uncharge(column_, bytes);
    status_.charged -= bytes;
  }

  /// Without a limit, it is only this process's.
  [[nodiscard]] std::size_t charged_by_group() const {
    return ledger_ != nullptr ? ledger_->charged(column()) : status_.charged.load();
  }

 private:
  static constexpr std::size_t unknown = unlimited;

  /// The status does not have the device's UUID yet when the limit is made.
  [[nodiscard]] std::size_t column() const {
    if (column_ == unknown) column_ = ledger_->column_of(status_.uuid);
    return column_;
  }

  [[nodiscard]] static Failure exceeded_by(std::size_t bytes) {
    return {CUDA_ERROR_OUT_OF_MEMORY, format_size(bytes) + " would exceed the limit"};
  }

  const std::size_t bytes_;
  DeviceStatus& status_;
  GroupLedger* const ledger_;  // Null if there is no limit.
  mutable std::atomic<std::size_t> column_ = unknown;
};

}  // namespace vmm::run
