#pragma once

// The promised names that depend on a backend. A change that needs an edit here, other than a new
// line, breaks users' programs.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "vmm/vmm.hpp"

/// The expression compiles, and has this type.
#define VMM_PIN(type, ...) static_assert(std::is_same_v<decltype(__VA_ARGS__), type>)

namespace vmm::test::promised {

template <class... T>
inline constexpr bool are_owners =
    ((std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> &&
      !std::is_copy_constructible_v<T>) &&
     ...);

/// Nothing here is evaluated or defined, so it costs little to compile.
template <Backend B>
struct Names {
  using Size = std::size_t;
  using NativeStream = typename B::Stream;
  using NativeEvent = typename B::Event;
  using Handle = typename B::Handle;
  using Context = typename B::Context;

  static const Size size;
  static void* const data;
  static const void* const view;
  static const std::string_view tag;
  static const Tags tags;
  static const NativeStream stream;
  static Buffer buffer;

  static const Device<B> device;
  static_assert(std::is_copy_constructible_v<Device<B>> && std::is_copy_assignable_v<Device<B>>);
  VMM_PIN(Device<B>, Device<B>{});
  VMM_PIN(Device<B>, Device<B>{0});
  VMM_PIN(Device<B>, Device<B>{0, DeviceOptions{}});
  VMM_PIN(int, Device<B>::count());
  VMM_PIN(int, device.ordinal());
  VMM_PIN(const CaptureGate&, device.captures());
  VMM_PIN(void, DeepSleep<B>::begin());
  VMM_PIN(void, DeepSleep<B>::end());
  VMM_PIN(bool, DeepSleep<B>::is_asleep());
  VMM_PIN(const bool, DeepSleep<B>::is_supported);
  VMM_PIN(std::size_t, DeepSleep<B>::needed_bytes(0));
  VMM_PIN(std::size_t, DeepSleep<B>::free_bytes(0));
  VMM_PIN(Size, device.granularity());
  VMM_PIN(Capabilities, device.capabilities());
  VMM_PIN(MemoryInfo, device.memory_info());
  VMM_PIN(bool, device.can_access(device));
  VMM_PIN(void, device.copy(data, view, size));
  VMM_PIN(void, device.fill(data, std::byte{}, size));
  VMM_PIN(void, device.synchronize());
  VMM_PIN(const Context&, device.context());
  VMM_PIN(bool, device.quietly(std::declval<void (*)()>()));
  VMM_PIN(bool, device == std::declval<Device<B>>());

  static const Context context;
  static const Handle handle;
  static const NativeEvent marker;
  static std::byte* const address;
  VMM_PIN(const char* const, B::name);
  VMM_PIN(const bool, B::needs_equal_chunks);
  VMM_PIN(const bool, B::tracks_streams);
  VMM_PIN(const bool, B::may_hoard_reserved);
  static_assert(std::is_constructible_v<typename B::Scope, const Context&>);
  VMM_PIN(int, B::device_count());
  VMM_PIN(Context, B::open(0));
  VMM_PIN(Size, B::granularity(context));
  VMM_PIN(Capabilities, B::capabilities(context));
  VMM_PIN(MemoryInfo, B::memory_info(context));
  VMM_PIN(bool, B::can_access(context, context));
  VMM_PIN(void, B::synchronize_device(context));
  VMM_PIN(Handle, B::create(context, size, MemoryProperties{}));
  VMM_PIN(void, B::release(context, handle));
  VMM_PIN(int, B::export_handle(context, handle));
  VMM_PIN(Handle, B::import_handle(context, 0, size));
  VMM_PIN(std::byte*, B::reserve(context, size, address));
  VMM_PIN(void, B::unreserve(context, address, size));
  VMM_PIN(void, B::map(context, address, size, handle));
  VMM_PIN(void, B::set_access(context, address, size, context, Access::read));
  VMM_PIN(void, B::unmap(context, address, size));
  VMM_PIN(std::byte*, B::register_host(context, address, size));
  VMM_PIN(void, B::unregister_host(context, address));
  VMM_PIN(NativeStream, B::create_stream(context));
  VMM_PIN(void, B::destroy_stream(context, stream));
  VMM_PIN(void, B::synchronize_stream(context, stream));
  VMM_PIN(std::optional<std::uint64_t>, B::identify(context, stream));
  VMM_PIN(void, B::copy(context, data, view, size, stream));
  VMM_PIN(void, B::fill(context, data, std::byte{}, size, stream));
  VMM_PIN(NativeEvent, B::create_event(context));
  VMM_PIN(void, B::destroy_event(context, marker));
  VMM_PIN(void, B::record(context, marker, stream));
  VMM_PIN(bool, B::is_complete(context, marker));
  VMM_PIN(void, B::synchronize_event(context, marker));
  VMM_PIN(void, B::wait(context, stream, marker));

