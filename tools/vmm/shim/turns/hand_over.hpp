#pragma once

// The taker's side of a hand-over:
//
//   taker: `Command::give_room`, and a `RoomRequest`
//   giver: a `Reply` once its calls and its work have ended, or one with the reason why not
//   taker: `Proceed`, if all givers have agreed. Otherwise it hangs up, and nobody gives
//   giver: a `Reply` for each piece that it has released

#include <poll.h>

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
      givers_.push_back({survey.process(giver), std::move(*channel)});
    }
  }
  HandOver(const HandOver&) = delete;
  HandOver& operator=(const HandOver&) = delete;
  ~HandOver() {
    givers_.clear();
    SpareDescriptors::refill();
  }

  /// True if all givers have agreed, and have been told to proceed.
  [[nodiscard]] bool begin(const GoesOn& goes_on) {
    for (std::size_t agreed = 0; is_complete_ && agreed < givers_.size(); ++agreed) {
      if (!receive(goes_on)) return false;
    }
    if (!is_complete_) return false;
    for (const Giver& giver : givers_) giver.channel.send(Proceed{});
    return true;
  }

  /// Waits until a giver has released more, or has stopped. False if none is left.
  bool wait_for_piece(const GoesOn& goes_on) { return !givers_.empty() && receive(goes_on); }

 private:
  struct Giver {
    Process process;
    Channel channel;
  };

  /// Takes one reply from any giver. False once `goes_on` is.
  bool receive(const GoesOn& goes_on) {
    while (goes_on()) {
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
    }
    return false;
  }

  void take_reply(std::list<Giver>::iterator giver) {
    const Reply reply = giver->channel.receive<Reply>([] { return false; }).value_or(Reply{});
    if (reply.has_more) return;
    is_complete_ = false;
    if (!reply.error.view().empty()) on_refusal_(giver->process, reply);
    givers_.erase(giver);
  }

  OnRefusal on_refusal_;
  std::list<Giver> givers_;
  bool is_complete_ = true;  // No giver has dropped out.
};

}  // namespace vmm::run
