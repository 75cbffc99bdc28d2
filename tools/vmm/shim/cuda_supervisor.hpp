#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "shim/cuda_idle_watch.hpp"
#include "shim/cuda_program.hpp"
#include "shim/signals.hpp"

namespace vmm::run {

/// The threads that keep the process in the registry, answer other processes, and put an idle
/// program to sleep.
class Supervisor {
 public:
  explicit Supervisor(Program& program) : program_(program) {
    std::promise<void> published;
    std::future<void> outcome = published.get_future();
    start_thread([this, published = std::move(published)]() mutable {
      try {
        program_.registration.publish();
        start_thread([this] { watch(); });
      } catch (...) {
        return published.set_exception(std::current_exception());
      }
      published.set_value();
      serve();
    });
    outcome.get();
  }

  void close_in_forked_child() noexcept { program_.registration.close_in_forked_child(); }

 private:
  /// A program that has made no call for this long gives room to any other.
  static constexpr Duration idle_for_others = std::chrono::milliseconds{100};

  [[noreturn]] void serve() {
    while (true) {
      program_.status().heartbeat = now();
      program_.steering.publish();
      keep_registered();
      try {
        auto channel = Channel::accept(program_.registration.listener(), publishing_interval);
        if (!channel) continue;
        start_thread([this, channel = std::move(channel)]() mutable {
          answer(*channel);
          channel.reset();
          SpareDescriptors::refill();
        });
      } catch (const std::exception&) {  // The program is out of descriptors or of threads.
        std::this_thread::sleep_for(publishing_interval);
      }
    }
  }

  void keep_registered() noexcept try {
    SpareDescriptors::refill();
    if (!program_.registration.is_whole()) {
      // Whoever is removing the directory would fail if it filled again at once.
      std::this_thread::sleep_for(publishing_interval / 4);
      program_.registration.restore();
    }
    complain(ListingCache::current()->describe_other_formats());
  } catch (const std::exception& error) {
    complain(settings().name + " cannot be found by others: " + error.what());
  }

  /// It does not repeat itself. An empty text is no complaint.
  void complain(const std::string& text) {
    if (std::exchange(complaint_, text) != text && !text.empty()) warn(text);
  }

  void watch() {
    IdleWatch idleness{program_};
    for (; !program_.sleeper.is_exiting(); std::this_thread::sleep_for(publishing_interval)) {
      idleness.look();
    }
  }

  void answer(const Channel& channel) noexcept {
    const std::optional<Request> request = channel.receive<Request>([] { return true; });
    // A process that was stopped meanwhile finds requests that nobody waits for any more.
    if (!request || !channel.is_from_this_user() || !channel.is_connected()) return;
    try {
      carry_out(*request, channel);
    } catch (const HeldUp& obstacle) {
      channel.send(Reply{.error = decltype(Reply::error){obstacle.what()}, .is_temporary = true});
    } catch (const std::exception& error) {
      channel.send(Reply{.error = decltype(Reply::error){error.what()}});
    }
  }

  void carry_out(const Request& request, const Channel& channel) {
    switch (request.command) {
      case Command::sleep:
      case Command::sleep_deeply: sleep(request, channel); break;
      case Command::wake: program_.run(Need::memory, [] {}); break;
      case Command::give_room: return channel.send(Reply{give_room(request, channel)});
      case Command::set_priority: program_.steering.set_priority(request.priority); break;
      case Command::set_limit: program_.steering.set_limit(request.bytes); break;
      case Command::export_buffer:
        return program_.run(Need::context,
                            [&] { program_.objects.export_buffer(request, channel); });
      default: throw std::runtime_error{"the request is from a later release"};
    }
    channel.send(Reply{});
  }

  /// After some seconds it throws `HeldUp`, so that the command can say why it waits.
  void sleep(const Request& request, const Channel& channel) {
    const SleepTerms terms{[&] { return channel.is_connected(); },
                           request.waiting_since + settings().timeout};
    for (const Time start = now();; std::this_thread::sleep_for(std::chrono::milliseconds{2})) {
      try {
        const bool has_slept = request.command == Command::sleep
                                   ? program_.sleeper.sleep(nullptr, unlimited, terms).has_value()
                                   : program_.sleeper.sleep_deeply(terms);
        if (has_slept) return;
        throw std::runtime_error{"it is exiting"};  // Or else nobody is listening.
      } catch (const HeldUp& obstacle) {
        if (now() > terms.give_up_at)
          throw std::runtime_error{obstacle.what() + std::string{" in time"}};
        if (now() > start + silent_wait) throw;
      }
    }
  }

  /// It makes one attempt, since the other process has others to ask, and asks again.
  std::size_t give_room(const Request& request, const Channel& channel) {
    Device* device = program_.find_device(request.device);
    if (device == nullptr) return 0;
    const auto gives = [&] { return channel.is_connected() && yields_to(request, *device); };
    return program_.sleeper.sleep(device, request.bytes, {gives, request.answer_by}).value_or(0);
  }

  [[nodiscard]] bool yields_to(const Request& request, const Device& device) const {
    const int priority = program_.status().priority;
    if (device.status().is_waiting()) {
      return place_in_line(request.priority, request.waiting_since) <
             place_in_line(priority, device.status().waiting_since);
    }
    if (program_.status().state == State::asleep) return true;
    if (now() < program_.sleeper.staying_since() + settings().minimum_stay) return false;
    return request.priority > priority || is_idle_for(program_, idle_for_others);
  }

  Program& program_;
  std::string complaint_;
};

}  // namespace vmm::run
