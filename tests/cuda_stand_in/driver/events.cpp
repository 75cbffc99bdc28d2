#include <chrono>
#include <memory>

#include "cuda_stand_in/driver/captures.hpp"
#include "cuda_stand_in/driver/devices.hpp"
#include "cuda_stand_in/driver/streams.hpp"

struct CUevent_st {
  using Clock = std::chrono::steady_clock;

  int device = 0;
  unsigned flags = 0;
  vmm::cuda_stand_in::Point point = {};
  std::shared_ptr<Clock::time_point> time = {};
  bool captured = false;
  std::weak_ptr<vmm::cuda_stand_in::Capture> capture = {};
};

namespace vmm::cuda_stand_in {
namespace {

Point point_for_host(CUevent event) {
  require(event != nullptr, CUDA_ERROR_INVALID_HANDLE);
  if (const auto capture = event->capture.lock()) capture->invalidate(CUDA_ERROR_CAPTURED_EVENT);
  require(!event->captured);
  require_capture_mode_allows();
  return event->point;
}

}  // namespace

extern "C" {

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return serve([&] { *event = new CUevent_st{current_device(), flags}; });
}

CUresult cuEventDestroy(CUevent event) {
  return serve([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return serve([&](DriverLock& lock) {
    Stream& stream = stream_of(handle);
    require(event != nullptr && event->device == stream.device, CUDA_ERROR_INVALID_HANDLE);
    *event = {.device = event->device, .flags = event->flags};
    if (stream.capture) {
      stream.capture->require_valid();
      event->captured = true;
      event->capture = stream.capture;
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

CUresult cuEventQuery(CUevent event) {
  return serve([&] {
    require(point_for_host(event).is_reached(), CUDA_ERROR_NOT_READY);
    require_no_fault();
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return serve([&](DriverLock& lock) { wait_for({point_for_host(event)}, lock); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return serve([&] {
    require(start->time && end->time, CUDA_ERROR_INVALID_HANDLE);
    require(start->point.is_reached() && end->point.is_reached(), CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

/// Waiting for an event of a capture makes the stream take part in that capture.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  return serve([&] {
    require(event != nullptr, CUDA_ERROR_INVALID_HANDLE);
    Stream& stream = stream_of(handle);
    if (const auto capture = event->capture.lock()) {
      if (stream.kind == Stream::Kind::legacy) {
        capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      }
      if (stream.capture && stream.capture != capture) {
        capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
      }
      stream.capture = capture;
      return;
    }
    require(!event->captured);
    if (!event->point.queue) return;
    if (stream.capture) stream.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    submit(stream, [point = event->point] { point.wait(); });
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return serve([&] {
    require((event->flags & CU_EVENT_INTERPROCESS) != 0);
    *handle = {};
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle /*handle*/) {
  return cuEventCreate(event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
