// Streams, and waiting for them.

#include "stand_ins/hip/streams.hpp"

#include <array>
#include <deque>
#include <utility>

/// What a stream's handle points to. It is empty while no stream has the handle.
struct ihipStream_t {
  std::shared_ptr<vmm::stand_in::Queue> queue;
};

namespace vmm::stand_in {
namespace {

struct StreamTable {
  std::vector<std::shared_ptr<Queue>> queues;
  std::array<std::shared_ptr<Queue>, device_count> null_queues;
  std::deque<ihipStream_t> handles;
  /// A new stream gets the handle of the last one destroyed, as it mostly does from `malloc`.
  std::vector<hipStream_t> spare_handles;

  std::shared_ptr<Queue> add(Queue queue) {
    std::erase_if(queues, [](const auto& old) { return old->tasks->is_over(); });
    return queues.emplace_back(std::make_shared<Queue>(std::move(queue)));
  }
};

std::atomic<bool> faulted{false};

void run_on_device(const Work& work) {
  if (faulted) return;
  this_thread().runs_stream_work = true;
  try {
    work();
  } catch (const std::exception& error) {
    if (!profile().survives_faults) crash(std::string{"the device faulted: "} + error.what());
    faulted = true;
  }
}

/// Refuses, and invalidates the captures, if any stream that `matters` is capturing.
void require_no_capture(const std::function<bool(const Queue&)>& matters, hipError_t code) {
  bool found = false;
  for (const auto& queue : all_queues()) {
    if (queue->capture && matters(*queue)) found = queue->capture->invalidated = true;
  }
  require(!found, code);
}

}  // namespace

std::shared_ptr<Queue> queue_of(hipStream_t stream) {
  auto& table = immortal<StreamTable>();
  if (stream == nullptr) {
    const int device = this_thread().device;
    auto& queue = table.null_queues.at(static_cast<std::size_t>(device));
    if (!queue) queue = table.add({.device = device, .is_null = true});
    return queue;
  }
  if (!stream->queue && !profile().checks_streams) crash("the stream was destroyed");
  require(stream->queue != nullptr, hipErrorContextIsDestroyed);
  return stream->queue;
}

const std::vector<std::shared_ptr<Queue>>& all_queues() { return immortal<StreamTable>().queues; }

void take_turn(Queue& queue) {
  if (!queue.blocking) return;
  const auto is_rival = [&](const Queue& other) {
    return other.device == queue.device && other.blocking && other.is_null != queue.is_null;
  };
  require_no_capture(is_rival, hipErrorStreamCaptureImplicit);
  for (const auto& other : all_queues()) {
    if (is_rival(*other)) queue.tasks->push([end = other->end()] { end.wait(); });
  }
}

void submit(Queue& queue, Work work) {
  require_no_fault();
  if (queue.capture) {
    require(!queue.capture->invalidated, hipErrorStreamCaptureInvalidated);
    queue.capture->nodes.push_back(std::move(work));
    return;
  }
  take_turn(queue);
  queue.tasks->push([work = std::move(work)] { run_on_device(work); });
}

std::vector<Point> ends_of(int device, Streams which) {
  std::vector<Point> ends;
  for (const auto& queue : all_queues()) {
    if (queue->device == device && (which == Streams::all || queue->blocking)) {
      ends.push_back(queue->end());
    }
  }
  return ends;
}

void await(const std::vector<Point>& points, RuntimeLock& lock) {
  lock.unlock();
  for (const Point& point : points) point.wait();
  lock.lock();
}

void require_no_fault() { require(!faulted, hipErrorIllegalAddress); }

void require_capture_mode_allows() {
  const hipStreamCaptureMode mine = this_thread().capture_mode;
  if (mine == hipStreamCaptureModeRelaxed) return;
  require_no_capture(
      [&](const Queue& queue) {
        const Capture& capture = *queue.capture;
        return capture.thread == std::this_thread::get_id()
                   ? capture.mode != hipStreamCaptureModeRelaxed
                   : capture.mode == hipStreamCaptureModeGlobal && mine == capture.mode;
      },
      hipErrorStreamCaptureUnsupported);
}

extern "C" {

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return serve(__func__, [&](RuntimeLock&) {
    require(stream != nullptr && (flags == hipStreamDefault || flags == hipStreamNonBlocking));
    auto& table = immortal<StreamTable>();
    auto queue = table.add({.device = this_thread().device, .blocking = flags == hipStreamDefault});
    if (table.spare_handles.empty()) table.spare_handles.push_back(&table.handles.emplace_back());
    *stream = table.spare_handles.back();
    table.spare_handles.pop_back();
    (*stream)->queue = std::move(queue);
  });
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  return hipStreamCreateWithFlags(stream, hipStreamDefault);
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock&) {
    require(stream != nullptr, hipErrorInvalidHandle);
    const auto queue = queue_of(stream);
    immortal<StreamTable>().spare_handles.push_back(stream);
    queue->destroyed = true;
    queue->capture.reset();
    queue->tasks->close();
    stream->queue.reset();
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock& lock) {
    const auto queue = queue_of(stream);
    require_no_capture([&](const Queue& other) { return &other == queue.get(); },
                       hipErrorStreamCaptureUnsupported);
    require_capture_mode_allows();
    if (queue->is_null) take_turn(*queue);
    await({queue->end()}, lock);
    require_no_fault();
  });
}

hipError_t hipDeviceSynchronize() {
  return serve(__func__, [&](RuntimeLock& lock) {
    require_no_capture([](const Queue&) { return true; }, hipErrorStreamCaptureUnsupported);
    await(ends_of(this_thread().device, Streams::all), lock);
    require_no_fault();
  });
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* argument) {
  return serve(__func__, [&](RuntimeLock&) {
    require(function != nullptr);
    submit(*queue_of(stream), [=] { function(argument); });
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
