#pragma once

// Which chunks belong on a device, and which in its overflow. It only decides, and moves nothing.

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <tuple>
#include <vector>

#include "shim/model/movable_chunks.hpp"

namespace vmm::run {

/// Chunks that go to the host, and then perhaps one that takes their place.
struct Exchange {
  std::vector<MovableChunk*> to_host;
  MovableChunk* to_device = nullptr;
};

/// What is unused at one moment.
struct Vacancies {
  std::size_t on_device;  ///< Free now, beyond the headroom and within the limit.
  std::size_t in_overflow;
  std::size_t missing_headroom;
  std::size_t beyond_limit;  ///< It has to go before any chunk can come back.
};

/// Each function gives the next exchange towards its aim, or nothing if there is none.
class ExchangePlan {
 public:
  ExchangePlan(std::vector<MovableChunk*> chunks, Vacancies vacancies) : vacancies_(vacancies) {
    // A large allocation is most likely to have unused parts, and most of all at its end.
    std::ranges::sort(chunks, std::ranges::greater{}, [](const MovableChunk* chunk) {
      return std::tuple{!chunk->is_written, chunk->allocation_size, chunk->range.start};
    });
    std::ranges::partition_copy(chunks, std::back_inserter(offloaded_),
                                std::back_inserter(on_device_),
                                [](const MovableChunk* chunk) { return chunk->is_offloaded; });
    std::ranges::reverse(offloaded_);
  }

  /// Towards a device that has its headroom, and the chunks that are in use. It never offloads a
  /// chunk that is known to be written.
  [[nodiscard]] std::optional<Exchange> to_improve() const {
    const auto is_unwritten = [](const MovableChunk& chunk) { return !chunk.is_written; };
    const bool has_unwritten = !on_device_.empty() && is_unwritten(*on_device_.front());
    if (has_unwritten && vacancies_.missing_headroom != 0) {
      if (auto exchange = choose(nullptr, 1, is_unwritten)) return exchange;
    }
    for (MovableChunk* wanted : offloaded_) {
      const auto gives_way = [&](const MovableChunk& other) { return outranks(*wanted, other); };
      const bool can_displace = has_unwritten && gives_way(*on_device_.front());
      const bool fits = wanted->is_written && lacking_for(*wanted) == 0;
      if (!can_displace && !fits) continue;
      if (auto exchange = choose(wanted, lacking_for(*wanted), gives_way)) return exchange;
    }
    return std::nullopt;
  }

  /// Towards more free memory, whatever has to go for it.
  [[nodiscard]] std::optional<Exchange> to_make_room() const {
    return choose(nullptr, 1, [](const MovableChunk& /*any*/) { return true; });
  }

  /// Towards having these ranges on the device, whatever else has to go.
  [[nodiscard]] std::optional<Exchange> to_bring_back(const std::vector<Range>& ranges) const {
    const auto wanted = std::ranges::find_if(
        offloaded_, [&](const MovableChunk* chunk) { return chunk->overlaps(ranges); });
    if (wanted == offloaded_.end()) return std::nullopt;
    return choose(*wanted, lacking_for(**wanted),
                  [&](const MovableChunk& other) { return !other.overlaps(ranges); });
  }

 private:
  /// A work buffer that is allocated after a much larger cache is in use from the start, often in
  /// ways that leave it nearly all zeros. So it does not have to be seen written.
  static bool outranks(const MovableChunk& chunk, const MovableChunk& other) {
    constexpr std::size_t much_larger = 4;
    return !other.is_written &&
           (chunk.is_written || much_larger * chunk.allocation_size <= other.allocation_size);
  }

  [[nodiscard]] std::size_t lacking_for(const MovableChunk& chunk) const {
    return excess(chunk.range.size, vacancies_.on_device) + vacancies_.beyond_limit;
  }

  /// Frees at least `lacking` bytes with chunks that `may_go`, and that the overflow has room for.
  template <class MayGo>
  std::optional<Exchange> choose(MovableChunk* to_device, std::size_t lacking, MayGo may_go) const {
    Exchange exchange{.to_host = {}, .to_device = to_device};
    std::size_t room = vacancies_.in_overflow + (to_device != nullptr ? to_device->range.size : 0);
    for (MovableChunk* chunk : on_device_) {
      if (lacking == 0) break;
      if (chunk->range.size > room || !may_go(*chunk)) continue;
      exchange.to_host.push_back(chunk);
      room -= chunk->range.size;
      lacking = excess(lacking, chunk->range.size);
    }
    return lacking == 0 ? std::optional{exchange} : std::nullopt;
  }

  Vacancies vacancies_;
  std::vector<MovableChunk*> on_device_;  // The first to go come first.
  std::vector<MovableChunk*> offloaded_;  // The first to come back come first.
};

}  // namespace vmm::run
