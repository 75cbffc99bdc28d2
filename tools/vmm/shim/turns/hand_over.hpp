#pragma once

// The taker's side of a hand-over:
//
//   taker: `Command::give_room`, and a `RoomRequest`
//   giver: a `Reply` once its calls and its work have ended, or one with the reason why not
//   taker: `Proceed`, if all givers have agreed. Otherwise it hangs up, and nobody gives
//   giver: a `Reply` for each piece that it has released
//
// The processes of a job stop at different calls, so one may have queued a collective operation
// that another has not. While one is not ready, the taker has those that are make their next calls.

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "common/channel.hpp"
#include "policy/plan.hpp"
#include "shim/turns/survey.hpp"

namespace vmm::run {

/// Givers stop at the next piece when it is destroyed.
class HandOver {
 public:
  using OnRefusal = std::function<void(const Process&, const Reply&)>;
  using GoesOn = std::function<bool()>;

  /// Asks all givers at once. After `answer_by` it would rather hear why one is not ready.
  HandOver(const Survey& survey, const std::vector<policy::Gift>& gifts, const std::string& own_id,
           Time answer_by, OnRefusal on_refusal)
      : on_refusal_(std::move(on_refusal)) {
    std::map<std::size_t, RoomRequest> requests;
    for (const policy::Gift& gift : gifts) {
      RoomRequest& request = requests[gift.giver];
      request.taker = Token{own_id};
      request.answer_by = answer_by;
      request.is_taken_for_idle = gift.offer == policy::Offer::idle;
      request.shares.at(gift.gpu) = {survey.uuid(gift.gpu),
                                     gift.bytes + survey.self().spare_bytes()};
    }
    for (const auto& [giver, request] : requests) {
      std::optional<Channel> channel = Channel::connect(survey.process(giver).id);
      is_complete_ &= channel.has_value();
      if (!channel) continue;
      channel->send(Request{.command = Command::give_room});
      channel->send(request);
      givers_.push_back(
          {survey.process(giver), std::move(*channel), survey.snapshot.programs[giver].group});
    }
  }
  HandOver(const HandOver&) = delete;
  HandOver& operator=(const HandOver&) = delete;
  ~HandOver() {
    if (::getpid() == pid_) {  // A signal handler may have forked.
      for (const Giver& giver : givers_) giver.channel.hang_up();
    }
    givers_.clear();
    SpareDescriptors::refill();
  }

  /// True if all givers have agreed, and have been told to proceed.
  [[nodiscard]] bool begin(const GoesOn& goes_on) {
    while (is_complete_ && !std::ranges::all_of(givers_, &Giver::is_ready)) {
      if (!goes_on()) return false;
      let_ready_peers_go_on();
      receive();
    }
    if (!is_complete_) return false;
    for (const Giver& giver : givers_) giver.channel.send(Proceed{});
    return true;
  }

  /// Waits until a giver has released more, or has stopped. False if none is left.
  bool wait_for_piece(const GoesOn& goes_on) {
    while (!givers_.empty() && goes_on()) {
      if (receive()) return true;
    }
    return false;
  }

 private:
  struct Giver {
    Process process;
    Channel channel;
    std::uint64_t group;
    Time asked_at = now();
    bool is_ready = false;
  };

  /// A peer may also just have a long kernel. Patience grows, so that two do not keep each other
  /// going with those.
  void let_ready_peers_go_on() {
    const Duration patience = std::chrono::milliseconds{20} + (now() - start_) / 4;
    for (Giver& giver : givers_) {
      const auto is_late_peer = [&](const Giver& other) {
        return other.group == giver.group && !other.is_ready && now() > other.asked_at + patience;
      };
      if (!giver.is_ready || std::ranges::none_of(givers_, is_late_peer)) continue;
      giver.channel.send(Proceed{.is_only_next_calls = true});
      giver.asked_at = now();
      giver.is_ready = false;
    }
  }

  /// Takes one reply from any giver. False if none has come in 20 ms.
  bool receive() {
    std::vector<pollfd> sockets;
    for (const Giver& giver : givers_) sockets.push_back({giver.channel.socket(), POLLIN, 0});
    const bool is_quiet = ::poll(sockets.data(), sockets.size(), 20) <= 0;
    auto giver = givers_.begin();
    for (const pollfd& socket : sockets) {
      // A forked child can keep the connection open after its parent has died.
      const Process& process = giver->process;
      if (is_quiet ? process.status->life.shows_death() || process.is_stopped()
                   : socket.revents != 0) {
        take_reply(giver);
        return true;
      }
      ++giver;
    }
    return false;
  }

  void take_reply(std::list<Giver>::iterator giver) {
    const Reply reply = giver->channel.receive<Reply>([] { return false; }).value_or(Reply{});
    giver->is_ready = reply.has_more;
    if (reply.has_more) return;
    is_complete_ = false;
    if (!reply.error.view().empty()) on_refusal_(giver->process, reply);
    givers_.erase(giver);
  }

  const Time start_ = now();
  const pid_t pid_ = ::getpid();
  OnRefusal on_refusal_;
  std::list<Giver> givers_;
  bool is_complete_ = true;  // No giver has dropped out.
};

}  // namespace vmm::run
