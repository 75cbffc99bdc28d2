#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "common/group_ledger.hpp"
#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The most that the processes of a group may allocate on one device. What a member with no limit
/// allocates counts against the limits of the others. It is thread-safe.
class Limit {
 public:
  Limit(int ordinal, DeviceStatus& status)
      : ordinal_(ordinal), in_variables_(Settings::limit_in_variables(ordinal)), status_(status) {}

  /// It may be `unlimited`, and can change at any time.
  [[nodiscard]] std::size_t bytes() const noexcept {
    return std::min(in_variables_, ledger_.changes().limit.value_or(in_option_));
  }

  /// Counts bytes against the limit, or throws.
  void charge(std::size_t bytes) {
    if (bytes > unlimited / 2 || !ledger_.try_charge(column(), bytes, this->bytes()))
      throw exceeded_by(bytes);
    status_.charged += bytes;
  }

  void uncharge(std::size_t bytes) noexcept {
    if (bytes != 0) ledger_.uncharge(column_, bytes);
    status_.charged -= bytes;
  }

  [[nodiscard]] std::size_t charged_by_group() const { return ledger_.charged(column()); }

  [[nodiscard]] std::size_t left() const {
    return bytes() == unlimited ? unlimited : excess(bytes(), charged_by_group());
  }

  /// What has to go before anything can be charged, once the limit has been lowered.
  [[nodiscard]] std::size_t overdrawn() const { return excess(charged_by_group(), bytes()); }

 private:
  static constexpr std::size_t unknown = unlimited;

  /// The status does not have the device's UUID yet when the limit is made.
  [[nodiscard]] std::size_t column() const {
    if (column_ == unknown) column_ = ledger_.column_of(status_.uuid);
    return column_;
  }

  [[nodiscard]] OutOfRoom exceeded_by(std::size_t bytes) const {
    return {ordinal_, bytes, format_size(bytes) + " would exceed the limit"};
  }

  const int ordinal_;
  const std::size_t in_variables_;
  const std::size_t in_option_ = settings().limit;
  DeviceStatus& status_;
  GroupLedger& ledger_ = GroupLedger::of(Token{settings().group});
  mutable std::atomic<std::size_t> column_ = unknown;
};

}  // namespace vmm::run
