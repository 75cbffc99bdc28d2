#pragma once

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

/// The points that an `Operation` passes, in order. It leaves out those that it does not have.
enum class Stage {
  started,
  planned,  ///< A swap has the storage for its backups, and has given back nothing yet.
  mapped,   ///< What is to be resumed has all its memory, and is being loaded.
  copied,   ///< All that is left cannot fail, and cannot be undone.
};

/// Follows an `Operation`, on the thread that runs it.
class OperationObserver {
 public:
  virtual ~OperationObserver() = default;

  /// If this throws, the operation is rolled back.
  virtual void on_stage(Stage stage) = 0;
  /// Called before a rollback.
  virtual void on_failure() noexcept {}
};

}  // namespace vmm::detail
