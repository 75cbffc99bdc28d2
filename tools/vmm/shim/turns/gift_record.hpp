#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

#include "common/event_log.hpp"
#include "common/status.hpp"

namespace vmm::run {

/// Times the phases of the giver's side of a hand-over, for the event `give` of the log.
class GiftRecord {
 public:
  explicit GiftRecord(const Status& status) : status_(status) {}

  void note_drained() {
    drain_ = end_phase();
    host_bytes_before_ = status_.host_bytes;
  }

  void note_caches(std::uint64_t bytes) {
    caches_ = end_phase();
    cache_bytes_ = bytes;
  }

  void note_piece() { (++pieces_ == 1 ? first_piece_ : later_pieces_) += end_phase(); }

  void log(const std::string& taker) const {
    log_event("give", {{"for", taker},
                       {"drain_seconds", drain_},
                       {"cache_bytes", cache_bytes_},
                       {"cache_seconds", caches_},
                       {"pieces", pieces_},
                       {"first_piece_seconds", first_piece_},
                       {"later_pieces_seconds", later_pieces_},
                       {"new_host_bytes", excess(status_.host_bytes, host_bytes_before_)}});
  }

 private:
  using Clock = std::chrono::steady_clock;

  Duration end_phase() {
    const Clock::time_point start = std::exchange(phase_start_, Clock::now());
    return phase_start_ - start;
  }

  const Status& status_;
  Clock::time_point phase_start_ = Clock::now();
  Duration drain_{};
  Duration caches_{};
  Duration first_piece_{};
  Duration later_pieces_{};
  std::uint64_t cache_bytes_ = 0;
  std::uint64_t host_bytes_before_ = 0;
  int pieces_ = 0;
};

}  // namespace vmm::run
