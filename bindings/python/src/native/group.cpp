// Several arenas that change as one.

#include <memory>
#include <optional>
#include <string>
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

  /// `call` takes the array of reports. `out` are the tags that it pauses.
  template <class Call>
  Ref change(const Tags& out, Call call) const {
    std::vector<Callbacks*> callbacks;
    std::vector<std::shared_ptr<CopyGuard::Change>> changes;
    for (const Held<Arena>& arena : arenas) {
      callbacks.push_back(&arena->callbacks);
      changes.push_back(arena->copies.begin(CopyGuard::Kind::pause, out));
    }
    std::vector reports(arenas.size(), sized<vmm_report>());
    const BackgroundFailures failures{std::move(callbacks)};
    refuse_if_threads_were_stopped();
    failures.check(without_gil([&] { return call(reports.data()); }));
    Ref list = checked(PyList_New(0));
    for (const vmm_report& report : reports) {
      if (PyList_Append(list.get(), dictionary_of(report).get()) != 0) throw PythonError{};
    }
    return list;
  }

  std::vector<Held<Arena>> arenas;
  Handle<vmm_group, vmm_group_destroy> handle;
};

Ref create_group(const Ref& arenas) {
  auto group = std::make_unique<Group>();
  std::vector<vmm_arena*> handles;
  for_each_item(arenas ? arenas.get() : Py_None, [&](PyObject* arena) {
    handles.push_back(group->arenas.emplace_back(arena)->get());
  });
  acquire(group->handle, vmm_group_create, handles.data(), handles.size());
  return Object<Group>::wrap(std::move(group));
}

vmm_pause_options options_with(std::optional<vmm_contents> contents) {
  auto options = sized<vmm_pause_options>();
  options.overrides_contents = contents.has_value();
  options.contents = contents.value_or(VMM_CONTENTS_KEEP);
  return options;
}

Ref pause_group(const Held<Group>& group, const Tags& tags, std::optional<vmm_contents> contents) {
  const vmm_pause_options options = options_with(contents);
  const TagArray names{tags};
  return group->change(tags, [&](vmm_report* reports) {
    return vmm_group_pause(group->handle.get(), names.get(), &options, reports);
  });
}

Ref resume_group(const Held<Group>& group, const Tags& tags) {
  const TagArray names{tags};
  return group->change(std::vector<std::string>{}, [&](vmm_report* reports) {
    return vmm_group_resume(group->handle.get(), names.get(), reports);
  });
}

Ref swap_group(const Held<Group>& group, const Tags& out, const Tags& in,
               std::optional<vmm_contents> contents) {
  const vmm_pause_options options = options_with(contents);
  const TagArray out_names{out};
  const TagArray in_names{in};
  return group->change(out, [&](vmm_report* reports) {
    return vmm_group_swap(group->handle.get(), out_names.get(), in_names.get(), &options, reports);
  });
}

}  // namespace

void define_group(PyObject* module) {
  Object<Group>::define(
      module, "vmm._native.Group",
      {bind<pause_group>("pause"), bind<resume_group>("resume"), bind<swap_group>("swap")});
  add_functions(module, {bind<create_group>("create_group")});
}

}  // namespace vmm::python
