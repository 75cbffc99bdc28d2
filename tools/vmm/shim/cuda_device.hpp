#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/cuda_devices.hpp"
#include "common/registry.hpp"
#include "shim/cuda_libraries.hpp"
#include "shim/libvmm_references.hpp"
#include "shim/limit.hpp"
#include "shim/model/side_stream.hpp"
#include "shim/overflow/overflow_limit.hpp"

namespace vmm::run {

/// Each buffer has pages of its own, so that it can be shared later.
inline constexpr const char* pausable_tag = "pausable";
/// The same, for memory that was not asked to be capable of RDMA. An importer can tell.
inline constexpr const char* no_rdma_tag = "pausable without RDMA";
/// For buffers that another process or a network card may use. It is never paused.
inline constexpr const char* shared_tag = "shared";
inline constexpr std::array<const char*, 3> pausable_tags{pausable_tag, no_rdma_tag, nullptr};

/// Waits until another process has released more memory. False if no more is coming.
using WaitForPiece = std::function<bool()>;

/// One GPU as this process uses it: its arena, its limits and its counters. It is thread-safe.
class Device {
 public:
  Device(int ordinal, DeviceStatus& status)
      : ordinal_(ordinal), limit_(ordinal, status), overflow_(status), status_(status) {
    status_.uuid = read_uuid();
    check(REAL(cuDeviceTotalMem)(&total_bytes_, ordinal), "cuDeviceTotalMem");
    page_size_ = read_page_size();
  }

  [[nodiscard]] int ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] Limit& limit() noexcept { return limit_; }
  [[nodiscard]] const Limit& limit() const noexcept { return limit_; }
  [[nodiscard]] OverflowLimit& overflow() noexcept { return overflow_; }
  [[nodiscard]] const OverflowLimit& overflow() const noexcept { return overflow_; }
  [[nodiscard]] DeviceStatus& status() const noexcept { return status_; }

  [[nodiscard]] std::size_t total_bytes() const noexcept { return total_bytes_; }
  /// With the overflow.
  [[nodiscard]] std::size_t capacity() const noexcept { return total_bytes_ + overflow_.bytes(); }
  /// Zero if the device has no virtual memory management.
  [[nodiscard]] std::size_t page_size() const noexcept { return page_size_; }

  [[nodiscard]] CUmemAllocationProp ordinary_memory() const noexcept {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = ordinal_;
    return properties;
  }

  [[nodiscard]] bool has(CUdevice_attribute attribute) const {
    int value = 0;
    return REAL(cuDeviceGetAttribute)(&value, attribute, ordinal_) == CUDA_SUCCESS && value != 0;
  }

  /// The primary context, or null if that is not active.
  [[nodiscard]] CUcontext active_context() const {
    unsigned flags = 0;
    int is_active = 0;
    REAL(cuDevicePrimaryCtxGetState)(ordinal_, &flags, &is_active);
    CUcontext context = nullptr;
    if (is_active != 0 && REAL(cuDevicePrimaryCtxRetain)(&context, ordinal_) == CUDA_SUCCESS)
      REAL(cuDevicePrimaryCtxRelease)(ordinal_);
    return context;
  }

  /// Null unless it is open.
  [[nodiscard]] vmm_arena* arena() const noexcept { return arena_; }
  /// The primary context, once an arena has been opened in it. That holds a reference for good.
  [[nodiscard]] CUcontext context() const noexcept { return context_; }

  /// It lasts as long as the arena, since the device is often full when it is needed.
  [[nodiscard]] const SideStream& side_stream() const noexcept { return *side_stream_; }

  /// Null if the primary context is not active, or the device has no virtual memory management.
  vmm_arena* open_arena() {
    if (arena_ != nullptr) return arena_;
    return page_size_ != 0 && active_context() != nullptr ? open_arena_and_context() : nullptr;
  }

  vmm_arena* open_arena_and_context() {
    const std::lock_guard lock{mutex_};
    if (arena_ == nullptr && !is_unsupported_) arena_ = make_arena();
    return arena_;
  }

  /// For the end of the primary context. Nothing may be left in the arena.
  void close_arena() {
    const std::lock_guard lock{mutex_};
    if (arena_ != nullptr) LIBVMM(vmm_arena_destroy)(arena_.exchange(nullptr));
    side_stream_.reset();
    backups_.reset();
    status_.pausable = status_.paused = 0;
  }

  [[nodiscard]] bool is_paused() const {
    const std::lock_guard lock{mutex_};
    bool paused = false;
    if (arena_ != nullptr) check(LIBVMM(vmm_is_paused)(arena_, pausable_tag, &paused));
    return paused;
  }

