#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/arena_hooks.hpp"
#include "vmm/arena_options.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/file_range.hpp"
#include "vmm/mark.hpp"
#include "vmm/pause_options.hpp"
#include "vmm/report.hpp"
#include "vmm/resume_options.hpp"
#include "vmm/tag_options.hpp"
#include "vmm/transfer.hpp"
#include "vmm/vmm_allocator.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/arena/arena_impl-inl.hpp"
#endif

namespace vmm {

template <Backend B>
class ArenaGroup;
template <Backend B>
class Residency;
template <Backend B>
class WeightStreamer;

/// An allocator whose tags can give their device memory back, and later take it again at the same
/// addresses. Every call is thread-safe. While one changes a tag, others on that tag wait their
/// turn, except that frees are deferred; other tags and `stats` go on.
///
/// A call that changes tags or their backups throws if one of the names is not among `tags()`, and
/// then changes nothing. Questions, such as `is_paused` and `stats`, accept any name.
///
/// Move and assign it as an arena. If only its `VmmAllocator` part is replaced, the calls declared
/// here throw.
template <Backend B>
class PausableArena : public VmmAllocator<B> {
 public:
  /// Pointers into the buffers that are to arrive first, in that order. The rest follow: by tag,
  /// small buffers and then large ones as they were allocated.
  using Order = std::vector<const void*>;

  explicit PausableArena(const Device<B>& device, const ArenaOptions& options = {})
      : VmmAllocator<B>(device, {options.quota, options.margin, options.max_cached_bytes}),
        impl_(this->allocator_impl(), options, detail::built_in_kernels(device)) {}

  /// Replaces a tag's options, at any time. What is paused already comes back as it was saved,
  /// and the next pause stores it as the new options say. `Contents` other than `frozen` unfreeze
  /// the tag, as `unfreeze` does. Throws if backups may go to a `directory` that cannot take them.
  void configure(TagName tag, TagOptions options) { impl().configure(tag, std::move(options)); }

  /// As `configure`, with the options that `change` makes of the present ones. No other call can
  /// change them in between.
  void update(TagName tag, const std::function<void(TagOptions&)>& change) {
    impl().update(tag, change);
  }

  [[nodiscard]] TagOptions options(TagName tag) const { return impl().options(tag); }

  /// Replaces all of the arena's hooks, at any time. A call that is running keeps those that it
  /// began with.
  void set_hooks(ArenaHooks hooks) { impl().set_hooks(std::move(hooks)); }

  /// Puts the buffer at `data` in another tag, with its address, contents, marks and files. It
  /// copies nothing, and work can go on. The buffer must have pages of its own: one of at least a
  /// page from `allocate`. Both tags must be writable, and have the same properties and peers.
  void move_buffer(const void* data, TagName tag) { impl().move_buffer(data, tag); }

  /// Overrides the tag's `Contents` for some bytes of one buffer, until they are marked again or
  /// the buffer is freed. Skipped bytes come back unspecified.
  void mark(const void* data, std::size_t size, Mark mark) { impl().mark(data, size, mark); }

  /// Waits for the device, and fills some bytes of one buffer from a file, which then is their
  /// backup: a pause saves only what has changed, and a resume reads the file again. The file can
  /// be renamed, deleted or overwritten: a writer waits while what a paused tag needs is copied.
  /// Where that cannot be arranged, a pause saves the bytes as usual, unless the file is declared
  /// `immutable`. Needs kernels. If reading fails, these bytes are unspecified.
  Report load(void* data, std::size_t size, FileRange from) {
    const LoadRange range{data, size, std::move(from)};
    return load_all({&range, 1});
  }
  /// The same for many ranges, which must not overlap. It is faster than a call for each.
  Report load_all(std::span<const LoadRange> ranges) { return impl().load(ranges); }

  /// Gets the backup memory now, so that the next pause runs at link speed. The device can work
  /// meanwhile. With `pack`, call it once the buffers hold their data.
  Report prepare(const Tags& tags = Tags::all()) { return prepare_with(tags, {}); }
  Report prepare_with(const Tags& tags, const PauseOptions& options) {
    return impl_for(tags, "prepare").prepare(tags, options);
  }

  /// Saves now, while the device works, so that the next pause copies only what has changed since.
  /// That is exact even if kernels write during this call. Unless a tag is frozen, what it saves is
  /// not packed. Needs kernels.
  Report save_ahead(const Tags& tags = Tags::all()) { return save_ahead_with(tags, {}); }
  Report save_ahead_with(const Tags& tags, const PauseOptions& options) {
    return impl_for(tags, "save_ahead").save_ahead(tags, options);
  }

  /// Waits for the device, saves what is to be kept, and gives the memory back. No work may be
  /// queued on the tags until they are resumed. After a failure they are all still resident, unless
  /// the driver also refuses to map one again: that one is then paused, with nothing lost.
  Report pause(const Tags& tags = Tags::all()) { return pause_with(tags, {}); }
  Report pause_with(const Tags& tags, const PauseOptions& options) {
    return run(&tags, nullptr, options);
  }

