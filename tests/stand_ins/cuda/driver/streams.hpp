#pragma once

// All of this needs the driver's lock.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/contexts.hpp"
#include "vmm/detail/backend/host_queue.hpp"

namespace vmm::cuda_stand_in {

struct Capture;

/// Work that throws is an illegal access.
using Work = std::function<void()>;
using Point = detail::HostEvent::Point;

struct Stream {
  /// A context's legacy stream and its blocking streams wait for each other.
  enum class Kind { legacy, blocking, non_blocking };

  CUcontext context = nullptr;
  Kind kind = Kind::non_blocking;
  int priority = 0;
  unsigned long long id = 0;
  bool destroyed = false;
  std::shared_ptr<Capture> capture = {};
  std::shared_ptr<detail::HostQueue> queue = std::make_shared<detail::HostQueue>(id);
  /// For other streams, by their queues: the latest point that this one was told to wait for.
  std::map<std::weak_ptr<detail::HostQueue>, std::uint64_t, std::owner_less<>> awaited = {};

  [[nodiscard]] Point end() const { return {queue, queue->position()}; }

  [[nodiscard]] bool follows(const Point& point) const {
    const auto found = awaited.find(point.queue);
    return found != awaited.end() && found->second >= point.position;
  }
};

using Streams = std::map<CUstream, std::unique_ptr<Stream>>;

/// Includes destroyed streams that still have work.
inline Streams& all_streams() { return immortal<Streams>(); }

Stream& stream_of(CUstream handle);

/// Queues or captures `work`.
void submit(Stream& stream, Work work);

/// The point after all that `stream` has to wait for so far. It must not be capturing.
Point mark(Stream& stream);

/// Later work of the stream waits for `point`.
void make_wait(Stream& stream, const Point& point);

/// The points after all work of the context so far.
std::vector<Point> ends_of(const CUctx_st& context);

void wait_unlocked(const std::vector<Point>& points, DriverLock& lock);

/// The same, and refuses if anything has faulted by the time the points are reached.
void wait_for(const std::vector<Point>& points, DriverLock& lock);

void destroy_streams_of(const CUctx_st& context);

}  // namespace vmm::cuda_stand_in
