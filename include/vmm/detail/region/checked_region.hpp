#pragma once

#include <cstddef>
#include <memory>

#include "vmm/any_backend.hpp"
#include "vmm/quota.hpp"

namespace vmm::detail {

class RegionImpl;

/// What a `Region` forwards to: see there. It checks a user's arguments and waits for the device,
/// which a `RegionImpl` leaves to its caller.
class CheckedRegion {
 public:
  CheckedRegion(const AnyDevice& device, std::size_t size, std::size_t chunk_size,
                const Quota& quota, MemoryProperties properties);
  CheckedRegion(CheckedRegion&&) noexcept = default;
  CheckedRegion& operator=(CheckedRegion&&) noexcept = default;
  ~CheckedRegion() = default;

  [[nodiscard]] void* data() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] std::size_t chunk_size() const noexcept;
  [[nodiscard]] std::size_t committed_bytes() const;
  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const;

  void commit(std::size_t offset, std::size_t bytes);
  void decommit(std::size_t offset, std::size_t bytes, Wait wait);
  void alias(std::size_t offset, const CheckedRegion& source, std::size_t source_offset,
             std::size_t bytes, Wait wait);
  void set_access(const AnyDevice& device, Access access);

 private:
  [[nodiscard]] RegionImpl& impl() const;

  AnyDevice device_;
  std::shared_ptr<RegionImpl> impl_;  // Null if the region is empty. It has no other owner.
};

}  // namespace vmm::detail
