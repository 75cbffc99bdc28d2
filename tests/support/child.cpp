#include "support/child.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace vmm::test {
namespace {

constexpr int child_socket_fd = 3;
constexpr int child_report_fd = 4;

/// Clear of the numbers that the child's descriptors are moved to.
detail::FileDescriptor raised_descriptor(int fd) {
  const detail::FileDescriptor low{fd, "open"};
  return {::fcntl(fd, F_DUPFD_CLOEXEC, 10), "duplicate"};
}

std::string text_of_file(const detail::FileDescriptor& file) {
  std::array<char, 8192> text{};
  const ssize_t size = ::pread(file.get(), text.data(), text.size(), 0);
  return {text.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
}

/// The exit code, or 128 plus the signal. A process that hangs is killed.
int await_process(pid_t pid) {
  int status = 0;
  for (int ms = 0; ::waitpid(pid, &status, WNOHANG) == 0; ++ms) {
    if (ms == 60'000) ::kill(pid, SIGKILL);
    ::usleep(1000);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

Child::Child(const std::string& test_case, std::vector<std::string> environment)
    : output_(raised_descriptor(::memfd_create("output", MFD_CLOEXEC))),
      report_(raised_descriptor(::memfd_create("report", MFD_CLOEXEC))) {
  std::array<int, 2> ends{-1, -1};
  ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  socket_ = raised_descriptor(ends[0]);
  const detail::FileDescriptor theirs = raised_descriptor(ends[1]);
  const timeval patience{.tv_sec = 60, .tv_usec = 0};
  ::setsockopt(socket(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);

  const auto pointers_to = [](std::vector<std::string>& texts) {
    std::vector<char*> pointers(texts.size() + 1);
    for (std::size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
    return pointers;
  };
  std::vector<std::string> arguments{"/proc/self/exe", test_case, "--out",
                                     "/proc/self/fd/" + std::to_string(child_report_fd)};
  environment.emplace_back("VMM_TEST_CHILD=1");
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);

  posix_spawn_file_actions_t moves{};
  ::posix_spawn_file_actions_init(&moves);
  ::posix_spawn_file_actions_adddup2(&moves, output_.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&moves, output_.get(), STDERR_FILENO);
  ::posix_spawn_file_actions_adddup2(&moves, theirs.get(), child_socket_fd);
  ::posix_spawn_file_actions_adddup2(&moves, report_.get(), child_report_fd);
  const int code = ::posix_spawn(&pid_, arguments[0].c_str(), &moves, nullptr,
                                 pointers_to(arguments).data(), pointers_to(environment).data());
  ::posix_spawn_file_actions_destroy(&moves);
  if (code != 0) detail::fail_system(code, "start a child");
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  await_process(std::exchange(pid_, 0));
}

std::string Child::finish() {
  if (pid_ == 0) return "the child has ended already";
  const int status = await_process(std::exchange(pid_, 0));
  if (status == 0) return {};
  return "exit status " + std::to_string(status) + "\n" + text_of_file(report_) + output();
}

std::string Child::output() const { return text_of_file(output_); }

int parent_socket() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets a variable once tests run.
  if (std::getenv("VMM_TEST_CHILD") == nullptr) SKIP("another test runs this one");
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  return child_socket_fd;
}

void send_number(int socket, std::uint64_t number) {
  if (::send(socket, &number, sizeof number, MSG_NOSIGNAL) != sizeof number) {
    throw std::runtime_error{"the other process has gone"};
  }
}

std::uint64_t receive_number(int socket) {
  std::uint64_t number = 0;
  if (::recv(socket, &number, sizeof number, MSG_WAITALL) != sizeof number) {
    throw std::runtime_error{"the other process has gone, or is stuck"};
  }
  return number;
}

int run_forked(const std::function<int()>& body) {
  const pid_t pid = ::fork();
  if (pid < 0) detail::fail_system(errno, "fork");
  if (pid != 0) return await_process(pid);
  // Or Catch2 would report a crash here as the parent's.
  for (const int signal : {SIGSEGV, SIGABRT}) static_cast<void>(std::signal(signal, SIG_DFL));
  try {
    ::_exit(body());
  } catch (...) {
    ::_exit(100);
  }
}

}  // namespace vmm::test
