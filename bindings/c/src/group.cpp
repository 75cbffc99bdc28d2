// Several arenas that change as one.

#include <algorithm>

#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

namespace {

/// Only the first report needs its `struct_size`.
template <class Use>
vmm_status run_group(vmm_group* group, vmm_report* reports, Use use) {
  return run(group, [&](auto& g) {
    if (reports != nullptr && g.size() != 0) check_size(*reports);
    const std::vector<vmm::Report> results = use(g);
    if (reports != nullptr) std::ranges::transform(results, reports, report_of);
  });
}

}  // namespace

vmm_status vmm_group_create(vmm_arena* const* arenas, size_t count, vmm_group** group) {
  return produce(group, [&] {
    std::vector<vmm::PausableArena<vmm::AnyBackend>*> members;
    for (vmm_arena* arena : array_of(arenas, count, "the array of arenas")) {
      members.push_back(&required(arena, "an arena").object);
      if (arena->is_host != arenas[0]->is_host) {
        throw Refusal{VMM_INVALID_ARGUMENT, "the arenas of a group must have one backend"};
      }
    }
    return new vmm_group{vmm::ArenaGroup{members}};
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

vmm_status vmm_group_offload(vmm_group* group, vmm_tags tags, size_t bytes, vmm_report* reports) {
  return run_group(group, reports, [&](auto& g) { return g.offload(tags_of(tags), bytes); });
}
