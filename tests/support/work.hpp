#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <thread>

#include "support/device.hpp"
#include "vmm/kernels.hpp"

// Device work for tests that run on every backend. All of it is queued and returns at once, and may
// be captured. The streams of `Faulty<DefaultBackend>` will do too.

namespace vmm::test {

struct Signal;

/// Writes `pattern(size, seed)`.
void write_pattern(NativeStream stream, void* data, std::size_t size, std::uint64_t seed);

/// Keeps the stream busy.
void delay(NativeStream stream, std::chrono::microseconds time);

/// Makes the stream fault. On a GPU that ruins the process, so do it in a `Child`.
void fault(NativeStream stream);

/// Checks patterns in stream order. It may be destroyed while checks are pending.
class Checker {
 public:
  Checker();

  void check(NativeStream stream, const void* data, std::size_t size, std::uint64_t seed) const;
  /// The checks that have found a wrong byte so far. It does not wait.
  [[nodiscard]] std::size_t mismatches() const;
  /// The checks that have ended so far, either way.
  [[nodiscard]] std::size_t finished() const;

 private:
  Signal* signal_;
};

/// Holds back later work on a stream until it is opened or destroyed, so declare it after the
/// buffers. It gives way after a few seconds, so a call that wrongly waits for it does not hang.
class Gate {
 public:
  explicit Gate(NativeStream stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  void open();
  /// From another thread, for a call that is meant to wait. Once only.
  void open_after(std::chrono::milliseconds time);
  /// Neither opened nor timed out: so nothing has waited for the stream.
  [[nodiscard]] bool is_closed() const;

 private:
  Signal* signal_;
  std::thread opener_;
};

/// Queues captured work on a stream.
using Replay = std::function<void(NativeStream)>;

/// Captures what `record` gives to `stream`, in global mode. Throws if the capture was broken.
Replay capture(NativeStream stream, const std::function<void()>& record);

/// `gpu_kernels()` on a GPU, and the CPU's on the HIP stand-in. Empty on `Host`, which has its own.
Kernels backend_kernels();

/// Loads the kernels, which may wait for the device. All the above do so at first use.
void prepare_work();

}  // namespace vmm::test
