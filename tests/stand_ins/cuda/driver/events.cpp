#include "stand_ins/cuda/driver/events.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>

#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/pool.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

struct CUevent_st {
  using Clock = std::chrono::steady_clock;

  CUcontext context = nullptr;
  unsigned flags = 0;
  vmm::cuda_stand_in::Point point = {};
  std::shared_ptr<Clock::time_point> time = {};
  bool captured = false;
  std::weak_ptr<vmm::cuda_stand_in::Capture> capture = {};
  vmm::cuda_stand_in::Capture::Progress progress = {};
};

namespace vmm::cuda_stand_in {
namespace {

auto& all_events() { return immortal<std::map<CUevent, std::unique_ptr<CUevent_st>>>(); }

void require_event(CUevent event) {
  require(all_events().contains(event), CUDA_ERROR_INVALID_HANDLE);
}

/// Forgets what the event has recorded so far.
void clear_for_record(CUevent event, const CUctx_st& context) {
  require_event(event);
  require(event->context == &context, CUDA_ERROR_INVALID_HANDLE);
  *event = {.context = event->context, .flags = event->flags};
}

Point point_for_host(CUevent event) {
  require_event(event);
  if (const auto capture = event->capture.lock()) capture->invalidate(CUDA_ERROR_CAPTURED_EVENT);
  require(!event->captured);
  require_capture_mode_allows();
  return event->point;
}

}  // namespace

void destroy_events_of(const CUctx_st& context) {
  std::erase_if(all_events(), [&](const auto& entry) { return entry.second->context == &context; });
}

extern "C" {

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return serve([&] {
    require(event != nullptr && flags < 2 * CU_EVENT_INTERPROCESS);
    require((flags & CU_EVENT_INTERPROCESS) == 0 || (flags & CU_EVENT_DISABLE_TIMING) != 0);
    auto made = std::make_unique<CUevent_st>(CUevent_st{&current_context(), flags});
    *event = made.get();
    all_events()[*event] = std::move(made);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return serve([&] { require(all_events().erase(event) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return serve([&](DriverLock& lock) {
    Stream& stream = stream_of(handle);
    clear_for_record(event, *stream.context);
    if (stream.capture) {
      stream.capture->require_valid();
      event->captured = true;
      event->capture = stream.capture;
      event->progress = stream.capture->progress[stream.id];
      return;
    }
    if ((event->flags & CU_EVENT_DISABLE_TIMING) == 0) {
      event->time = std::make_shared<CUevent_st::Clock::time_point>();
      submit(stream, [time = event->time] { *time = CUevent_st::Clock::now(); });
    }
    event->point = mark(stream);
    // Another process cannot wait for this one's streams, so the event is complete from the start.
    if ((event->flags & CU_EVENT_INTERPROCESS) != 0) wait_for({event->point}, lock);
  });
}

CUresult cuCtxRecordEvent(CUcontext handle, CUevent event) {
  return serve([&] {
    require(settings().supports_context_events, CUDA_ERROR_NOT_SUPPORTED);
    const CUctx_st& context = context_or_current(handle);
    require_no_capture_in(context);
    clear_for_record(event, context);
    std::vector<Point> ends = ends_of(context);
    std::erase_if(ends, [](const Point& end) { return end.is_reached(); });
    if (ends.empty()) return;
    const auto queue = std::make_shared<detail::HostQueue>(0);
    for (const Point& end : ends) queue->push([end] { end.wait(); });
    event->point = {queue, queue->position()};
    queue->close();
  });
}

CUresult cuEventQuery(CUevent event) {
  crash_if_checkpointed();
  return serve([&] {
    require(point_for_host(event).is_reached(), CUDA_ERROR_NOT_READY);
    require_no_fault();
  });
}

CUresult cuEventSynchronize(CUevent event) {
  crash_if_checkpointed();
  return serve([&](DriverLock& lock) {
    const Point end = point_for_host(event);
    wait_for({end}, lock);
    synchronize_pools([&](const Point& point) {
      return point.queue == end.queue && point.position <= end.position;
    });
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return serve([&] {
    require_event(start);
    require_event(end);
    require(start->time && end->time, CUDA_ERROR_INVALID_HANDLE);
    require(start->point.is_reached() && end->point.is_reached(), CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

/// Waiting for an event of a capture makes the stream take part in that capture.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  return serve([&] {
    require_event(event);
    Stream& stream = stream_of(handle);
    if (const auto capture = event->capture.lock()) {
      if (stream.kind == Stream::Kind::legacy) {
        capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      }
      if (stream.capture && stream.capture != capture) {
        capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
      }
      stream.capture = capture;
      Capture::Progress& progress = capture->progress[stream.id];
      for (const auto& [id, nodes] : event->progress) progress[id] = std::max(progress[id], nodes);
      return;
    }
    require(!event->captured);
    if (!event->point.queue) return;
    if (stream.capture) stream.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    make_wait(stream, event->point);
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return serve([&] {
    require_event(event);
    require((event->flags & CU_EVENT_INTERPROCESS) != 0);
    *handle = {};
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle /*handle*/) {
  return cuEventCreate(event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
