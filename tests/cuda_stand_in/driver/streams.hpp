#pragma once

// All of this needs the driver's lock.

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cuda_stand_in/driver/call.hpp"
#include "vmm/backend/host_queue.hpp"

namespace vmm::cuda_stand_in {

struct Capture;

/// Work that throws is an illegal access.
using Work = std::function<void()>;
using Point = detail::HostEvent::Point;

struct Stream {
  /// A device's legacy stream and its blocking streams wait for each other.
  enum class Kind { legacy, blocking, non_blocking };

  int device = 0;
  Kind kind = Kind::non_blocking;
  int priority = 0;
  unsigned long long id = 0;
  bool destroyed = false;
  std::shared_ptr<Capture> capture = {};
  std::shared_ptr<detail::HostQueue> queue = std::make_shared<detail::HostQueue>(id);

  [[nodiscard]] Point end() const { return {queue, queue->position()}; }
};

using Streams = std::map<CUstream, std::unique_ptr<Stream>>;

/// Includes destroyed streams that still have work.
inline Streams& all_streams() { return immortal<Streams>(); }

Stream& stream_of(CUstream handle);

/// Queues or captures `work`.
void submit(Stream& stream, Work work);

/// The point after all that `stream` has to wait for so far. It must not be capturing.
Point mark(Stream& stream);

/// Refuses if anything has faulted by the time the points are reached.
void wait_for(const std::vector<Point>& points, DriverLock& lock);
void wait_for_device(int device, DriverLock& lock);

}  // namespace vmm::cuda_stand_in