  static const Stream<B> queue;
  static_assert(std::is_convertible_v<const Stream<B>&, NativeStream>);
  VMM_PIN(Stream<B>, Stream{device});
  VMM_PIN(NativeStream, queue.native());
  VMM_PIN(void, queue.copy(data, view, size));
  VMM_PIN(void, queue.fill(data, std::byte{}, size));
  VMM_PIN(void, queue.synchronize());

  static Event<B> event;
  VMM_PIN(Event<B>, Event{device});
  VMM_PIN(void, event.record(stream));
  VMM_PIN(NativeEvent, std::as_const(event).native());
  VMM_PIN(bool, std::as_const(event).is_complete());
  VMM_PIN(void, std::as_const(event).synchronize());
  VMM_PIN(void, std::as_const(event).block(stream));

  static const HostRegistration<B> pinned;
  VMM_PIN(HostRegistration<B>, HostRegistration{device, data, size});
  VMM_PIN(void*, pinned.data());
  VMM_PIN(void*, pinned.device_data());
  VMM_PIN(Size, pinned.size());

  static const RawAllocation<B> memory;
  VMM_PIN(RawAllocation<B>, RawAllocation<B>{});
  VMM_PIN(RawAllocation<B>, RawAllocation{device, size});
  VMM_PIN(RawAllocation<B>, RawAllocation{device, size, MemoryProperties{}});
  VMM_PIN(RawAllocation<B>, RawAllocation<B>::from_descriptor(device, 0, size));
  VMM_PIN(int, memory.to_descriptor());
  VMM_PIN(Size, memory.size());
  VMM_PIN(MemoryProperties, memory.properties());
  VMM_PIN(Handle, memory.native());

  static Reservation<B> range;
  VMM_PIN(Reservation<B>, Reservation<B>{});
  VMM_PIN(Reservation<B>, Reservation{device, size});
  VMM_PIN(void*, std::as_const(range).data());
  VMM_PIN(Size, std::as_const(range).size());
  VMM_PIN(Mapping<B>, range.map(size, memory));
  VMM_PIN(Mapping<B>, range.map(size, memory, Access::read));

  static Mapping<B> mapping;
  static_assert(std::is_constructible_v<bool, const Mapping<B>&>);
  VMM_PIN(Mapping<B>, Mapping<B>{});
  VMM_PIN(void*, std::as_const(mapping).data());
  VMM_PIN(Size, std::as_const(mapping).size());
  VMM_PIN(void, mapping.set_access(device, Access::read));
  VMM_PIN(void, mapping.unmap());
  VMM_PIN(void, mapping.unmap(Wait::none));

  static Region<B> region;
  static const Region<B> const_region;
  VMM_PIN(Region<B>, Region{device, size});
  VMM_PIN(Region<B>, Region{device, size, RegionOptions{}});
  VMM_PIN(void*, const_region.data());
  VMM_PIN(Size, const_region.size());
  VMM_PIN(Size, const_region.chunk_size());
  VMM_PIN(Size, const_region.committed_bytes());
  VMM_PIN(bool, const_region.is_committed(size, size));
  VMM_PIN(void, region.commit());
  VMM_PIN(void, region.commit(size, size));
  VMM_PIN(void, region.decommit());
  VMM_PIN(void, region.decommit(size, size));
  VMM_PIN(void, region.decommit(size, size, Wait::none));
  VMM_PIN(void, region.alias(size, const_region, size, size));
  VMM_PIN(void, region.alias(size, const_region, size, size, Wait::none));
  VMM_PIN(void, region.set_access(device, Access::read));

