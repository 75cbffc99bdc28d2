#pragma once

#include <cstddef>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/stats.hpp"

namespace vmm::detail {

/// All that the allocator knows of the layer above, which may attach one of these to a tag. The
/// allocator calls it under its lock, so it must not call back.
class TagExtension {
 public:
  virtual ~TagExtension() = default;

  // These may be called at any time.

  /// What users may do with the tag's memory. Allocating needs `Access::read_write`, and
  /// `Access::none` means that the memory is evicted. It may change only while the tag is quiesced.
  [[nodiscard]] virtual Access access() const noexcept = 0;
  /// The word for that in error messages and in the JSON dump.
  [[nodiscard]] virtual const char* state_name() const noexcept = 0;
  /// Sets the counters that the allocator does not keep.
  virtual void add_counters(Stats& stats) const noexcept = 0;

  // While the tag is quiesced, only calls of the thread that holds its `TagLock` lead to these.
  // A segment is named by its first address, and a range is of offsets in it.

  /// Whether no work can be using the tag's memory, so that a free need not wait for its stream.
  [[nodiscard]] virtual bool is_idle() const noexcept = 0;

  virtual void on_buffer_freed(const std::byte* segment, Range range) noexcept = 0;
  /// For a growable buffer that lives on.
  virtual void on_decommitted(const std::byte* segment, Range range) noexcept = 0;
  virtual void on_segment_removed(const std::byte* segment) noexcept = 0;
};

}  // namespace vmm::detail
