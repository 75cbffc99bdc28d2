#pragma once

#include <chrono>
#include <cstddef>

#include "vmm/arena_options.hpp"
#include "vmm/report.hpp"

namespace vmm::detail {

/// Adds the time of a scope to a figure, and shows it to a profiler.
class Stopwatch {
 public:
  Stopwatch(double& seconds, const char* name, const Tracer& tracer) noexcept
      : seconds_(seconds), tracer_(tracer) {
    if (tracer_.begin) tracer_.begin(name);
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() {
    seconds_ += std::chrono::duration<double>{std::chrono::steady_clock::now() - start_}.count();
    if (tracer_.end) tracer_.end();
  }

 private:
  double& seconds_;
  const Tracer& tracer_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// The report and the progress of one call, for the thread that runs it.
class Reporter {
 public:
  explicit Reporter(const ArenaOptions& options) noexcept : options_(options) {}

  [[nodiscard]] Report& report() noexcept { return report_; }

  [[nodiscard]] Stopwatch all(const char* name) { return time(report_.total_seconds, name); }
  [[nodiscard]] Stopwatch waiting() { return time(report_.wait_seconds, "vmm wait"); }
  [[nodiscard]] Stopwatch scanning() { return time(report_.scan_seconds, "vmm scan"); }
  [[nodiscard]] Stopwatch pinning() { return time(report_.pin_seconds, "vmm pin"); }
  [[nodiscard]] Stopwatch copying() { return time(report_.copy_seconds, "vmm copy"); }
  [[nodiscard]] Stopwatch mapping() { return time(report_.map_seconds, "vmm map"); }

  void expect(std::size_t bytes) noexcept { total_ += bytes; }
  /// For bytes that were expected, and will not be copied after all.
  void cease_to_expect(std::size_t bytes) noexcept { total_ -= bytes; }
  /// For a plan that is going to be made again. `earlier` is a copy of this from before it.
  void forget_plans_since(const Reporter& earlier) noexcept {
    total_ = earlier.total_;
    report_.kept_bytes = earlier.report_.kept_bytes;
  }
  void advance(std::size_t bytes) {
    done_ += bytes;
    if (bytes != 0 && !muted_ && options_.on_progress) options_.on_progress(done_, total_);
  }
  /// For a rollback, which the user must not be able to cancel.
  void mute() noexcept { muted_ = true; }

 private:
  Stopwatch time(double& seconds, const char* name) const {
    return {seconds, name, options_.tracer};
  }

  const ArenaOptions& options_;
  Report report_;
  std::size_t done_ = 0;
  std::size_t total_ = 0;
  bool muted_ = false;
};

}  // namespace vmm::detail