  static VmmAllocator<B> allocator;
  static const VmmAllocator<B> const_allocator;
  VMM_PIN(VmmAllocator<B>, VmmAllocator{device});
  VMM_PIN(VmmAllocator<B>, VmmAllocator{device, AllocatorOptions{}});
  VMM_PIN(Buffer, allocator.allocate(size));
  VMM_PIN(Buffer, allocator.allocate(size, tag));
  VMM_PIN(Buffer, allocator.allocate_async(size, stream));
  VMM_PIN(Buffer, allocator.allocate_async(size, stream, tag));
  VMM_PIN(GrowableBuffer<B>, allocator.allocate_growable(size));
  VMM_PIN(GrowableBuffer<B>, allocator.allocate_growable(size, tag));
  VMM_PIN(GrowableBuffer<B>, allocator.allocate_growable(size, tag, GrowableOptions{}));
  VMM_PIN(void, allocator.deallocate(data));
  VMM_PIN(void, allocator.deallocate_quietly(data));
  VMM_PIN(void, allocator.deallocate_async(data, stream));
  VMM_PIN(void, allocator.deallocate_async(std::declval<Buffer>(), stream));
  VMM_PIN(void, allocator.record_use(view, stream));
  VMM_PIN(void, allocator.release_held());
  VMM_PIN(void, allocator.release_held(tags));
  VMM_PIN(Size, allocator.trim());
  VMM_PIN(Size, allocator.trim(size));
  VMM_PIN(void, allocator.set_limit(tag, size));
  VMM_PIN(void, allocator.set_margin(size));
  VMM_PIN(void, allocator.set_max_cached_bytes(size));
  VMM_PIN(void, allocator.set_properties(tag, MemoryProperties{}));
  VMM_PIN(void, allocator.set_access(tag, device, Access::read));
  VMM_PIN(ExportedBuffer, allocator.export_buffer(view));
  VMM_PIN(const Device<B>&, const_allocator.device());
  VMM_PIN(std::optional<BufferInfo>, const_allocator.find(view));
  VMM_PIN(Stats, const_allocator.stats());
  VMM_PIN(Stats, const_allocator.stats(tags));
  VMM_PIN(std::string, const_allocator.to_json());

  static GrowableBuffer<B> growable;
  static const GrowableBuffer<B> const_growable;
  VMM_PIN(GrowableBuffer<B>, GrowableBuffer<B>{});
  VMM_PIN(void*, const_growable.data());
  VMM_PIN(Size, const_growable.size());
  VMM_PIN(Size, const_growable.capacity());
  VMM_PIN(Size, const_growable.page_size());
  VMM_PIN(Size, const_growable.committed_bytes());
  VMM_PIN(bool, const_growable.is_committed(size, size));
  VMM_PIN(void, growable.resize(size));
  VMM_PIN(void, growable.resize(size, Wait::none));
  VMM_PIN(void, growable.commit(size, size));
  VMM_PIN(void, growable.commit_ahead(size));
  VMM_PIN(void, growable.decommit(size, size));
  VMM_PIN(void, growable.decommit(size, size, Wait::none));
  VMM_PIN(void, growable.alias(size, const_growable, size, size));
  VMM_PIN(void, growable.alias(size, const_growable, size, size, Wait::none));
  VMM_PIN(Buffer, std::declval<GrowableBuffer<B>>().into_buffer());

  static const ExportedBuffer exported;
  static const ImportedBuffer<B> imported;
  VMM_PIN(ImportedBuffer<B>, ImportedBuffer{device, exported});
  VMM_PIN(ImportedBuffer<B>, ImportedBuffer{device, exported, Access::read});
  VMM_PIN(void*, imported.data());
  VMM_PIN(Size, imported.size());

