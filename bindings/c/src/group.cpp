// Several arenas that change as one.

#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

namespace {

template <class B>
vmm_group* make_group(std::span<vmm_arena* const> handles) {
  std::vector<vmm::PausableArena<B>*> arenas;
  for (vmm_arena* handle : handles) {
    arenas.push_back(std::get_if<vmm::PausableArena<B>>(&required(handle, "an arena").object));
    if (arenas.back() == nullptr) {
      throw Refusal{VMM_INVALID_ARGUMENT, "the arenas of a group must have one backend"};
    }
  }
  return new vmm_group{vmm::ArenaGroup<B>{arenas}};
}

/// The first report's `struct_size` says how far apart they are.
template <class Use>
vmm_status run_group(vmm_group* group, vmm_report* reports, Use use) {
  return run(group, [&](auto& g) {
    const std::size_t size = reports != nullptr && g.size() != 0 ? size_of(reports) : 0;
    auto* next = reinterpret_cast<char*>(reports);
    for (const vmm::Report& report : use(g)) {
      if (next == nullptr) break;
      write_struct(reinterpret_cast<vmm_report*>(next), size, report_of(report));
      next += size;
    }
  });
}

}  // namespace

vmm_status vmm_group_create(vmm_arena* const* arenas, size_t count, vmm_group** group) {
  return produce(group, [&] {
    const std::span<vmm_arena* const> handles = array_of(arenas, count, "the array of arenas");
    if (handles.empty()) return make_group<vmm::Host>(handles);
    return with(handles.front(),
                [&]<class B>(vmm::PausableArena<B>&) { return make_group<B>(handles); });
  });
}

void vmm_group_destroy(vmm_group* group) { delete group; }

vmm_status vmm_group_pause(vmm_group* group, vmm_tags tags, const vmm_pause_options* options,
                           vmm_report* reports) {
  return run_group(group, reports,
                   [&](auto& g) { return g.pause_with(tags_of(tags), pause_options_of(options)); });
}

vmm_status vmm_group_resume(vmm_group* group, vmm_tags tags, vmm_report* reports) {
  return run_group(group, reports, [&](auto& g) { return g.resume(tags_of(tags)); });
}

vmm_status vmm_group_swap(vmm_group* group, vmm_tags out, vmm_tags in,
                          const vmm_pause_options* options, vmm_report* reports) {
  return run_group(group, reports, [&](auto& g) {
    return g.swap_with(tags_of(out), tags_of(in), pause_options_of(options));
  });
}
