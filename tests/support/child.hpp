#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::test {

/// This executable again, running one hidden test case: `TEST_CASE("child: ...", "[.child]")`.
/// The name must have no comma. The process is killed when this is destroyed.
class Child {
 public:
  /// `environment` has entries such as "NAME=value", which go before the inherited ones.
  explicit Child(const std::string& test_case, std::vector<std::string> environment = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  /// Connected to the child's `parent_socket()`. A read gives up after a minute.
  [[nodiscard]] int socket() const noexcept { return socket_.get(); }

  /// With SIGKILL. Returns once the process is gone.
  void kill();
  /// Waits for the end, for a minute at most. Empty if the case passed and the exit code was 0, and
  /// otherwise what went wrong: so `CHECK_BLANK(child.finish())`.
  [[nodiscard]] std::string finish();
  /// What the child printed, apart from Catch2's report.
  [[nodiscard]] std::string output() const;

 private:
  detail::FileDescriptor socket_;
  detail::FileDescriptor output_;
  detail::FileDescriptor report_;
  pid_t pid_ = 0;
};

/// For a hidden case. Skips it unless a `Child` started it.
int parent_socket();

/// These throw if the other end has gone.
void send_number(int socket, std::uint64_t number);
std::uint64_t receive_number(int socket);

/// Runs `body` in a forked child, where it must not use Catch2's assertions. Returns its result, or
/// 100 if it throws, or 128 plus the signal that ended it.
int run_forked(const std::function<int()>& body);

}  // namespace vmm::test
