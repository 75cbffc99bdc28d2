#pragma once

// The giver's side of a hand-over. hand_over.hpp lists the messages.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <numeric>
#include <optional>
#include <string>

#include "policy/offers.hpp"
#include "shim/cuda_program.hpp"
#include "shim/turns/allocator_caches.hpp"
#include "shim/turns/gift_record.hpp"

namespace vmm::run {

/// Answers one request for room, with one attempt: the taker has others to ask, and asks again.
class Giver {
 public:
  Giver(Program& program, const Channel& channel) noexcept
      : program_(program), participant_(program.participant), channel_(channel) {}

  /// It sends all replies but the last.
  void answer() {
    const Time deadline = now() + longest_heartbeat_gap;
    const auto request = channel_.receive<RoomRequest>([&] { return now() < deadline; });
    if (!request) return;
    request_ = *request;
    const std::shared_ptr<const Listing> listing = ListingCache::current();
    const auto taker = std::ranges::find(listing->processes, request_.taker.view(), &Process::id);
    if (taker == listing->processes.end()) return;
    taker_ = *taker;
    taker_state_ = state_of(*taker_.status, taker_.id);
    if (!is_willing() || !begin_giving()) return;
    const AtEnd end{[&] { end_giving(); }};
    try {
      give();
    } catch (const HeldUp&) {
      leave_alone_for(policy::retry_when_held_up);
      throw;
    } catch (const std::exception&) {
      has_failed_ = true;
      leave_alone_for(policy::retry_after_failure);
      throw;
    }
  }

 private:
  [[nodiscard]] bool is_taker_there() const {
    const Status& status = *taker_.status;
    return channel_.is_connected() && !status.life.shows_death() &&
           now() < status.heartbeat.load() + longest_heartbeat_gap;
  }

  /// The taker has planned with a standing that may be a moment old.
  [[nodiscard]] bool is_willing() const {
    program_.sleeper.update_activity();
    const policy::Offer offer = policy::offer_of(participant_.state(), taker_state_, now());
    const bool is_as_planned = !request_.is_taken_for_idle || offer != policy::Offer::busy;
    return offer != policy::Offer::none && is_as_planned && is_taker_there();
  }

  bool begin_giving() {
    return participant_.update([](policy::Standing& own) {
      return own.phase != policy::Phase::taking && !std::exchange(own.is_giving, true);
    });
  }

  void end_giving() noexcept {
    participant_.update([&](policy::Standing& own) {
      own.is_giving = false;
      own.has_failed = has_failed_;
    });
    participant_.news.advance();
    if (has_given_) participant_.notify_waiters();
  }

  void leave_alone_for(Duration duration) {
    program_.sleeper.update_activity();
    participant_.update([&](policy::Standing& own) { own.unable_until = now() + duration; });
  }

  void give() {
    // One that seems idle and turns out to have work on the GPU is busy, and is not waited for.
    const SleepTerms terms{.is_wanted = [&] { return is_willing(); },
                           .give_up_at = request_.is_taken_for_idle ? now() : request_.answer_by,
                           .reason = "room",
                           .taker = std::string{taker_.status->name.view()}};
    const auto agree = [&]() -> std::optional<Sleeper::Gift> {
      if (!wait_to_proceed(terms)) return std::nullopt;
      record_.note_drained();
      const auto turn = policy::turn_after_giving(participant_.state(), taker_state_);
      return Sleeper::Gift{give_caches(demand()), turn};
    };
    if (program_.sleeper.is_exiting()) throw HeldUp{"it is exiting"};
    program_.sleeper.give(terms, agree, [&] {
      record_.note_piece();
      return tell_of_room();
    });
    if (has_given_) record_.log(terms.taker);
  }

  /// False if it is not to give after all.
  bool wait_to_proceed(const SleepTerms& terms) {
    while (true) {
      channel_.send(Reply{.has_more = true});
      const auto proceed = channel_.receive<Proceed>([&] { return is_taker_there(); });
      if (!proceed || !proceed->is_only_next_calls) return proceed.has_value();
      if (!program_.sleeper.make_next_calls(terms)) return false;
    }
  }

  /// False if it should stop giving.
  bool tell_of_room() {
    has_given_ = true;
    channel_.send(Reply{.has_more = true});
    return channel_.is_connected() && !program_.sleeper.is_exiting();
  }

  /// What an allocator keeps for reuse, such as a trainer's activations between two steps, needs no
  /// copy in either direction. Returns what is left to give of `bytes`.
  Demand give_caches(Demand bytes) {
    if (!is_worth_emptying_caches(bytes)) return bytes;
    const Demand before = resident_bytes();
    const auto start = std::chrono::steady_clock::now();
    AllocatorCaches{program_.sleeper, participant_, program_.objects}.empty_all();
    const Duration taken = std::chrono::steady_clock::now() - start;
    Demand freed = resident_bytes();
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      freed[i] = excess(before[i], freed[i]);
      bytes[i] = excess(bytes[i], freed[i]);
    }
    participant_.note_emptied_caches(freed, taken);
    record_.note_caches(std::reduce(freed.begin(), freed.end()));
    tell_of_room();
    return bytes;
  }

  /// They can only be emptied whole, which for a small gift takes longer than its copy. Those of an
  /// idle program are left to the `CacheWatch`, since it may not need them again.
  [[nodiscard]] bool is_worth_emptying_caches(const Demand& bytes) const {
    const policy::ProgramState own = participant_.state();
    return own.is_busy && !own.is_asleep && own.phase == policy::Phase::running &&
           std::reduce(bytes.begin(), bytes.end()) >= participant_.charged() / 8 &&
           AllocatorCaches::are_there();
  }

  [[nodiscard]] Demand resident_bytes() const {
    Demand bytes;
    for (const Device& device : participant_.devices)
      bytes.push_back(device.statistics().resident_bytes);
    return bytes;
  }

  [[nodiscard]] Demand demand() const {
    Demand bytes;
    for (const Device& device : participant_.devices) {
      const auto share = std::ranges::find(request_.shares, device.status().uuid, &Share::device);
      bytes.push_back(share != request_.shares.end() ? share->bytes : 0);
    }
    return bytes;
  }

  Program& program_;
  Participant& participant_;
  const Channel& channel_;
  RoomRequest request_;
  Process taker_;
  policy::ProgramState taker_state_;
  GiftRecord record_{participant_.status()};
  bool has_given_ = false;
  bool has_failed_ = false;
};

}  // namespace vmm::run
