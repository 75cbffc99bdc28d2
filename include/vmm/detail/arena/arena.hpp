#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/arena_options.hpp"
#include "vmm/backup/backup.hpp"
#include "vmm/detail/allocator/claim.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// A claimed tag, with what only the arena knows about it.
template <Backend B>
struct Member {
  Tag<B>* tag = nullptr;
  /// Shared, so that users' hooks are never copied or destroyed under the lock.
  std::shared_ptr<const TagOptions> options;

  /// Small buffers first, since every layer tends to need some, then the rest as allocated. The tag
  /// is sealed.
  [[nodiscard]] std::vector<Span<B>*> spans() const {
    std::vector<Span<B>*> all;
    all.reserve(tag->spans.size());
    for (const auto& entry : tag->spans) all.push_back(entry.second.get());
    std::ranges::sort(all, {}, [](const Span<B>* span) {
      return std::pair{span->single.serial, address_of(span->data)};
    });
    return all;
  }

  /// Calls `visit(span, backup)` for each span that has a backup. The tag is sealed.
  template <class Visit>
  void for_each_backup(Visit visit) const {
    for (const auto& [address, span] : tag->spans) {
      if (span->backup) visit(*span, *Backup<B>::of(*span));
    }
  }

  [[nodiscard]] bool retains() const noexcept {
    return options->retain || options->detect_changes || options->contents == Contents::frozen;
  }
};

/// The state that an arena shares with its transfers.
template <Backend B>
class Arena {
 public:
  Arena(std::shared_ptr<Core<B>> core, ArenaOptions options)
      : core_(std::move(core)),
        options_(std::move(options)),
        store_(make_process_local<Store<B>>(core_->device(), options_)) {}

  [[nodiscard]] const std::shared_ptr<Core<B>>& core() const noexcept { return core_; }
  [[nodiscard]] Books<B>& books() const noexcept { return core_->books(); }
  [[nodiscard]] const Device<B>& device() const noexcept { return core_->device(); }
  [[nodiscard]] const ArenaOptions& options() const noexcept { return options_; }
  [[nodiscard]] Store<B>& store() const noexcept { return *store_; }

  struct Entry {
    std::shared_ptr<const TagOptions> options;
    std::uint64_t generation = 0;
  };

  /// The books are locked.
  Entry& entry(const Tag<B>& tag) {
    return entries_.try_emplace(&tag, Entry{usual_}).first->second;
  }

  /// The claimed tags that `test` accepts.
  template <class Test>
  [[nodiscard]] std::vector<Member<B>> members(const Claim<B>& claim, Test test) {
    std::vector<Member<B>> found;
    const Lock lock = books().lock();
    for (Tag<B>* tag : claim.tags()) {
      if (test(*tag)) found.push_back({tag, entry(*tag).options});
    }
    return found;
  }

  /// The backup of a sealed span, which is made if there is none.
  Backup<B>& backup_of(Span<B>& span) const {
    if (!span.backup) span.backup = std::make_unique<Backup<B>>(store_, span.tag);
    return *Backup<B>::of(span);
  }

  void mark_paused(const Member<B>& member) noexcept {
    const Lock lock = books().lock_to_clean_up();
    member.tag->paused = true;
  }

  /// For a tag whose contents are all on the device. Unless it is frozen they can change from now.
  void mark_resident(const Member<B>& member) noexcept {
    bool has_new_memory = false;
    member.for_each_backup([&](Span<B>&, Backup<B>& backup) {
      has_new_memory = has_new_memory || backup.released() != 0;
      backup.set_released(0);
      // A tag that was frozen in its sleep may have bytes that the backup left out.
      const bool stays_whole = member.tag->frozen && is_kept(backup.contents());
      for (auto& [start, piece] : backup.pieces()) {
        piece.retained |= piece.current;
        piece.current &= stays_whole;
      }
    });
    const Lock lock = books().lock_to_clean_up();
    if (std::exchange(member.tag->paused, false) || has_new_memory) {
      ++entries_.find(member.tag)->second.generation;
    }
  }

 private:
  const std::shared_ptr<Core<B>> core_;
  const ArenaOptions options_;
  const std::shared_ptr<Store<B>> store_;
  const std::shared_ptr<const TagOptions> usual_ = std::make_shared<const TagOptions>();
  std::map<const Tag<B>*, Entry> entries_;
};

template <Backend B>
void seal(Claim<B>& claim, const std::vector<Member<B>>& members) {
  std::vector<Tag<B>*> tags;
  tags.reserve(members.size());
  for (const Member<B>& member : members) tags.push_back(member.tag);
  claim.seal(tags);
}

/// Gives back the memory of the chunks before `end`, whose contents are saved or not wanted.
template <Backend B>
void release(Span<B>& span, std::size_t end) {
  span.chunks.unmap({0, end});
  span.chunks.evict({0, end});
  Backup<B>& backup = *Backup<B>::of(span);
  backup.set_released(std::max(backup.released(), end));
}

}  // namespace vmm::detail
