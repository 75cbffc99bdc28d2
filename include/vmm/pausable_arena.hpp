#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/arena_options.hpp"
#include "vmm/backup/reading.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/mark.hpp"
#include "vmm/pause_options.hpp"
#include "vmm/report.hpp"
#include "vmm/tag_options.hpp"
#include "vmm/transfer.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm {

/// An allocator whose tags can give their device memory back, and later take it again at the same
/// addresses. Every call is thread-safe. While one changes a tag, others on that tag wait for it,
/// except that frees are put off; other tags and `stats` go on.
template <Backend B>
class PausableArena : public VmmAllocator<B> {
 public:
  /// Pointers into the buffers that are to arrive first, in that order. The rest follow: by tag,
  /// small buffers and then large ones as they were allocated.
  using Order = std::vector<const void*>;

  explicit PausableArena(const Device<B>& device, const ArenaOptions& options = {});

  /// Replaces a tag's options, at any time. What is paused already comes back as it was saved.
  /// `Contents` other than `frozen` unfreeze the tag.
  void configure(std::string_view tag, TagOptions options);

  [[nodiscard]] TagOptions options(std::string_view tag) const {
    const auto options = entry_of(tag).options;
    return options ? *options : TagOptions{};
  }

  /// Overrides the tag's `Contents` for some bytes of one buffer, until they are marked again or
  /// the buffer is freed. Skipped bytes come back unspecified.
  void mark(const void* data, std::size_t size, Mark mark) {
    if (size == 0) return;
    detail::Books<B>& books = this->books();
    detail::Lock lock = books.lock();
    books.admit(detail::span_of<B>(books.buffer_holding(data, size, "mark")).tag, lock);
    detail::Block& block = books.buffer_holding(data, size, "mark");
    const std::size_t offset = detail::address_of(data) - detail::address_of(block.data);
    block.annotate().marks.assign({offset, offset + size}, mark);
  }

  /// Gets the backup memory now, so that the next pause runs at link speed. The device can work
  /// meanwhile. With `pack`, call it once the buffers hold their data.
  Report prepare(const Tags& tags = Tags::all()) { return prepare(tags, {}); }
  Report prepare(const Tags& tags, const PauseOptions& options);

  /// Waits for the device, saves what is to be kept, and gives the memory back. No work may be
  /// queued on the tags until they are resumed. After a failure they are all still resident.
  Report pause(const Tags& tags = Tags::all()) { return pause(tags, {}); }
  Report pause(const Tags& tags, const PauseOptions& options) {
    return run(tags, std::nullopt, options);
  }

  /// Returns once the contents are on the device; it does not wait for other work there. After a
  /// failure the tags are all still paused, and their backups whole.
  Report resume(const Tags& tags = Tags::all()) { return run(std::nullopt, tags, {}); }

  /// Pauses `out` and resumes `in` at the same time, even if they do not fit together. As `out`,
  /// `Tags::all()` means all the others. After a failure `in` is still paused, and each tag of
  /// `out` is resident, or paused if it had begun to make room.
  Report swap(const Tags& out, const Tags& in) { return swap(out, in, {}); }
  Report swap(const Tags& out, const Tags& in, const PauseOptions& options) {
    return run(out, in, options);
  }

  // These return at once, unless another call is changing one of the tags.
  [[nodiscard]] Transfer<B> pause_async(const Tags& tags = Tags::all()) {
    return start(tags, std::nullopt, {});
  }
  [[nodiscard]] Transfer<B> resume_async(const Tags& tags = Tags::all(), const Order& order = {}) {
    return start(std::nullopt, tags, order);
  }
  [[nodiscard]] Transfer<B> swap_async(const Tags& out, const Tags& in, const Order& order = {}) {
    return start(out, in, order);
  }

  /// Waits for the device, then makes a tag that keeps its contents `frozen`, and read-only at
  /// once. Nothing can be allocated or marked in it until it is unfrozen.
  void freeze(std::string_view tag) {
    change(tag, [&](const detail::Member<B>& member) {
      TagOptions options = *member.options;
      if (!detail::is_kept(options.contents)) {
        detail::fail(Cause::invalid_state,
                     "freeze: " + detail::quoted_tag(tag) + " does not keep its contents");
      }
      options.contents = Contents::frozen;
      if (member.tag->used) set_options(member, std::move(options), Access::read);
    });
  }

