#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <future>
#include <optional>

#include "suite/arena_rig.hpp"
#include "support/child.hpp"
#include "vmm/imported_buffer.hpp"

namespace vmm::test {
namespace {

TEST_CASE("child: import and fork", "[.child]") {
  const int parent = parent_socket();
  ImportedBuffer imported{open_device(), ExportedBuffer::receive(parent)};
  if (::fork() == 0) {
    // It lives until the other end is closed, and leaves what is sent to its parent.
    pollfd hang_up{.fd = parent, .events = 0, .revents = 0};
    ::poll(&hang_up, 1, 60'000);
    ::_exit(0);
  }
  send_number(parent, 0);
  receive_number(parent);
  imported.unmap();
  send_number(parent, 0);
  receive_number(parent);
}

TEST_CASE("an importer's forked child does not keep the exporter from pausing") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(rig.page, "shared", 1);
  Child importer{"child: import and fork"};
  rig.arena.export_buffer(buffer.data()).send(importer.socket());
  receive_number(importer.socket());
  SECTION("the importer lets go") {
    CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "is exported");
    send_number(importer.socket(), 0);
    receive_number(importer.socket());
  }
  SECTION("the importer is killed") {
    importer.kill();
    if (device_is_cuda) {  // The driver keeps its memory until the child's descriptors are closed.
      CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "is exported");
      ::shutdown(importer.socket(), SHUT_RDWR);
    }
  }
  CHECK(rig.arena.pause().released_bytes == rig.page);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("what an importer writes to a frozen tag survives the next pause") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(rig.page, "shared", 1);
  rig.arena.freeze("shared");
  rig.arena.pause();
  rig.arena.resume();
  {
    const ImportedBuffer imported{rig.gpu, rig.arena.export_buffer(buffer.data())};
    upload(rig.gpu, imported, 2);
  }
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 2));
  CHECK(rig.arena.pause().saved_bytes == 0);
}

TEST_CASE("a pause waits for an importer that is just letting go") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(rig.page, "shared", 1);
  std::optional imported = ImportedBuffer{rig.gpu, rig.arena.export_buffer(buffer.data())};
  const auto letting_go = std::async(std::launch::async, [&] {
    comes_true([&] { return !rig.arena.is_writable(buffer.data()); });
    imported.reset();
  });
  CHECK(rig.arena.pause().released_bytes == rig.page);
  letting_go.wait();
}

}  // namespace
}  // namespace vmm::test
