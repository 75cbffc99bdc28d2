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
#include "shim/overflow/overflow_watch.hpp"
#include "shim/signals.hpp"
#include "shim/turns/backup_preparer.hpp"
#include "shim/turns/cache_watch.hpp"
#include "shim/turns/giver.hpp"

namespace vmm::run {

/// The threads that keep the process in the registry, answer other processes, put an idle program
/// to sleep, get ready for hand-overs, and bring offloaded memory back once it is in use.
class Supervisor {
 public:
  explicit Supervisor(Program& program) : program_(program) {
    std::promise<void> published;
    std::future<void> outcome = published.get_future();
    start_detached_thread([this, published = std::move(published)]() mutable {
      try {
        program_.registration.publish();
        start_detached_thread([this] { watch_idleness(); });
        start_detached_thread([this] { watch_neighbours(); });
        if (settings().overflow != 0) start_detached_thread([this] { watch_overflow(); });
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
  [[noreturn]] void serve() {
    while (true) {
      program_.status().heartbeat = now();
      program_.steering.publish();
      keep_registered();
      try {
        auto channel = Channel::accept(program_.registration.listener(), publishing_interval);
        if (!channel) continue;
        program_.participant.news.advance();
        if (!channel->is_connected()) continue;
        start_detached_thread([this, channel = std::move(channel)]() mutable {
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

  void watch_neighbours() {
    BackupPreparer backups{program_};
    Participant& participant = program_.participant;
    while (true) {
      const std::uint32_t seen = participant.news.value();
      Duration pause = publishing_interval;
      try {
        const std::shared_ptr<void> exit_delay = program_.sleeper.delay_exit();
        if (program_.sleeper.is_exiting()) break;
        pause = std::min(pause, program_.sleeper.update_activity() - now());
        const Survey survey = participant.survey();
        caches_.look(survey);
        if (backups.look(survey)) pause = {};
      } catch (const std::exception&) {  // The program is out of memory or of threads.
        pause = publishing_interval;
      }
      participant.news.wait(seen, std::max(pause, clock_resolution));
    }
  }

  void watch_idleness() {
    IdleWatch idleness{program_};
    for (; !program_.sleeper.is_exiting(); std::this_thread::sleep_for(publishing_interval)) {
      idleness.look();
    }
  }

  void watch_overflow() {
    OverflowWatch overflow{program_};
    for (;; std::this_thread::sleep_for(publishing_interval)) {
      const std::shared_ptr<void> exit_delay = program_.sleeper.delay_exit();
      if (program_.sleeper.is_exiting()) return;
      overflow.look();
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
      case Command::hold: hold(request, channel); break;
      case Command::wake:
        set_held(false);
        program_.run(Need::memory, [] {});
        break;
      case Command::give_room: Giver{program_, channel}.answer(); break;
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
    const SleepTerms terms{.is_wanted = [&] { return channel.is_connected(); },
                           .give_up_at = request.waiting_since + settings().reply_timeout,
                           .reason = "command"};
    for (const Time start = now();; std::this_thread::sleep_for(std::chrono::milliseconds{2})) {
      try {
        const bool has_slept = request.command == Command::sleep_deeply
                                   ? program_.sleeper.sleep_deeply(terms)
                                   : program_.sleeper.sleep(terms);
        if (has_slept) return;
        throw std::runtime_error{"it is exiting"};  // Or else nobody is listening.
      } catch (const HeldUp& obstacle) {
        if (now() > terms.give_up_at)
          throw std::runtime_error{obstacle.what() + std::string{" in time"}};
        if (now() > start + silent_wait) throw;
      }
    }
  }

  void hold(const Request& request, const Channel& channel) {
    const bool was_held = program_.status().is_held;
    set_held(true);
    try {
      sleep(request, channel);
    } catch (...) {
      set_held(was_held);
      throw;
    }
    log_event("hold");
  }

  void set_held(bool is_held) {
    program_.status().is_held = is_held;
    program_.participant.news.advance();
  }

  Program& program_;
  CacheWatch caches_{program_};
  std::string complaint_;
};

}  // namespace vmm::run
