#pragma once

#include "vmm/detail/driver/driver_owned.hpp"
#include "vmm/device.hpp"

namespace vmm {

/// Owns a marker for a point in a stream. Until it is recorded, it counts as complete.
template <Backend B>
class Event {
 public:
  explicit Event(const Device<B>& device) : event_(device, B::create_event(device.context())) {}

  [[nodiscard]] typename B::Event native() const noexcept { return event_.get(); }

  /// Moves the marker to the end of the work now on `stream`.
  void record(typename B::Stream stream) { B::record(event_.context(), native(), stream); }
  /// Throws if the stream has faulted.
  [[nodiscard]] bool is_complete() const { return B::is_complete(event_.context(), native()); }
  void synchronize() const { B::synchronize_event(event_.context(), native()); }
  /// Holds back later work on `stream` until the marker is reached. Returns at once.
  void block(typename B::Stream stream) const { B::wait(event_.context(), stream, native()); }

 private:
  detail::DriverOwned<B, typename B::Event, &B::destroy_event> event_;
};

}  // namespace vmm
