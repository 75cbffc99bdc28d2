// Moving memory to the host, and back, at the same addresses.

#include <cstddef>
#include <span>

#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

vmm_status vmm_offload(vmm_arena* arena, vmm_tags tags, size_t bytes, vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) { return a.offload(tags_of(tags), bytes); });
}

vmm_status vmm_prepare_offload(vmm_arena* arena, vmm_tags tags, size_t bytes) {
  return run(arena, [&](auto& a) { a.prepare_offload(tags_of(tags), bytes); });
}

vmm_status vmm_offload_ranges(vmm_arena* arena, const vmm_range* ranges, size_t count,
                              vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.offload_ranges(ranges_of(ranges, count, "the array of ranges"));
  });
}

vmm_status vmm_resume_ranges(vmm_arena* arena, const vmm_range* ranges, size_t count,
                             vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.resume_ranges(ranges_of(ranges, count, "the array of ranges"));
  });
}

vmm_status vmm_view_offloaded(const vmm_arena* arena, const void* data, size_t size,
                              const void** view, size_t* view_size) {
  return ask(arena, view, [&](auto& a) {
    std::size_t& found_size = required(view_size, "view_size");
    const std::span<const std::byte> found = a.view_offloaded(data, size);
    found_size = found.size();
    return found.data();
  });
}
