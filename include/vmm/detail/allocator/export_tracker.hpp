#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <utility>
#include <vector>

#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::detail {

/// Knows whether any process still has an export of a buffer. Each export carries the write end of
/// a pipe as a token, and the read end hangs up when the last copy of the token is closed.
class ExportTracker {
 public:
  [[nodiscard]] FileDescriptor make_token() {
    forget_closed();
    std::array<int, 2> ends{-1, -1};
    const int result = ::pipe2(ends.data(), O_CLOEXEC);
    FileDescriptor read_end{result == 0 ? ends[0] : result, "export"};
    FileDescriptor token{ends[1], "export"};
    read_ends_.push_back(std::move(read_end));
    return token;
  }

  [[nodiscard]] bool is_exported() {
    forget_closed();
    return !read_ends_.empty();
  }

 private:
  void forget_closed() {
    std::erase_if(read_ends_, [](const FileDescriptor& end) {
      pollfd state{.fd = end.get(), .events = 0, .revents = 0};
      return ::poll(&state, 1, 0) == 1;
    });
  }

  std::vector<FileDescriptor> read_ends_;
};

}  // namespace vmm::detail
