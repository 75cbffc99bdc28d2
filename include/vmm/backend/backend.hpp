#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// What a device may do with mapped memory. Each value includes the ones before it.
enum class Access { none, read, read_write };

/// Where physical memory lies. The device reaches host memory too, but at the link's speed.
enum class Location { device, host };

struct Capabilities {
  bool shareable = false;  ///< Memory can be exported as file descriptors.
  bool rdma = false;       ///< A network card can reach the memory directly.
  int numa_node = -1;      ///< The host memory nearest to the device; -1 if unknown.
  /// This version of the driver is known to keep released memory while its addresses are reserved.
  /// The backend works round that, and a pause renews the addresses if that has not helped.
  bool hoards_reserved = false;
  bool offloading = false;  ///< Physical memory can be created at `Location::host`.
};

/// What physical memory is made able to do. It cannot be changed afterwards.
struct MemoryProperties {
  bool shareable = false;
  bool rdma = false;
  /// A tag's shareable buffers are not filled with zeros, so an importer may see earlier contents.
  bool uncleared = false;
  /// Only a `RawAllocation` takes `Location::host`. A tag gets there by being offloaded.
  Location location = Location::device;

  friend bool operator==(const MemoryProperties&, const MemoryProperties&) = default;
};

struct MemoryInfo {
  std::size_t free = 0;
  std::size_t total = 0;
};

/// A driver, as static functions. Only a backend names a vendor.
///
/// Every function is thread-safe, throws `vmm::Error` and then has had no effect, and leaves the
/// thread's current device, last error and any capture as it found them. The layers above check
/// all ranges first: a backend sees whole handles and whole mappings, one at a time.
///
/// One that can give back its contexts also has a type `DeepSleep`, with the functions of
/// `vmm::DeepSleep`. One that can let the CPU read a mapping of host memory also has
/// `allow_host_reads(context, address, size)`.
template <class B>
concept Backend = requires(const typename B::Context& context, typename B::Handle handle,
                           typename B::Stream stream, typename B::Event event, std::byte* address,
                           std::size_t size, int number) {
  { B::name } -> std::convertible_to<const char*>;
  // All mappings in one reservation must have the same size.
  { B::needs_equal_chunks } -> std::convertible_to<bool>;
  // `identify` never gives one id to two streams, and an event outlives the stream it was on.
  { B::tracks_streams } -> std::convertible_to<bool>;
  // Some versions keep released memory for as long as its addresses stay reserved.
  { B::may_hoard_reserved } -> std::convertible_to<bool>;

  { B::device_count() } -> std::same_as<int>;
  { B::open(number) } -> std::same_as<typename B::Context>;
  typename B::Scope;  // Made from a context; keeps it current, for launching kernels.
  { B::granularity(context) } -> std::same_as<std::size_t>;
  { B::capabilities(context) } -> std::same_as<Capabilities>;
  { B::memory_info(context) } -> std::same_as<MemoryInfo>;
  { B::can_access(context, context) } -> std::same_as<bool>;
  B::synchronize_device(context);

  { B::create(context, size, MemoryProperties{}) } -> std::same_as<typename B::Handle>;
  B::release(context, handle);
  { B::export_handle(context, handle) } -> std::same_as<int>;
  { B::import_handle(context, number, size) } -> std::same_as<typename B::Handle>;

  { B::reserve(context, size, address) } -> std::same_as<std::byte*>;  // The address is a hint.
  B::unreserve(context, address, size);
  B::map(context, address, size, handle);
  B::set_access(context, address, size, context, Access::read);
  B::unmap(context, address, size);

  { B::register_host(context, address, size) } -> std::same_as<std::byte*>;  // The device's view.
  B::unregister_host(context, address);

  { B::create_stream(context) } -> std::same_as<typename B::Stream>;
  B::destroy_stream(context, stream);
  B::synchronize_stream(context, stream);
  // Empty while work given to the stream would join or break a capture.
  { B::identify(context, stream) } -> std::same_as<std::optional<std::uint64_t>>;
  B::copy(context, address, address, size, stream);
  B::fill(context, address, std::byte{}, size, stream);

  { B::create_event(context) } -> std::same_as<typename B::Event>;
  B::destroy_event(context, event);
  B::record(context, event, stream);
  { B::is_complete(context, event) } -> std::same_as<bool>;
  B::synchronize_event(context, event);
  B::wait(context, stream, event);
};

}  // namespace vmm
