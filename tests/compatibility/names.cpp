// The promised names that depend on no backend, and the defaults. A change that needs an edit here,
// other than a new line, breaks users' programs.

#include "names.hpp"

#include <catch2/catch_test_macros.hpp>
#include <exception>
#include <functional>
#include <new>

#include "instances.hpp"
#include "vmm/backend/host.hpp"

namespace vmm::test::promised {

static_assert(Backend<DefaultBackend>);
static_assert(Names<Host>::hold);
VMM_PIN(std::function<void()>, Host::Graph{});
VMM_PIN(void, Host::launch(Host::Stream{}, Host::Graph{}));
VMM_PIN(void, Host::begin_capture(Host::Stream{}));
VMM_PIN(Host::Graph, Host::end_capture(Host::Stream{}));

template <class... Enum>
constexpr bool count_from_zero(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

static_assert(count_from_zero(Access::none, Access::read, Access::read_write));
static_assert(count_from_zero(Wait::device, Wait::none));
static_assert(count_from_zero(Mark::inherit, Mark::keep, Mark::skip));
static_assert(count_from_zero(Contents::keep, Contents::frozen, Contents::discard, Contents::zero,
                              Contents::poison));
static_assert(count_from_zero(Storage::host, Storage::disk, Storage::spill));
static_assert(count_from_zero(Cause::invalid_argument, Cause::invalid_state, Cause::out_of_memory,
                              Cause::unavailable, Cause::damaged, Cause::driver, Cause::system,
                              Cause::timed_out));
static_assert(count_from_zero(Resource::device, Resource::host, Resource::address_space,
                              Resource::quota, Resource::file_descriptors, Resource::disk));

static_assert(unlimited == SIZE_MAX && default_tag == "default" && poison_byte == std::byte{0xff});
static_assert(1_KiB == 1024 && 1_MiB == 1024_KiB && 1_GiB == 1024_MiB && 1_TiB == 1024_GiB);
VMM_PIN(std::size_t, literals::operator""_KiB(1));
VMM_PIN(std::size_t, parse_size(std::string_view{}));
VMM_PIN(std::string, format_size(1));
VMM_PIN(const char*, name_of(Resource::host));

extern const Error& error;
extern const OutOfMemory& shortage;
static_assert(std::is_convertible_v<OutOfMemory*, Error*>);
static_assert(std::is_convertible_v<OutOfMemory*, std::bad_alloc*>);
VMM_PIN(const char*, error.what());
VMM_PIN(Cause, error.cause());
VMM_PIN(int, error.code());
static_assert(
    std::is_constructible_v<OutOfMemory, Resource, std::string, std::size_t, std::size_t>);
static_assert(
    std::is_constructible_v<OutOfMemory, Resource, std::string, std::size_t, std::size_t, int>);
VMM_PIN(const char*, shortage.what());
VMM_PIN(Resource, shortage.resource());
VMM_PIN(std::size_t, shortage.requested());
VMM_PIN(std::size_t, shortage.available());
VMM_PIN(std::function<void(const std::exception&)>, ErrorHandler{});

extern const Quota& account;
static_assert(std::is_copy_constructible_v<Quota> && std::is_copy_assignable_v<Quota>);
VMM_PIN(Quota, Quota{1});
VMM_PIN(Quota, Quota{1, account});
VMM_PIN(Quota, Quota::named("name", 1));
VMM_PIN(std::size_t, account.limit());
VMM_PIN(void, account.set_limit(1));
VMM_PIN(std::size_t, account.used());
VMM_PIN(std::size_t, account.available());

static_assert(std::is_convertible_v<const char*, Tags> && std::is_convertible_v<std::string, Tags>);
static_assert(std::is_convertible_v<std::vector<std::string>, Tags>);
VMM_PIN(Tags, Tags{"weights", "kv"});
VMM_PIN(bool, Tags::all().is_all());
VMM_PIN(bool, Tags::all().contains("kv"));
VMM_PIN(const std::vector<std::string>&, Tags::all().names());

static_assert(are_owners<Buffer> && std::is_constructible_v<bool, const Buffer&>);
VMM_PIN(void*, std::declval<const Buffer&>().data());
VMM_PIN(std::size_t, std::declval<const Buffer&>().size());
VMM_PIN(void, Buffer{}.reset());
VMM_PIN(void*, Buffer{}.release());

VMM_PIN(ExportedBuffer, ExportedBuffer::receive(0));
VMM_PIN(void, std::declval<const ExportedBuffer&>().send(0));
VMM_PIN(std::size_t, std::declval<const ExportedBuffer&>().size());

static_assert(std::is_default_constructible_v<Kernels> && std::is_trivially_copyable_v<Kernels>);
VMM_PIN(bool, MemoryProperties{} == MemoryProperties{.rdma = true});
VMM_PIN(bool, Stats{} == Stats{.live_buffers = 1});
VMM_PIN(Stats&, std::declval<Stats&>() += Stats{});

// Each field's type, and then their order, which designated initialisers depend on.
using Progress = std::function<void(std::size_t, std::size_t)>;

VMM_PIN(bool, Capabilities::shareable);
VMM_PIN(bool, Capabilities::rdma);
VMM_PIN(int, Capabilities::numa_node);
VMM_PIN(bool, Capabilities::hoards_reserved);
VMM_PIN(Capabilities, Capabilities{.shareable = {}, .rdma = {}, .numa_node = {}});

VMM_PIN(FileRange, FileRange{.path = {}, .offset = {}, .read = {}, .immutable = {}});
VMM_PIN(LoadRange, LoadRange{.data = {}, .size = {}, .from = {}});
VMM_PIN(PauseOptions, PauseOptions{.find_unused = {}, .contents = Contents::keep, .confirm = {}});
VMM_PIN(ResumeOptions, ResumeOptions{.order = {}, .confirm = {}});

VMM_PIN(bool, MemoryProperties::shareable);
VMM_PIN(bool, MemoryProperties::rdma);
VMM_PIN(MemoryProperties, MemoryProperties{.shareable = {}, .rdma = {}});

VMM_PIN(std::size_t, MemoryInfo::free);
VMM_PIN(std::size_t, MemoryInfo::total);
VMM_PIN(MemoryInfo, MemoryInfo{.free = {}, .total = {}});

VMM_PIN(ErrorHandler, DeviceOptions::on_error);
VMM_PIN(CaptureGate, DeviceOptions::captures);
VMM_PIN(DeviceOptions, DeviceOptions{.on_error = {}});
VMM_PIN(DeviceOptions, DeviceOptions{.on_error = {}, .captures = {}});
VMM_PIN(AnnouncedCapture, AnnouncedCapture{CaptureGate{}});
VMM_PIN(CaptureExclusion, CaptureExclusion{CaptureGate{}});

VMM_PIN(std::size_t, RegionOptions::chunk_size);
VMM_PIN(Quota, RegionOptions::quota);
VMM_PIN(MemoryProperties, RegionOptions::properties);
VMM_PIN(RegionOptions, RegionOptions{.chunk_size = {}, .quota = {}, .properties = {}});

VMM_PIN(Quota, AllocatorOptions::quota);
VMM_PIN(std::size_t, AllocatorOptions::margin);
VMM_PIN(std::size_t, AllocatorOptions::max_cached_bytes);
VMM_PIN(AllocatorOptions, AllocatorOptions{.quota = {}, .margin = {}, .max_cached_bytes = {}});

VMM_PIN(std::size_t, GrowableOptions::page_size);
VMM_PIN(GrowableOptions, GrowableOptions{.page_size = {}});

VMM_PIN(void*, BufferInfo::data);
VMM_PIN(std::size_t, BufferInfo::size);
VMM_PIN(std::string, BufferInfo::tag);
VMM_PIN(BufferInfo, BufferInfo{.data = {}, .size = {}, .tag = {}});

VMM_PIN(void (*)(const char*), Tracer::begin);
VMM_PIN(void (*)(), Tracer::end);
VMM_PIN(Tracer, Tracer{.begin = {}, .end = {}});

using TagsHook = std::function<void(const std::vector<std::string>&)>;
VMM_PIN(TagsHook, ArenaHooks::before_unmap);
VMM_PIN(TagsHook, ArenaHooks::after_change);
VMM_PIN(std::function<std::vector<ByteRange>()>, ArenaHooks::find_unused);

VMM_PIN(Quota, ArenaOptions::quota);
VMM_PIN(std::size_t, ArenaOptions::margin);
VMM_PIN(std::size_t, ArenaOptions::max_cached_bytes);
VMM_PIN(Kernels, ArenaOptions::kernels);
VMM_PIN(std::size_t, ArenaOptions::max_host_bytes);
VMM_PIN(unsigned, ArenaOptions::threads);
VMM_PIN(bool, ArenaOptions::huge_pages);
VMM_PIN(bool, ArenaOptions::renew_addresses);
VMM_PIN(Progress, ArenaOptions::on_progress);
VMM_PIN(Tracer, ArenaOptions::tracer);
VMM_PIN(ArenaOptions, ArenaOptions{.quota = {},
                                   .margin = {},
                                   .max_cached_bytes = {},
                                   .kernels = {},
                                   .max_host_bytes = {},
                                   .threads = {},
                                   .huge_pages = {},
                                   .renew_addresses = {},
                                   .on_progress = {},
                                   .tracer = {}});

VMM_PIN(Contents, TagOptions::contents);
VMM_PIN(bool, TagOptions::retain);
VMM_PIN(bool, TagOptions::detect_changes);
VMM_PIN(bool, TagOptions::pack);
VMM_PIN(bool, TagOptions::verify);
VMM_PIN(Storage, TagOptions::storage);
VMM_PIN(std::string, TagOptions::directory);
VMM_PIN(std::function<void()>, TagOptions::before_unmap);
VMM_PIN(std::function<void()>, TagOptions::after_remap);
VMM_PIN(TagOptions, TagOptions{.contents = {},
                               .retain = {},
                               .detect_changes = {},
                               .pack = {},
                               .verify = {},
                               .storage = {},
                               .directory = {},
                               .before_unmap = {},
                               .after_remap = {}});

VMM_PIN(std::size_t, Report::released_bytes);
VMM_PIN(std::size_t, Report::restored_bytes);
VMM_PIN(std::size_t, Report::kept_bytes);
VMM_PIN(std::size_t, Report::saved_bytes);
VMM_PIN(std::size_t, Report::loaded_bytes);
VMM_PIN(std::size_t, Report::hoarded_bytes);
VMM_PIN(double, Report::wait_seconds);
VMM_PIN(double, Report::scan_seconds);
VMM_PIN(double, Report::pin_seconds);
VMM_PIN(double, Report::copy_seconds);
VMM_PIN(double, Report::map_seconds);
VMM_PIN(double, Report::total_seconds);
VMM_PIN(Report, Report{.released_bytes = {},
                       .restored_bytes = {},
                       .kept_bytes = {},
                       .saved_bytes = {},
                       .loaded_bytes = {},
                       .hoarded_bytes = {},
                       .wait_seconds = {},
                       .scan_seconds = {},
                       .pin_seconds = {},
                       .copy_seconds = {},
                       .map_seconds = {},
                       .total_seconds = {}});

VMM_PIN(bool, EvictionRank::is_last_resort);
VMM_PIN(int, EvictionRank::priority);
VMM_PIN(double, EvictionRank::cost);
VMM_PIN(Seconds, EvictionRank::last_use);
static_assert(EvictionRank{.priority = 9} < EvictionRank{.is_last_resort = true});
static_assert(EvictionRank{.cost = 9} < EvictionRank{.priority = 1});
static_assert(EvictionRank{.last_use = Seconds{9}} < EvictionRank{.cost = 1});
static_assert(EvictionRank{} < EvictionRank{.last_use = Seconds{1}});

VMM_PIN(ModelOptions,
        ModelOptions{.priority = {}, .pinned = {}, .minimum_stay = {}, .idle_timeout = {}});
VMM_PIN(AcquireOptions, AcquireOptions{.timeout = {}, .order = {}, .check_cancelled = {}});
VMM_PIN(int, ModelOptions::priority);
VMM_PIN(bool, ModelOptions::pinned);
VMM_PIN(Seconds, ModelOptions::minimum_stay);
VMM_PIN(Seconds, ModelOptions::idle_timeout);
VMM_PIN(Seconds, AcquireOptions::timeout);
VMM_PIN(std::vector<ByteRange>, AcquireOptions::order);
VMM_PIN(std::function<void()>, AcquireOptions::check_cancelled);
VMM_PIN(bool, ModelStats::is_awake);
VMM_PIN(std::size_t, ModelStats::leases);
VMM_PIN(std::size_t, ModelStats::waiters);
VMM_PIN(std::uint64_t, ModelStats::hits);
VMM_PIN(std::uint64_t, ModelStats::misses);
VMM_PIN(std::uint64_t, ModelStats::wakes);
VMM_PIN(std::uint64_t, ModelStats::failed_wakes);
VMM_PIN(std::uint64_t, ModelStats::evictions);
VMM_PIN(std::uint64_t, ModelStats::timeouts);
VMM_PIN(std::uint64_t, ModelStats::loaded_bytes);
VMM_PIN(std::uint64_t, ModelStats::saved_bytes);
VMM_PIN(double, ModelStats::wait_seconds);

VMM_PIN(std::size_t, Stats::live_buffers);
VMM_PIN(std::size_t, Stats::live_bytes);
VMM_PIN(std::size_t, Stats::resident_bytes);
VMM_PIN(std::size_t, Stats::paused_bytes);
VMM_PIN(std::size_t, Stats::cached_bytes);
VMM_PIN(std::size_t, Stats::pending_bytes);
VMM_PIN(std::size_t, Stats::held_bytes);
VMM_PIN(std::size_t, Stats::reserved_bytes);
VMM_PIN(std::size_t, Stats::backup_bytes);
VMM_PIN(std::size_t, Stats::disk_bytes);
VMM_PIN(Stats, Stats{.live_buffers = {},
                     .live_bytes = {},
                     .resident_bytes = {},
                     .paused_bytes = {},
                     .cached_bytes = {},
                     .pending_bytes = {},
                     .held_bytes = {},
                     .reserved_bytes = {},
                     .backup_bytes = {},
                     .disk_bytes = {}});

TEST_CASE("options have their promised defaults") {
  CHECK_FALSE(MemoryProperties{}.shareable);
  CHECK_FALSE(MemoryProperties{}.rdma);
  CHECK_FALSE(DeviceOptions{}.on_error);
  CHECK(RegionOptions{}.chunk_size == 0);
  CHECK(RegionOptions{}.quota.limit() == unlimited);
  CHECK(RegionOptions{}.properties == MemoryProperties{});
  CHECK(AllocatorOptions{}.quota.limit() == unlimited);
  CHECK(AllocatorOptions{}.margin == 0);
  CHECK(AllocatorOptions{}.max_cached_bytes == unlimited);
  CHECK(GrowableOptions{}.page_size == 0);
  CHECK_FALSE(Tracer{}.begin);
  CHECK_FALSE(Tracer{}.end);
  CHECK(ArenaOptions{}.quota.limit() == unlimited);
  CHECK(ArenaOptions{}.margin == 0);
  CHECK(ArenaOptions{}.max_cached_bytes == unlimited);
  CHECK(ArenaOptions{}.max_host_bytes == unlimited);
  CHECK(ArenaOptions{}.threads == 0);
  CHECK(ArenaOptions{}.huge_pages);
  CHECK_FALSE(ArenaOptions{}.renew_addresses);
  CHECK_FALSE(ArenaOptions{}.on_progress);
  CHECK(TagOptions{}.contents == Contents::keep);
  CHECK_FALSE(TagOptions{}.retain);
  CHECK_FALSE(TagOptions{}.detect_changes);
  CHECK_FALSE(TagOptions{}.pack);
  CHECK_FALSE(TagOptions{}.verify);
  CHECK(TagOptions{}.storage == Storage::host);
  CHECK(TagOptions{}.directory == "/var/tmp");
  CHECK_FALSE(TagOptions{}.before_unmap);
  CHECK_FALSE(TagOptions{}.after_remap);
  CHECK(ModelOptions{}.priority == 0);
  CHECK_FALSE(ModelOptions{}.pinned);
  CHECK(ModelOptions{}.minimum_stay == Seconds{0});
  CHECK(ModelOptions{}.idle_timeout == forever);
  CHECK(AcquireOptions{}.timeout == Seconds{300});
}

TEST_CASE("arguments have their promised defaults") {
  const Device<Host> gpu;
  CHECK(gpu.ordinal() == 0);
  CHECK(Quota{}.limit() == unlimited);
  CHECK(RawAllocation{gpu, 1}.properties() == MemoryProperties{});

  PausableArena arena{gpu};
  const Buffer plain = arena.allocate(1);
  const Buffer ordered = arena.allocate_async(1, nullptr);
  const GrowableBuffer<Host> growable = arena.allocate_growable(1);
  const Buffer other = arena.allocate(1, "other");
  CHECK(arena.stats(default_tag).live_buffers == 3);
  CHECK(arena.stats().live_buffers == 4);
  CHECK(growable.page_size() == gpu.granularity());

  arena.pause();
  CHECK(arena.stats().resident_bytes == 0);
  arena.resume();
  CHECK(arena.stats().paused_bytes == 0);
}

}  // namespace vmm::test::promised
