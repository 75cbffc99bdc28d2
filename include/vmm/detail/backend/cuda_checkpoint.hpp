#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "vmm/detail/backend/cuda_driver.hpp"
#include "vmm/detail/backend/cuda_memory_use.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

namespace vmm::detail {

/// The driver's checkpoint of this process, which gives back all its device memory and its
/// contexts. While it is taken, calls that would change the GPU's state wait. It is for one thread
/// at a time.
///
/// A restore that runs out of memory can never be tried again. So this records what each GPU got
/// back, and asks the driver only when that much is free.
class CudaCheckpoint {
 public:
  /// Throws if the driver has no checkpoints.
  CudaCheckpoint() {
    int count = 0;
    driver_.check(driver_.device_count(&count), "cuDeviceGetCount");
    for (int ordinal = 0; ordinal < count; ++ordinal) gpus_.push_back(describe(ordinal));
  }

  const Process::Generation process = Process::generation();

  /// After a failure, call `restore`.
  void take() {
    for (Gpu& gpu : gpus_) {
      gpu.has_context = has_context(gpu.device);
      if (gpu.has_context) synchronize(gpu.device);
    }
    run(lock_);
    is_locked_ = true;
    const CudaMemoryUse before{CudaMemoryUse::Of::devices_and_processes};
    for (Gpu& gpu : gpus_) {
      gpu.needed = 0;
      gpu.has_context = gpu.has_context || before.lists_this_process(gpu.uuid);
      if (gpu.has_context) static_cast<void>(before.of_device(gpu.uuid));
    }
    run(checkpoint_);
    is_taken_ = true;
    const CudaMemoryUse after{CudaMemoryUse::Of::devices_and_processes};
    for (Gpu& gpu : gpus_) {
      if (!gpu.has_context) continue;
      // A process that had filled the GPU must be able to wake on an empty one.
      const std::size_t bytes = before.given_back(gpu.uuid, after);
      const std::size_t most = std::max(
          {bytes, before.free_without_processes(gpu.uuid), after.free_without_processes(gpu.uuid)});
      gpu.needed = std::min(bytes + headroom, most);
    }
  }

  /// Undoes as much as was done. Throws `OutOfMemory`, with nothing changed, if a GPU lacks room.
  void restore() {
    if (is_taken_) {
      const RestoreTurn turn{restore_};
      check_room();
      restore_with_room();
      is_taken_ = false;
    }
    if (is_locked_) run(unlock_);
    is_locked_ = false;
  }

  [[nodiscard]] const void* code_of_driver() const noexcept {
    return reinterpret_cast<const void*>(restore_.function);
  }

  /// What `restore` needs to be free on a GPU.
  [[nodiscard]] std::size_t needed_bytes(int ordinal) const {
    return is_taken_ ? gpu_at(ordinal).needed : 0;
  }

  [[nodiscard]] std::size_t free_bytes(int ordinal) const {
    return CudaMemoryUse{CudaMemoryUse::Of::devices}.of_device(gpu_at(ordinal).uuid).free;
  }

 private:
  /// For what nvidia-smi leaves out of a process's figure, which was 6 MiB on an H200.
  static constexpr std::size_t headroom = 64_MiB;

  /// Declared here, since toolkits before 12.8 do not have these functions.
  struct Step {
    const char* name;
    CUresult (*function)(int process, void* arguments);
  };

  struct Gpu {
    CUdevice device = 0;
    std::string uuid;
    bool has_context = false;
    std::size_t needed = 0;
  };

  /// Makes the machine's processes restore one at a time, so that two never count on the same free
  /// memory. It is a lock on the driver's library, which containers share too. It goes on without
  /// that where the file system has no locks, and after a minute, since a holder may be stopped.
  class RestoreTurn {
   public:
    explicit RestoreTurn(const Step& step) {
      Dl_info library{};
      if (::dladdr(reinterpret_cast<void*>(step.function), &library) == 0) return;
      const int fd = ::open(library.dli_fname, O_RDONLY | O_CLOEXEC);
      if (fd < 0) return;
      file_ = {fd, "open"};
      unlock_.fd = fd;
      for (int ms = 0; ms < 60'000; ++ms) {
        if (::flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
        ::usleep(1000);
      }
    }

   private:
    FileDescriptor file_;
    FileUnlock unlock_{-1};
  };

