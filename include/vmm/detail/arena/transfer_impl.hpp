#pragma once

#include <cstddef>
#include <memory>

#include "vmm/detail/driver/driver.hpp"
#include "vmm/pause_options.hpp"
#include "vmm/report.hpp"
#include "vmm/size.hpp"

namespace vmm::detail {

class Operation;

/// As the size of a `ByteRange` that is ordered or waited for: all of the buffer around its `data`.
inline constexpr std::size_t whole_buffer = unlimited;

/// Runs an `Operation` on a thread of its own. What a `Transfer` forwards to: see there.
class TransferImpl {
 public:
  /// If this throws, the operation has not begun.
  explicit TransferImpl(std::unique_ptr<Operation> operation);

  void block(StreamHandle stream, ByteRange range) const;
  [[nodiscard]] bool is_done() const;
  [[nodiscard]] Report wait() const;

 private:
  struct State;

  [[nodiscard]] State& state() const;
  [[nodiscard]] State& state_to_wait_for() const;

  std::shared_ptr<State> state_;
};

}  // namespace vmm::detail