  [[nodiscard]] struct vmm_stats statistics() const {
    const std::lock_guard lock{mutex_};
    struct vmm_stats statistics{};
    statistics.struct_size = sizeof statistics;
    if (vmm_arena* open = arena_) check(LIBVMM(vmm_stats)(open, pausable_tags.data(), &statistics));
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
  struct vmm_stats publish() const {
    const std::lock_guard lock{mutex_};
    const struct vmm_stats now = statistics();
    status_.pausable = now.resident_bytes;
    status_.paused = now.paused_bytes;
    return now;
  }

  void publish_quietly() const noexcept try { publish(); } catch (const std::exception&) {
    // The supervisor publishes again soon.
  }

  /// The most that a hand-over releases at a time.
  [[nodiscard]] std::size_t piece_size() const noexcept { return total_bytes_ / 64; }

  /// The taker loads one piece while the next is saved, so the link runs in only one direction for
  /// the first piece and the last. But each piece has its own scan, and is at least one chunk.
  [[nodiscard]] std::size_t piece_size_for(std::size_t gift) const noexcept {
    return std::min(piece_size(), std::max(gift / 16, 128 * page_size_));
  }

  void release(std::size_t bytes) {
    if (arena_ == nullptr) return;
    const auto attempt = [&] {
      return LIBVMM(vmm_release)(arena_, pausable_tags.data(), bytes, nullptr, nullptr);
    };
    if (!backups_) configure(Backups::packed);
    vmm_status status = attempt();
    if (status == VMM_OUT_OF_MEMORY && backups_ == Backups::plain) {
      is_host_short_ = true;
      configure(Backups::packed);
      status = attempt();
    }
    check(status);
  }

  /// Gets the host memory for a release of `bytes`, while the program works. False if it cannot
  /// tell how much that is, since the backups are packed.
  bool prepare_release(std::size_t bytes) {
    if (arena_ == nullptr || backups_ == Backups::packed || is_host_short_) return false;
    check(LIBVMM(vmm_prepare_release)(arena_, pausable_tags.data(), bytes, nullptr));
    return true;
  }

  /// Where the memory runs out, it calls `wait_for_piece`, if there is one, until that is false.
  void resume(const WaitForPiece& wait_for_piece = {}) const {
    if (arena_ == nullptr) return;
    const std::size_t bytes = statistics().paused_bytes;
    vmm_resume_options options{};
    options.struct_size = sizeof options;
    options.keep_offloaded = true;
    options.user = const_cast<WaitForPiece*>(&wait_for_piece);
    if (wait_for_piece) {
      options.wait_for_room = [](void* user) { return (*static_cast<WaitForPiece*>(user))(); };
    }
    check(LIBVMM(vmm_resume_with)(arena_, pausable_tags.data(), &options, nullptr), ordinal_,
          bytes);
  }

  /// Frees the backups of memory that is awake, and host memory that is kept for a later offload.
  void drop_cached_host_memory() const {
    if (arena_ != nullptr) check(LIBVMM(vmm_drop_backups)(arena_, pausable_tags.data()));
  }

  /// Packed backups take less host memory and are quicker to move by themselves. But kernels move
  /// them, and those of two processes do not run at the same time, as their copy engines do. Their
  /// size also changes with the data, so that host memory has to be pinned again. So a program that
  /// takes turns has plain ones.
  enum class Backups { packed, plain };

  /// It loads kernels, so it is left for the first sleep.
  void configure(Backups wanted) {
    if (is_host_short_) wanted = Backups::packed;
    if (arena_ == nullptr || backups_ == wanted) return;
    vmm_tag_options options{};
    options.struct_size = sizeof options;
    options.retain = true;
    if (!settings().spill.empty()) {
      options.storage = VMM_STORAGE_SPILL;
      options.directory = settings().spill.c_str();
    }
    for (const char* tag : {pausable_tag, no_rdma_tag}) {
      options.detect_changes = true;
      options.pack = wanted == Backups::packed;
      if (LIBVMM(vmm_configure)(arena_, tag, &options) == VMM_OK) continue;
      options.detect_changes = options.pack = false;  // This build has no kernels for the device.
      check(LIBVMM(vmm_configure)(arena_, tag, &options));
    }
    backups_ = wanted;
  }

  /// Nothing before the first sleep.
  [[nodiscard]] std::optional<Backups> backups() const noexcept { return backups_; }

 private:
  [[nodiscard]] Uuid read_uuid() const {
    CUuuid uuid{};
    check(REAL(cuDeviceGetUuid_v2)(&uuid, ordinal_), "cuDeviceGetUuid");
    return uuid_from(uuid.bytes);
  }

  [[nodiscard]] std::size_t read_page_size() const {
    if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
      warn("the memory of device " + std::to_string(ordinal_) +
           " cannot be paused: it has no virtual memory management");
      return 0;
    }
    const CUmemAllocationProp properties = ordinary_memory();
    std::size_t size = 0;
    REAL(cuMemGetAllocationGranularity)(&size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return size;
  }

  vmm_arena* make_arena() {
    const LibvmmReferences::OfShim references;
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
    check(status, ordinal_, 0);
    std::unique_ptr<vmm_arena, void (*)(vmm_arena*)> made{arena, LIBVMM(vmm_arena_destroy)};
    context_ = active_context();
    unsigned properties = 0;
    check(LIBVMM(vmm_supported_properties)(arena, &properties));
    properties |= VMM_PROPERTY_UNCLEARED;  // Like the driver's memory. Clearing waits for the GPU.
    for (const char* tag : {pausable_tag, shared_tag}) {
      check(LIBVMM(vmm_set_properties)(arena, tag, properties));
    }
    check(
        LIBVMM(vmm_set_properties)(arena, no_rdma_tag, properties & ~unsigned{VMM_PROPERTY_RDMA}));
    side_stream_ = std::make_unique<SideStream>(context_);
    return made.release();
  }

  const int ordinal_;
  Limit limit_;
  OverflowLimit overflow_;
  DeviceStatus& status_;
  std::size_t total_bytes_ = 0;
  std::size_t page_size_ = 0;
  mutable std::recursive_mutex mutex_;
  std::atomic<vmm_arena*> arena_ = nullptr;
  std::atomic<CUcontext> context_ = nullptr;
  std::unique_ptr<SideStream> side_stream_;
  std::optional<Backups> backups_;
  bool is_host_short_ = settings().max_host != unlimited;
  bool is_unsupported_ = false;
  bool is_context_away_ = false;
};

}  // namespace vmm::run