  [[nodiscard]] Step find(const char* name) const {
    void* const function = driver_.find_if_any(name, 12080);
    if (function == nullptr) {
      fail(Cause::unavailable, std::string("the driver is older than 570, and has no ") + name);
    }
    return {name, reinterpret_cast<decltype(Step::function)>(function)};
  }

  [[nodiscard]] static CUresult result_of(const Step& step) {
    std::array<std::uint64_t, 32> arguments{};  // More than any has. Zero is each one's default.
    return step.function(::getpid(), arguments.data());
  }

  void run(const Step& step) const {
    const CUresult result = result_of(step);
    if (result == CUDA_SUCCESS) return;
    fail(Cause::unavailable, step.name + (": " + describe_error(result)), result);
  }

  [[nodiscard]] std::string describe_error(CUresult result) const {
    const char* text = nullptr;
    driver_.error_text(result, &text);
    return (text != nullptr ? text : "it failed") + (" (" + std::to_string(result) + ")");
  }

  void check_room() const {
    if (std::ranges::all_of(gpus_, [](const Gpu& gpu) { return gpu.needed == 0; })) return;
    const CudaMemoryUse now{CudaMemoryUse::Of::devices};
    for (const Gpu& gpu : gpus_) {
      const std::size_t free = gpu.needed != 0 ? now.of_device(gpu.uuid).free : 0;
      if (free >= gpu.needed) continue;
      throw OutOfMemory(Resource::device,
                        "restore the context of device " + std::to_string(gpu.device), gpu.needed,
                        free);
    }
  }

  /// Its failure is no `OutOfMemory`, which would promise that it can be tried again.
  void restore_with_room() const {
    const CUresult result = result_of(restore_);
    if (result == CUDA_SUCCESS) return;
    fail(Cause::driver,
         "the driver could not restore the contexts, so this process cannot use CUDA any more: " +
             describe_error(result),
         result);
  }

  [[nodiscard]] const Gpu& gpu_at(int ordinal) const {
    const auto index = static_cast<std::size_t>(ordinal);
    if (index < gpus_.size()) return gpus_[index];
    fail(Cause::unavailable, "there is no cuda device " + std::to_string(ordinal));
  }

  [[nodiscard]] bool has_context(CUdevice device) const {
    unsigned flags = 0;
    int is_active = 0;
    driver_.check(driver_.context_state(device, &flags, &is_active), "cuDevicePrimaryCtxGetState");
    return is_active != 0;
  }

  /// So that whoever guards the program's queries during the sleep can say that all work is done.
  void synchronize(CUdevice device) const {
    CUcontext context = nullptr;
    driver_.check(driver_.retain_context(&context, device), "cuDevicePrimaryCtxRetain");
    CUresult result = driver_.push_context(context);
    if (result == CUDA_SUCCESS) {
      result = driver_.synchronize_context();
      driver_.pop_context(nullptr);
    }
    driver_.release_context(device);
    driver_.check(result, "cuCtxSynchronize");
  }

  [[nodiscard]] Gpu describe(int ordinal) const {
    Gpu gpu{.uuid = "GPU"};
    CUuuid uuid{};
    driver_.check(driver_.device(&gpu.device, ordinal), "cuDeviceGet");
    driver_.check(driver_.uuid(&uuid, gpu.device), "cuDeviceGetUuid");
    for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) gpu.uuid += '-';
      const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
      gpu.uuid += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    return gpu;
  }

  const CudaDriver& driver_ = CudaDriver::get();
  const Step lock_ = find("cuCheckpointProcessLock");
  const Step checkpoint_ = find("cuCheckpointProcessCheckpoint");
  const Step restore_ = find("cuCheckpointProcessRestore");
  const Step unlock_ = find("cuCheckpointProcessUnlock");
  std::vector<Gpu> gpus_;  // By ordinal.
  bool is_locked_ = false;
  bool is_taken_ = false;
};

}  // namespace vmm::detail