  /// Makes a frozen tag writable, with `Contents::keep` and its backup memory retained.
  void unfreeze(std::string_view tag) {
    change(tag, [&](const detail::Member<B>& member) {
      if (member.options->contents != Contents::frozen) return;
      TagOptions options = *member.options;
      options.contents = Contents::keep;
      options.retain = true;
      set_options(member, std::move(options), Access::read_write);
    });
  }

  /// Copies the saved bytes of a paused buffer, from `data` on, to host memory. It needs no device,
  /// so it works after a fault.
  void read_backup(void* to, const void* data, std::size_t size) const {
    if (size == 0) return;
    if (to == nullptr) detail::fail(Cause::invalid_argument, "read_backup: the target is null");
    inspect(data, size, "read_backup", [&](const detail::Span<B>& span, detail::Range range) {
      detail::read_backup(arena_->store(), span, range, static_cast<std::byte*>(to));
    });
  }

  /// The same bytes where they lie, until the tag is resumed or the buffer freed. Empty unless they
  /// are stored plain and in one run in host memory.
  [[nodiscard]] std::span<const std::byte> view_backup(const void* data, std::size_t size) const {
    return view(data, size, "view_backup", detail::Saved::current);
  }

  /// As `view_backup`, but also for a resident tag that retains its backup: the bytes that its last
  /// pause saved. They last until it is paused or prepared again, or its backup is dropped.
  [[nodiscard]] std::span<const std::byte> view_retained_backup(const void* data,
                                                                std::size_t size) const {
    return view(data, size, "view_retained_backup", detail::Saved::current_or_retained);
  }

  /// False if `pointer` is in a buffer of a tag that is paused or frozen, or that a call is
  /// changing. It does not wait; allocating zero bytes in the tag does. True for other memory.
  [[nodiscard]] bool is_writable(const void* pointer) const {
    const detail::Lock lock = this->books().lock();
    const detail::Block* block = this->books().buffer_around(pointer);
    if (block == nullptr) return true;
    const detail::Tag<B>& tag = detail::span_of<B>(*block).tag;
    return !tag.sealed && !tag.paused && !tag.frozen;
  }

  [[nodiscard]] bool is_paused(std::string_view tag) const {
    return has(tag, &detail::Tag<B>::paused);
  }
  /// Whether the tag is read-only now.
  [[nodiscard]] bool is_frozen(std::string_view tag) const {
    return has(tag, &detail::Tag<B>::frozen);
  }

  /// Rises whenever the tag gets other physical memory, which voids a network card's registration.
  [[nodiscard]] std::uint64_t generation(std::string_view tag) const {
    return entry_of(tag).generation;
  }

  /// What counts against the cap: `Stats::backup_bytes`, and memory that is still on its way back.
  [[nodiscard]] std::size_t host_bytes() const { return arena()->store().host()->used(); }
  /// A cap below `host_bytes()` takes nothing away.
  void set_max_host_bytes(std::size_t bytes) { arena()->store().host()->set_limit(bytes); }

  /// Gives back the retained or prepared backups of resident tags, and waits until all host memory
  /// that is on its way back has gone. On a GPU that waits for the device.
  void drop_backups(const Tags& tags = Tags::all()) {
    change(tags, [](const detail::Member<B>& member) {
      if (member.tag->paused) return;
      member.for_each_backup([](detail::Span<B>&, detail::Backup<B>& backup) { backup.discard(); });
    });
    arena_->store().finish_cleaning();
  }

 private:
  [[nodiscard]] const std::shared_ptr<detail::Arena<B>>& arena() const {
    static_cast<void>(this->device().context());
    return arena_;
  }

  Report run(const std::optional<Tags>& out, const std::optional<Tags>& in,
             const PauseOptions& options);
  Transfer<B> start(const std::optional<Tags>& out, const std::optional<Tags>& in,
                    const Order& order);

  /// Calls `step` for each of the tags, while they are sealed.
  template <class Step>
  void change(const Tags& tags, Step step) const {
    detail::Claim<B> claim{this->core(), tags};
    claim.seal();
    for (const auto& member : arena_->members(claim, [](const auto&) { return true; }))
      step(member);
  }

