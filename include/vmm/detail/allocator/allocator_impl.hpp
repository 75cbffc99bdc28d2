#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/allocator_options.hpp"
#include "vmm/any_backend.hpp"
#include "vmm/buffer.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/exported_buffer.hpp"
#include "vmm/stats.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

class BackgroundThread;
class BlockList;
class Cache;
class HostChunkPool;
class Margin;
class RegionImpl;
class Registry;
class TagExtension;
enum class Target;
struct Block;
struct BufferLocation;
struct Range;
struct Segment;
struct Tag;

/// The memory that an allocator can get: under its quota, and on the device beyond its margin.
struct Room {
  std::size_t quota;
  std::size_t device;
  std::size_t capacity;  ///< If nobody else had any.
};

/// Is asked to give back `shortfall` bytes so that `tag` can grow, and returns whether it gave back
/// any. It runs on the allocating thread, under no lock.
using PressureHandler = std::function<bool(std::string_view tag, std::size_t shortfall)>;

/// Throws to refuse a copy or a fill in `tag`. It runs on the copying thread, under no lock.
using CopyCheck = std::function<void(std::string_view tag)>;

/// What a `VmmAllocator` forwards to. Its buffers share it.
class AllocatorImpl final : public BufferSource,
                            public std::enable_shared_from_this<AllocatorImpl> {
 public:
  [[nodiscard]] static std::shared_ptr<AllocatorImpl> create(const AnyDevice& device,
                                                             const AllocatorOptions& options);
  AllocatorImpl(const AnyDevice& device, const AllocatorOptions& options);
  ~AllocatorImpl();

  [[nodiscard]] const AnyDevice& device() const noexcept { return device_; }

  // See `VmmAllocator`. An allocation of zero bytes gives a null id.
  BufferId allocate(std::size_t size, std::string_view tag, std::optional<StreamHandle> stream,
                    std::size_t alignment = buffer_alignment,
                    const AllocateOptions* options = nullptr);
  BufferId allocate_with(std::size_t size, std::string_view tag, const AllocateOptions& options);
  BufferId allocate_aligned(std::size_t size, std::size_t alignment, std::string_view tag);
  void free(BufferId id);
  void free_quietly(BufferId id) noexcept;
  void free_async(BufferId id, StreamHandle stream);
  void record_use(const void* data, StreamHandle stream);
  void release_held(const Tags& tags);
  void copy(void* to, const void* from, std::size_t size) const;
  void fill(void* to, std::byte value, std::size_t size) const;
  std::size_t trim(std::size_t keep);
  [[nodiscard]] std::optional<BufferInfo> find(const void* pointer) const;
  [[nodiscard]] Stats stats(const Tags& tags) const;
  [[nodiscard]] std::vector<std::string> tags() const;
  [[nodiscard]] std::string to_json() const;
  void set_limit(std::string_view tag, std::size_t bytes);
  void remove_tag(std::string_view tag);
  void set_margin(std::size_t bytes);
  [[nodiscard]] std::size_t margin() const;
  void set_max_cached_bytes(std::size_t bytes);
  void set_properties(std::string_view tag, MemoryProperties properties);
  void set_access(std::string_view tag, const AnyDevice& peer, Access access);
  [[nodiscard]] ExportedBuffer export_buffer(const void* data);

  // With `TagLock` and `TagExtension`, these are the interface to the layer above.

  /// For a call that will wait for the device, before it locks the tags: waits for the announced
  /// captures on every device that can reach them. Throws on a capturing thread.
  [[nodiscard]] CaptureExclusions exclude_captures(const Tags& tags);
  /// As `copy`, but it does not run the `CopyCheck`. It is just as safe beside an eviction, but
  /// may find the tag paused.
  void copy_without_lease(void* to, const void* from, std::size_t size) const;
  /// Makes the tag known, if it is not.
  void add_tag(std::string_view tag);
  /// Throws unless each tag that `tags` names is known to one of `allocators`.
  static void require_known(std::span<const AllocatorImpl* const> allocators, const Tags& tags,
                            const char* operation);
  /// Adds the tag too. The extension lasts as long as the tag, and so as its buffers.
  void extend_tag(std::string_view tag, std::shared_ptr<TagExtension> extension);
  /// The buffer that holds all `size` bytes at `data`. Throws if there is none.
  [[nodiscard]] BufferLocation locate(const void* data, std::size_t size,
                                      const char* operation) const;
  /// The same, but waits and throws as an allocation in the buffer's tag would. It then calls
  /// `update` under the allocator's lock, where it may change what the extension's hooks change.
  void update_buffer(const void* data, std::size_t size, const char* operation,
                     const std::function<void(const BufferLocation&)>& update);
  /// False if `pointer` is in a buffer of a tag in which an allocation would wait or throw.
  [[nodiscard]] bool is_writable(const void* pointer) const;
  /// Whether some process has an export or an import of a buffer in one of the tags.
  [[nodiscard]] bool is_exported(const Tags& tags) const;
  [[nodiscard]] Room room() const;
  [[nodiscard]] HostChunkPool& host_chunks() const noexcept;
  /// The tags that have device memory. Neither this nor the next takes time for paused tags.
  [[nodiscard]] std::vector<std::string> resident_tags() const;
  /// Gives back about `bytes` of the cache, and returns how much.
  std::size_t trim_by(std::size_t bytes);
  /// The handler is called for as long as it exists. Returns false if there is one already.
  [[nodiscard]] bool set_pressure_handler(const std::shared_ptr<const PressureHandler>& handler);
  /// It is called for as long as it exists, except in the callbacks of a call that has locked tags.
  void set_copy_check(const std::shared_ptr<const CopyCheck>& check);

 private:
  friend class GrowableImpl;
  friend class LockedTag;
  friend class TagLock;

  // Defined here, because a virtual function that is not would make every file that includes the
  // definitions generate code for them.
  void on_buffer_destroyed(BufferId id) noexcept override { free_quietly(id); }

  BufferId allocate_once(std::size_t size, std::string_view tag, std::optional<StreamHandle> stream,
                         std::size_t alignment, const AllocateOptions* options, Target target);
  /// After `tag` has failed to grow: whether the pressure handler has made room for another try.
  bool ask_for_room(std::string_view tag, const OutOfMemory& error);
  /// After that too: whether another try may offload what does not fit. If so it changes `target`.
  bool allow_overflow(std::string_view tag, const OutOfMemory& error, Target& target);
  void run_copy_check(const void* data) const;
  void hold(Block& block) noexcept;
  void postpone(Block& block) noexcept;
  /// Waits for the devices, and frees the blocks that were on one of the tag's lists before that.
  void free_listed(Tag& tag, BlockList Tag::* list, Lock& lock);
  /// Gives nothing if a capture is announced. `free_postponed` then runs when it has ended.
  [[nodiscard]] std::optional<CaptureExclusions> exclude_captures_to_free(const Tag& tag);
  /// Frees the postponed blocks that it can, and returns whether there were any such.
  bool free_postponed() noexcept;

  const AnyDevice device_;
  const std::shared_ptr<Margin> margin_;
  const std::unique_ptr<Registry> registry_;
  const std::unique_ptr<Cache> cache_;
  std::weak_ptr<const PressureHandler> pressure_handler_;  // Under the registry's lock.
  std::weak_ptr<const CopyCheck> copy_check_;              // Likewise.
  std::atomic<bool> has_postponed_{false};                 // Set under the registry's lock.
  const std::unique_ptr<BackgroundThread> background_;     // Last, so that its tasks end first.
};

}  // namespace vmm::detail
