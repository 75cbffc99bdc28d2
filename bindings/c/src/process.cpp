// What all arenas of the process share: each GPU's capture gate, the deep sleep, and the default
// error handler.

#include <pthread.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "handles.hpp"

using namespace vmm::c;

namespace {

using ProcessDeepSleep = vmm::DeepSleep<vmm::DefaultBackend>;

// Never destroyed, since destructors need them during exit.
std::array<std::atomic<const vmm::CaptureGate*>, most_devices> capture_gates;

std::mutex handler_mutex;
void (*default_error_handler)(const char*, void*);
void* default_error_user;

}  // namespace

std::size_t vmm::c::index_of(int device) {
  const auto index = static_cast<std::size_t>(device);
  if (index < most_devices) return index;
  throw Refusal{VMM_UNAVAILABLE, "there is no device " + std::to_string(device)};
}

vmm::CaptureGate vmm::c::capture_gate_of(int device) {
  std::atomic<const CaptureGate*>& slot = capture_gates[index_of(device)];
  const CaptureGate* gate = slot;
  if (gate != nullptr) return *gate;
  // A forked child starts afresh: it has none of the threads that were capturing or waiting.
  [[maybe_unused]] static const int watching = ::pthread_atfork(nullptr, nullptr, [] {
    for (auto& inherited : capture_gates) inherited = nullptr;
  });
  auto made = std::make_unique<const CaptureGate>();
  return slot.compare_exchange_strong(gate, made.get()) ? *made.release() : *gate;
}

void vmm::c::report_to_default_handler(const std::exception& error) {
  std::unique_lock lock{handler_mutex};
  const auto handler = default_error_handler;
  void* user = default_error_user;
  lock.unlock();
  if (handler != nullptr) handler(error.what(), user);
}

void vmm_set_default_error_handler(void (*handler)(const char* message, void* user), void* user) {
  const std::lock_guard lock{handler_mutex};
  default_error_handler = handler;
  default_error_user = user;
}

vmm_status vmm_capture_begin(int device, vmm_capture** capture) {
  return produce(capture,
                 [&] { return new vmm_capture{vmm::AnnouncedCapture{capture_gate_of(device)}}; });
}

void vmm_capture_end(vmm_capture* capture) { delete capture; }

vmm_status vmm_capture_exclusion_begin(int device, vmm_capture_exclusion** exclusion) {
  return produce(exclusion, [&] {
    return new vmm_capture_exclusion{vmm::CaptureExclusion{capture_gate_of(device)}};
  });
}

void vmm_capture_exclusion_end(vmm_capture_exclusion* exclusion) { delete exclusion; }

vmm_status vmm_deep_sleep_begin() {
  return guarded([] {
    std::vector<vmm::CaptureExclusion> no_captures;
    for (const vmm::CaptureGate* gate : capture_gates) {
      if (gate != nullptr) no_captures.emplace_back(*gate);
    }
    ProcessDeepSleep::begin();
  });
}

vmm_status vmm_deep_sleep_end() { return guarded(ProcessDeepSleep::end); }

bool vmm_deep_sleep_is_asleep() { return ProcessDeepSleep::is_asleep(); }

vmm_status vmm_deep_sleep_needed_bytes(int device, size_t* bytes) {
  return produce(bytes, [&] { return ProcessDeepSleep::needed_bytes(device); });
}

vmm_status vmm_deep_sleep_free_bytes(int device, size_t* bytes) {
  return produce(bytes, [&] { return ProcessDeepSleep::free_bytes(device); });
}
