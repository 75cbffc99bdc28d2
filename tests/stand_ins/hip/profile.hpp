#pragma once

namespace vmm::stand_in {

/// How one ROCm version differs from the others. Where nobody knows what 7.0 and 7.1 do, they take
/// after 7.2.
struct Profile {
  int version = 0;  ///< Major * 100 + minor.

  /// Memory is created on the current device, whatever the properties say.
  bool creates_on_current_device = version >= 700;
  /// The recommended granularity is 2 MiB, and not the 4 KiB minimum.
  bool recommends_large_pages = version >= 711;
  /// Physical memory can be created in host memory.
  bool has_host_location = version >= 702;
  bool holds_descriptor_per_handle = version >= 714;
  /// Import takes the descriptor's value, and not a pointer to it.
  bool imports_by_value = version >= 701;
  /// Otherwise a failed map reports success.
  bool reports_failed_map = version >= 714;
  /// Otherwise a bad range crashes an unmap, is widened by a change of access, or is reported as
  /// out-of-memory by a reservation.
  bool checks_ranges = version >= 700;
  /// Access is checked against the sizes of the reservation's first mappings.
  bool miscounts_access = version >= 700 && version < 714;
  /// Memory that was mapped keeps a CPU mapping, and is not returned until that is replaced or its
  /// addresses are freed.
  bool hoards_reserved = version == 702;
  /// Map and unmap wait for the blocking streams. Otherwise only unmap waits, but for all streams.
  bool maps_on_null_stream = version < 714;
  bool survives_unknown_reservation = version >= 714;
  /// Otherwise each call overwrites the last error.
  bool keeps_last_error = version >= 700;
  /// Otherwise a fault on the device aborts the process.
  bool survives_faults = version >= 700;
  /// Otherwise the handle of a destroyed stream crashes.
  bool checks_streams = version < 700;
  /// Asking about an event reads the stream that recorded it.
  bool events_read_their_stream = version < 700;
  /// Otherwise every failure to register memory is invalid-value, and a double one goes unnoticed.
  bool explains_registration = version >= 700;
};

/// The one that the environment chose.
const Profile& profile();

}  // namespace vmm::stand_in
