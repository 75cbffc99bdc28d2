#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "support/bytes.hpp"
#include "support/comes_true.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/faulty.hpp"
#include "support/work.hpp"
#include "vmm/pausable_arena.hpp"

template <>
struct Catch::StringMaker<vmm::Stats> {
  static std::string convert(const vmm::Stats& s) {
    std::string text;
    for (const std::size_t value : {s.live_buffers, s.live_bytes, s.resident_bytes, s.paused_bytes,
                                    s.cached_bytes, s.pending_bytes, s.held_bytes, s.reserved_bytes,
                                    s.backup_bytes, s.disk_bytes, s.offloaded_bytes}) {
      text += (text.empty() ? "{" : ", ") + std::to_string(value);
    }
    return text + '}';
  }
};

namespace vmm::test {

inline constexpr bool device_is_host = std::string_view{DefaultBackend::name} == "host";
/// The one backend whose device is sure to be a real GPU.
inline constexpr bool device_is_cuda = std::string_view{DefaultBackend::name} == "cuda";

/// An arena with the backend's kernels, on a device whose quiet failures are collected.
template <Backend B>
struct Rig {
  explicit Rig(ArenaOptions options = {}) : arena(gpu, with_kernels(std::move(options))) {}

  /// A buffer that holds `pattern(size, seed)`.
  [[nodiscard]] Buffer filled(std::size_t size, std::string_view tag, std::uint64_t seed) {
    Buffer buffer = arena.allocate(size, tag);
    upload(gpu, buffer, seed);
    return buffer;
  }

  [[nodiscard]] Buffer filled(const Bytes& bytes, std::string_view tag) {
    Buffer buffer = arena.allocate(bytes.size(), tag);
    gpu.copy(buffer.data(), bytes.data(), bytes.size());
    return buffer;
  }

  [[nodiscard]] Comparison has(const Buffer& buffer, const Bytes& bytes) const {
    return same_bytes(download(gpu, buffer.data(), buffer.size()), bytes);
  }

  [[nodiscard]] Bytes backup_of(const void* data, std::size_t size) const {
    Bytes bytes(size);
    arena.read_backup(bytes.data(), data, size);
    return bytes;
  }

  [[nodiscard]] Comparison has_saved(const Buffer& buffer, std::uint64_t seed) const {
    return same_bytes(backup_of(buffer.data(), buffer.size()), pattern(buffer.size(), seed));
  }

  Reports reports;
  Device<B> gpu = (require_device(), Device<B>{0, reports.options()});
  std::size_t page = gpu.granularity();
  PausableArena<B> arena;

 private:
  static ArenaOptions with_kernels(ArenaOptions options) {
    if (options.kernels.load == nullptr) options.kernels = backend_kernels();
    return options;
  }
};

using RealRig = Rig<DefaultBackend>;

/// A base, so that the faults outlive the arena.
struct Watch {
  explicit Watch(Machine machine) : faults(machine) {}

  Faults faults;
};

/// A rig whose driver calls can be seen and made to fail.
template <Backend B>
struct WatchedRig : Watch, Rig<Faulty<B>> {
  explicit WatchedRig(ArenaOptions options = {}, Machine machine = {})
      : Watch(machine), Rig<Faulty<B>>(std::move(options)) {}
};

/// Random bf16 values with two exponents, which pack as weights do.
inline Bytes weight_bytes(std::size_t size, std::uint64_t seed) {
  Bytes bytes = pattern(size, seed);
  auto* data = reinterpret_cast<unsigned char*>(bytes.data());
  for (std::size_t i = 1; i < size; i += 2) {
    data[i] = static_cast<unsigned char>((data[i] & 0x80U) | 0x3cU);
  }
  return bytes;
}

/// What a callback throws to cancel.
struct Cancelled : std::exception {};

}  // namespace vmm::test