  static PausableArena<B> arena;
  static const PausableArena<B> const_arena;
  static const std::vector<const void*> order;
  static_assert(std::is_convertible_v<PausableArena<B>&, VmmAllocator<B>&>);
  VMM_PIN(std::vector<const void*>, typename PausableArena<B>::Order{});
  VMM_PIN(PausableArena<B>, PausableArena{device});
  VMM_PIN(PausableArena<B>, PausableArena{device, ArenaOptions{}});
  VMM_PIN(void, arena.configure(tag, TagOptions{}));
  VMM_PIN(void, arena.mark(view, size, Mark::keep));
  VMM_PIN(Report, arena.prepare());
  VMM_PIN(Report, arena.prepare(tags));
  VMM_PIN(Report, arena.pause());
  VMM_PIN(Report, arena.pause(tags));
  VMM_PIN(Report, arena.resume());
  VMM_PIN(Report, arena.resume(tags));
  VMM_PIN(Report, arena.swap(tags, tags));
  VMM_PIN(Report, arena.prepare_with(tags, PauseOptions{}));
  VMM_PIN(Report, arena.pause_with(tags, PauseOptions{}));
  VMM_PIN(Report, arena.swap_with(tags, tags, PauseOptions{}));
  VMM_PIN(std::function<std::vector<ByteRange>()>, PauseOptions{}.find_unused);
  // Programs take their addresses, as for std::async, so these cannot be overloaded.
  VMM_PIN(Report, (arena.*&PausableArena<B>::pause)(tags));
  VMM_PIN(Report, (arena.*&PausableArena<B>::prepare)(tags));
  VMM_PIN(Report, (arena.*&PausableArena<B>::swap)(tags, tags));
  VMM_PIN(void, (arena.*&PausableArena<B>::configure)(tag, TagOptions{}));
  VMM_PIN(void, (arena.*&PausableArena<B>::freeze)(tag));
  VMM_PIN(Buffer, (arena.*&PausableArena<B>::allocate)(size, tag));
  VMM_PIN(void, arena.freeze({"weights", 7}));
  VMM_PIN(void, arena.freeze({std::string{}.begin(), std::string{}.end()}));
  VMM_PIN(void, arena.remove_tag(tag));
  VMM_PIN(Report, arena.load(nullptr, size, FileRange{"model.gguf", size}));
  VMM_PIN(Report, arena.load_all(std::vector<LoadRange>{}));
  VMM_PIN(Report, arena.save_ahead());
  VMM_PIN(Report, arena.save_ahead_with(tags, PauseOptions{}));
  VMM_PIN(Report, arena.release(tags, size));
  VMM_PIN(Report, arena.release_with(tags, size, PauseOptions{}));
  VMM_PIN(Size, arena.move_backups(tags, Storage::disk));
  VMM_PIN(Report, arena.resume_with(tags, ResumeOptions{}));
  VMM_PIN(Transfer<B>, arena.resume_async_with(tags, ResumeOptions{}));
  VMM_PIN(Transfer<B>, arena.swap_async_with(tags, tags, ResumeOptions{}));
  VMM_PIN(const void*, ByteRange{view, size}.data);
  VMM_PIN(Size, ByteRange{view, size}.size);
  VMM_PIN(Transfer<B>, arena.pause_async());
  VMM_PIN(Transfer<B>, arena.pause_async(tags));
  VMM_PIN(Transfer<B>, arena.resume_async());
  VMM_PIN(Transfer<B>, arena.resume_async(tags));
  VMM_PIN(Transfer<B>, arena.resume_async(tags, order));
  VMM_PIN(Transfer<B>, arena.swap_async(tags, tags));
  VMM_PIN(Transfer<B>, arena.swap_async(tags, tags, order));
  VMM_PIN(void, arena.freeze(tag));
  VMM_PIN(void, arena.unfreeze(tag));
  VMM_PIN(void, arena.set_max_host_bytes(size));
  VMM_PIN(void, arena.drop_backups());
  VMM_PIN(void, arena.drop_backups(tags));
  VMM_PIN(TagOptions, const_arena.options(tag));
  VMM_PIN(void, const_arena.read_backup(data, view, size));
  VMM_PIN(std::span<const std::byte>, const_arena.view_backup(view, size));
  VMM_PIN(std::span<const std::byte>, const_arena.view_retained_backup(view, size));
  VMM_PIN(bool, const_arena.is_writable(view));
  VMM_PIN(bool, const_arena.is_paused(tag));
  VMM_PIN(bool, const_arena.is_frozen(tag));
  VMM_PIN(std::uint64_t, const_arena.generation(tag));
  VMM_PIN(Size, const_arena.host_bytes());

