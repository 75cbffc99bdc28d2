#pragma once

// A connection to a process's socket. It carries one request, and the replies to it.

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/registry.hpp"

namespace vmm::run {

enum class Command : std::uint32_t {
  sleep,
  sleep_deeply,
  wake,
  give_room,      ///< A `RoomRequest` follows. See shim/turns/hand_over.hpp.
  export_buffer,  ///< The one at `address`. It follows the reply.
  set_priority,   ///< To `priority`.
  set_limit,      ///< To `bytes`.
  hold,           ///< Sleeps, and stays asleep until `wake`.
};

struct Request {
  Command command = Command::wake;
  std::int32_t priority = 0;
  Time waiting_since{};
  std::uint64_t bytes = 0;
  std::uint64_t address = 0;
};

struct Share {
  Uuid device;
  std::uint64_t bytes = 0;
};

struct RoomRequest {
  Token taker;
  Time answer_by{};  ///< After this the taker would rather hear why it gets no room yet.
  bool is_taken_for_idle = false;
  std::array<Share, max_devices> shares{};
};

struct Proceed {
  bool is_only_next_calls = false;  ///< The giver is to make those, and then to reply again.
};

struct Reply {
  FixedText<512> error = {};  ///< Empty after a success.
  bool is_temporary = false;  ///< The error may pass, so it is worth asking again.
  bool has_more = false;      ///< Another reply follows.
};

class Channel {
 public:
  explicit Channel(Descriptor socket) noexcept : socket_(std::move(socket)) {}

  [[nodiscard]] static Descriptor listen(const std::string& id) {
    Descriptor socket = new_socket();
    const sockaddr_un address = address_of(id);
    checked(::bind(socket.get(), generic(address), sizeof address), address.sun_path);
    checked(::listen(socket.get(), SOMAXCONN), address.sun_path);
    return socket;
  }

  /// Empty if the process has gone, or takes no more connections.
  [[nodiscard]] static std::optional<Channel> connect(const std::string& id) {
    Descriptor socket = new_socket();
    const sockaddr_un address = address_of(id);
    if (::connect(socket.get(), generic(address), sizeof address) != 0) return std::nullopt;
    return Channel{std::move(socket)};
  }

  /// A connection with no request makes the process look at the others again.
  static void notify(const std::string& id) noexcept try {
    const AtEnd refill{SpareDescriptors::refill};
    static_cast<void>(connect(id));
  } catch (const std::exception&) {
    return;  // It looks by itself a little later.
  }

  /// Empty if nobody has connected within `patience`.
  [[nodiscard]] static std::optional<Channel> accept(int listener, Duration patience) {
    pollfd wanted{.fd = listener, .events = POLLIN, .revents = 0};
    if (::poll(&wanted, 1, static_cast<int>(patience / std::chrono::milliseconds{1})) <= 0) {
      return std::nullopt;
    }
    const auto open = [&] { return ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); };
    return Channel{Descriptor{checked(SpareDescriptors::open(open), "accept")}};
  }

  /// Nothing happens if the other end has gone.
  template <class Message>
  void send(const Message& message) const noexcept {
    ::send(socket_.get(), &message, sizeof message, MSG_NOSIGNAL);
  }

  /// Empty if the other end has gone, or once `goes_on` is false. It asks that every 20 ms.
  template <class Message, class GoesOn>
  [[nodiscard]] std::optional<Message> receive(GoesOn goes_on) const {
    pollfd wanted{.fd = socket_.get(), .events = POLLIN, .revents = 0};
    while (::poll(&wanted, 1, 20) <= 0) {
      if (!goes_on()) return std::nullopt;
    }
    Message message;
    const ssize_t size = ::recv(socket_.get(), &message, sizeof message, MSG_TRUNC);
    return size == sizeof message ? std::optional{message} : std::nullopt;
  }

  /// Unlike closing, it tells the other end even if a forked child has inherited the socket.
  void hang_up() const noexcept { ::shutdown(socket_.get(), SHUT_RDWR); }

  [[nodiscard]] bool is_connected() const noexcept {
    pollfd wanted{.fd = socket_.get(), .events = POLLRDHUP, .revents = 0};
    return ::poll(&wanted, 1, 0) <= 0;
  }

  [[nodiscard]] bool is_from_this_user() const noexcept {
    ucred peer{};
    socklen_t size = sizeof peer;
    return ::getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           peer.uid == ::geteuid();
  }

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }

 private:
  static Descriptor new_socket() {
    const auto open = [] {
      return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    };
    return Descriptor{checked(SpareDescriptors::open(open), "socket")};
  }

  static sockaddr_un address_of(const std::string& id) {
    const std::string path = socket_of(id);
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    if (path.size() >= sizeof address.sun_path) {
      throw std::length_error{path + " is too long for a socket: shorten VMM_RUN_DIRECTORY"};
    }
    path.copy(address.sun_path, path.size());
    return address;
  }

  static const sockaddr* generic(const sockaddr_un& address) {
    return reinterpret_cast<const sockaddr*>(&address);
  }

  Descriptor socket_;
};

/// Empty if the process has gone or is stopped, or once `goes_on` is false.
template <class GoesOn>
std::optional<Reply> ask(const Process& process, const Request& request, GoesOn goes_on) {
  const AtEnd refill{SpareDescriptors::refill};
  const std::optional<Channel> channel = Channel::connect(process.id);
  if (!channel || process.is_stopped()) return std::nullopt;
  channel->send(request);
  // A forked child can keep the connection open after its parent has died.
  return channel->receive<Reply>(
      [&] { return !process.status->life.shows_death() && !process.is_stopped() && goes_on(); });
}

}  // namespace vmm::run
