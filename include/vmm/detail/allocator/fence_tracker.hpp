#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "vmm/any_backend.hpp"
#include "vmm/detail/allocator/fence.hpp"
#include "vmm/detail/base/mutex.hpp"

namespace vmm::detail {

/// Puts fences on users' streams, and finds out which have been passed. Thread-safe, and it never
/// waits for the device. A stream's handle is used only during the call that was given it, so the
/// stream can be destroyed at any time afterwards.
class FenceTracker {
 public:
  explicit FenceTracker(const AnyDevice& device)
      : device_(device), tracks_streams_(traits_of(device).tracks_streams) {}

  /// A fence after the work now on `stream`, whose id is `id`.
  Fence signal(StreamHandle stream, std::uint64_t id) {
    Timeline& timeline = lock_timeline(id);
    const std::lock_guard lock{timeline.mutex, std::adopt_lock};
    return tracks_streams_ ? record(timeline, stream) : record_through_relay(timeline, stream);
  }

  /// Where a handle may have come to mean another stream, makes `stream` wait for all that was
  /// freed under its id.
  void order_after_earlier_streams(StreamHandle stream, std::uint64_t id) {
    if (!tracks_streams_) block(stream, {id, std::numeric_limits<std::uint64_t>::max()});
  }

  /// One fence that stands for several, and holds up none of their streams.
  Fence join(const FenceSet& fences) {
    const std::lock_guard lock{joining_};
    if (!joiner_) joiner_ = std::make_unique<AnyStream>(device_);
    for (const Fence fence : fences) block(*joiner_, fence);
    return signal(*joiner_, std::numeric_limits<std::uint64_t>::max());
  }

  /// Holds back later work on `stream` until `fence` is passed; if the fence's tick is yet to be
  /// given out, until the last one of its stream is.
  [[gnu::noinline]] void block(StreamHandle stream, Fence fence) {
    for (Timeline* timeline : timelines()) {
      const std::lock_guard lock{timeline->mutex};
      if (timeline->id != fence.stream) continue;
      for (std::size_t i = 0; i < timeline->count && fence.tick > timeline->passed; ++i) {
        if (timeline->at(i).tick >= fence.tick || i + 1 == timeline->count) {
          return timeline->at(i).event->block(stream);
        }
      }
    }
  }

  /// Throws if a stream has faulted.
  FenceProgress poll() {
    FenceProgress progress{clock_, {}};
    for (Timeline* timeline : timelines()) {
      const std::lock_guard lock{timeline->mutex};
      if (!advance(*timeline)) progress.busy.push_back({*timeline->id, timeline->passed});
    }
    return progress;
  }

  [[nodiscard]] std::uint64_t now() const noexcept { return clock_; }

 private:
  static constexpr std::size_t ring_size = 256;
  static constexpr std::size_t reuse_threshold = 64;

  struct Point {
    std::uint64_t tick = 0;
    std::unique_ptr<AnyEvent> event;
  };

  struct Relay {
    explicit Relay(const AnyDevice& device) : stream(device), event(device) {}
    AnyStream stream;
    AnyEvent event;
  };

  /// The points of one stream that are not known to be passed. When the ring is full the oldest is
  /// overwritten, and the next is used in its place. So a free needs no query and no allocation.
  struct Timeline {
    Mutex mutex;
    std::optional<std::uint64_t> id;
    std::uint64_t passed = 0;
    std::array<Point, ring_size> ring;
    std::size_t first = 0;
    std::size_t count = 0;
    std::unique_ptr<Relay> relay;

    Point& at(std::size_t i) { return ring[(first + i) % ring_size]; }
  };

  std::vector<Timeline*> timelines() {
    const std::lock_guard lock{mutex_};
    std::vector<Timeline*> all;
    all.reserve(timelines_.size());
    for (const auto& timeline : timelines_) all.push_back(timeline.get());
    return all;
  }

  /// Finds and locks the timeline of a stream. Timelines are never freed, only given to another
  /// stream once idle, so the usual case needs no lock but the timeline's own.
  Timeline& lock_timeline(std::uint64_t id) {
    std::atomic<Timeline*>& hint = hints_[id % hints_.size()];
    if (Timeline* timeline = hint.load(std::memory_order_acquire)) {
      timeline->mutex.lock();
      if (timeline->id == id) return *timeline;
      timeline->mutex.unlock();
    }
    const std::lock_guard guard{mutex_};
    Timeline& timeline = find_or_assign(id);
    timeline.mutex.lock();
    hint = &timeline;
    return timeline;
  }

  [[gnu::noinline]] Timeline& find_or_assign(std::uint64_t id) {
    for (const auto& timeline : timelines_) {
      if (timeline->id == id) return *timeline;
    }
    for (std::size_t i = timelines_.size() < reuse_threshold ? timelines_.size() : 0;; ++i) {
      if (i == timelines_.size()) timelines_.push_back(std::make_unique<Timeline>());
      Timeline& timeline = *timelines_[i];
      const std::lock_guard lock{timeline.mutex};
      if (!advance(timeline)) continue;
      timeline.id = id;
      timeline.passed = clock_;
      return timeline;
    }
  }

  [[gnu::noinline]] void add_event(Point& point) const {
    point.event = std::make_unique<AnyEvent>(device_);
  }

  Fence record(Timeline& timeline, StreamHandle stream) {
    Point& point = timeline.at(timeline.count);
    if (!point.event) add_event(point);
    point.event->record(stream);
    point.tick = ++clock_;
    if (timeline.count == ring_size) {
      timeline.first = (timeline.first + 1) % ring_size;
    } else {
      ++timeline.count;
    }
    return {*timeline.id, point.tick};
  }

  /// The fence goes on a stream of our own, which outlives the user's and keeps its order when the
  /// handle comes to mean another stream.
  [[gnu::noinline]] Fence record_through_relay(Timeline& timeline, StreamHandle stream) {
    if (!timeline.relay) timeline.relay = std::make_unique<Relay>(device_);
    timeline.relay->event.record(stream);
    timeline.relay->event.block(timeline.relay->stream);
    const Fence fence = record(timeline, timeline.relay->stream);
    // Or the fence could still be pending after the user has waited for their stream.
    timeline.at(timeline.count - 1).event->block(stream);
    return fence;
  }

  /// Drops the points that have been passed, and returns whether that was all of them.
  static bool advance(Timeline& timeline) {
    std::size_t done = 0;
    for (std::size_t limit = timeline.count, probe = limit; done < limit;
         probe = (done + limit + 1) / 2) {
      if (timeline.at(probe - 1).event->is_complete()) {
        done = probe;
      } else {
        limit = probe - 1;
      }
    }
    if (done != 0) timeline.passed = timeline.at(done - 1).tick;
    timeline.count -= done;
    timeline.first = timeline.count == 0 ? 0 : (timeline.first + done) % ring_size;
    return timeline.count == 0;
  }

  const AnyDevice device_;
  const bool tracks_streams_;
  std::atomic<std::uint64_t> clock_{0};
  std::array<std::atomic<Timeline*>, 251> hints_{};
  Mutex mutex_;  // For `timelines_`. Changing a timeline's id takes this and the timeline's own.
  std::vector<std::unique_ptr<Timeline>> timelines_;
  Mutex joining_;
  std::unique_ptr<AnyStream> joiner_;
};

}  // namespace vmm::detail
