#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/background_thread.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/quota/host_memory_budget.hpp"
#include "vmm/raw_allocation.hpp"

namespace vmm::detail {

/// Physical memory at `Location::host` for one chunk.
struct HostChunk {
  Charge cap;
  RawAllocation<AnyBackend> allocation;
};

/// Where an allocator gets the host memory for offloaded chunks, under the host cap and the host
/// memory budget. Creating it takes many times longer than filling it, so the pool has *spares*:
/// chunks that a thread creates ahead, or that are kept after use. Thread-safe.
class HostChunkPool {
 public:
  /// A spare serves only an equal request.
  struct Request {
    std::size_t size;
    bool shareable;

    // nvcc declares the implicit one, but does not define it.
    friend bool operator==(const Request&, const Request&) = default;
    friend auto operator<=>(const Request&, const Request&) = default;
  };

  explicit HostChunkPool(const AnyDevice& device) : device_(device) {}
  HostChunkPool(const HostChunkPool&) = delete;
  HostChunkPool& operator=(const HostChunkPool&) = delete;
  /// The spares go first, so that the thread does not go on to create them.
  ~HostChunkPool() { drop_spares(unlimited); }

  /// Call it before any other function. Without it there is no cap.
  void set_cap(std::shared_ptr<Account> cap) noexcept { cap_ = std::move(cap); }

  /// A chunk for each request, in order. A shortage is found before any is created.
  [[nodiscard]] std::vector<HostChunk> take(std::span<const Request> requests) {
    std::vector<HostChunk> chunks;
    chunks.reserve(requests.size());
    for (const std::shared_ptr<Spare>& spare : provide(requests)) {
      chunks.push_back(spare->take(device_));
    }
    return chunks;
  }

  /// Sees to it that there is a spare for each request. They count against the cap at once, and are
  /// created in the background.
  void prepare(std::span<const Request> requests) {
    const std::vector<std::shared_ptr<Spare>> spares = provide(requests);
    background_.post([device = device_,
                      wanted = std::vector<std::weak_ptr<Spare>>(spares.begin(), spares.end())] {
      device.quietly([&] {
        for (const std::weak_ptr<Spare>& weak : wanted) {
          if (const auto spare = weak.lock(); spare && !Process::exiting()) spare->create(device);
        }
      });
    });
    for (const std::shared_ptr<Spare>& spare : spares) add(spare);
  }

  /// Makes a spare of a chunk that nothing maps any more.
  void keep(HostChunk chunk) {
    const Request request{chunk.allocation.size(), chunk.allocation.properties().shareable};
    add(std::make_shared<Spare>(request, std::move(chunk), nullptr));
  }

  [[nodiscard]] std::size_t spare_bytes() const noexcept { return spare_bytes_; }

  /// Frees spares, the largest first, until `bytes` have gone or none is left. Returns how much.
  std::size_t drop_spares(std::size_t bytes) noexcept {
    std::size_t dropped = 0;
    while (dropped < bytes) {
      Lock lock{mutex_};
      if (spares_.empty()) break;
      const std::shared_ptr<Spare> spare = remove(std::prev(spares_.end()));
      lock.unlock();
      spare->drop();
      dropped += spare->request.size;
    }
    return dropped;
  }

 private:
  /// The right to a chunk, which whoever needs it first creates.
  class Spare {
   public:
    /// There is a `claim` if the chunk's memory is still to be created.
    Spare(Request wanted, HostChunk chunk, std::shared_ptr<HostMemoryClaim> claim) noexcept
        : request(wanted), chunk_(std::move(chunk)), claim_(std::move(claim)) {}

    void create(const AnyDevice& device) {
      const std::lock_guard lock{mutex_};
      if (!claim_) return;
      const PinningCall call;
      chunk_.allocation = {
          device, request.size, {.shareable = request.shareable, .location = Location::host}};
      std::exchange(claim_, nullptr)->refund(request.size);
    }

    [[nodiscard]] HostChunk take(const AnyDevice& device) {
      create(device);
      const std::lock_guard lock{mutex_};
      return std::move(chunk_);
    }

    void drop() noexcept {
      const std::lock_guard lock{mutex_};
      if (claim_) std::exchange(claim_, nullptr)->refund(request.size);
      chunk_ = {};
    }

    const Request request;

   private:
    Mutex mutex_;
    HostChunk chunk_;
    std::shared_ptr<HostMemoryClaim> claim_;
  };
  using Spares = std::multimap<Request, std::shared_ptr<Spare>>;

  /// A spare for each request, out of the pool or new. After a failure the pool has its own back.
  [[nodiscard]] std::vector<std::shared_ptr<Spare>> provide(std::span<const Request> requests) {
    require_offloading(device_.capabilities());
    std::vector<std::shared_ptr<Spare>> found;
    found.reserve(requests.size());
    std::size_t missing = 0;
    for (const Request request : requests) {
      found.push_back(remove_one_like(request));
      if (!found.back()) missing += request.size;
    }
    if (missing == 0) return found;

    Charge charge;
    std::shared_ptr<HostMemoryClaim> claim;
    try {
      if (cap_) drop_spares(excess(missing, cap_->room()));
      charge = Charge{cap_, missing};
      claim = claim_from_budget(missing);
    } catch (...) {
      for (const std::shared_ptr<Spare>& spare : found) {
        if (spare) add(spare);
      }
      throw;
    }
    for (std::size_t i = 0; i < requests.size(); ++i) {
      if (found[i]) continue;
      found[i] = std::make_shared<Spare>(requests[i], HostChunk{charge.split(requests[i].size), {}},
                                         claim);
    }
    return found;
  }

  [[nodiscard]] std::shared_ptr<HostMemoryClaim> claim_from_budget(std::size_t bytes) const {
    HostMemoryBudget budget{topics_};
    budget.wait_for_caches(bytes, bytes);
    return budget.claim(bytes, "offload");
  }

  void add(const std::shared_ptr<Spare>& spare) {
    const std::lock_guard lock{mutex_};
    spares_.emplace(spare->request, spare);
    spare_bytes_ += spare->request.size;
  }

  /// The oldest, which is the likeliest to have been created. Null if there is none.
  [[nodiscard]] std::shared_ptr<Spare> remove_one_like(Request request) {
    const std::lock_guard lock{mutex_};
    const auto entry = spares_.lower_bound(request);
    return entry != spares_.end() && entry->first == request ? remove(entry) : nullptr;
  }

  /// Under the lock.
  std::shared_ptr<Spare> remove(Spares::iterator entry) noexcept {
    spare_bytes_ -= entry->first.size;
    return std::move(spares_.extract(entry).mapped());
  }

  const AnyDevice device_;
  const HostMemoryTopics topics_;
  std::shared_ptr<Account> cap_;
  Mutex mutex_;  // For `spares_`. It is held across nothing else.
  Spares spares_;
  std::atomic<std::size_t> spare_bytes_{0};
  BackgroundThread background_;
};

}  // namespace vmm::detail
