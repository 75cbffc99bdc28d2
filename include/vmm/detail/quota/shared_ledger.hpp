#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/member_file.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// The account behind a named quota: a file in /dev/shm with one counter for each member.
///
/// Only the counters of living members count, and every update is one atomic operation. So a
/// process can be killed at any instant, and nothing needs repair.
class SharedLedger {
 public:
  /// The first member sets the limit; later ones adopt it.
  SharedLedger(std::string_view name, std::size_t limit, MemberFile::Joining joining)
      : file_({path_of(name, format), "the quota", sizeof(Page), slots, joining},
              [limit](void* data, std::size_t slot, bool is_first) {
                static_cast<Page*>(data)->used[slot] = 0;
                if (is_first) static_cast<Page*>(data)->limit = limit;
              }) {}

  /// Throws if a process keeps the account of that name in another format. Each would then allow
  /// the whole limit. Call it after joining, so that of two that start together one sees the other.
  static void refuse_other_formats(std::string_view name) {
    for (int other = 1; other <= last_possible_format; ++other) {
      if (other == format || !MemberFile::is_in_use(path_of(name, other))) continue;
      fail(Cause::invalid_state, "the quota \"" + std::string(name) +
                                     "\" is in use by another version of vmm, whose format is " +
                                     std::to_string(other) + ", not " + std::to_string(format));
    }
  }

  [[nodiscard]] std::atomic<std::size_t>& limit() const noexcept { return page_->limit; }

  [[nodiscard]] std::size_t used() const noexcept {
    std::size_t total = 0;
    for (std::size_t slot = 0; slot < slots; ++slot) {
      const std::size_t share = page_->used[slot];
      if (share != 0 && file_.is_taken(slot)) total += share;
    }
    return total;
  }

  /// Counts the bytes first, and keeps them only if nobody else was granted any meanwhile.
  [[nodiscard]] bool try_charge(std::size_t bytes) noexcept {
    while (true) {
      std::uint64_t grants = page_->grants;
      if (bytes > excess(page_->limit, used())) return false;
      page_->used[slot_] += bytes;
      if (page_->grants.compare_exchange_strong(grants, grants + 1)) return true;
      refund(bytes);
    }
  }

  void refund(std::size_t bytes) noexcept { page_->used[slot_] -= bytes; }

 private:
  static constexpr int format = 1;
  static constexpr int last_possible_format = 9;
  static constexpr std::size_t slots = 510;

  /// All zeros is a valid state. A change of layout needs a new `format`.
  struct Page {
    std::atomic<std::size_t> limit;
    std::atomic<std::uint64_t> grants;
    std::array<std::atomic<std::size_t>, slots> used;
  };

  /// The name is spelled in hexadecimal, so that no text in it can act as a path.
  static std::string path_of(std::string_view name, int version) {
    if (name.empty() || name.size() > 100) {
      fail(Cause::invalid_argument, "a quota's name must have 1 to 100 bytes");
    }
    constexpr std::string_view digits = "0123456789abcdef";
    std::string path =
        "/dev/shm/vmm-quota-" + std::to_string(version) + "-" + std::to_string(::geteuid()) + "-";
    for (const char c : name) {
      path += digits[static_cast<unsigned char>(c) / 16U];
      path += digits[static_cast<unsigned char>(c) % 16U];
    }
    return path;
  }

  MemberFile file_;
  Page* page_ = static_cast<Page*>(file_.data());
  std::size_t slot_ = file_.own_slot();
};

}  // namespace vmm::detail
