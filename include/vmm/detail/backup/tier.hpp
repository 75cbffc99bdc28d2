#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "vmm/tag_options.hpp"

namespace vmm::detail {

class PinnedBuffer;

/// Which counter an extent adds to: `Stats::backup_bytes` or `Stats::disk_bytes`.
enum class Medium { host, disk };

/// The space in a tier for one backup block. Destroying it gives the space back. That may be slow,
/// happens on any thread, and can come after the tier is gone.
class Extent {
 public:
  virtual ~Extent() = default;

  /// As requested.
  [[nodiscard]] virtual std::size_t size() const noexcept = 0;
  [[nodiscard]] virtual Medium medium() const noexcept = 0;
  /// If it is false for a tag's new options, the next pause saves the block elsewhere.
  [[nodiscard]] virtual bool is_allowed_by(const TagOptions& options) const noexcept = 0;

  // The bytes lie at the start of the extent. The memory of `bytes` is aligned to a host page and
  // has room for whole pages. Several threads call these at once, on different extents.
  virtual void write(std::span<const std::byte> bytes) = 0;
  /// Gives what was last written, or throws: `Cause::damaged` if the bytes have changed.
  virtual void read(std::span<std::byte> bytes) const = 0;

  /// The memory, if the device can copy to it directly. Otherwise the bytes go through a staging
  /// buffer and the two functions above.
  [[nodiscard]] virtual PinnedBuffer* buffer() noexcept { return nullptr; }
};

struct ExtentRequest {
  std::size_t size = 0;  ///< A multiple of the host's page size.
  const TagOptions* options = nullptr;
  /// Requests for one backup have the same value here, and come together and in order.
  const void* backup = nullptr;
  bool is_required = false;             ///< No later tier would take it.
  std::unique_ptr<Extent> extent = {};  ///< The answer.
};

/// A place where backups can live. An arena has one of each: see tiers.hpp. Thread-safe.
class Tier {
 public:
  virtual ~Tier() = default;

  /// Whether a tag with these options may be stored here.
  [[nodiscard]] virtual bool accepts(const TagOptions& options) const noexcept = 0;
  /// Throws if options that it accepts cannot work. `configure` calls it.
  virtual void check(const TagOptions& /*options*/) const {}
  /// Answers every request that is required, or throws. It answers the others as far as it has
  /// room.
  virtual void allocate(std::span<ExtentRequest* const> requests) = 0;
};

}  // namespace vmm::detail
