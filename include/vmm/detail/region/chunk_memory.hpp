#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/region/host_chunk_pool.hpp"
#include "vmm/reservation.hpp"

namespace vmm::detail {

/// Device memory that belongs to no region.
struct DeviceChunk {
  Charge resident;
  RawAllocation<AnyBackend> allocation;
};

/// The physical memory of one chunk, on the device or on the host, and what it is charged to.
/// Aliases share it.
class ChunkMemory {
 public:
  ChunkMemory(Charge resident, RawAllocation<AnyBackend> allocation) noexcept
      : charge_(std::move(resident)), allocation_(std::move(allocation)) {}
  ChunkMemory(Charge offloaded, HostChunk chunk) noexcept
      : charge_(std::move(offloaded)),
        host_cap_(std::move(chunk.cap)),
        allocation_(std::move(chunk.allocation)) {}

  [[nodiscard]] const RawAllocation<AnyBackend>& allocation() const noexcept { return allocation_; }
  [[nodiscard]] bool is_offloaded() const noexcept {
    return allocation_.properties().location == Location::host;
  }
  /// To the region's account of resident or of offloaded bytes.
  [[nodiscard]] Charge& charge() noexcept { return charge_; }

  /// Copies all of it from `source`, and waits for the copy. No address of a user's leads here yet.
  void fill_from(const AnyDevice& device, const std::byte* source) const {
    Reservation<AnyBackend> addresses{device, allocation_.size()};
    Mapping<AnyBackend> mapping = addresses.map(0, allocation_);
    try {
      device.copy(mapping.data(), source, mapping.size());
      mapping.unmap(Wait::none);
    } catch (...) {
      device.quietly([&] { mapping.unmap(Wait::device); });  // The copy may still be running.
      throw;
    }
  }

  /// Where the CPU can read offloaded memory, for as long as this lives. Thread-safe.
  [[nodiscard]] const std::byte* host_view(const AnyDevice& device) {
    const std::lock_guard lock{view_mutex_};
    if (!view_) {
      auto view = std::make_unique<HostView>(device, allocation_);
      device.context()->allow_host_reads(view->data(), allocation_.size());
      view_ = std::move(view);
    }
    return view_->data();
  }

  /// Gives up offloaded memory that no region has any more.
  [[nodiscard]] HostChunk take_host_chunk() noexcept {
    view_.reset();
    return {std::move(host_cap_), std::move(allocation_)};
  }

  /// The same for device memory.
  [[nodiscard]] DeviceChunk take_device_chunk() noexcept {
    return {std::move(charge_), std::move(allocation_)};
  }

 private:
  /// A mapping that no device can reach, so it is unmapped without a wait.
  class HostView {
   public:
    HostView(const AnyDevice& device, const RawAllocation<AnyBackend>& allocation)
        : device_(device),
          mapping_(Reservation<AnyBackend>{device, allocation.size()}.map(0, allocation,
                                                                          Access::none)) {}
    HostView(const HostView&) = delete;
    HostView& operator=(const HostView&) = delete;
    ~HostView() {
      device_.quietly([&] { mapping_.unmap(Wait::none); });
    }

    [[nodiscard]] std::byte* data() const noexcept {
      return static_cast<std::byte*>(mapping_.data());
    }

   private:
    const AnyDevice device_;
    Mapping<AnyBackend> mapping_;
  };

  Charge charge_;
  Charge host_cap_;
  RawAllocation<AnyBackend> allocation_;
  Mutex view_mutex_;
  std::unique_ptr<HostView> view_;
};

}  // namespace vmm::detail
