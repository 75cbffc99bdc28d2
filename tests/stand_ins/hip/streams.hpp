#pragma once

// All of this is called under the runtime's lock.

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "stand_ins/hip/runtime.hpp"
#include "vmm/detail/backend/host_queue.hpp"

namespace vmm::stand_in {

using Work = std::function<void()>;
using Point = detail::HostEvent::Point;

struct Capture {
  hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Work> nodes = {};
  bool invalidated = false;
};

struct Queue {
  int device = 0;
  /// It takes turns with its device's null stream.
  bool blocking = true;
  bool is_null = false;
  bool destroyed = false;
  std::shared_ptr<Capture> capture = {};  ///< Shared with the streams that have joined it.
  std::shared_ptr<detail::HostQueue> tasks = std::make_shared<detail::HostQueue>(0);

  [[nodiscard]] Point end() const { return {tasks, tasks->position()}; }
};

/// Null stands for the current device's null stream.
std::shared_ptr<Queue> queue_of(hipStream_t stream);

/// Includes destroyed streams that still have work.
const std::vector<std::shared_ptr<Queue>>& all_queues();

/// Queues or captures `work`. If it throws, the device has faulted.
void submit(Queue& queue, Work work);

/// Makes a blocking stream wait for the null stream, or the other way round.
void take_turn(Queue& queue);

enum class Streams { blocking, all };

/// The ends of a device's streams.
std::vector<Point> ends_of(int device, Streams which);
void await(const std::vector<Point>& points, RuntimeLock& lock);

/// Once anything has faulted, this refuses.
void require_no_fault();

/// Refuses, and invalidates the captures in question, if the thread's capture mode forbids calls
/// that a capture cannot record.
void require_capture_mode_allows();

}  // namespace vmm::stand_in
