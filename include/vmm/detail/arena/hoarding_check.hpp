#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <span>

#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/release_plan.hpp"
#include "vmm/report.hpp"

namespace vmm::detail {

/// For a driver that may keep released memory: finds out whether a pause has freed any, and gets it
/// back if not. Make it before the pause gives anything back.
class HoardingCheck {
 public:
  explicit HoardingCheck(const ArenaState& arena)
      : device_(arena.device()),
        may_renew_(arena.options().renew_addresses || device_.capabilities().hoards_reserved),
        free_before_(device_.memory_info().free) {}

  /// Once the segments have given back their memory. It sets `report.hoarded_bytes`.
  void run(std::span<const PlannedSegment> segments, Report& report) noexcept {
    report.hoarded_bytes = measure(report);
    if (report.hoarded_bytes == 0 || !may_renew_) return;
    for (const PlannedSegment& planned : segments) {
      RegionImpl& region = planned.segment->region;
      // A lost address does not fail the pause. It fails a resume, if it is still taken then.
      if (planned.end == region.size()) device_.quietly([&] { renew(region); });
    }
    report.hoarded_bytes = measure(report);
    if (report.hoarded_bytes == 0) refusal_ = nullptr;
  }

  /// Throws if the driver is known to have kept memory. A shortfall alone does not show that, since
  /// another process may have taken what was freed.
  void throw_if_kept() const try {
    if (refusal_) std::rethrow_exception(refusal_);
  } catch (Error& error) {
    add_context(error, "all is saved and paused, but the driver keeps the memory");
    throw;
  }

 private:
  void renew(RegionImpl& region) try { region.renew_addresses(); } catch (const Error& error) {
    if (error.cause() == Cause::out_of_memory) throw;
    refusal_ = std::current_exception();
  }

  /// The released bytes that the device's free memory has not risen by. Others allocate too, so a
  /// shortfall counts only if it is more than half.
  [[nodiscard]] std::size_t measure(const Report& report) const noexcept {
    std::size_t free = unlimited;  // The pause is done, so a query that fails must not fail it.
    device_.quietly([&] { free = device_.memory_info().free; });
    const std::size_t expected =
        excess(free_before_ + report.released_bytes, report.restored_bytes);
    const std::size_t shortfall = excess(expected, free);
    return shortfall > report.released_bytes / 2 ? std::min(shortfall, report.released_bytes) : 0;
  }

  const AnyDevice& device_;
  const bool may_renew_;
  const std::size_t free_before_;
  std::exception_ptr refusal_;
};

}  // namespace vmm::detail
