#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/detail/allocator/growable_impl.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/backup_eviction.hpp"
#include "vmm/detail/backup/file_hold.hpp"
#include "vmm/detail/region/chunk_size.hpp"

namespace vmm::detail {

/// The tag that has a streamer's device memory: all that the streamer knows of the arena.
/// Thread-safe.
class StreamedTag {
 public:
  /// Keeps the tag resident, and its memory where it is.
  class InUse {
   public:
    /// Throws if it is paused, or a call is changing it.
    explicit InUse(const StreamedTag& tag) : state_(*tag.state_) {
      if (!state_.lease_flag().try_begin_use()) {
        fail(Cause::invalid_state, quoted_tag(tag.name_) + " is being paused or changed");
      }
      if (state_.access() == Access::read_write) return;
      state_.lease_flag().end_use();
      fail(Cause::invalid_state, quoted_tag(tag.name_) + " is " + state_.state_name());
    }
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;
    ~InUse() { state_.lease_flag().end_use(); }

   private:
    TagState& state_;
  };

  StreamedTag(ArenaImpl arena, std::string_view name)
      : arena_(std::move(arena)), name_(name), state_(arena_.state()->state_of(name)) {
    state_->add_streamer();
  }
  StreamedTag(const StreamedTag&) = delete;
  StreamedTag& operator=(const StreamedTag&) = delete;
  ~StreamedTag() { state_->remove_streamer(); }

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const AnyDevice& device() const noexcept { return arena_.state()->device(); }
  [[nodiscard]] BackupContext& context() const noexcept { return arena_.state()->backup_context(); }
  [[nodiscard]] AllocatorImpl& allocator() const noexcept { return *arena_.state()->allocator(); }

  [[nodiscard]] RescueTarget rescue_target() const {
    const auto options = arena_.state()->options_of(name_);
    return {&context().host_memory(), context().threads(), options->storage, options->directory,
            state_->backups().rescue_usage()};
  }

  /// How much more host memory the arena's cap and the machine leave for layers.
  [[nodiscard]] std::size_t host_room() const {
    const HostMemorySource& memory = context().host_memory();
    const std::size_t kept = excess(memory.cap()->used(), allocator().host_chunks().spare_bytes());
    const std::size_t available = memory.budget().available_with_caches();
    return std::min(excess(memory.cap()->limit(), kept), available - available / 8);
  }

  /// Counts it against the arena's cap.
  [[nodiscard]] Charge charge_host_memory(std::size_t bytes) const {
    drop_spares_over_cap(*arena_.state(), bytes);
    return {context().host_memory().cap(), bytes};
  }

  /// The device memory that `allocate` takes for `size` bytes.
  [[nodiscard]] std::size_t allocated_size(std::size_t size) const {
    size = round_up(size, device().granularity());
    if (size == 0 || !traits_of(device()).needs_equal_chunks) return size;
    return round_up(size, chunk_size_for(device(), size));
  }

  /// A buffer with pages of its own, which a pause keeps whatever the tag's options say.
  [[nodiscard]] Buffer allocate(std::size_t size) const {
    if (size == 0) return {};
    size = round_up(size, device().granularity());
    const BufferId id = allocator().allocate(size, name_, std::nullopt);
    Buffer buffer = BufferSource::wrap(arena_.state()->allocator(), id, size);
    arena_.mark(buffer.data(), size, Mark::keep);
    return buffer;
  }

  [[nodiscard]] GrowableImpl reserve(std::size_t size, std::size_t page_size) const {
    GrowableOptions options;
    options.page_size = page_size;
    return {arena_.state()->allocator(), size, name_, options};
  }

  void mark(const GrowableImpl& buffer, Mark mark) const {
    arena_.mark(buffer.data(), buffer.capacity(), mark);
  }

  /// Copies bytes that a pause keeps to host memory, also while another thread pauses and resumes.
  void read(const std::byte* from, std::span<std::byte> to) const {
    const auto now = [&] { return std::pair{state_->generation(), state_->is_paused()}; };
    // A resume changes the two one after the other, so it takes two tries to be sure of a refusal.
    std::optional<decltype(now())> last_refused;
    while (true) {
      const auto before = now();
      try {
        if (before.second) return arena_.read_backup(to.data(), from, to.size());
        return allocator().copy_without_lease(to.data(), from, to.size());
      } catch (const Error& error) {
        if (error.cause() != Cause::invalid_state) throw;
        if (last_refused == before && now() == before) throw;
        last_refused = before;
      }
    }
  }

 private:
  const ArenaImpl arena_;
  const std::string name_;
  const std::shared_ptr<TagState> state_;
};

inline std::byte* bytes_of(const Buffer& buffer) noexcept {
  return static_cast<std::byte*>(buffer.data());
}
inline std::byte* bytes_of(const GrowableImpl& buffer) noexcept {
  return static_cast<std::byte*>(buffer.data());
}

}  // namespace vmm::detail
