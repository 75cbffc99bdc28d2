#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/base/start_thread.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// What the streams of one graph capture have been given, in that order. Thread-safe.
class HostCapture {
 public:
  using Task = std::function<void()>;

  [[nodiscard]] bool is_open() const {
    const std::lock_guard lock{mutex_};
    return is_open_;
  }
  void add(Task task) {
    const std::lock_guard lock{mutex_};
    tasks_.push_back(std::move(task));
  }
  std::vector<Task> close() {
    const std::lock_guard lock{mutex_};
    is_open_ = false;
    return std::move(tasks_);
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Task> tasks_;
  bool is_open_ = true;
};

/// A stream of the `Host` backend: tasks that run in order, on a thread of their own. A task that
/// throws faults the stream: later tasks are skipped, and every wait for them is an error.
class HostQueue : public std::enable_shared_from_this<HostQueue> {
 public:
  using Task = std::function<void()>;

  explicit HostQueue(std::uint64_t id) : id_(id) {}

  [[nodiscard]] std::optional<std::uint64_t> id_unless_capturing() const {
    const std::lock_guard lock{mutex_};
    return is_capturing() ? std::nullopt : std::optional{id_};
  }

  void push(Task task) {
    const std::lock_guard lock{mutex_};
    if (is_capturing()) {
      capture_->add(std::move(task));
      return;
    }
    if (!started_) start_thread([self = shared_from_this()] { self->run(); }).detach();
    started_ = true;
    tasks_.push_back(std::move(task));
    ++pushed_;
    changed_.notify_all();
  }

  /// The point after everything pushed so far.
  [[nodiscard]] std::uint64_t position() const {
    const std::lock_guard lock{mutex_};
    if (is_capturing()) fail(Cause::invalid_state, "cannot wait: a graph capture is in progress");
    return pushed_;
  }

  [[nodiscard]] bool has_reached(std::uint64_t position) const {
    const std::lock_guard lock{mutex_};
    check_health();
    return finished_ >= position;
  }

  void wait_for(std::uint64_t position) const {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return finished_ >= position; });
    check_health();
  }

  void begin_capture() {
    const std::lock_guard lock{mutex_};
    if (is_capturing())
      fail(Cause::invalid_state, "begin_capture: the stream is capturing already");
    capture_ = std::make_shared<HostCapture>();
  }

  std::vector<Task> end_capture() {
    const std::lock_guard lock{mutex_};
    if (!is_capturing()) fail(Cause::invalid_state, "end_capture: the stream is not capturing");
    return std::exchange(capture_, nullptr)->close();
  }

  /// Null unless it is capturing.
  [[nodiscard]] std::shared_ptr<HostCapture> capture() const {
    const std::lock_guard lock{mutex_};
    return is_capturing() ? capture_ : nullptr;
  }

  /// Makes it a part of another stream's capture, until that ends.
  void join(std::shared_ptr<HostCapture> capture) {
    const std::lock_guard lock{mutex_};
    if (!capture->is_open() || (is_capturing() && capture_ != capture)) {
      fail(Cause::invalid_state, "wait: the event was recorded in another graph capture");
    }
    capture_ = std::move(capture);
  }

  /// The thread ends once the tasks already pushed have run.
  void close() {
    const std::lock_guard lock{mutex_};
    closed_ = true;
    capture_.reset();
    changed_.notify_all();
  }

  [[nodiscard]] bool is_over() const {
    const std::lock_guard lock{mutex_};
    return closed_ && finished_ == pushed_;
  }

 private:
  [[nodiscard]] bool is_capturing() const { return capture_ && capture_->is_open(); }

  void check_health() const {
    if (faulted_) fail(Cause::driver, "work on a Host stream faulted");
  }

  void run() {
    std::unique_lock lock{mutex_};
    while (true) {
      changed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      bool faulted = faulted_;
      lock.unlock();
      try {
        if (!faulted) task();
      } catch (...) {
        faulted = true;
      }
      task = nullptr;
      lock.lock();
      faulted_ = faulted;
      ++finished_;
      changed_.notify_all();
    }
  }

  const std::uint64_t id_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::shared_ptr<HostCapture> capture_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  bool started_ = false;
  bool closed_ = false;
  bool faulted_ = false;
};

/// An event of the `Host` backend: a point in a queue.
class HostEvent {
 public:
  struct Point {
    std::shared_ptr<HostQueue> queue;  ///< Null before the first record, which counts as complete.
    std::uint64_t position = 0;

    [[nodiscard]] bool is_reached() const { return !queue || queue->has_reached(position); }
    void wait() const {
      if (queue) queue->wait_for(position);
    }
  };

  void record(HostQueue& queue) {
    std::shared_ptr<HostCapture> capture = queue.capture();
    Point point = capture ? Point{} : Point{queue.shared_from_this(), queue.position()};
    const std::lock_guard lock{mutex_};
    point_ = std::move(point);
    capture_ = std::move(capture);
  }

  [[nodiscard]] Point point() const {
    const std::lock_guard lock{mutex_};
    if (capture_) fail(Cause::invalid_state, "cannot wait: the event is part of a graph capture");
    return point_;
  }

  /// Holds back later work on `queue`. As on a GPU, a captured event takes it into that capture.
  void block(HostQueue& queue) const {
    const std::lock_guard lock{mutex_};
    capture_ ? queue.join(capture_) : queue.push([point = point_] { point.wait(); });
  }

 private:
  mutable std::mutex mutex_;
  Point point_;
  std::shared_ptr<HostCapture> capture_;  // If that is where it was last recorded.
};

/// The events of one device. Those that owners abandon at exit stay here, so they are no leak.
class HostEvents {
 public:
  HostEvent& create() {
    auto event = std::make_unique<HostEvent>();
    const std::lock_guard lock{mutex_};
    std::unique_ptr<HostEvent>& kept = events_[event.get()];
    kept = std::move(event);
    return *kept;
  }

  void destroy(const HostEvent& event) {
    const std::lock_guard lock{mutex_};
    events_.erase(&event);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const HostEvent*, std::unique_ptr<HostEvent>> events_;
};

/// The queues of one device. A closed queue stays until its work is done.
class HostQueues {
 public:
  HostQueue& create() {
    const std::lock_guard lock{mutex_};
    std::erase_if(queues_, [](const auto& queue) { return queue->is_over(); });
    return *queues_.emplace_back(std::make_shared<HostQueue>(++last_id_));
  }

  /// Null stands for the default stream.
  HostQueue& resolve(HostQueue* queue) { return queue != nullptr ? *queue : *default_; }

  void synchronize() {
    std::vector<HostEvent::Point> ends;
    {
      const std::lock_guard lock{mutex_};
      for (const auto& queue : queues_) {
        if (!queue->is_over()) ends.push_back({queue, queue->position()});
      }
    }
    for (const HostEvent::Point& end : ends) end.wait();
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<HostQueue>> queues_;
  std::uint64_t last_id_ = 0;
  HostQueue* default_ = &create();
};

}  // namespace vmm::detail
