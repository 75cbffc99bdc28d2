#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/detail/region/chunk_memory.hpp"
#include "vmm/detail/region/region_impl.hpp"

namespace vmm::detail {

/// Moves one chunk between the device and the host, at all of its addresses. Until `finish` it has
/// both memories, so the move can be undone. The caller sees to it that no work uses the chunk, and
/// that nothing else changes it.
///
/// Call `set_target`, `copy` and `remap`, and then `finish` or `roll_back`.
class Relocation {
 public:
  /// The chunk must have memory.
  Relocation(RegionImpl& region, Range chunk)
      : size_(chunk.size()),
        places_{{&region, chunk.begin}},
        source_(region.memory_at(chunk.begin)) {}

  /// Each other address of the chunk must be added.
  void add_alias(RegionImpl& region, std::size_t offset) { places_.push_back({&region, offset}); }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// The one whose accounts the target is to be charged to.
  [[nodiscard]] RegionImpl& region() const noexcept { return *places_.front().region; }

  [[nodiscard]] bool has_target() const noexcept { return target_ != nullptr; }
  void set_target(std::shared_ptr<ChunkMemory> memory) noexcept { target_ = std::move(memory); }

  void copy(const AnyDevice& device) const {
    const std::size_t offset = places_.front().offset;
    region().restore({offset, offset + size_});  // A rollback that failed can have unmapped it.
    target_->fill_from(device, region().data() + offset);
  }

  void remap() {
    has_remapped_ = true;
    for (const Place& place : places_) place.region->replace(place.offset, target_);
  }

  /// Returns the memory that the chunk has left.
  [[nodiscard]] std::shared_ptr<ChunkMemory> finish() noexcept {
    target_.reset();
    return std::move(source_);
  }

  /// From any step before `finish`. Returns false if an address could not be mapped again. The
  /// contents are safe even then, and `RegionImpl::restore` maps them.
  [[nodiscard]] bool roll_back() noexcept {
    bool is_mapped = true;
    for (const Place& place : places_) {
      if (has_remapped_ && !place.region->put_back(place.offset, source_)) is_mapped = false;
    }
    target_.reset();
    source_.reset();
    return is_mapped;
  }

 private:
  struct Place {
    RegionImpl* region;
    std::size_t offset;
  };

  std::size_t size_;
  std::vector<Place> places_;
  std::shared_ptr<ChunkMemory> source_;
  std::shared_ptr<ChunkMemory> target_;
  bool has_remapped_ = false;  // Perhaps in part.
};

}  // namespace vmm::detail
