// Several arenas that change as one.

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "arena.hpp"
#include "tags.hpp"

namespace vmm::python {
namespace {

struct Group {
  void traverse(Visitor& visit) const {
    for (const Held<Arena>& arena : arenas) visit(arena.object());
  }

  /// Returns the report of each arena.
  template <class Function, class... Arguments>
  std::vector<Ref> change(Function function, Arguments... arguments) {
    std::vector<Callbacks*> owners{&callbacks};
    for (const Held<Arena>& arena : arenas) owners.push_back(&arena->callbacks);
    std::vector reports(arenas.size(), sized<vmm_report>());
    const BackgroundFailures failures{std::move(owners)};
    refuse_if_threads_were_stopped();
    failures.check(
        without_gil([&] { return function(handle.get(), arguments..., reports.data()); }));
    std::vector<Ref> results;
    results.reserve(reports.size());
    for (const vmm_report& report : reports) results.push_back(dictionary_of(report));
    return results;
  }

  std::vector<Held<Arena>> arenas;
  Callbacks callbacks;  ///< Keeps the exceptions of the functions that a call is given.
  Handle<vmm_group, vmm_group_destroy> handle;
};

Ref create_group(std::vector<Held<Arena>> arenas) {
  auto group = std::make_unique<Group>();
  group->arenas = std::move(arenas);
  std::vector<vmm_arena*> handles;
  handles.reserve(group->arenas.size());
  for (const Held<Arena>& arena : group->arenas) handles.push_back(arena->get());
  acquire(group->handle, vmm_group_create, handles.data(), handles.size());
  return Object<Group>::wrap(std::move(group));
}

std::vector<Ref> pause_group(const Held<Group>& group, const Tags& tags, const Ref& given) {
  PauseOptions options{group->callbacks, given};
  return group->change(vmm_group_pause, TagArray{tags}.get(), options.get());
}

std::vector<Ref> resume_group(const Held<Group>& group, const Tags& tags) {
  return group->change(vmm_group_resume, TagArray{tags}.get());
}

std::vector<Ref> swap_group(const Held<Group>& group, const Tags& out, const Tags& in,
                            const Ref& given) {
  PauseOptions options{group->callbacks, given};
  return group->change(vmm_group_swap, TagArray{out}.get(), TagArray{in}.get(), options.get());
}

std::vector<Ref> offload_group(const Held<Group>& group, const Tags& tags, std::size_t bytes) {
  return group->change(vmm_group_offload, TagArray{tags}.get(), bytes);
}

}  // namespace

void define_group(PyObject* module) {
  Object<Group>::define(module, "vmm._native.Group",
                        {bind<pause_group>("pause"), bind<resume_group>("resume"),
                         bind<swap_group>("swap"), bind<offload_group>("offload")});
  add_functions(module, {bind<create_group>("create_group")});
}

}  // namespace vmm::python
