// Pauses, resumes, swaps and the backups that they leave.

#include <span>

#include "handles.hpp"

using namespace vmm::c;

namespace {

template <class Handle, class Use>
vmm_status run_reporting(Handle* handle, vmm_report* report, Use use) {
  if (report == nullptr) return run(handle, use);
  return produce_struct(report, [&] {
    const vmm::Report r = with(handle, use);
    return vmm_report{0,
                      r.released_bytes,
                      r.restored_bytes,
                      r.kept_bytes,
                      r.saved_bytes,
                      r.loaded_bytes,
                      r.hoarded_bytes,
                      r.wait_seconds,
                      r.scan_seconds,
                      r.pin_seconds,
                      r.copy_seconds,
                      r.map_seconds,
                      r.total_seconds};
  });
}

std::vector<const void*> order_of(const void* const* order) {
  std::vector<const void*> pointers;
  for (; order != nullptr && *order != nullptr; ++order) pointers.push_back(*order);
  return pointers;
}

vmm::PauseOptions pause_options_of(const vmm_pause_options* options) {
  const vmm_pause_options given = read_struct(options, {});
  if (given.find_unused == nullptr) return {};
  return {.find_unused = [given] {
    const vmm_range* ranges = nullptr;
    std::size_t count = 0;
    check_callback(given.find_unused(&ranges, &count, given.user), "find_unused");
    if (count != 0) required(ranges, "find_unused's array");
    std::vector<vmm::ByteRange> unused;
    for (const vmm_range& range : std::span{ranges, count})
      unused.push_back({range.data, range.size});
    return unused;
  }};
}

}  // namespace

vmm_status vmm_prepare(vmm_arena* arena, vmm_tags tags, vmm_report* report) {
  return vmm_prepare_with(arena, tags, nullptr, report);
}

vmm_status vmm_prepare_with(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                            vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.prepare_with(tags_of(tags), pause_options_of(options));
  });
}

vmm_status vmm_pause(vmm_arena* arena, vmm_tags tags, vmm_report* report) {
  return vmm_pause_with(arena, tags, nullptr, report);
}

vmm_status vmm_pause_with(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                          vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.pause_with(tags_of(tags), pause_options_of(options));
  });
}

vmm_status vmm_resume(vmm_arena* arena, vmm_tags tags, vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) { return a.resume(tags_of(tags)); });
}

vmm_status vmm_swap(vmm_arena* arena, vmm_tags out, vmm_tags in, vmm_report* report) {
  return vmm_swap_with(arena, out, in, nullptr, report);
}

vmm_status vmm_swap_with(vmm_arena* arena, vmm_tags out, vmm_tags in,
                         const vmm_pause_options* options, vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.swap_with(tags_of(out), tags_of(in), pause_options_of(options));
  });
}

vmm_status vmm_pause_async(vmm_arena* arena, vmm_tags tags, vmm_transfer** transfer) {
  return ask(arena, transfer,
             [&](auto& a) { return new vmm_transfer{a.pause_async(tags_of(tags))}; });
}

vmm_status vmm_resume_async(vmm_arena* arena, vmm_tags tags, const void* const* order,
                            vmm_transfer** transfer) {
  return ask(arena, transfer, [&](auto& a) {
    return new vmm_transfer{a.resume_async(tags_of(tags), order_of(order))};
  });
}

vmm_status vmm_swap_async(vmm_arena* arena, vmm_tags out, vmm_tags in, const void* const* order,
                          vmm_transfer** transfer) {
  return ask(arena, transfer, [&](auto& a) {
    return new vmm_transfer{a.swap_async(tags_of(out), tags_of(in), order_of(order))};
  });
}

vmm_status vmm_transfer_block(vmm_transfer* transfer, void* stream, const void* data) {
  return run(transfer, [&](auto& t) { t.block(stream_for(t, stream), data); });
}

vmm_status vmm_transfer_is_done(const vmm_transfer* transfer, bool* done) {
  return ask(transfer, done, [](auto& t) { return t.is_done(); });
}

vmm_status vmm_transfer_wait(vmm_transfer* transfer, vmm_report* report) {
  return run_reporting(transfer, report, [](auto& t) { return t.wait(); });
}

void vmm_transfer_destroy(vmm_transfer* transfer) { delete transfer; }

vmm_status vmm_read_backup(const vmm_arena* arena, void* to, const void* data, size_t size) {
  return run(arena, [&](auto& a) { a.read_backup(to, data, size); });
}

vmm_status vmm_view_backup(const vmm_arena* arena, const void* data, size_t size,
                           const void** view) {
  return ask(arena, view, [&](auto& a) { return a.view_backup(data, size).data(); });
}

vmm_status vmm_view_retained_backup(const vmm_arena* arena, const void* data, size_t size,
                                    const void** view) {
  return ask(arena, view, [&](auto& a) { return a.view_retained_backup(data, size).data(); });
}

vmm_status vmm_drop_backups(vmm_arena* arena, vmm_tags tags) {
  return run(arena, [&](auto& a) { a.drop_backups(tags_of(tags)); });
}
