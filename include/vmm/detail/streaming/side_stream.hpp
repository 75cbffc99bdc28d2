#pragma once

#include "vmm/any_backend.hpp"

namespace vmm::detail {

/// The stream that a streamer's prefetches run on. It also carries the order from one use to the
/// next, whatever their streams: it waits for the end of each use, and each fill waits for it.
/// Not thread-safe.
class SideStream {
 public:
  explicit SideStream(const AnyDevice& device) : device_(device), stream_(device), event_(device) {}

  [[nodiscard]] const AnyStream& stream() const noexcept { return stream_; }
  [[nodiscard]] bool is_capturing() const {
    return !AnyBackend::identify(device_.context(), stream_).has_value();
  }

  /// Its later work waits for what `other` holds now. If that is capturing, it joins the capture.
  void wait_for(StreamHandle other) {
    event_.record(other);
    event_.block(stream_);
  }

  /// Later work on `other` waits for what it holds now.
  void block(StreamHandle other) {
    event_.record(stream_);
    event_.block(other);
  }

 private:
  const AnyDevice& device_;
  AnyStream stream_;
  AnyEvent event_;
};

}  // namespace vmm::detail
