#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "vmm/lease.hpp"
#include "vmm/pausable_arena.hpp"
#include "vmm/residency_options.hpp"

namespace vmm {

/// Serves more models than fit, by deciding which are awake. A model is some tags of an arena, and
/// its memory may be used only under a lease. When a wake or any allocation in the arena needs
/// room, idle models give back the shortfall.
///
/// Every call is thread-safe. Wakes run one at a time, in the order in which they were asked for,
/// on a thread of the residency's, as do their hooks and callbacks. Those cannot wait for a model,
/// and must not destroy the residency.
template <Backend B>
class Residency {
 public:
  /// An arena can have one at a time. The residency keeps what it needs of the arena alive.
  explicit Residency(PausableArena<B>& arena) : impl_(arena.impl()) {}
  Residency(Residency&&) noexcept = default;
  Residency& operator=(Residency&&) noexcept = default;
  /// Waits for a wake that is running. Every model stays as it is.
  ~Residency() = default;

  /// The tags need not exist yet, and may be paused. A tag can belong to one model only.
  void add(std::string_view model, const Tags& tags, const ModelOptions& options = {}) {
    impl_.add(model, tags, options);
  }
  /// Replaces a model's options, at any time.
  void configure(std::string_view model, const ModelOptions& options) {
    impl_.configure(model, options);
  }
  [[nodiscard]] ModelOptions options(std::string_view model) const { return impl_.options(model); }
  /// Forgets a model that nobody has or waits for. Its tags stay as they are.
  void remove(std::string_view model) { impl_.remove(model); }
  /// Sorted.
  [[nodiscard]] std::vector<std::string> models() const { return impl_.models(); }

  /// Returns once the model is awake. If it is already, this makes no driver call.
  ///
  /// If the room is held by leases, it waits for them to end, and later calls wait behind it. It
  /// throws `OutOfMemory` without waiting if the model would not fit even then. After any failure
  /// every model can still be acquired.
  [[nodiscard]] Lease<B> acquire(std::string_view model, const AcquireOptions& options = {}) {
    return Lease<B>{impl_.acquire(model, options, detail::Arrival::whole)};
  }

  /// The same, but returns once the model has its memory, while the contents may still be on their
  /// way. Call `Lease::block` for each buffer before work uses it, or else `Lease::wait`.
  [[nodiscard]] Lease<B> acquire_streamed(std::string_view model,
                                          const AcquireOptions& options = {}) {
    return Lease<B>{impl_.acquire(model, options, detail::Arrival::streamed)};
  }

  /// A hint that returns at once: wakes the model in its turn, if idle models can make the room
  /// then. A failure goes to the device's handler.
  void prefetch(std::string_view model) { impl_.prefetch(model); }

  /// Evicts all of a model now, even if it is pinned. Throws if it is leased.
  void sleep(std::string_view model) { impl_.sleep(model); }

  [[nodiscard]] ModelStats stats(std::string_view model) const { return impl_.stats(model); }

 private:
  detail::ResidencyImpl impl_;
};

}  // namespace vmm
