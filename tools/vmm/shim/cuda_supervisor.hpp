#pragma once

#include <csignal>
#include <exception>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "shim/cuda_program.hpp"

namespace vmm::run {

/// The threads that answer other processes, and that put an idle program to sleep.
class Supervisor {
 public:
  explicit Supervisor(Program& program)
      : program_(program), listener_(Channel::listen(program.registration.id())) {
    start_thread([this] { accept_requests(); });
    start_thread([this] { watch_for_idleness(); });
    program_.registration.publish();
  }

  void close_in_forked_child() noexcept {
    listener_ = {};
    program_.registration.close_in_forked_child();
  }

 private:
  /// A program that has made no call for this long gives room to any other.
  static constexpr Duration idle_for_others = std::chrono::milliseconds{100};
  static constexpr Duration publishing_interval = std::chrono::milliseconds{200};

  /// The program's signals must go to its own threads.
  template <class Body>
  static void start_thread(Body body) {
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    const AtEnd restore{[&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
    std::thread{std::move(body)}.detach();
  }

  [[noreturn]] void accept_requests() {
    while (true) {
      try {
        Descriptor socket{
            checked(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept")};
        start_thread([this, channel = Channel{std::move(socket)}] { answer(channel); });
      } catch (const std::system_error&) {  // The program is out of descriptors or of threads.
        std::this_thread::sleep_for(publishing_interval);
      }
    }
  }

  void answer(const Channel& channel) noexcept {
    const std::optional<Request> request = channel.receive<Request>([] { return true; });
    // A process that was stopped meanwhile finds requests that nobody waits for any more.
    if (!request || !channel.is_from_this_user() || !channel.is_connected()) return;
    try {
      carry_out(*request, channel);
    } catch (const std::exception& error) {
      channel.send(Reply{.error = decltype(Reply::error){error.what()}});
    }
  }

  void carry_out(const Request& request, const Channel& channel) {
    const Time deadline = now() + settings().timeout;
    const auto is_wanted = [&] { return channel.is_connected() && now() <= deadline; };
    const auto require = [](bool has_slept) {
      if (!has_slept) throw std::runtime_error{"a call or a capture has not ended in time"};
    };
    switch (request.command) {
      case Command::sleep:
        require(program_.sleep(nullptr, unlimited, is_wanted).has_value());
        break;
      case Command::sleep_deeply: require(program_.sleep_deeply(is_wanted)); break;
      case Command::wake: program_.run(Need::memory, [] {}); break;
      case Command::give_room: return channel.send(Reply{give_room(request, is_wanted)});
      case Command::export_buffer:
        return program_.run(Need::context,
                            [&] { program_.objects.export_buffer(request, channel); });
      default: throw std::runtime_error{"the request is from a later release"};
    }
    channel.send(Reply{});
  }

  std::size_t give_room(const Request& request, const std::function<bool()>& is_wanted) {
    Device* device = program_.find_device(request.device);
    if (device == nullptr) return 0;
    // A capture can be waiting for room itself, and the other process has others to ask.
    const auto gives = [&] {
      return is_wanted() && !program_.objects.has_capture() && yields_to(request, *device);
    };
    return program_.sleep(device, request.bytes, gives).value_or(0);
  }

  [[nodiscard]] bool yields_to(const Request& request, const Device& device) const {
    const int priority = settings().priority;
    if (device.status().is_waiting()) {
      return place_in_line(request.priority, request.waiting_since) <
             place_in_line(priority, device.status().waiting_since);
    }
    if (program_.status().state == State::asleep) return true;
    if (now() < program_.staying_since() + settings().minimum_stay) return false;
    return request.priority > priority || is_idle_for(idle_for_others);
  }

  void watch_for_idleness() {
    const auto is_due = [&] {
      return program_.status().state == State::awake && is_idle_for(settings().idle) &&
             !program_.objects.has_capture();
    };
    for (Time failed_after{}; !program_.is_exiting();
         std::this_thread::sleep_for(publishing_interval)) {
      const Time last_use = program_.gate.last_use();
      try {
        program_.publish();
        if (last_use != failed_after) program_.sleep(nullptr, unlimited, is_due);
      } catch (const std::exception& error) {
        // It tries again after the next use.
        if (std::exchange(failed_after, last_use) != last_use) {
          warn(settings().name + " cannot sleep: " + error.what());
        }
      }
    }
  }

  [[nodiscard]] bool is_idle_for(Duration duration) const {
    return now() >= program_.gate.last_use() + duration;
  }

  Program& program_;
  Descriptor listener_;
};

}  // namespace vmm::run
