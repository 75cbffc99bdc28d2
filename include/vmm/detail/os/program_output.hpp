#pragma once

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <string>
#include <vector>

#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// Another program, which is found on the search path, and what it prints. It is started without a
/// copy of this process's memory.
class ProgramOutput {
 public:
  /// The program gets this process's environment, and `variable`, which is NAME=VALUE.
  ProgramOutput(std::vector<std::string> command, std::string variable) : name_(command.front()) {
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    std::vector<char*> variables{variable.data()};
    for (char** next = ::environ; next != nullptr && *next != nullptr; ++next) {
      variables.push_back(*next);
    }
    variables.push_back(nullptr);

    std::array<int, 2> ends{-1, -1};
    output_ = {::pipe2(ends.data(), O_CLOEXEC) == 0 ? ends[0] : -1, "make a pipe"};
    const FileDescriptor write_end{ends[1], "make a pipe"};
    posix_spawn_file_actions_t actions{};
    ::posix_spawn_file_actions_init(&actions);
    int code = ::posix_spawn_file_actions_adddup2(&actions, write_end.get(), STDOUT_FILENO);
    if (code == 0)
      code = ::posix_spawn_file_actions_adddup2(&actions, write_end.get(), STDERR_FILENO);
    if (code == 0) {
      code = ::posix_spawnp(&process_, arguments[0], &actions, nullptr, arguments.data(),
                            variables.data());
    }
    ::posix_spawn_file_actions_destroy(&actions);
    if (code == ENOENT) fail(Cause::unavailable, name_ + " is not on the PATH", code);
    if (code != 0) fail_system(code, "start " + name_);
  }
  ProgramOutput(const ProgramOutput&) = delete;
  ProgramOutput& operator=(const ProgramOutput&) = delete;

  ~ProgramOutput() {
    if (has_ended()) return;
    ::kill(process_, SIGKILL);
    while (::waitpid(process_, nullptr, 0) < 0 && errno == EINTR) continue;
  }

  /// Waits for the end, at most a minute. The exit status is not used, since a handler of SIGCHLD
  /// may take it.
  [[nodiscard]] std::string read() {
    constexpr int step_milliseconds = 100;
    constexpr int most_steps = 600;
    std::string text;
    for (int step = 0; step < most_steps;) {
      // The pipe stays open after the end if another thread has forked with it.
      const bool is_last = has_ended();
      pollfd state{.fd = output_.get(), .events = POLLIN, .revents = 0};
      const int ready = ::poll(&state, 1, is_last ? 0 : step_milliseconds);
      if (ready == 0 && is_last) return text;
      if (ready == 0) ++step;
      if (ready <= 0) continue;
      std::array<char, 4096> bytes{};
      const ssize_t size = ::read(output_.get(), bytes.data(), bytes.size());
      if (size == 0) return text;
      if (size > 0) text.append(bytes.data(), static_cast<std::size_t>(size));
      if (size < 0 && errno != EINTR) fail_system(errno, "read from " + name_);
    }
    fail(Cause::timed_out, name_ + " has not ended within a minute");
  }

 private:
  bool has_ended() noexcept {
    has_ended_ = has_ended_ || ::waitpid(process_, nullptr, WNOHANG) != 0;
    return has_ended_;
  }

  std::string name_;
  FileDescriptor output_;
  pid_t process_ = 0;
  bool has_ended_ = false;
};

}  // namespace vmm::detail
