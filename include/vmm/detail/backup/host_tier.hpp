#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/host_memory_source.hpp"
#include "vmm/detail/backup/pinned_buffer.hpp"
#include "vmm/detail/backup/tier.hpp"

namespace vmm::detail {

/// Backups in pinned host memory. Its extents are not touched yet: the saver does that as it
/// copies.
class HostTier final : public Tier {
 public:
  explicit HostTier(const HostMemorySource& memory) noexcept : memory_(memory) {}

  [[nodiscard]] bool accepts(const TagOptions& options) const noexcept override {
    return allows_host(options);
  }

  void allocate(std::span<ExtentRequest* const> requests) override {
    Grant grant = reserve(requests);
    for (std::span<ExtentRequest* const> rest{grant.requests}; !rest.empty();) {
      std::size_t count = 1;
      while (count < rest.size() && rest[count]->backup == rest[0]->backup) ++count;
      make_extents(rest.first(count), grant);
      rest = rest.subspan(count);
    }
  }

 private:
  class HostExtent final : public Extent {
   public:
    explicit HostExtent(PinnedBuffer buffer) noexcept : buffer_(std::move(buffer)) {}

    [[nodiscard]] std::size_t size() const noexcept override { return buffer_.size(); }
    [[nodiscard]] Medium medium() const noexcept override { return Medium::host; }
    [[nodiscard]] bool is_allowed_by(const TagOptions& options) const noexcept override {
      return allows_host(options);
    }
    void write(std::span<const std::byte> bytes) override {
      std::memcpy(buffer_.data(), bytes.data(), bytes.size());
    }
    void read(std::span<std::byte> bytes) const override {
      std::memcpy(bytes.data(), buffer_.data(), bytes.size());
    }
    [[nodiscard]] PinnedBuffer* buffer() noexcept override { return &buffer_; }

   private:
    PinnedBuffer buffer_;
  };

  /// The requests that get host memory, and the right to it.
  struct Grant {
    std::vector<ExtentRequest*> requests;
    Charge charge;
    std::shared_ptr<HostMemoryClaim> claim;
  };

  static bool allows_host(const TagOptions& options) noexcept {
    return options.storage == Storage::host || options.storage == Storage::spill;
  }

  [[nodiscard]] Grant reserve(std::span<ExtentRequest* const> requests) const {
    std::size_t required = 0;
    std::size_t all = 0;
    for (const ExtentRequest* request : requests) {
      required += request->is_required ? request->size : 0;
      all += request->size;
    }
    // What could go elsewhere leaves the machine room for staging, and to go on working.
    constexpr std::size_t left_by_spills = 1_GiB;
    HostMemoryBudget budget = memory_.budget();
    if (const std::size_t allowed = std::min(all, memory_.cap()->room()); allowed >= required) {
      budget.wait_for_caches(allowed == required ? required : allowed + left_by_spills, required);
    }
    while (true) {
      const std::size_t room =
          std::min(memory_.cap()->room(), excess(budget.available(), left_by_spills));
      Grant grant;
      std::size_t total = required;
      for (ExtentRequest* request : requests) {
        if (!request->is_required && total + request->size > room) continue;
        if (!request->is_required) total += request->size;
        grant.requests.push_back(request);
      }
      try {
        grant.charge = Charge{memory_.cap(), total};
        if (total != 0) grant.claim = budget.claim(total, "back up");
        return grant;
      } catch (const OutOfMemory&) {
        if (total == required) throw;  // Otherwise another call took the room, so choose again.
      }
    }
  }

  /// From one mapping, so that a buffer which is kept whole and plain has a contiguous backup.
  void make_extents(std::span<ExtentRequest* const> requests, Grant& grant) const {
    std::size_t total = 0;
    for (const ExtentRequest* request : requests) total += round_up(request->size, huge_page_size);
    HostPages pages = memory_.map(total);
    for (ExtentRequest* request : requests) {
      const std::size_t size = request->size;
      request->extent = std::make_unique<HostExtent>(PinnedBuffer{
          memory_.take_front(pages, size), size, grant.charge.split(size), grant.claim});
    }
  }

  const HostMemorySource& memory_;
};

}  // namespace vmm::detail
