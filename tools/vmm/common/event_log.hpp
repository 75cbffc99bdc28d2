#pragma once

// The log of `vmm run --log`: one JSON object on each line.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <ctime>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>

#include "common/settings.hpp"
#include "common/spare_descriptors.hpp"
#include "common/text.hpp"
#include "vmm/detail/base/json.hpp"

namespace vmm::run {

/// In place of a path.
inline constexpr std::string_view log_to_standard_error = "-";

/// A key and its value. A duration is written in seconds.
struct EventField {
  EventField(const char* name, std::string_view text)
      : key(name), json(detail::json_string(printable(text))) {}
  EventField(const char* name, std::integral auto number)
      : key(name), json(std::to_string(number)) {}
  EventField(const char* name, std::nullptr_t /*none*/) : key(name), json("null") {}
  EventField(const char* name, Duration duration) : key(name), json(seconds_text(duration)) {}

  const char* key;
  std::string json;
};

/// In UTC, such as "2026-01-31T12:00:00.250Z".
inline std::string timestamp() {
  timespec time{};
  ::clock_gettime(CLOCK_REALTIME, &time);
  std::tm parts{};
  ::gmtime_r(&time.tv_sec, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%S.", &parts);
  return text.data() + padded_number(time.tv_nsec / 1'000'000, 3) + 'Z';
}

/// Makes the file if need be. It does not wait, as it would for a named pipe with no reader.
inline Descriptor open_log(const std::string& path) {
  const int flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
  const auto open = [&] { return ::open(path.c_str(), flags, 0666); };
  return Descriptor{checked(SpareDescriptors::open(open), "cannot write to \"" + path + '"')};
}

/// One write for each line keeps the lines of several processes apart. The file is opened each
/// time, so that it can be rotated.
inline void append_to_log(const std::string& path, const std::string& line) {
  const Descriptor file = path == log_to_standard_error ? Descriptor{} : open_log(path);
  const ssize_t size = ::write(file ? file.get() : STDERR_FILENO, line.data(), line.size());
  checked(static_cast<int>(size), "cannot write to \"" + path + '"');
}

/// It does nothing unless there is a log. Only the first failure is reported.
inline void log_event(const char* event, std::initializer_list<EventField> fields = {}) noexcept {
  try {
    if (settings().log.empty()) return;
    detail::JsonList line;
    const auto add = [&](std::initializer_list<EventField> some) {
      for (const EventField& field : some) line.add(field.key, field.json);
    };
    add({{"time", timestamp()}, {"name", settings().name}, {"pid", ::getpid()}, {"event", event}});
    add(fields);
    append_to_log(settings().log, line.object() + '\n');
  } catch (const std::exception& error) {
    static std::atomic<bool> has_failed = false;
    if (!has_failed.exchange(true)) warn(std::string{"events are lost: "} + error.what());
  }
}

}  // namespace vmm::run
