#include <sys/mman.h>
#include <sys/socket.h>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <span>

#include "small.hpp"
#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/errors.hpp"
#include "vmm/detail/os/descriptor_socket.hpp"
#include "vmm/imported_buffer.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test::small {
namespace {

struct SocketPair {
  explicit SocketPair(int type = SOCK_STREAM) {
    std::array<int, 2> ends{-1, -1};
    ::socketpair(AF_UNIX, type, 0, ends.data());
    sender = {ends[0], "socketpair"};
    receiver = {ends[1], "socketpair"};
  }

  void send_header(detail::ShareHeader header) const {
    const detail::FileDescriptor any{::memfd_create("any", 0), "memfd_create"};
    detail::DescriptorMessage{std::as_writable_bytes(std::span{&header, 1})}.send(sender.get(),
                                                                                  any.get());
  }

  [[nodiscard]] ExportedBuffer receive() const { return ExportedBuffer::receive(receiver.get()); }

  detail::FileDescriptor sender;
  detail::FileDescriptor receiver;
};

TEST_CASE("an export of several chunks crosses any kind of Unix socket") {
  const Faults faults{small_machine};
  const Device<Fake> gpu;
  VmmAllocator allocator{gpu};
  allocator.set_properties(default_tag, {.shareable = true});
  const Buffer buffer = allocator.allocate(chunk + 1000);
  upload(gpu, byte_at(buffer.data(), chunk - 1000), 2000, 1);
  for (const int type :
       std::array<int, 3>{SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM | SOCK_NONBLOCK}) {
    const SocketPair pair{type};
    allocator.export_buffer(buffer.data()).send(pair.sender.get());
    const ImportedBuffer imported{gpu, pair.receive()};
    CHECK(imported.size() == buffer.size());
    CHECK(holds(gpu, byte_at(imported.data(), chunk - 1000), 2000, 1));
  }

  SocketPair closed;
  closed.receiver = {};
  CHECK_REFUSED(allocator.export_buffer(buffer.data()).send(closed.sender.get()), Cause::system);
}

TEST_CASE("a message that is not a whole export is refused") {
  SocketPair pair;
  send_number(pair.sender.get(), 1);
  CHECK_REFUSED(pair.receive(), Cause::damaged, "not part of an export");
  pair.send_header({.magic = 1, .size = 1, .mapped = page, .chunk_size = page});
  CHECK_REFUSED(pair.receive(), Cause::damaged, "this version");
  pair.send_header({.size = page + 1, .mapped = page, .chunk_size = page});
  CHECK_REFUSED(pair.receive(), Cause::damaged, "do not agree");
  pair.send_header({.size = 1, .mapped = page, .chunk_size = 0});
  CHECK_REFUSED(pair.receive(), Cause::damaged, "do not agree");
  pair.send_header({.size = 1, .mapped = 1_TiB, .chunk_size = 1});
  CHECK_REFUSED(pair.receive(), Cause::damaged, "do not agree");
  pair.send_header({.size = 1, .mapped = page, .chunk_size = page});
  pair.sender = {};
  CHECK_REFUSED(pair.receive(), Cause::damaged, "too early");
}

TEST_CASE("a descriptor that is not memory of the stated size is not imported") {
  const Faults faults{small_machine};
  const detail::FileDescriptor empty{::memfd_create("empty", 0), "memfd_create"};
  CHECK_REFUSED(RawAllocation<Fake>::from_descriptor(Device<Fake>{}, empty.get(), page),
                Cause::invalid_argument, "not memory of 64 KiB");
}

}  // namespace
}  // namespace vmm::test::small
