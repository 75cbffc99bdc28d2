#pragma once

#include <memory>

#include "vmm/detail/driver/capture_queue.hpp"

namespace vmm {

class CaptureGate;

namespace detail {
inline CaptureQueue& queue_of(const CaptureGate& gate) noexcept;
}

/// Keeps one GPU's graph captures apart from waits for the whole device. Such a wait breaks any
/// thread's capture, and the driver cannot say whether one is running, so a program announces them.
///
/// It is a cheap handle, and copies are the same gate. Each `Device` has one: see `DeviceOptions`.
class CaptureGate {
 public:
  CaptureGate() : queue_(detail::CaptureQueue::create()) {}

  // Moving copies, so that no handle is ever empty.
  CaptureGate(const CaptureGate&) = default;
  CaptureGate& operator=(const CaptureGate&) = default;
  ~CaptureGate() = default;

 private:
  friend detail::CaptureQueue& detail::queue_of(const CaptureGate& gate) noexcept;

  std::shared_ptr<detail::CaptureQueue> queue_;
};

inline detail::CaptureQueue& detail::queue_of(const CaptureGate& gate) noexcept {
  return *gate.queue_;
}

/// Says that this thread captures a graph. Make it before the capture begins, and destroy it, on
/// any thread, after the capture has ended. While it lives:
///
/// - a call that must wait for the device, such as a pause, first waits for it. On the capturing
///   thread the call throws `Cause::invalid_state`, and the capture is unharmed;
/// - a free with no stream returns at once. The destructor of the last announcement waits for the
///   device and frees that memory.
class [[nodiscard]] AnnouncedCapture {
 public:
  /// Waits for the calls of that kind that came earlier.
  explicit AnnouncedCapture(const CaptureGate& gate)
      : place_(detail::queue_of(gate).enter(detail::CaptureQueue::Kind::capture)) {}

 private:
  detail::CaptureQueue::Place place_;
};

/// For a program's own waits for the device: keeps other threads from beginning a capture while it
/// lives. Several threads can have one at once. It can be nested in another and in a hook, and the
/// library's calls can be nested in it.
class [[nodiscard]] CaptureExclusion {
 public:
  /// Waits for announced captures to end. Throws `Cause::invalid_state` on a capturing thread.
  explicit CaptureExclusion(const CaptureGate& gate)
      : place_(detail::queue_of(gate).enter(detail::CaptureQueue::Kind::wait)) {}

 private:
  detail::CaptureQueue::Place place_;
};

}  // namespace vmm
