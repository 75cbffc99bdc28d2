#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <future>
#include <optional>
#include <string>

#include "support/child.hpp"
#include "support/errors.hpp"
#include "support/quota_file.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/quota.hpp"

namespace vmm::test {
namespace {

using detail::account_of;
using detail::Charge;

std::string quota_name_of(pid_t process) { return "vmm tests/../" + std::to_string(process); }

/// Takes single bytes until refused, and returns how many it got. They stay charged.
std::size_t take_all_of(const Quota& quota) {
  for (std::size_t taken = 0;; ++taken) {
    try {
      account_of(quota)->charge(1);
    } catch (const OutOfMemory&) {
      return taken;
    }
  }
}

TEST_CASE("a charge must fit a quota and its parent") {
  const Quota parent{100};
  const Quota child{80, parent};
  const Charge sibling{account_of(parent), 30};
  CHECK(child.available() == 70);
  CHECK_OUT_OF((Charge{account_of(child), 71}), Resource::quota, "the quota of 100 B");
  CHECK_OUT_OF((Charge{account_of(child), unlimited}), Resource::quota, "the quota of 80 B");
  CHECK(child.used() == 0);
  {
    const Charge charge{account_of(child), 70};
    CHECK(parent.used() == 100);
  }
  CHECK(parent.used() == 30);
}

TEST_CASE("threads that race for a quota get exactly its limit") {
  const Quota quota{100'000};
  auto other = std::async(std::launch::async, [&] { return take_all_of(quota); });
  const std::size_t mine = take_all_of(quota);
  CHECK(mine + other.get() == 100'000);
}

TEST_CASE("a named quota keeps its first limit while it is open and leaves no file") {
  const std::string name = quota_name_of(::getpid());
  {
    const Quota first = Quota::named(name, 100);
    const Quota second = Quota::named(name, 5);
    const Charge charge{account_of(first), 60};
    CHECK(second.available() == 40);
    second.set_limit(70);
    CHECK_OUT_OF((Charge{account_of(first), 11}), Resource::quota, "vmm tests");
    CHECK(Quota::named(name + "2", 5).used() == 0);
    CHECK(std::filesystem::exists(quota_file_of(name)));
  }
  CHECK_FALSE(std::filesystem::exists(quota_file_of(name)));
  CHECK(Quota::named(name, 5).limit() == 5);
  CHECK_REFUSED(Quota::named("", 1), Cause::invalid_argument, "name");
  CHECK_REFUSED(Quota::named(std::string(101, 'x'), 1), Cause::invalid_argument, "name");
}

TEST_CASE("a named quota is closed to other users and refuses a file that is not") {
  using std::filesystem::perms;
  const std::string name = quota_name_of(::getpid());
  const Quota quota = Quota::named(name, 1);
  const std::filesystem::path file = quota_file_of(name);
  CHECK(std::filesystem::status(file).permissions() == (perms::owner_read | perms::owner_write));
  std::filesystem::permissions(file, perms::owner_all | perms::others_read);
  CHECK_REFUSED(Quota::named(name, 1), Cause::invalid_state, "not private");
}

TEST_CASE("a named quota is refused while a version with another format has it open") {
  const std::string name = quota_name_of(::getpid());
  {
    const detail::MemberFile other_version{{quota_file_of(name, "2"), "the quota", 4096, 1},
                                           [](void*, std::size_t, bool) {}};
    CHECK_REFUSED(Quota::named(name, 1), Cause::invalid_state, "another version of vmm");
    CHECK_FALSE(std::filesystem::exists(quota_file_of(name)));
  }
  CHECK(Quota::named(name, 1).limit() == 1);
}

TEST_CASE("joining a named quota gives up while a stopped process has its file locked") {
  const std::string name = quota_name_of(::getpid());
  const Quota quota = Quota::named(name, 100);
  const std::string path = quota_file_of(name);
  const auto join = [&] {
    const detail::MemberFile member{{.path = path,
                                     .label = "the quota",
                                     .size = 4096,
                                     .slots = 2,
                                     .patience = std::chrono::milliseconds{10}},
                                    [](void*, std::size_t, bool) {}};
  };
  {
    const detail::FileDescriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"};
    REQUIRE(::flock(file.get(), LOCK_EX) == 0);
    CHECK_REFUSED(join(), Cause::timed_out, "a process that may be stopped");
    CHECK_NOTHROW(Charge{account_of(quota), 100});
  }
  CHECK_NOTHROW(join());
}

TEST_CASE("child: race for a named quota", "[.child]") {
  const int parent = parent_socket();
  const Quota quota = Quota::named(quota_name_of(::getppid()), 1);
  send_number(parent, 0);
  receive_number(parent);
  send_number(parent, take_all_of(quota));
  receive_number(parent);
}

TEST_CASE("processes that race for a named quota get exactly its limit") {
  const Quota quota = Quota::named(quota_name_of(::getpid()), 5000);
  Child child{"child: race for a named quota"};
  receive_number(child.socket());
  send_number(child.socket(), 0);
  std::size_t mine = take_all_of(quota);
  const std::size_t theirs = receive_number(child.socket());
  mine += take_all_of(quota);  // A byte that both tried for may have been refused to both.
  CHECK(mine + theirs == 5000);
  send_number(child.socket(), 0);
  CHECK_BLANK(child.finish());
  CHECK(quota.used() == mine);
}

TEST_CASE("child: hold a share of a named quota", "[.child]") {
  const int parent = parent_socket();
  const Charge kept{account_of(Quota::named(quota_name_of(::getppid()), 100)), 60};
  send_number(parent, 0);
  receive_number(parent);
}

TEST_CASE("a named quota outlives the removal of its file, for as long as it has members") {
  const std::string name = quota_name_of(::getpid());
  {
    Child first{"child: hold a share of a named quota"};
    receive_number(first.socket());
    REQUIRE(std::filesystem::remove(quota_file_of(name)));
    const Quota second = Quota::named(name, 1000);
    CHECK(second.limit() == 100);
    CHECK_OUT_OF((Charge{account_of(second), 41}), Resource::quota, "vmm tests");
    const Charge charge{account_of(second), 30};
    first.kill();
    CHECK(Quota::named(name, 1000).available() == 70);
    CHECK(Quota::named(name + "2", 1000).available() == 1000);
  }
  CHECK_FALSE(std::filesystem::exists(quota_file_of(name)));
  CHECK(Quota::named(name, 5).available() == 5);
}

TEST_CASE("child: update a named quota for ever", "[.child]") {
  const int parent = parent_socket();
  const std::string name = quota_name_of(::getppid());
  const Charge kept{account_of(Quota::named(name, 1)), 100};
  send_number(parent, 0);
  while (true) {
    const Quota quota = Quota::named(name, 1);
    for (int i = 0; i < 20; ++i) static_cast<void>(Charge{account_of(quota), 7});
  }
}

TEST_CASE("the share of a process that is killed in mid-update comes back") {
  const Quota quota = Quota::named(quota_name_of(::getpid()), 1000);
  const Charge mine{account_of(quota), 10};
  for (useconds_t round = 0; round < 12; ++round) {
    Child child{"child: update a named quota for ever"};
    receive_number(child.socket());
    CHECK(quota.used() >= 110);
    ::usleep(300 * round);
    child.kill();
    CHECK(quota.used() == 10);
    CHECK_NOTHROW(Charge{account_of(Quota::named(quota_name_of(::getpid()), 1)), 990});
  }
}

TEST_CASE("a forked child neither uses nor refunds its parent's share of a named quota") {
  std::optional quota = Quota::named(quota_name_of(::getpid()), 100);
  Charge charge{account_of(*quota), 60};
  CHECK(run_forked([&] {
          charge = {};
          try {
            return static_cast<int>(quota->used());
          } catch (const Error&) {
            quota.reset();
            return static_cast<int>(Quota::named(quota_name_of(::getppid()), 1).available());
          }
        }) == 40);
  CHECK(quota->used() == 60);
}

}  // namespace
}  // namespace vmm::test
