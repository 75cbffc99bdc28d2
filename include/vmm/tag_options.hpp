#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// What a tag's buffers hold after a pause and a resume.
enum class Contents {
  keep,     ///< The same bytes.
  frozen,   ///< The same bytes, saved once. From its first pause on the tag is read-only.
  discard,  ///< Anything.
  zero,
  poison,  ///< `poison_byte`, so that data which should have been kept shows.
};

/// Repeated, it is a NaN in every floating-point type that has one, and -1 as an index.
inline constexpr std::byte poison_byte{0xff};

/// Where a tag's backup lives.
enum class Storage {
  host,
  disk,
  spill,  ///< Host memory as far as it and the arena's cap go, then disk.
};

struct TagOptions {
  Contents contents = Contents::keep;
  /// Holds on to the backup's memory after a resume, so that the next pause need not get it again.
  /// It is a cache, which gives way when the machine or the cgroup runs short of memory. The
  /// same goes for the host memory of offloaded chunks that return to the device.
  bool retain = false;
  /// Copies only what differs from the retained backup. Implies `retain`. Needs kernels.
  bool detect_changes = false;
  /// Stores floats of 8 to 32 bits, and repeated values, in fewer bytes without loss. Needs
  /// kernels.
  bool pack = false;
  /// Checks device memory after each resume against digests from the pause. Needs kernels.
  bool verify = false;
  Storage storage = Storage::host;
  /// For backups on disk. It must exist, on a file system that supports direct I/O.
  std::string directory = "/var/tmp";
  /// What does not fit the device, the margin or a quota is offloaded, when it is allocated or
  /// resumed. Each `resume` brings back as much as fits then.
  bool overflow = false;

  /// Runs before a pause, an offload or its way back touches the tag. If it throws, the call fails.
  std::function<void()> before_unmap = {};
  /// Runs once the tag can be used again: after a resume or an offload, or after a call that ran
  /// `before_unmap` and then failed. If it throws, the tag is resident all the same.
  std::function<void()> after_remap = {};
};

}  // namespace vmm
