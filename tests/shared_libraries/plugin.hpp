#pragma once

#include <atomic>
#include <cstddef>

#include "vmm/backend/host.hpp"
#include "vmm/detail/backend/host_queue.hpp"
#include "vmm/device.hpp"

namespace vmm::test {

/// What a plugin exports, as `vmm_test_plugin`.
struct Plugin {
  /// Queues a kernel on the default stream that waits for `go`, and then sets each byte to 1.
  void (*queue_fill)(const std::atomic<bool>& go, void* data, std::size_t size);
  /// Whether `device` lets the plugin set a byte.
  bool (*can_fill)(const Device<Host>& device, void* data);
  /// The address that stands for the default stream on the plugin's device.
  const void* (*default_stream)();
};

inline const void* default_stream_of_host() {
  const Host::Event event = Host::create_event({});
  Host::record({}, event, nullptr);
  const void* stream = event->point().queue.get();
  Host::destroy_event({}, event);
  return stream;
}

}  // namespace vmm::test
