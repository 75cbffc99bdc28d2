#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <span>

#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// One message on a Unix socket: a few bytes and a descriptor.
class DescriptorMessage {
 public:
  explicit DescriptorMessage(std::span<std::byte> bytes) : part_{bytes.data(), bytes.size()} {
    message_.msg_iov = &part_;
    message_.msg_iovlen = 1;
    message_.msg_control = control_.data();
    message_.msg_controllen = control_.size();
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;
  ~DescriptorMessage() = default;

  void send(int socket, int fd) {
    message_.msg_controllen = CMSG_SPACE(sizeof fd);
    cmsghdr* header = CMSG_FIRSTHDR(&message_);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
    retry(socket, POLLOUT, "send", [&] { return ::sendmsg(socket, &message_, MSG_NOSIGNAL); });
  }

  /// Fills the bytes, and returns the descriptor.
  FileDescriptor receive(int socket) {
    const std::size_t got = retry(socket, POLLIN, "receive",
                                  [&] { return ::recvmsg(socket, &message_, MSG_CMSG_CLOEXEC); });
    FileDescriptor first;
    std::size_t count = 0;
    for (cmsghdr* header = CMSG_FIRSTHDR(&message_); header != nullptr;
         header = CMSG_NXTHDR(&message_, header)) {
      if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
      for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int), ++count) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
        first = FileDescriptor{fd, "receive"};
      }
    }
    if (got == 0) fail(Cause::damaged, "receive: the sender closed the socket too early");
    if (count == 0 && (message_.msg_flags & MSG_CTRUNC) != 0) fail_system(EMFILE, "receive");
    if (count != 1 || got != part_.iov_len || (message_.msg_flags & MSG_TRUNC) != 0) {
      fail(Cause::damaged, "receive: the message is not part of an exported buffer");
    }
    return first;
  }

 private:
  /// Blocks on a non-blocking socket too, since half an export is of no use. A time-out that was
  /// set on a blocking one still ends the call.
  template <class Call>
  static std::size_t retry(int socket, short ready, const char* operation, Call call) {
    while (true) {
      if (const ssize_t result = call(); result >= 0) return static_cast<std::size_t>(result);
      const int code = errno;
      pollfd wanted{.fd = socket, .events = ready, .revents = 0};
      if (code == EAGAIN && (::fcntl(socket, F_GETFL) & O_NONBLOCK) != 0) {
        ::poll(&wanted, 1, -1);
      } else if (code != EINTR) {
        fail_system(code, operation);
      }
    }
  }

  iovec part_;
  alignas(cmsghdr) std::array<unsigned char, 256> control_{};
  msghdr message_{};
};

}  // namespace vmm::detail
