#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/backup/tier.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/codec/digest.hpp"
#include "vmm/detail/os/direct_file.hpp"

namespace vmm::detail {

/// Backups in unnamed files: one for each directory and each call. Checksums stay in memory.
class DiskTier final : public Tier {
 public:
  explicit DiskTier(const DigestKey& key) : key_(std::make_shared<const DigestKey>(key)) {}

  [[nodiscard]] bool accepts(const TagOptions& options) const noexcept override {
    return allows_disk(options);
  }

  void check(const TagOptions& options) const override {
    const DirectFile probe{options.directory, 0};
  }

  void allocate(std::span<ExtentRequest* const> requests) override {
    for (const ExtentRequest* first : requests) {
      if (first->extent) continue;
      const std::string& directory = first->options->directory;
      std::size_t total = 0;
      for (const ExtentRequest* request : requests) {
        if (request->options->directory == directory) total += request->size;
      }
      const auto file = std::make_shared<const DirectFile>(directory, total);
      Range range;
      for (ExtentRequest* request : requests) {
        if (request->options->directory != directory) continue;
        range = {range.end, range.end + request->size};
        request->extent = std::make_unique<DiskExtent>(file, range, key_);
      }
    }
  }

 private:
  class DiskExtent final : public Extent {
   public:
    DiskExtent(std::shared_ptr<const DirectFile> file, Range range,
               std::shared_ptr<const DigestKey> key) noexcept
        : file_(std::move(file)), range_(range), key_(std::move(key)) {}
    DiskExtent(const DiskExtent&) = delete;
    DiskExtent& operator=(const DiskExtent&) = delete;
    ~DiskExtent() override { file_->punch_hole(range_); }

    [[nodiscard]] std::size_t size() const noexcept override { return range_.size(); }
    [[nodiscard]] Medium medium() const noexcept override { return Medium::disk; }
    [[nodiscard]] bool is_allowed_by(const TagOptions& options) const noexcept override {
      return allows_disk(options) && options.directory == file_->directory();
    }

    void write(std::span<const std::byte> bytes) override {
      checksums_ = checksums_of(bytes);
      file_->write(range_.begin, {bytes.data(), round_up(bytes.size(), direct_io_alignment)});
    }

    void read(std::span<std::byte> bytes) const override {
      file_->read(range_.begin, {bytes.data(), round_up(bytes.size(), direct_io_alignment)});
      if (checksums_of(bytes) != checksums_) {
        fail(Cause::damaged, file_->name() + " is damaged: its checksum differs");
      }
    }

   private:
    [[nodiscard]] std::vector<Digest> checksums_of(std::span<const std::byte> bytes) const {
      std::vector<Digest> sums;
      split_at(frame_bytes, {0, bytes.size()}, [&](Range part) {
        sums.push_back(digest_of(*key_, bytes.subspan(part.begin, part.size())));
      });
      return sums;
    }

    std::shared_ptr<const DirectFile> file_;
    Range range_;
    std::shared_ptr<const DigestKey> key_;
    std::vector<Digest> checksums_;
  };

  static bool allows_disk(const TagOptions& options) noexcept {
    return options.storage == Storage::disk || options.storage == Storage::spill;
  }

  const std::shared_ptr<const DigestKey> key_;
};

}  // namespace vmm::detail
