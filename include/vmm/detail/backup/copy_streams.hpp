#pragma once

#include <array>
#include <memory>
#include <vector>

#include "vmm/any_backend.hpp"
#include "vmm/detail/backup/pinned_buffer.hpp"

namespace vmm::detail {

/// What one direction of a transfer needs from the driver. It is kept for the next transfer.
struct CopyStreams {
  /// What a `FileReader` reads through.
  struct FileStaging {
    std::shared_ptr<PinnedBuffer> buffer;
    std::vector<AnyEvent> events;
  };

  explicit CopyStreams(const AnyDevice& device)
      : main{AnyStream{device}, AnyStream{device}}, side(device) {}

  std::array<AnyStream, 2> main;  ///< Transfers take turns on the two.
  AnyStream side;                 ///< For short work that must not queue behind copies.
  std::vector<AnyEvent> events;
  std::shared_ptr<PinnedBuffer> frame_table;  ///< The `Frame`s that kernels work on.
  FileStaging file_staging;
};

}  // namespace vmm::detail
