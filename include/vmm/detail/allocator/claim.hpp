#pragma once

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/core.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// The sole right to change the state of some tags. It is not a lock: the books stay open, so other
/// tags and `stats` go on, and users' callbacks can run.
///
/// A claimed tag still allocates and frees. Once it is sealed its spans and blocks stand still:
/// allocations wait, and frees are put off until it is unsealed.
template <Backend B>
class Claim {
 public:
  /// Claims the tags all at once, so two claims never wait for each other. Unknown names are left
  /// out; the others keep their order.
  Claim(std::shared_ptr<Core<B>> core, const Tags& wanted) : core_(std::move(core)) {
    Lock lock = books().lock();
    for (const auto& name : wanted.names()) add(books().find_tag(name));
    if (wanted.is_all()) {
      for (auto& entry : books().tags()) add(&entry.second);
    }
    for (Tag<B>* tag : tags_) Books<B>::refuse_reentry(*tag);
    books().wait(lock, [&] {
      return std::none_of(tags_.begin(), tags_.end(), [](Tag<B>* tag) { return tag->claimed; });
    });
    for (Tag<B>* tag : tags_) {
      tag->claimed = true;
      tag->claimant = std::this_thread::get_id();
    }
  }

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  ~Claim() {
    Lock lock = books().lock_to_clean_up();
    unseal(lock);
    for (Tag<B>* tag : tags_) tag->claimed = false;
    books().notify();
  }

  [[nodiscard]] Core<B>& core() const noexcept { return *core_; }
  [[nodiscard]] Books<B>& books() const noexcept { return core_->books(); }
  [[nodiscard]] const std::vector<Tag<B>*>& tags() const noexcept { return tags_; }

  /// Names the thread that will run callbacks, and so must not wait for these tags.
  void hand_to(std::thread::id thread) {
    const Lock lock = books().lock();
    for (Tag<B>* tag : tags_) tag->claimant = thread;
  }

  void seal(const std::vector<Tag<B>*>& some) {
    Lock lock = books().lock();
    for (Tag<B>* tag : some) tag->sealed = true;
    for (Tag<B>* tag : some) books().wait(lock, [&] { return tag->visitors == 0; });
  }
  void seal() { seal(tags_); }

  void unseal() noexcept {
    Lock lock = books().lock_to_clean_up();
    unseal(lock);
  }

 private:
  void add(Tag<B>* tag) {
    if (tag != nullptr && std::find(tags_.begin(), tags_.end(), tag) == tags_.end()) {
      tags_.push_back(tag);
    }
  }

  void unseal(Lock& lock) noexcept {
    for (Tag<B>* tag : tags_) tag->sealed = false;
    books().notify();
    for (Tag<B>* tag : tags_) core_->accept_deferred(*tag, lock);
  }

  std::shared_ptr<Core<B>> core_;
  std::vector<Tag<B>*> tags_;
};

/// Gives all spans of a sealed tag new rights, or none of them.
template <Backend B>
void set_rights(Books<B>& books, Tag<B>& tag, Rights<B> rights) {
  const Rights<B> old = tag.rights;
  auto span = tag.spans.begin();
  try {
    for (; span != tag.spans.end(); ++span) span->second->chunks.set_rights(rights);
  } catch (...) {
    while (span != tag.spans.begin()) {
      books.device().quietly([&, undone = --span] { undone->second->chunks.set_rights(old); });
    }
    throw;
  }
  const Lock lock = books.lock_to_clean_up();
  tag.rights = std::move(rights);
}

}  // namespace vmm::detail
