#pragma once

#include <cstddef>

#include "common/group_ledger.hpp"
#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The most host memory that the processes of a group may have in place of one device's memory. It
/// is thread-safe.
class OverflowLimit {
 public:
  explicit OverflowLimit(DeviceStatus& status) : status_(status) {}

  /// Zero without `--overflow`.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t charged_by_group() const { return ledger_.charged(column()); }
  [[nodiscard]] std::size_t left() const { return excess(bytes_, charged_by_group()); }

  /// Counts bytes against it, or throws.
  void charge(std::size_t bytes) { charge_within(bytes_, bytes); }
  /// Counts them even if they exceed it.
  void force_charge(std::size_t bytes) { charge_within(unlimited, bytes); }

  void uncharge(std::size_t bytes) noexcept {
    if (bytes == 0) return;
    ledger_.uncharge(column(), bytes);
    status_.offloaded -= bytes;
  }

 private:
  [[nodiscard]] std::size_t column() const { return ledger_.overflow_column_of(status_.uuid); }

  void charge_within(std::size_t most, std::size_t bytes) {
    if (!ledger_.try_charge(column(), bytes, most))
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY, format_size(bytes) + " would exceed the overflow"};
    status_.offloaded += bytes;
  }

  const std::size_t bytes_ = settings().overflow;
  DeviceStatus& status_;
  GroupLedger& ledger_ = GroupLedger::of(Token{settings().group});
};

}  // namespace vmm::run
