#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <stdexcept>
#include <vector>

#include "common/channel.hpp"
#include "shim/model/handles.hpp"

namespace vmm::run {

/// The driver's objects as the program sees them. It is thread-safe.
class Objects {
 public:
  explicit Objects(std::deque<Device>& devices) noexcept : devices_(devices) {}

  // What a sleep and a wake need.

  /// Waiting for the device would cancel a capture.
  [[nodiscard]] bool has_capture() const { return contexts.has_capture(); }

  /// The driver cannot restore the contexts of a process that has imported memory.
  [[nodiscard]] bool has_imported() const noexcept { return has_imported_; }

  /// Every context that can have work. None may end while the result is in use.
  [[nodiscard]] std::vector<CUcontext> live_contexts() const {
    std::vector<CUcontext> live = contexts.own();
    for (const Device& each : devices_) {
      unsigned flags = 0;
      int is_active = 0;
      REAL(cuDevicePrimaryCtxGetState)(each.ordinal(), &flags, &is_active);
      if (is_active == 0) continue;
      const PrimaryContextScope scope{each.ordinal()};
      check(REAL(cuCtxGetCurrent)(&live.emplace_back()), "cuCtxGetCurrent");
    }
    return live;
  }

  /// Waits for all work on the devices, and completes the frees that waited for it.
  void settle() {
    allocations.free_postponed();
    contexts.synchronize_own();
    for (const Device& each : devices_) {
      if (each.arena() != nullptr) check(LIBVMM(vmm_synchronize)(each.arena()));
    }
  }

  /// After `settle`, and before the device releases its memory.
  void take_mappings_away(const Device& device) { handles.take_away(device); }

  /// After every device has resumed. After a failure it can be tried again.
  void put_mappings_back() { handles.put_back(); }

  /// Answers another process that opens an IPC handle.
  void export_buffer(const Request& request, const Channel& channel) const {
    const std::optional<Allocation> buffer = allocations.find_in_arena(request.address);
    if (!buffer || buffer->address != request.address ||
        buffer->place != Allocation::Place::shared) {
      throw std::runtime_error{"the memory has been freed"};
    }
    channel.send(Reply{});
    check(LIBVMM(vmm_export_buffer)(buffer->device->arena(), pointer_to(buffer->address),
                                    channel.socket()));
  }

  // What the handlers need.

  void note_import() noexcept { has_imported_ = true; }

  /// For a reset, which frees all that is in the device's primary context.
  void forget(Device& device) {
    allocations.forget_if([&](const Allocation& each) {
      return each.device == &device && each.own_context == nullptr;
    });
    device.close_arena();
  }

  Contexts contexts;
  Allocations allocations{contexts};
  Handles handles{allocations};

 private:
  std::deque<Device>& devices_;
  std::atomic<bool> has_imported_ = false;
};

}  // namespace vmm::run
