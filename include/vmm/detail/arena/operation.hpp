#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/arena/pausing.hpp"
#include "vmm/detail/arena/resuming.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

inline std::string describe(const Tags& tags) {
  if (tags.is_all()) return "all tags";
  std::string text;
  for (const std::string& name : tags.names())
    text += (text.empty() ? "" : ", ") + quoted_tag(name);
  return text.empty() ? "no tag" : text;
}

/// One pause, resume or swap. Making it claims the tags; any one thread can then `run` it.
template <Backend B>
class Operation {
 public:
  /// A tag that one side names is left out of the other side's `all()`. The buffers that `first`
  /// points into are loaded before the rest.
  Operation(std::shared_ptr<Arena<B>> arena, const std::optional<Tags>& out,
            const std::optional<Tags>& in, std::span<const void* const> first)
      : arena_(std::move(arena)),
        title_(out && in ? "swap " + describe(*out) + " for " + describe(*in)
               : out     ? "pause " + describe(*out)
                         : "resume " + describe(*in)),
        claim_(std::in_place, arena_->core(),
               out && in ? both(*out, *in)
               : out     ? *out
                         : *in),
        meter_(arena_->options()) {
    const auto names = [](const std::optional<Tags>& own, const std::optional<Tags>& other,
                          const Tag<B>& tag) {
      return own && own->contains(tag.name) &&
             !(other && own->is_all() && other->contains(tag.name));
    };
    // A paused tag has memory only if an earlier call failed.
    out_ = arena_->members(*claim_, [&](const Tag<B>& tag) {
      return names(out, in, tag) && tag.used && (!tag.paused || tag.resident_bytes() != 0);
    });
    in_ = arena_->members(*claim_,
                          [&](const Tag<B>& tag) { return names(in, out, tag) && tag.paused; });
    seal(*claim_, in_);
    for (const void* data : first) {
      if (data == nullptr) continue;
      const std::vector<Range> addresses = find(data).first;
      first_.insert(first_.end(), addresses.begin(), addresses.end());
    }
  }

  [[nodiscard]] const Device<B>& device() const noexcept { return arena_->device(); }

  /// Names the thread that must not wait for the tags, since it runs this.
  void hand_to(std::thread::id thread) { claim_->hand_to(thread); }

  /// Runs once, and gives up the claim.
  Report run(const PauseOptions& options = {}) {
    try {
      hand_to(std::this_thread::get_id());
      const auto watch = meter_.all(title_.c_str());
      switch_over(options);
    } catch (...) {
      end(std::current_exception());
      throw;
    }
    end(nullptr);
    return meter_.report();
  }

  /// See `Transfer::block`. Any thread may call it.
  void block(typename B::Stream stream, const void* data) {
    const auto [addresses, tag] = find(data);
    for (const Member<B>& member : in_) {
      if (member.tag == tag) return arrivals_.block(stream, addresses);
    }
    const Lock lock = arena_->books().lock();
    const auto is_it = [own = tag](const Member<B>& member) { return member.tag == own; };
    if (tag->paused || std::ranges::any_of(out_, is_it)) {
      fail(Cause::invalid_state, "block: this transfer does not resume " + quoted_tag(tag->name));
    }
  }

 private:
  static Tags both(const Tags& out, const Tags& in) {
    if (out.is_all() != in.is_all()) return Tags::all();
    if (out.is_all()) fail(Cause::invalid_argument, "swap: only one side can be all tags");
    std::vector<std::string> names = out.names();
    for (const std::string& name : in.names()) {
      if (out.contains(name)) {
        fail(Cause::invalid_argument, "swap: " + quoted_tag(name) + " is on both sides");
      }
      names.push_back(name);
    }
    return names;
  }

  /// The tag of the buffer that `data` points into, and the addresses through which it is loaded.
  std::pair<std::vector<Range>, const Tag<B>*> find(const void* data) const {
    const Lock lock = arena_->books().lock();
    const Block& block = arena_->books().buffer_holding(data, 0, title_.c_str());
    const Span<B>& span = span_of<B>(block);
    if (span.kind == Span<B>::Kind::growable && has_aliases(span.tag)) {
      // A shared page is loaded through each of its addresses, and a late copy would undo a write.
      std::vector<Range> all;
      for (const auto& [begin, other] : span.tag.spans) {
        if (other->kind == span.kind) all.push_back({begin, begin + other->chunks.size()});
      }
      return {std::move(all), &span.tag};
    }
    const std::size_t begin = address_of(block.data);
    return {{Range{begin, begin + Books<B>::extent_of(block)}}, &span.tag};
  }

  /// The books are locked.
  static bool has_aliases(const Tag<B>& tag) {
    std::size_t addresses = 0;
    for (const auto& entry : tag.spans) addresses += entry.second->chunks.committed_bytes();
    return addresses > tag.funding.committed->used();
  }

  void end(std::exception_ptr failure) noexcept {
    arrivals_.close(std::move(failure));
    claim_.reset();
  }

  void switch_over(const PauseOptions& options) {
    Pausing<B> out{*arena_, *claim_, meter_, out_, options};
    Resuming<B> in{*arena_, meter_, arrivals_, in_};
    try {
      try {
        if (!out_.empty() && !in_.empty()) {
          swap(out, in);
        } else if (!out_.empty()) {
          pause(out);
        } else if (!in_.empty()) {
          resume(in);
        }
      } catch (Error& error) {
        add_context(error, title_);
        throw;
      }
    } catch (...) {
      in.undo(std::current_exception());
      out.undo();
      device().quietly([&] { announce(out.told()); });
      throw;
    }
    announce(in_);
  }

  /// Saves everything before it releases anything.
  static void pause(Pausing<B>& out) {
    out.halt();
    out.scan();
    out.start_saving();
    out.finish();
  }

  /// Maps everything before it loads, and drops backups last.
  void resume(Resuming<B>& in) {
    in.plan(first_);
    in.load();
    in.finish();
  }

  /// Loads while it saves. Saved memory goes early only where the other side needs the room.
  void swap(Pausing<B>& out, Resuming<B>& in) {
    out.halt();
    in.plan(first_);
    out.scan();
    out.start_saving();
    in.start_loading([&] { return out.make_room(); });
    out.finish();
    in.finish_loading();
    in.finish();
  }

  /// Runs the hook of each tag that is resident, even if an earlier one throws.
  void announce(std::span<const Member<B>> members) {
    const auto watch = meter_.waiting();
    claim_->unseal();
    std::exception_ptr failure;
    for (const Member<B>& member : members) {
      try {
        if (!member.tag->paused && member.options->after_remap) member.options->after_remap();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

  const std::shared_ptr<Arena<B>> arena_;
  const std::string title_;
  std::optional<Claim<B>> claim_;
  Meter meter_;
  Arrivals<B> arrivals_;
  std::vector<Member<B>> out_;
  std::vector<Member<B>> in_;
  std::vector<Range> first_;
};

}  // namespace vmm::detail
