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

#include "vmm/detail/allocator/fence.hpp"
#include "vmm/detail/mutex.hpp"
#include "vmm/event.hpp"
#include "vmm/stream.hpp"

namespace vmm::detail {

/// Puts fences on users' streams, and finds out which have been passed. Thread-safe, and it never
/// waits for the device. A stream's handle is used only during the call that was given it, so the
/// stream can be destroyed at any time afterwards.
template <Backend B>
class Timelines {
 public:
  explicit Timelines(const Device<B>& device) : device_(device) {}

  /// A fence after the work now on `stream`, whose id is `id`.
  Fence signal(typename B::Stream stream, std::uint64_t id) {
    Line& line = bind(id);
    const std::lock_guard lock{line.mutex, std::adopt_lock};
    if constexpr (!B::tracks_streams) {
      // The fence goes on a stream of our own, which outlives the user's and keeps its order when
      // the handle comes to mean another stream.
      if (!line.relay) line.relay = std::make_unique<Relay>(device_);
      line.relay->event.record(stream);
      line.relay->event.block(line.relay->stream);
      const Fence fence = record(line, line.relay->stream);
      // Or the fence could still be pending after the user has waited for their stream.
      line.at(line.count - 1).event->block(stream);
      return fence;
    }
    return record(line, stream);
  }

  /// One fence that stands for several, and holds up none of their streams.
  Fence join(const FenceSet& fences) {
    const std::lock_guard lock{joining_};
    if (!joiner_) joiner_ = std::make_unique<Stream<B>>(device_);
    for (const Fence fence : fences) block(*joiner_, fence);
    return signal(*joiner_, std::numeric_limits<std::uint64_t>::max());
  }

  /// Holds back later work on `stream` until `fence` is passed; if the fence's tick is yet to be
  /// given out, until the last one of its stream is.
  void block(typename B::Stream stream, Fence fence) {
    for (Line* line : lines()) {
      const std::lock_guard lock{line->mutex};
      if (line->id != fence.stream) continue;
      for (std::size_t i = 0; i < line->count && fence.tick > line->passed; ++i) {
        if (line->at(i).tick >= fence.tick || i + 1 == line->count) {
          return line->at(i).event->block(stream);
        }
      }
    }
  }

  /// Throws if a stream has faulted.
  Progress poll() {
    Progress progress{clock_, {}};
    for (Line* line : lines()) {
      const std::lock_guard lock{line->mutex};
      if (!advance(*line)) progress.busy.push_back({*line->id, line->passed});
    }
    return progress;
  }

  [[nodiscard]] std::uint64_t now() const noexcept { return clock_; }

 private:
  static constexpr std::size_t depth = 256;
  static constexpr std::size_t spare_lines = 64;

  struct Point {
    std::uint64_t tick = 0;
    std::unique_ptr<Event<B>> event;
  };

  struct Relay {
    explicit Relay(const Device<B>& device) : stream(device), event(device) {}
    Stream<B> stream;
    Event<B> event;
  };

  /// The points of one stream that are not known to be passed. When the ring is full the oldest is
  /// overwritten, and the next stands in for it. So a free needs no query and no allocation.
  struct Line {
    Mutex mutex;
    std::optional<std::uint64_t> id;
    std::uint64_t passed = 0;
    std::array<Point, depth> ring;
    std::size_t first = 0;
    std::size_t count = 0;
    std::unique_ptr<Relay> relay;

    Point& at(std::size_t i) { return ring[(first + i) % depth]; }
  };

  std::vector<Line*> lines() {
    const std::lock_guard lock{mutex_};
    std::vector<Line*> all;
    all.reserve(lines_.size());
    for (const auto& line : lines_) all.push_back(line.get());
    return all;
  }

  /// Finds and locks the line of a stream. Lines are never freed, only given to another stream
  /// once idle, so the usual case needs no lock but the line's own.
  Line& bind(std::uint64_t id) {
    std::atomic<Line*>& hint = hints_[id % hints_.size()];
    if (Line* line = hint.load(std::memory_order_acquire)) {
      line->mutex.lock();
      if (line->id == id) return *line;
      line->mutex.unlock();
    }
    const std::lock_guard guard{mutex_};
    Line& line = find_or_assign(id);
    line.mutex.lock();
    hint = &line;
    return line;
  }

  [[gnu::noinline]] Line& find_or_assign(std::uint64_t id) {
    for (const auto& line : lines_) {
      if (line->id == id) return *line;
    }
    for (std::size_t i = lines_.size() < spare_lines ? lines_.size() : 0;; ++i) {
      if (i == lines_.size()) lines_.push_back(std::make_unique<Line>());
      Line& line = *lines_[i];
      const std::lock_guard lock{line.mutex};
      if (!advance(line)) continue;
      line.id = id;
      line.passed = clock_;
      return line;
    }
  }

  Fence record(Line& line, typename B::Stream stream) {
    Point& point = line.at(line.count);
    if (!point.event) point.event = std::make_unique<Event<B>>(device_);
    point.event->record(stream);
    point.tick = ++clock_;
    if (line.count == depth) {
      line.first = (line.first + 1) % depth;
    } else {
      ++line.count;
    }
    return {*line.id, point.tick};
  }

  /// Drops the points that have been passed, and returns whether that was all of them.
  static bool advance(Line& line) {
    std::size_t done = 0;
    for (std::size_t limit = line.count, probe = limit; done < limit;
         probe = (done + limit + 1) / 2) {
      if (line.at(probe - 1).event->is_complete()) {
        done = probe;
      } else {
        limit = probe - 1;
      }
    }
    if (done != 0) line.passed = line.at(done - 1).tick;
    line.count -= done;
    line.first = line.count == 0 ? 0 : (line.first + done) % depth;
    return line.count == 0;
  }

  const Device<B> device_;
  std::atomic<std::uint64_t> clock_{0};
  std::array<std::atomic<Line*>, 251> hints_{};
  Mutex mutex_;  // For `lines_`. Changing a line's id takes this and the line's own.
  std::vector<std::unique_ptr<Line>> lines_;
  Mutex joining_;
  std::unique_ptr<Stream<B>> joiner_;
};

}  // namespace vmm::detail
