#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "vmm/any_backend.hpp"
#include "vmm/arena_hooks.hpp"
#include "vmm/arena_options.hpp"
#include "vmm/detail/arena/transfer_impl.hpp"
#include "vmm/file_range.hpp"
#include "vmm/mark.hpp"
#include "vmm/pause_options.hpp"
#include "vmm/report.hpp"
#include "vmm/resume_options.hpp"
#include "vmm/tag_options.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

class AllocatorImpl;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final.
class ArenaState;

Kernels host_kernels();

/// The kernels that come with a backend. A program that has only a GPU's compiles none.
template <Backend B>
Kernels built_in_kernels([[maybe_unused]] const Device<B>& device) {
  if constexpr (std::same_as<B, AnyBackend>) {
    return traits_of(device).has_host_streams ? host_kernels() : Kernels{};
  } else if constexpr (has_host_streams<B>) {
    return host_kernels();
  } else {
    return {};
  }
}

/// What a `PausableArena` forwards to: see there.
class ArenaImpl {
 public:
  /// Which saved bytes a view accepts.
  enum class Saved { current, current_or_retained };

  /// `built_in` is used if the options have no kernels.
  ArenaImpl(const std::shared_ptr<AllocatorImpl>& allocator, const ArenaOptions& options,
            const Kernels& built_in);

  /// Throws unless the device can be used, and `allocator` is the one that this was made with.
  void check_usable_with(const AllocatorImpl& allocator) const;

  /// With `Operation` and `LeaseFlag`, this is the interface to the layer above.
  [[nodiscard]] const std::shared_ptr<ArenaState>& state() const noexcept { return state_; }

  /// A pause has no `in`, a resume has no `out`, and a swap has both.
  [[nodiscard]] Report run(const Tags* out, const Tags* in, const PauseOptions& options) const;
  [[nodiscard]] Report resume(const Tags& tags, const ResumeOptions& options) const;
  [[nodiscard]] TransferImpl start(const Tags* out, const Tags* in,
                                   const ResumeOptions& options) const;
  [[nodiscard]] Report release(const Tags& tags, std::size_t bytes,
                               const PauseOptions& options) const;
  [[nodiscard]] Report prepare(const Tags& tags, const PauseOptions& options,
                               std::size_t bytes = unlimited) const;
  [[nodiscard]] Report offload(const Tags& tags, std::size_t bytes) const;
  [[nodiscard]] Report relocate(std::span<const ByteRange> ranges, Location to) const;
  void prepare_offload(const Tags& tags, std::size_t bytes) const;
  [[nodiscard]] std::span<const std::byte> view_offloaded(const void* data, std::size_t size) const;
  [[nodiscard]] Report save_ahead(const Tags& tags, const PauseOptions& options) const;
  [[nodiscard]] Report load(std::span<const LoadRange> ranges) const;

  void set_hooks(ArenaHooks hooks) const;
  void configure(std::string_view tag, TagOptions options) const;
  void update(std::string_view tag, const std::function<void(TagOptions&)>& change) const;
  void move_buffer(const void* data, std::string_view tag) const;
  void remove_tag(std::string_view tag) const;
  void freeze(std::string_view tag) const;
  void unfreeze(std::string_view tag) const;
  void mark(const void* data, std::size_t size, Mark mark) const;

  [[nodiscard]] TagOptions options(std::string_view tag) const;
  [[nodiscard]] bool is_paused(std::string_view tag) const;
  [[nodiscard]] bool is_frozen(std::string_view tag) const;
  [[nodiscard]] std::uint64_t generation(std::string_view tag) const;

  void read_backup(void* to, const void* data, std::size_t size) const;
  [[nodiscard]] std::span<const std::byte> view_backup(const void* data, std::size_t size,
                                                       Saved saved) const;
  [[nodiscard]] std::size_t move_backups(const Tags& tags, Storage to) const;
  void drop_backups(const Tags& tags) const;
  [[nodiscard]] std::size_t host_bytes() const;
  void set_max_host_bytes(std::size_t bytes) const;

 private:
  std::shared_ptr<ArenaState> state_;
};

}  // namespace vmm::detail
