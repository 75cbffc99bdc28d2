#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "vmm/lease.hpp"
#include "vmm/pausable_arena.hpp"
#include "vmm/residency_options.hpp"

namespace vmm {

/// One model, as an argument: see `TagName`.
using ModelName = TagName;
/// Which models a call is about: `"chat"`, `{"chat", "coder"}`, a vector of names, or
/// `ModelNames::all()`.
using ModelNames = Tags;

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
  void add(ModelName model, const Tags& tags, const ModelOptions& options = {}) {
    impl_.add(model, tags, options);
  }
  /// Replaces a model's options, at any time.
  void configure(ModelName model, const ModelOptions& options) { impl_.configure(model, options); }
  [[nodiscard]] ModelOptions options(ModelName model) const { return impl_.options(model); }
  /// Forgets a model that nobody has or waits for. Its tags stay as they are.
  void remove(ModelName model) { impl_.remove(model); }
  /// Sorted.
  [[nodiscard]] std::vector<std::string> models() const { return impl_.models(); }

  /// Returns once the model is awake. If it is already, this makes no driver call.
  ///
  /// If the room is held by leases, it waits for them to end, and later calls wait behind it. It
  /// throws `OutOfMemory` without waiting if the model would not fit even then. After any failure
  /// every model can still be acquired.
  [[nodiscard]] Lease<B> acquire(ModelName model, const AcquireOptions& options = {}) {
    return Lease<B>{impl_.acquire(model, options, detail::Arrival::whole)};
  }

  /// The same, but returns once the model has its memory, while the contents may still be on their
  /// way. Call `Lease::block` for each buffer before work uses it, or else `Lease::wait`.
  [[nodiscard]] Lease<B> acquire_streamed(ModelName model, const AcquireOptions& options = {}) {
    return Lease<B>{impl_.acquire(model, options, detail::Arrival::streamed)};
  }

  /// A hint that returns at once: wakes each model in its turn, if idle models can make the room
  /// then. A failure goes to the device's handler.
  void prefetch(const ModelNames& models) { impl_.prefetch(models); }

  /// Evicts all of each model now, even if it is pinned. If one is leased it throws, and evicts
  /// none.
  void sleep(const ModelNames& models) { impl_.sleep(models); }

  /// Makes room for memory that is not the arena's, such as a framework's activations: gives back
  /// the cache and evicts idle models, as an allocation in the arena would, until the device has
  /// `bytes` free. Returns the bytes given back. It evicts nothing if that would not be enough,
  /// waits for no lease, and returns 0 in a callback. Nothing reserves the room for the caller.
  std::size_t make_room(std::size_t bytes) { return impl_.make_room(bytes); }

  [[nodiscard]] ModelStats stats(ModelName model) const { return impl_.stats(model); }

 private:
  detail::ResidencyImpl impl_;
};

}  // namespace vmm
