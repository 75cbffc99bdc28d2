// Events.

#include <map>
#include <memory>

#include "stand_ins/hip/streams.hpp"

struct ihipEvent_t {
  int device = 0;
  std::shared_ptr<vmm::stand_in::Queue> queue = {};  ///< Where it was last recorded.
  vmm::stand_in::Point point = {};
  bool captured = false;
};

namespace vmm::stand_in {
namespace {

using EventTable = std::map<hipEvent_t, std::unique_ptr<ihipEvent_t>>;

ihipEvent_t& event_of(hipEvent_t event) {
  require(event != nullptr, hipErrorInvalidHandle);
  if (!immortal<EventTable>().contains(event)) crash("the event was destroyed");
  return *event;
}

/// For the host to query or wait for.
Point observe(hipEvent_t handle) {
  const ihipEvent_t& event = event_of(handle);
  const bool reads_stream = event.queue && profile().events_read_their_stream;
  if (reads_stream && event.queue->destroyed) crash("the event's stream was destroyed");
  if ((event.captured || reads_stream) && event.queue->capture) {
    event.queue->capture->invalidated = true;
    refuse(hipErrorCapturedEvent);
  }
  if (!profile().events_read_their_stream) require_capture_mode_allows();
  return event.point;
}

}  // namespace

extern "C" {

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return serve(__func__, [&](RuntimeLock&) {
    require(event != nullptr && (flags | 3U) == (hipEventBlockingSync | hipEventDisableTiming));
    auto made = std::make_unique<ihipEvent_t>(ihipEvent_t{this_thread().device});
    *event = made.get();
    immortal<EventTable>().emplace(*event, std::move(made));
  });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return serve(__func__, [&](RuntimeLock&) { immortal<EventTable>().erase(&event_of(event)); });
}

hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock&) {
    ihipEvent_t& event = event_of(handle);
    const auto queue = queue_of(stream);
    require(queue->device == event.device, hipErrorInvalidHandle);
    if (!queue->capture) take_turn(*queue);
    event = {event.device, queue, queue->end(), queue->capture != nullptr};
  });
}

hipError_t hipEventQuery(hipEvent_t event) {
  return serve(__func__, [&](RuntimeLock&) {
    const bool reached = observe(event).is_reached();
    require_no_fault();
    require(reached, hipErrorNotReady);
  });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  return serve(__func__, [&](RuntimeLock& lock) {
    await({observe(event)}, lock);
    require_no_fault();
  });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t handle, unsigned flags) {
  return serve(__func__, [&](RuntimeLock&) {
    const ihipEvent_t& event = event_of(handle);
    const auto queue = queue_of(stream);
    require(flags == 0);
    if (event.captured && event.queue->capture && event.queue != queue) {
      require(!queue->capture || queue->capture == event.queue->capture,
              hipErrorStreamCaptureMerge);
      queue->capture = event.queue->capture;
      return;
    }
    submit(*queue, [point = event.point] { point.wait(); });
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
