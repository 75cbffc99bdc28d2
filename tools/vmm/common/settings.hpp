#pragma once

#include <cerrno>
#include <cstddef>
#include <stdexcept>
#include <string>

#include "common/environment.hpp"
#include "common/status.hpp"
#include "common/system.hpp"
#include "common/text.hpp"
#include "vmm/parse_size.hpp"

namespace vmm::run {

/// What `vmm run` tells every process of a program, through the environment.
struct Settings {
  std::string name;
  std::string group;  ///< The same in all processes that share the limit.
  std::string spill;  ///< The directory for backups that exceed `max_host`, or empty.
  std::string log;    ///< The file for events, or empty.
  std::size_t limit = unlimited;
  std::size_t overflow = 0;  ///< The host memory that may stand in for each device's.
  std::size_t max_host = unlimited;
  int priority = 0;
  Duration idle = forever;
  Duration deep_idle = forever;
  Duration minimum_stay{};
  Duration timeout = forever;                          ///< Of a wait for room.
  Duration reply_timeout = std::chrono::seconds{300};  ///< Of a sleep, or of an IPC handle's owner.

  [[nodiscard]] static Settings from_environment() {
    Settings settings;
    settings.name = program_invocation_short_name;
    settings.group = std::to_string(::getpid()) + '-' + std::to_string(own_pid_namespace());
    for_each_member(settings, [](const std::string& key, auto& member) {
      if (const std::string text = variable(key); !text.empty()) parse(text, member);
    });
    settings.name = printable(settings.name, Name::max_size);
    return settings;
  }

  void put_in_environment() const {
    for_each_member(*this, [](const std::string& key, const auto& member) {
      set_variable(key, text_of(member));
    });
  }

  /// What HAMi-core's variables allow, in which 0 is the same as unset. The smaller of this and
  /// `limit` holds.
  [[nodiscard]] static std::size_t limit_in_variables(int device) {
    const std::string general = "CUDA_DEVICE_MEMORY_LIMIT";
    for (const std::string& key : {general + "_" + std::to_string(device), general}) {
      try {
        const std::string text = variable(key);
        if (const std::size_t bytes = text.empty() ? 0 : parse_size(text)) return bytes;
      } catch (const Error& error) {
        throw std::invalid_argument{key + ": " + error.what()};
      }
    }
    return unlimited;
  }

 private:
  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit visit) {
    visit("VMM_RUN_NAME", self.name);
    visit("VMM_RUN_GROUP", self.group);
    visit("VMM_RUN_SPILL", self.spill);
    visit("VMM_RUN_LOG", self.log);
    visit("VMM_RUN_LIMIT", self.limit);
    visit("VMM_RUN_OVERFLOW", self.overflow);
    visit("VMM_RUN_MAX_HOST", self.max_host);
    visit("VMM_RUN_PRIORITY", self.priority);
    visit("VMM_RUN_IDLE", self.idle);
    visit("VMM_RUN_DEEP_IDLE", self.deep_idle);
    visit("VMM_RUN_MINIMUM_STAY", self.minimum_stay);
    visit("VMM_RUN_TIMEOUT", self.timeout);
    visit("VMM_RUN_REPLY_TIMEOUT", self.reply_timeout);
  }

  static void parse(const std::string& text, std::string& member) { member = text; }
  static void parse(const std::string& text, std::size_t& member) { member = std::stoull(text); }
  static void parse(const std::string& text, int& member) { member = std::stoi(text); }
  static void parse(const std::string& text, Duration& member) {
    member = Duration{std::stoll(text)};
  }

  static std::string text_of(const std::string& member) { return member; }
  static std::string text_of(std::size_t member) { return std::to_string(member); }
  static std::string text_of(int member) { return std::to_string(member); }
  static std::string text_of(Duration member) { return std::to_string(member.count()); }
};

/// Those of this process. They are never destroyed, since programs call the driver while they exit.
inline const Settings& settings() {
  static const Settings* const values = new Settings{Settings::from_environment()};
  return *values;
}

}  // namespace vmm::run
