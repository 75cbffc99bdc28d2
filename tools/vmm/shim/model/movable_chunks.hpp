#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "shim/model/charge.hpp"
#include "shim/model/ranges.hpp"

namespace vmm::run {

class Chunk;

/// One chunk of an arena's buffer, which is either on its device or offloaded.
struct MovableChunk {
  [[nodiscard]] bool overlaps(const std::vector<Range>& ranges) const {
    return std::ranges::any_of(ranges, [&](Range each) { return each.overlaps(range); });
  }

  Range range;
  std::size_t allocation_size;  ///< Of the program's allocation that it was made for.
  Charge* charge;
  Chunk* mapper;  ///< What maps it at the program's addresses, or null if `range` is those.
  bool is_offloaded;
  /// It has been seen with a byte that is not zero. A single page counts as written from the start:
  /// those hold counters and flags, which are in constant use and often zero.
  bool is_written;
};

/// A call cannot share memory, because some of it is offloaded.
struct IsOffloaded : Failure {
  IsOffloaded(int ordinal, std::vector<Range> needed)
      : Failure(CUDA_ERROR_OUT_OF_MEMORY, "offloaded memory cannot be shared"),
        device(ordinal),
        ranges(std::move(needed)) {}

  int device;
  std::vector<Range> ranges;  ///< In the arenas.
};

/// The memory that may move between a device and its overflow, by its addresses in the arenas. It
/// is empty without an overflow. It is thread-safe, and its mutex comes after those of the owners
/// of the memory.
class MovableChunks {
  struct Remove {
    Range range;

    void operator()(MovableChunks* all) const { all->remove(range); }
  };

 public:
  /// While it lives, a buffer's chunks can move, and their `Charge` changes with them.
  using Registration = std::unique_ptr<MovableChunks, Remove>;

  /// Its offloaded bytes are at its end.
  struct NewBuffer {
    Range range;
    std::size_t chunk_size;
    std::size_t allocation_size;
    Charge* charge;
    Chunk* mapper = nullptr;
  };

  [[nodiscard]] Registration add(const NewBuffer& buffer) {
    const Device& device = buffer.charge->device();
    if (device.overflow().bytes() == 0) return {};
    Registration registration{this, Remove{buffer.range}};
    const std::size_t on_device = buffer.charge->bytes();
    const std::lock_guard lock{mutex_};
    for (std::size_t offset = 0; offset < buffer.range.size; offset += buffer.chunk_size) {
      const Range range{buffer.range.start + offset,
                        std::min(buffer.chunk_size, buffer.range.size - offset)};
      chunks_.emplace(range.start,
                      MovableChunk{.range = range,
                                   .allocation_size = buffer.allocation_size,
                                   .charge = buffer.charge,
                                   .mapper = buffer.mapper,
                                   .is_offloaded = offset >= on_device,
                                   .is_written = buffer.allocation_size <= device.page_size()});
    }
    return registration;
  }

  /// Gives `work` the chunks of a device. None is added or removed meanwhile.
  template <class Work>
  auto with_all_of(const Device& device, Work work) {
    const std::lock_guard lock{mutex_};
    std::vector<MovableChunk*> all;
    for (auto& [start, chunk] : chunks_) {
      if (&chunk.charge->device() == &device) all.push_back(&chunk);
    }
    return work(all);
  }

  /// Calls `visit` for each offloaded chunk while that is true, and keeps others waiting only for
  /// one at a time.
  template <class Visit>
  void visit_offloaded(Visit visit) {
    for (CUdeviceptr next = 0;;) {
      const std::lock_guard lock{mutex_};
      const auto found = std::find_if(chunks_.lower_bound(next), chunks_.end(),
                                      [](const auto& entry) { return entry.second.is_offloaded; });
      if (found == chunks_.end() || !visit(found->second)) return;
      next = found->second.range.end();
    }
  }

  /// Throws `IsOffloaded` unless all the chunks in these ranges are on their devices.
  void require_on_device(std::vector<Range> ranges) {
    visit_offloaded([&](const MovableChunk& chunk) {
      if (!chunk.overlaps(ranges)) return true;
      throw IsOffloaded{chunk.charge->device().ordinal(), std::move(ranges)};
    });
  }

 private:
  void remove(Range range) {
    const std::lock_guard lock{mutex_};
    chunks_.erase(chunks_.lower_bound(range.start), chunks_.lower_bound(range.end()));
  }

  std::mutex mutex_;
  std::map<CUdeviceptr, MovableChunk> chunks_;
};

}  // namespace vmm::run
