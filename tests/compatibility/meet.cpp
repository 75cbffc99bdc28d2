// Two builds of this program, from two releases, share a named quota and an exported buffer.
//   meet OTHER_BUILD

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>

#include <vmm/vmm.hpp>

namespace {

using namespace vmm::literals;
using MeetingDevice = vmm::Device<vmm::DefaultBackend>;

void expect_that(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error{"not so: " + what};
}

std::byte first_byte_at(const MeetingDevice& gpu, const void* data) {
  std::byte value{};
  gpu.copy(&value, data, 1);
  return value;
}

void import_from_parent(const std::string& quota_name) {
  const MeetingDevice gpu{0};
  const vmm::ImportedBuffer view{gpu, vmm::ExportedBuffer::receive(STDIN_FILENO),
                                 vmm::Access::read_write};
  expect_that(first_byte_at(gpu, view.data()) == std::byte{1}, "the importer sees the bytes");
  gpu.fill(view.data(), std::byte{2}, view.size());

  const vmm::Quota quota = vmm::Quota::named(quota_name, 1_GiB);
  expect_that(quota.limit() == 8_MiB && quota.used() == 4_MiB, "the importer sees the quota");
  vmm::VmmAllocator allocator{gpu, {.quota = quota}};
  const vmm::Buffer rest = allocator.allocate(4_MiB);
  expect_that(quota.available() == 0, "both processes are charged");
  quota.set_limit(16_MiB);
}

void export_to_child(const char* program) {
  const std::string quota_name = "vmm-meet-" + std::to_string(::getpid());
  std::array<int, 2> sockets{};
  expect_that(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) == 0, "there are sockets");
  const pid_t child = ::fork();
  if (child == 0) {
    ::close(sockets[0]);
    ::dup2(sockets[1], STDIN_FILENO);
    ::execl(program, program, "--import", quota_name.c_str(), nullptr);
    ::_exit(127);
  }

  const MeetingDevice gpu{0};
  const vmm::Quota quota = vmm::Quota::named(quota_name, 8_MiB);
  vmm::PausableArena arena{gpu, {.quota = quota}};
  arena.set_properties("weights", {.shareable = true});
  const vmm::Buffer weights = arena.allocate(4_MiB, "weights");
  gpu.fill(weights.data(), std::byte{1}, weights.size());
  arena.export_buffer(weights.data()).send(sockets[0]);

  int status = -1;
  ::waitpid(child, &status, 0);
  expect_that(status == 0, "the importer succeeds");
  expect_that(quota.limit() == 16_MiB && quota.used() == 4_MiB, "the importer's share is back");
  arena.pause();
  arena.resume();
  expect_that(first_byte_at(gpu, weights.data()) == std::byte{2}, "the exporter sees the write");
}

}  // namespace

int main(int argc, char** argv) try {
  expect_that(argc == 2 || argc == 3, "the argument is the other build");
  argc == 2 ? export_to_child(argv[1]) : import_from_parent(argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return 1;
}
