// Pauses, resumes, swaps and the backups that they leave.

#include "pausing.hpp"
#include "files.hpp"
#include "handles.hpp"

using namespace vmm::c;

namespace {

std::vector<const void*> order_of(const void* const* order) {
  std::vector<const void*> pointers;
  for (; order != nullptr && *order != nullptr; ++order) pointers.push_back(*order);
  return pointers;
}

vmm::ResumeOptions resume_options_of(const vmm_resume_options* options) {
  const vmm_resume_options given = read_struct(options);
  vmm::ResumeOptions converted{ranges_of(given.order, given.order_count, "the order"),
                               confirm_of(given)};
  converted.keep_offloaded = given.keep_offloaded;
  if (given.wait_for_room != nullptr) {
    converted.wait_for_room = [given] { return given.wait_for_room(given.user); };
  }
  return converted;
}

/// `start` takes the C++ arena.
template <class Start>
vmm_status start_transfer(vmm_arena* arena, vmm_transfer** transfer, Start start) {
  return ask(arena, transfer, [&](auto& a) { return new vmm_transfer{start(a), arena->is_host}; });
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

vmm_status vmm_save_ahead(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                          vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    require_kernels(*arena, "save_ahead needs");
    return a.save_ahead_with(tags_of(tags), pause_options_of(options));
  });
}

vmm_status vmm_release(vmm_arena* arena, vmm_tags tags, size_t bytes,
                       const vmm_pause_options* options, vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.release_with(tags_of(tags), bytes, pause_options_of(options));
  });
}

vmm_status vmm_prepare_release(vmm_arena* arena, vmm_tags tags, size_t bytes, vmm_report* report) {
  return run_reporting(arena, report,
                       [&](auto& a) { return a.prepare_release(tags_of(tags), bytes); });
}

vmm_status vmm_load_all(vmm_arena* arena, const vmm_file* file, const vmm_load_range* ranges,
                        size_t count, vmm_report* report) {
  vmm::FileRange from;  // First, so that `release` is called whatever else is wrong.
  if (const vmm_status status = guarded([&] { from = file_range_of(file); })) return status;
  return run_reporting(arena, report, [&](auto& a) {
    require_kernels(*arena, "load needs");
    std::vector<vmm::LoadRange> converted;
    for (const vmm_load_range& range : array_of(ranges, count, "the array of ranges")) {
      converted.push_back(
          {range.data, range.size, {from.path, range.offset, from.read, from.immutable}});
    }
    return a.load_all(converted);
  });
}

vmm_status vmm_resume(vmm_arena* arena, vmm_tags tags, vmm_report* report) {
  return vmm_resume_with(arena, tags, nullptr, report);
}

vmm_status vmm_resume_with(vmm_arena* arena, vmm_tags tags, const vmm_resume_options* options,
                           vmm_report* report) {
  return run_reporting(arena, report, [&](auto& a) {
    return a.resume_with(tags_of(tags), resume_options_of(options));
  });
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
  return start_transfer(arena, transfer, [&](auto& a) { return a.pause_async(tags_of(tags)); });
}

vmm_status vmm_resume_async(vmm_arena* arena, vmm_tags tags, const void* const* order,
                            vmm_transfer** transfer) {
  return start_transfer(arena, transfer,
                        [&](auto& a) { return a.resume_async(tags_of(tags), order_of(order)); });
}

vmm_status vmm_swap_async(vmm_arena* arena, vmm_tags out, vmm_tags in, const void* const* order,
                          vmm_transfer** transfer) {
  return start_transfer(arena, transfer, [&](auto& a) {
    return a.swap_async(tags_of(out), tags_of(in), order_of(order));
  });
}

vmm_status vmm_resume_async_with(vmm_arena* arena, vmm_tags tags, const vmm_resume_options* options,
                                 vmm_transfer** transfer) {
  return start_transfer(arena, transfer, [&](auto& a) {
    return a.resume_async_with(tags_of(tags), resume_options_of(options));
  });
}

vmm_status vmm_swap_async_with(vmm_arena* arena, vmm_tags out, vmm_tags in,
                               const vmm_resume_options* options, vmm_transfer** transfer) {
  return start_transfer(arena, transfer, [&](auto& a) {
    return a.swap_async_with(tags_of(out), tags_of(in), resume_options_of(options));
  });
}

vmm_status vmm_transfer_block(vmm_transfer* transfer, void* stream, const void* data) {
  return run(transfer, [&](auto& t) { t.block(stream_for(*transfer, stream), data); });
}

vmm_status vmm_transfer_block_range(vmm_transfer* transfer, void* stream, const void* data,
                                    size_t size) {
  return run(transfer, [&](auto& t) { t.block(stream_for(*transfer, stream), data, size); });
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

vmm_status vmm_move_backups(vmm_arena* arena, vmm_tags tags, vmm_storage to, size_t* moved) {
  return run(arena, [&](auto& a) {
    const std::size_t bytes =
        a.move_backups(tags_of(tags), enum_of(to, vmm::Storage::spill, "storage"));
    if (moved != nullptr) *moved = bytes;
  });
}

vmm_status vmm_drop_backups(vmm_arena* arena, vmm_tags tags) {
  return run(arena, [&](auto& a) { a.drop_backups(tags_of(tags)); });
}
