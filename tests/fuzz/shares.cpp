// Whatever arrives on a socket is imported or refused, and no descriptor is left open. Both ends of
// the socket, and all descriptors sent, are this process's own.

#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <vector>

#include "fuzz/input.hpp"
#include "vmm/backend/host.hpp"
#include "vmm/imported_buffer.hpp"

namespace vmm::fuzz {
namespace {

using detail::FileDescriptor;

constexpr std::size_t most_messages = 6;
constexpr std::size_t most_descriptors = 3;

/// Sparse memory of 0 to 6 MiB, or something that is no memory at all.
FileDescriptor make_descriptor(std::uint8_t kind) {
  if (kind % 8 == 7) return {::socket(AF_UNIX, SOCK_DGRAM, 0), "socket"};
  FileDescriptor file{::memfd_create("fuzz", 0), "memfd_create"};
  ensure(::ftruncate(file.get(), off_t{kind % 8} << 20) == 0, "a file can be sized");
  return file;
}

void send_message(int socket, std::span<const std::byte> bytes, Input& input) {
  const std::size_t count = (input.take<std::uint8_t>() + 1U) % (most_descriptors + 1);
  std::vector<FileDescriptor> owners;
  std::array<int, most_descriptors> fds{};
  for (std::size_t i = 0; i < count; ++i) {
    fds.at(i) = owners.emplace_back(make_descriptor(input.take<std::uint8_t>())).get();
  }
  alignas(cmsghdr) std::array<unsigned char, CMSG_SPACE(sizeof fds)> control{};
  const cmsghdr rights{CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(control.data(), &rights, sizeof rights);
  std::memcpy(control.data() + CMSG_LEN(0), fds.data(), sizeof fds);
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = count != 0 ? CMSG_SPACE(count * sizeof(int)) : 0;
  ensure(::sendmsg(socket, &message, MSG_DONTWAIT) >= 0, "the socket has room");
}

void receive_anything(const Device<Host>& device, Input& input) {
  constexpr std::array types{SOCK_STREAM, SOCK_SEQPACKET};
  const auto choice = input.take<std::uint8_t>();
  std::array<int, 2> ends{-1, -1};
  ::socketpair(AF_UNIX, types.at(choice % 2U), 0, ends.data());
  FileDescriptor sender{ends[0], "socketpair"};
  const FileDescriptor receiver{ends[1], "socketpair"};

  if (choice >= 128) {  // Nearly right, so as to get as far as the import.
    const auto mebibytes = [&] { return input.take<std::uint8_t>() % 16U * 1_MiB; };
    const detail::ShareHeader header{.size = input.take<std::uint32_t>() % 16_MiB,
                                     .mapped = mebibytes(),
                                     .chunk_size = mebibytes()};
    send_message(sender.get(), std::as_bytes(std::span{&header, 1}), input);
  }
  for (std::size_t i = 0; i < most_messages && !input.rest().empty(); ++i) {
    send_message(sender.get(), input.take_bytes(input.take<std::uint8_t>() % 64U), input);
  }
  sender = {};

  try {
    const ImportedBuffer imported{device, ExportedBuffer::receive(receiver.get())};
    auto* bytes = static_cast<volatile char*>(imported.data());
    bytes[imported.size() - 1] = bytes[0];
  } catch (const Error& error) {
    ensure(error.cause() == Cause::damaged || error.cause() == Cause::invalid_argument ||
               error.cause() == Cause::out_of_memory,
           "a refusal blames the message");
  }
}

/// New descriptors take the lowest free numbers, so a leak is among the first few.
int open_descriptors() {
  int count = 0;
  for (int fd = 0; fd < 48; ++fd) count += ::fcntl(fd, F_GETFD) >= 0 ? 1 : 0;
  return count;
}

}  // namespace

extern "C" int fuzz_shares(const std::uint8_t* data, std::size_t size) {
  static const Device<Host> device;
  Input input{data, size};
  const int before = open_descriptors();
  receive_anything(device, input);
  ensure(open_descriptors() == before, "every descriptor is closed again");
  return 0;
}

}  // namespace vmm::fuzz