  /// As `pause`, but gives back only `bytes`, rounded up to whole chunks of at most 256 MiB, and
  /// first what is cheapest to bring back. A later `release` or `pause` gives back more, and a
  /// resume loads only what went. A tag's cache goes in any case, as does all of one with aliases.
  Report release(const Tags& tags, std::size_t bytes) { return release_with(tags, bytes, {}); }
  Report release_with(const Tags& tags, std::size_t bytes, const PauseOptions& options) {
    return impl_for(tags, bytes == unlimited ? "pause" : "release").release(tags, bytes, options);
  }

  /// As `prepare`, but only for what a `release` of `bytes` would save.
  Report prepare_release(const Tags& tags, std::size_t bytes) {
    return impl_for(tags, "prepare").prepare(tags, {}, bytes);
  }

  /// Waits for the device, and moves `bytes` more of the tags to host memory at the same addresses,
  /// where kernels, copies and graphs go on working at the link's speed. It takes whole chunks,
  /// from the end of the latest buffer backwards, and passes over paused tags. No work may be
  /// queued on the tags during the call. After a failure nothing has moved; a tag that the driver
  /// also refuses to map again is paused, with nothing lost.
  Report offload(const Tags& tags, std::size_t bytes = unlimited) {
    return impl_for(tags, "offload").offload(tags, bytes);
  }

  /// As `offload`, for the chunks that some bytes of one buffer touch. With a size of `unlimited`
  /// that is all of the buffer. Its tag must not be paused.
  Report offload_range(const void* data, std::size_t size) {
    const ByteRange range{data, size};
    return offload_ranges({&range, 1});
  }
  /// The way back. It throws if they do not all fit, even in a tag that may overflow.
  Report resume_range(const void* data, std::size_t size) {
    const ByteRange range{data, size};
    return resume_ranges({&range, 1});
  }
  // The same for many ranges, with one wait for the device.
  Report offload_ranges(std::span<const ByteRange> ranges) {
    return impl().relocate(ranges, Location::host);
  }
  Report resume_ranges(std::span<const ByteRange> ranges) {
    return impl().relocate(ranges, Location::device);
  }

  /// Has a thread get the host memory for such an `offload`, which is most of its time, and returns
  /// at once. The device can work meanwhile. The memory is a cache, like a retained backup.
  void prepare_offload(const Tags& tags, std::size_t bytes = unlimited) {
    impl_for(tags, "prepare_offload").prepare_offload(tags, bytes);
  }

  /// Lets the CPU read some offloaded bytes of one buffer, as they are at any moment, until their
  /// chunk moves or is freed. It ends where that chunk does, and is empty if that is not offloaded.
  /// It waits for no work, and needs CUDA or `Host`.
  [[nodiscard]] std::span<const std::byte> view_offloaded(const void* data,
                                                          std::size_t size) const {
    return impl().view_offloaded(data, size);
  }

  /// Returns once the contents are on the device; it does not wait for other work there. After a
  /// failure the tags are all still paused, and their backups whole.
  ///
  /// It also brings back what is offloaded, or with `TagOptions::overflow` as much as fits. For
  /// that it does wait for the device, and no work may be queued on those tags during the call.
  Report resume(const Tags& tags = Tags::all()) { return resume_with(tags, {}); }
  Report resume_with(const Tags& tags, const ResumeOptions& options) {
    return impl_for(tags, "resume").resume(tags, options);
  }

  /// Pauses `out` and resumes `in` at the same time, even if they do not fit together. As `out`,
  /// `Tags::all()` means all the others. After a failure `in` is still paused, and each tag of
  /// `out` is resident, or paused if the swap had begun to free it. What is offloaded stays so.
  Report swap(const Tags& out, const Tags& in) { return swap_with(out, in, {}); }
  Report swap_with(const Tags& out, const Tags& in, const PauseOptions& options) {
    return run(&out, &in, options);
  }

  // These return at once, unless another call is changing one of the tags. What is offloaded stays
  // so, since work can start before they end.
  [[nodiscard]] Transfer<B> pause_async(const Tags& tags = Tags::all()) {
    return start(&tags, nullptr, {});
  }
  [[nodiscard]] Transfer<B> resume_async(const Tags& tags = Tags::all(), const Order& order = {}) {
    return start(nullptr, &tags, {whole_buffers(order)});
  }
  [[nodiscard]] Transfer<B> swap_async(const Tags& out, const Tags& in, const Order& order = {}) {
    return start(&out, &in, {whole_buffers(order)});
  }
  [[nodiscard]] Transfer<B> resume_async_with(const Tags& tags, const ResumeOptions& options) {
    return start(nullptr, &tags, options);
  }
  [[nodiscard]] Transfer<B> swap_async_with(const Tags& out, const Tags& in,
                                            const ResumeOptions& options) {
    return start(&out, &in, options);
  }

