#pragma once

#include <memory>

#include "vmm/detail/driver/driver.hpp"
#include "vmm/report.hpp"

namespace vmm::detail {

class Operation;

/// Runs an `Operation` on a thread of its own. What a `Transfer` forwards to: see there.
class TransferImpl {
 public:
  /// If this throws, the operation has not begun.
  explicit TransferImpl(std::unique_ptr<Operation> operation);

  void block(StreamHandle stream, const void* data) const;
  [[nodiscard]] bool is_done() const;
  [[nodiscard]] Report wait() const;

 private:
  struct State;

  [[nodiscard]] State& state() const;
  [[nodiscard]] State& state_to_wait_for() const;

  std::shared_ptr<State> state_;
};

}  // namespace vmm::detail