  void set_options(const detail::Member<B>& member, TagOptions options, Access most) {
    auto shared = std::make_shared<const TagOptions>(std::move(options));
    detail::set_access_limit(this->books(), member, most);
    const detail::Lock lock = this->books().lock_to_clean_up();
    arena_->entry(*member.tag).options.swap(shared);
  }

  /// Calls `look(span, range)` for some bytes of a buffer, while its tag is sealed.
  template <class Look>
  auto inspect(const void* data, std::size_t size, const char* operation, Look look) const {
    const auto locate = [&] {
      const detail::Lock lock = this->books().lock();
      const auto& span = detail::span_of<B>(this->books().buffer_holding(data, size, operation));
      return std::pair{&span, &span.tag};
    };
    const detail::Tag<B>* tag = locate().second;
    detail::Claim<B> claim{this->core(), tag->name};
    claim.seal();
    const auto [span, owner] = locate();
    if (owner != tag) {
      detail::fail(Cause::invalid_argument, operation + std::string(": the buffer was freed"));
    }
    const std::size_t offset = detail::address_of(data) - detail::address_of(span->data);
    return look(*span, detail::Range{offset, offset + size});
  }

  [[nodiscard]] std::span<const std::byte> view(const void* data, std::size_t size,
                                                const char* operation, detail::Saved saved) const {
    if (size == 0) return {};
    return inspect(data, size, operation, [&](const detail::Span<B>& span, detail::Range range) {
      return detail::view_backup(arena_->store(), span, range, saved);
    });
  }

  [[nodiscard]] bool has(std::string_view name, bool detail::Tag<B>::* flag) const {
    const detail::Lock lock = this->books().lock();
    const detail::Tag<B>* tag = this->books().find_tag(name);
    return tag != nullptr && tag->*flag;
  }

  [[nodiscard]] typename detail::Arena<B>::Entry entry_of(std::string_view name) const {
    const detail::Lock lock = this->books().lock();
    const detail::Tag<B>* tag = this->books().find_tag(name);
    return tag != nullptr ? arena_->entry(*tag) : typename detail::Arena<B>::Entry{};
  }

  std::shared_ptr<detail::Arena<B>> arena_;
};

// Compilers instantiate inline members in spite of `extern template`, so these are not inline.

template <Backend B>
PausableArena<B>::PausableArena(const Device<B>& device, const ArenaOptions& options)
    : VmmAllocator<B>(device, {options.quota, options.margin, options.max_cached_bytes}),
      arena_(detail::make_process_local<detail::Arena<B>>(this->core(), options)) {}

template <Backend B>
void PausableArena<B>::configure(std::string_view tag, TagOptions options) {
  if ((options.detect_changes || options.pack || options.verify) &&
      !arena()->store().has_kernels()) {
    detail::fail(Cause::unavailable, "configure " + detail::quoted_tag(tag) +
                                         ": detect_changes, pack and verify need the arena to be "
                                         "made with {.kernels = vmm::gpu_kernels()}");
  }
  this->known(tag);
  change(tag, [&](const detail::Member<B>& member) {
    const bool stays_frozen = member.tag->frozen && options.contents == Contents::frozen;
    set_options(member, std::move(options), stays_frozen ? Access::read : Access::read_write);
  });
}

template <Backend B>
Report PausableArena<B>::prepare(const Tags& tags, const PauseOptions& options) {
  detail::Claim<B> claim{this->core(), tags};
  detail::Meter meter{arena()->options()};
  const auto awake = [](const detail::Tag<B>& tag) { return !tag.paused; };
  detail::Pausing<B> pausing{*arena_, claim, meter, arena_->members(claim, awake), options};
  try {
    const auto watch = meter.all("prepare");
    pausing.prepare();
  } catch (...) {
    pausing.undo();
    throw;
  }
  return meter.report();
}

template <Backend B>
Report PausableArena<B>::run(const std::optional<Tags>& out, const std::optional<Tags>& in,
                             const PauseOptions& options) {
  return std::make_unique<detail::Operation<B>>(arena(), out, in, Order{})->run(options);
}

template <Backend B>
Transfer<B> PausableArena<B>::start(const std::optional<Tags>& out, const std::optional<Tags>& in,
                                    const Order& order) {
  return Transfer<B>{std::make_unique<detail::Operation<B>>(arena(), out, in, order)};
}

}  // namespace vmm
