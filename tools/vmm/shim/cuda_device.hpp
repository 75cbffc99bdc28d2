#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>

#include "common/registry.hpp"
#include "shim/cuda_libraries.hpp"
#include "shim/limit.hpp"

namespace vmm::run {

/// For buffers of a page or more. Each has pages of its own, so that it can be shared later.
inline constexpr const char* large_tag = "large";
/// For smaller buffers, and for those that are allocated in stream order.
inline constexpr const char* pooled_tag = "pooled";
/// For large buffers that another process or a network card may use. It is never paused.
inline constexpr const char* shared_tag = "shared";
inline constexpr std::array<const char*, 3> pausable_tags{large_tag, pooled_tag, nullptr};

/// One GPU as this process uses it: its arena, its limit and its counters. It is thread-safe.
class Device {
 public:
  Device(int ordinal, DeviceStatus& status)
      : ordinal_(ordinal), limit_(settings().limit_of(ordinal), status), status_(status) {
    status_.uuid = read_uuid();
  }

  [[nodiscard]] int ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] Limit& limit() noexcept { return limit_; }
  [[nodiscard]] const Limit& limit() const noexcept { return limit_; }
  [[nodiscard]] DeviceStatus& status() const noexcept { return status_; }

  /// Null until it is opened, which makes the primary context.
  [[nodiscard]] vmm_arena* arena() const noexcept { return arena_; }
  [[nodiscard]] std::size_t page_size() const noexcept { return page_size_; }

  /// Null if the device has no virtual memory management.
  vmm_arena* open_arena() {
    if (arena_ != nullptr) return arena_;
    const std::lock_guard lock{mutex_};
    if (arena_ == nullptr && !is_unsupported_) arena_ = make_arena();
    return arena_;
  }

  /// For a reset of the device, which frees all its memory. Nothing else may use the arena.
  void close_arena() {
    const std::lock_guard lock{mutex_};
    LIBVMM(vmm_arena_destroy)(arena_.exchange(nullptr));
    is_configured_ = false;
    status_.pausable = status_.paused = 0;
  }

  [[nodiscard]] vmm_statistics statistics(vmm_tags tags = pausable_tags.data()) const {
    vmm_statistics statistics{};
    statistics.struct_size = sizeof statistics;
    if (vmm_arena* open = arena_) check(LIBVMM(vmm_stats)(open, tags, &statistics));
    return statistics;
  }

  /// Zero if there is no context to ask in.
  [[nodiscard]] std::size_t free_bytes() const {
    const std::lock_guard lock{mutex_};
    std::size_t free = 0;
    std::size_t total = 0;
    if (is_context_away_) {
      return LIBVMM(vmm_deep_sleep_free_bytes)(ordinal_, &free) == VMM_OK ? free : 0;
    }
    if (arena_ == nullptr) {
      const bool is_current = current_device_if_any() == ordinal_;
      return is_current && REAL(cuMemGetInfo)(&free, &total) == CUDA_SUCCESS ? free : 0;
    }
    check(LIBVMM(vmm_memory_info)(arena_, &free, &total));
    return free;
  }

  /// What must be free for a deep sleep to end.
  [[nodiscard]] std::size_t bytes_to_restore() const {
    std::size_t bytes = 0;
    check(LIBVMM(vmm_deep_sleep_needed_bytes)(ordinal_, &bytes));
    return bytes;
  }

  /// In a deep sleep a call of the driver would wait.
  void set_context_away(bool is_away) {
    const std::lock_guard lock{mutex_};
    is_context_away_ = is_away;
  }

  /// Updates the counters that other processes see, and returns them.
  vmm_statistics publish() const {
    const std::lock_guard lock{mutex_};
    const vmm_statistics now = statistics();
    status_.pausable = now.resident_bytes;
    status_.paused = now.paused_bytes;
    return now;
  }

  /// Returns the bytes that it has given back.
  std::size_t release(std::size_t bytes) {
    if (arena_ == nullptr) return 0;
    configure();
    vmm_report report{};
    report.struct_size = sizeof report;
    check(LIBVMM(vmm_release)(arena_, pausable_tags.data(), bytes, nullptr, &report));
    return report.released_bytes;
  }

  void resume() const {
    if (arena_ == nullptr) return;
    const std::size_t bytes = statistics().paused_bytes;
    check(LIBVMM(vmm_resume)(arena_, pausable_tags.data(), nullptr), ordinal_, bytes);
  }

  void grant_access(const char* tag, int peer) {
    if (vmm_arena* open = open_arena(); open != nullptr && peer != ordinal_) {
      check(LIBVMM(vmm_set_access)(open, tag, peer, VMM_ACCESS_READ_WRITE));
    }
  }

 private:
  [[nodiscard]] Uuid read_uuid() const {
    CUuuid uuid{};
    check(REAL(cuDeviceGetUuid_v2)(&uuid, ordinal_), "cuDeviceGetUuid");
    std::string text = "GPU";
    for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
      const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
      text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    return Uuid{text};
  }

  vmm_arena* make_arena() {
    vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
    options.backend = VMM_GPU;
    options.max_host_bytes = settings().max_host;
    options.on_error = [](const char* message, void* /*user*/) { warn(message); };
    vmm_arena* arena = nullptr;
    const vmm_status status = LIBVMM(vmm_arena_create)(ordinal_, &options, &arena);
    is_unsupported_ = status == VMM_UNAVAILABLE;
    if (is_unsupported_) {
      warn(std::string{"memory cannot be paused: "} + LIBVMM(vmm_last_error)()->message);
      return nullptr;
    }
    check(status);
    vmm_device_info info{};
    info.struct_size = sizeof info;
    unsigned properties = 0;
    check(LIBVMM(vmm_device)(arena, &info));
    check(LIBVMM(vmm_supported_properties)(arena, &properties));
    for (const char* tag : {large_tag, shared_tag}) {
      check(LIBVMM(vmm_set_properties)(arena, tag, properties));
    }
    check(LIBVMM(vmm_set_properties)(arena, pooled_tag, 0));  // So that it can be named.
    page_size_ = info.granularity;
    return arena;
  }

  /// It loads kernels, so it is left for the first sleep.
  void configure() {
    if (is_configured_.exchange(true)) return;
    vmm_tag_options options{};
    options.struct_size = sizeof options;
    options.retain = true;
    if (!settings().spill.empty()) {
      options.storage = VMM_STORAGE_SPILL;
      options.directory = settings().spill.c_str();
    }
    for (const char* tag : {large_tag, pooled_tag}) {
      options.detect_changes = options.pack = true;
      if (LIBVMM(vmm_configure)(arena_, tag, &options) == VMM_OK) continue;
      options.detect_changes = options.pack = false;  // This build has no kernels for the device.
      check(LIBVMM(vmm_configure)(arena_, tag, &options));
    }
  }

  const int ordinal_;
  Limit limit_;
  DeviceStatus& status_;
  mutable std::mutex mutex_;
  std::atomic<vmm_arena*> arena_ = nullptr;
  std::atomic<std::size_t> page_size_ = 0;
  std::atomic<bool> is_configured_ = false;
  bool is_unsupported_ = false;
  bool is_context_away_ = false;
};

}  // namespace vmm::run
