#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/backup/host_memory_source.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/os/direct_file.hpp"
#include "vmm/detail/os/host_pages.hpp"

namespace vmm::detail {

/// Fills a span with the bytes at an offset of a file.
using ReadBytes = std::function<void(std::uint64_t offset, std::span<std::byte> to)>;

/// The sizes of one tag's rescue copies.
struct RescueUsage {
  std::atomic<std::size_t> host_bytes{0};
  std::atomic<std::size_t> disk_bytes{0};
};

/// Some ranges of a file, copied end to end into host memory or into an unnamed file. It uses no
/// tier, since those call the driver. Once it is filled, any thread may read it.
class RescueCopy {
 public:
  /// In host memory, under `cap` unless that is null. The ranges are in order, and do not touch.
  RescueCopy(const std::vector<Range>& ranges, const std::shared_ptr<RescueUsage>& usage,
             const HostMemorySource& memory, const std::shared_ptr<Account>& cap)
      : RescueCopy(ranges, {usage, &usage->host_bytes}) {
    charge_ = Charge{cap, stored_size()};
    HostMemoryBudget budget = memory.budget();
    budget.wait_for_caches(stored_size(), stored_size());
    claim_ = budget.claim(stored_size(), "copy a file that is about to be written to");
    HostPages addresses = memory.map(stored_size());
    pages_.emplace(memory.take_front(addresses, stored_size()));
  }

  /// On disk.
  RescueCopy(const std::vector<Range>& ranges, const std::shared_ptr<RescueUsage>& usage,
             const std::string& directory)
      : RescueCopy(ranges, {usage, &usage->disk_bytes}) {
    file_.emplace(directory, stored_size());
  }

  RescueCopy(const RescueCopy&) = delete;
  RescueCopy& operator=(const RescueCopy&) = delete;
  ~RescueCopy() {
    if (is_filled_) *counter_ -= stored_size();
  }

  /// With one thread, `read` is called on this one.
  void fill(const ReadBytes& read, std::size_t threads) {
    const std::size_t batches = divide_up(size_, batch_size);
    const auto copy = [&](std::size_t batch, std::size_t /*thread*/) {
      fill_part(read, {batch * batch_size, std::min((batch + 1) * batch_size, size_)});
    };
    if (threads == 1 || batches == 1) {
      for (std::size_t batch = 0; batch < batches; ++batch) copy(batch, 0);
    } else {
      ParallelJobs{batches, threads, copy}.wait_for(batches);
    }
    claim_.reset();
    *counter_ += stored_size();
    is_filled_ = true;
  }

  /// The bytes must lie in one of the ranges.
  void read(std::uint64_t file_offset, std::span<std::byte> to) const {
    const Piece& piece =
        *std::prev(std::ranges::upper_bound(pieces_, file_offset, {}, &Piece::file_offset));
    const std::size_t begin = piece.stored.begin + (file_offset - piece.file_offset);
    if (pages_) {
      std::memcpy(to.data(), pages_->data() + begin, to.size());
      return;
    }
    const Range blocks{round_down(begin, direct_io_alignment),
                       round_up(begin + to.size(), direct_io_alignment)};
    const HostPages aligned{blocks.size()};
    file_->read(blocks.begin, {aligned.data(), blocks.size()});
    std::memcpy(to.data(), aligned.data() + (begin - blocks.begin), to.size());
  }

 private:
  static constexpr std::size_t batch_size = 8_MiB;

  struct Piece {
    std::uint64_t file_offset;
    Range stored;

    [[nodiscard]] Range range() const noexcept { return stored; }
  };

  RescueCopy(const std::vector<Range>& ranges, std::shared_ptr<std::atomic<std::size_t>> counter)
      : counter_(std::move(counter)) {
    for (const Range range : ranges) {
      pieces_.push_back({range.begin, {size_, size_ + range.size()}});
      size_ += range.size();
    }
  }

  [[nodiscard]] std::size_t stored_size() const noexcept {
    return round_up(size_, direct_io_alignment);
  }

  void fill_part(const ReadBytes& read, Range part) const {
    const auto gather = [&](std::byte* to) {
      for (const Piece& piece : overlapping(std::span{pieces_}, part)) {
        const Range both = overlap(piece.stored, part);
        read(piece.file_offset + (both.begin - piece.stored.begin),
             {to + (both.begin - part.begin), both.size()});
      }
    };
    if (pages_) {
      gather(pages_->data() + part.begin);
      claim_->refund(part.size());
      return;
    }
    const HostPages aligned{part.size()};
    gather(aligned.data());
    file_->write(part.begin, {aligned.data(), round_up(part.size(), direct_io_alignment)});
  }

  const std::shared_ptr<std::atomic<std::size_t>> counter_;
  std::vector<Piece> pieces_;
  std::size_t size_ = 0;
  bool is_filled_ = false;
  Charge charge_;
  std::shared_ptr<HostMemoryClaim> claim_;
  std::optional<HostPages> pages_;
  std::optional<DirectFile> file_;
};

}  // namespace vmm::detail