  /// Waits for the device, then makes a tag that keeps its contents `frozen`, and read-only at
  /// once. Nothing can be allocated or marked in it until it is unfrozen.
  ///
  /// No work may be queued on the tag during this call or `unfreeze`, not even work that only
  /// reads: a GPU faults if the access to memory changes under a kernel.
  void freeze(TagName tag) { impl_for(tag, "freeze").freeze(tag); }

  /// Waits for the device, then makes a frozen tag writable, with `Contents::keep` and its backup
  /// memory retained.
  void unfreeze(TagName tag) { impl_for(tag, "unfreeze").unfreeze(tag); }

  /// Copies the saved bytes of a paused buffer, from `data` on, to host memory. It needs no device,
  /// so it works after a fault, except for bytes that a `release` has left on the device, or that
  /// are offloaded.
  void read_backup(void* to, const void* data, std::size_t size) const {
    impl().read_backup(to, data, size);
  }

  /// The same bytes where they lie, until the tag is resumed or the buffer freed. Empty unless they
  /// are stored plain and in one run in host memory.
  [[nodiscard]] std::span<const std::byte> view_backup(const void* data, std::size_t size) const {
    return impl().view_backup(data, size, Saved::current);
  }

  /// As `view_backup`, but also for a resident tag that retains its backup: the bytes that its last
  /// pause saved. They last until it is paused, prepared or saved ahead, or its backup is dropped
  /// or moved. Until then the backup does not give way, under the cap or to others.
  [[nodiscard]] std::span<const std::byte> view_retained_backup(const void* data,
                                                                std::size_t size) const {
    return impl().view_backup(data, size, Saved::current_or_retained);
  }

  /// False if `pointer` is in a buffer of a tag that is paused or frozen, or that a call is
  /// changing. It does not wait; allocating zero bytes in the tag does. True for other memory.
  [[nodiscard]] bool is_writable(const void* pointer) const {
    return this->allocator_impl()->is_writable(pointer);
  }

  [[nodiscard]] bool is_paused(TagName tag) const { return impl().is_paused(tag); }
  /// Whether the tag is read-only now.
  [[nodiscard]] bool is_frozen(TagName tag) const { return impl().is_frozen(tag); }

  /// Rises whenever the tag gets other physical memory, which voids a network card's registration.
  [[nodiscard]] std::uint64_t generation(TagName tag) const { return impl().generation(tag); }

  /// What counts against the cap: `Stats::backup_bytes` and `offloaded_bytes`, what is kept for
  /// later offloads, and memory that is still on its way back.
  [[nodiscard]] std::size_t host_bytes() const { return impl().host_bytes(); }
  /// A cap below `host_bytes()` takes nothing away.
  void set_max_host_bytes(std::size_t bytes) { impl().set_max_host_bytes(bytes); }

  /// Moves the tags' backups to `Storage::host`, or to `Storage::disk` in each tag's `directory`,
  /// and returns the bytes moved. It moves all or none, ends any view of them, and changes no
  /// option. Like `drop_backups`, it waits until the old memory has gone.
  std::size_t move_backups(const Tags& tags, Storage to) {
    return impl_for(tags, "move_backups").move_backups(tags, to);
  }

  /// Gives back the retained or prepared backups of resident tags, and waits until all host memory
  /// that is on its way back has gone. On a GPU that waits for the device. It also gives back all
  /// that is kept for later offloads.
  void drop_backups(const Tags& tags = Tags::all()) {
    impl_for(tags, "drop_backups").drop_backups(tags);
  }

  /// As `VmmAllocator::remove_tag`, and forgets the tag's options and that it was paused or frozen.
  void remove_tag(TagName tag) { impl().remove_tag(tag); }

 private:
  friend class ArenaGroup<B>;
  friend class Residency<B>;
  friend class WeightStreamer<B>;

  using Saved = detail::ArenaImpl::Saved;

  [[nodiscard]] const detail::ArenaImpl& impl() const {
    impl_.check_usable_with(*this->allocator_impl());
    return impl_;
  }

  // These two throw if a tag is unknown.
  [[nodiscard]] const detail::ArenaImpl& impl_for(const Tags& tags, const char* operation) const {
    const detail::ArenaImpl& checked = impl();
    this->require_known(tags, operation);
    return checked;
  }
  [[nodiscard]] const detail::ArenaImpl& impl_for(const Tags* out, const Tags* in) const {
    if (in == nullptr) return impl_for(*out, "pause");
    if (out == nullptr) return impl_for(*in, "resume");
    this->require_known(*out, "swap");
    return impl_for(*in, "swap");
  }

  static std::vector<ByteRange> whole_buffers(const Order& order) {
    std::vector<ByteRange> ranges;
    ranges.reserve(order.size());
    for (const void* data : order) ranges.push_back({data, detail::whole_buffer});
    return ranges;
  }

  Report run(const Tags* out, const Tags* in, const PauseOptions& options) {
    return impl_for(out, in).run(out, in, options);
  }
  Transfer<B> start(const Tags* out, const Tags* in, const ResumeOptions& options) {
    return Transfer<B>{impl_for(out, in).start(out, in, options)};
  }

  detail::ArenaImpl impl_;
};

}  // namespace vmm
