#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "vmm/backup/piece.hpp"
#include "vmm/backup/store.hpp"
#include "vmm/detail/allocator/tag.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// Whether bytes with no mark are saved.
inline bool is_kept(Contents contents) noexcept {
  return contents == Contents::keep || contents == Contents::frozen;
}

/// The backup of one span. Only a thread that has sealed the tag, or holds the books' lock while it
/// is not sealed, may use it.
template <Backend B>
class Backup final : public Attachment {
 public:
  using Pieces = std::map<std::size_t, Piece<B>>;  ///< By the start of their windows.

  Backup(std::shared_ptr<Store<B>> store, Tag<B>& tag) noexcept
      : store_(std::move(store)), tag_(tag) {}
  Backup(const Backup&) = delete;
  Backup& operator=(const Backup&) = delete;
  ~Backup() override { discard(); }

  /// Every span of a paused tag has one.
  [[nodiscard]] static Backup* of(const Span<B>& span) noexcept {
    return static_cast<Backup*>(span.backup.get());
  }

  [[nodiscard]] Pieces& pieces() noexcept { return pieces_; }

  [[nodiscard]] Piece<B>* piece_at(std::size_t offset) noexcept {
    const auto found = pieces_.find(round_down(offset, store_->window_size()));
    return found != pieces_.end() ? &found->second : nullptr;
  }

  /// Before this offset the device has lost the span's contents. It lies between the two ends only
  /// while a swap makes room, or after one could neither go on nor go back.
  [[nodiscard]] std::size_t released() const noexcept { return released_; }
  void set_released(std::size_t offset) noexcept { released_ = offset; }

  /// What the tag's options said when it was paused. They can change before it is resumed.
  [[nodiscard]] Contents contents() const noexcept { return contents_; }
  void set_contents(Contents contents) noexcept { contents_ = contents; }

  void forget(Range range) noexcept override {
    auto entry = pieces_.lower_bound(round_down(range.begin, store_->window_size()));
    while (entry != pieces_.end() && entry->first < range.end) {
      Piece<B>& piece = entry->second;
      for (Part& part : piece.parts_in(range)) {
        part.live =
            static_cast<std::uint32_t>(excess(part.live, overlap(part.range(), range).size()));
      }
      const auto is_live = [](const Part& part) { return part.live != 0; };
      entry = std::ranges::any_of(piece.parts, is_live) ? std::next(entry) : drop(entry);
    }
  }

  /// Drops the pieces for which `test(window start, piece)` holds.
  template <class Test>
  void drop_if(Test test) noexcept {
    for (auto entry = pieces_.begin(); entry != pieces_.end();) {
      entry = test(entry->first, entry->second) ? drop(entry) : std::next(entry);
    }
  }

  /// Gives all storage back, in the background.
  void discard() noexcept {
    if (pieces_.empty()) return;
    store_->device().quietly([&] {
      condemned_ = std::make_shared<Condemned>();
      condemned_->pieces.swap(pieces_);
      store_->clean_up([condemned = condemned_] {
        if (!condemned->taken.exchange(true)) condemned->pieces.clear();
      });
    });
    pieces_.clear();
    recount();
  }

  /// Takes back what was discarded if its turn has not come, which saves pinning it again.
  void reprieve() noexcept {
    const std::shared_ptr<Condemned> condemned = std::move(condemned_);
    if (!condemned || condemned->taken.exchange(true)) return;
    pieces_.swap(condemned->pieces);
    for (auto& [start, piece] : pieces_) {
      piece.current = false;
      piece.on_trial = true;
    }
    recount();
  }

  /// Brings the tag's counters up to date after pieces got or lost storage.
  void recount() noexcept {
    std::size_t host = 0;
    std::size_t disk = 0;
    for (const auto& [start, piece] : pieces_) {
      if (piece.slab) host += piece.slab->size();
      if (piece.extent) disk += piece.extent->size();
    }
    tag_.backup_bytes += host - std::exchange(host_bytes_, host);
    tag_.disk_bytes += disk - std::exchange(disk_bytes_, disk);
  }

 private:
  struct Condemned {
    std::atomic<bool> taken{false};
    Pieces pieces;
  };

  typename Pieces::iterator drop(typename Pieces::iterator entry) noexcept {
    store_->device().quietly(
        [&] { store_->retire(std::make_shared<Piece<B>>(std::move(entry->second))); });
    entry = pieces_.erase(entry);
    recount();
    return entry;
  }

  std::shared_ptr<Store<B>> store_;
  Tag<B>& tag_;
  Pieces pieces_;
  std::shared_ptr<Condemned> condemned_;
  Contents contents_ = Contents::keep;
  std::size_t released_ = 0;
  std::size_t host_bytes_ = 0;
  std::size_t disk_bytes_ = 0;
};

}  // namespace vmm::detail