  static const Transfer<B> transfer;
  VMM_PIN(void, transfer.block(stream, view));
  VMM_PIN(void, transfer.block(stream, view, size));
  VMM_PIN(void, transfer.block(stream, std::as_const(buffer)));
  VMM_PIN(bool, transfer.is_done());
  VMM_PIN(Report, transfer.wait());

  VMM_PIN(Buffer, arena.allocate_aligned(size, size));
  VMM_PIN(Buffer, arena.allocate_aligned(size, size, tag));
  VMM_PIN(std::vector<std::string>, const_arena.tags());
  VMM_PIN(void, arena.update(tag, std::function<void(TagOptions&)>{}));
  VMM_PIN(void, arena.set_hooks(ArenaHooks{}));
  VMM_PIN(std::size_t, arena.margin());
  VMM_PIN(void, arena.move_buffer(view, tag));
  VMM_PIN(int, DefaultBackend::current_device());

  static ImportedBuffer<B> remapped;
  VMM_PIN(bool, std::as_const(remapped).is_mapped());
  VMM_PIN(void, remapped.unmap());
  VMM_PIN(void, remapped.remap(arena.export_buffer(view)));

  static ArenaGroup<B> group;
  VMM_PIN(ArenaGroup<B>, ArenaGroup<B>{{&arena, &arena}});
  VMM_PIN(Size, std::as_const(group).size());
  VMM_PIN(std::vector<Report>, group.pause());
  VMM_PIN(std::vector<Report>, group.pause_with(tags, PauseOptions{}));
  VMM_PIN(std::vector<Report>, group.resume());
  VMM_PIN(std::vector<Report>, group.swap(tags, tags));
  VMM_PIN(std::vector<Report>, group.swap_with(tags, tags, PauseOptions{}));

  static Residency<B> residency;
  VMM_PIN(Residency<B>, Residency{arena});
  VMM_PIN(void, residency.add("model", tags));
  VMM_PIN(void, residency.add("model", tags, ModelOptions{1, true, Seconds{}, forever}));
  VMM_PIN(void, residency.configure("model", ModelOptions{}));
  VMM_PIN(void, residency.remove("model"));
  VMM_PIN(Lease<B>, residency.acquire("model"));
  VMM_PIN(Lease<B>, residency.acquire("model", AcquireOptions{forever, {}, {}}));
  VMM_PIN(Lease<B>, residency.acquire_streamed("model", AcquireOptions{}));
  VMM_PIN(void, residency.prefetch("model"));
  VMM_PIN(void, residency.sleep("model"));
  VMM_PIN(void, residency.prefetch({"model", "other"}));
  VMM_PIN(void, residency.sleep(ModelNames::all()));
  VMM_PIN(void, residency.remove(ModelName{"model"}));
  VMM_PIN(std::size_t, residency.make_room(1));
  VMM_PIN(ModelOptions, std::as_const(residency).options("model"));
  VMM_PIN(ModelStats, std::as_const(residency).stats("model"));
  VMM_PIN(std::vector<std::string>, std::as_const(residency).models());

  static Lease<B> lease;
  VMM_PIN(void, std::as_const(lease).block(stream, view));
  VMM_PIN(void, std::as_const(lease).block(stream, view, size));
  VMM_PIN(void, std::as_const(lease).block(stream, std::as_const(buffer)));
  VMM_PIN(void, std::as_const(lease).wait());
  VMM_PIN(void, lease.end());
  VMM_PIN(void, lease.end_after(stream));

  static constexpr bool hold =
      are_owners<Stream<B>, Event<B>, HostRegistration<B>, RawAllocation<B>, Reservation<B>,
                 Mapping<B>, Region<B>, VmmAllocator<B>, GrowableBuffer<B>, PausableArena<B>,
                 Transfer<B>, Residency<B>, Lease<B>> &&
      std::is_nothrow_move_constructible_v<ImportedBuffer<B>>;
};

}  // namespace vmm::test::promised
