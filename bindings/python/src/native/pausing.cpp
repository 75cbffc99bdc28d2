// Pauses, resumes and swaps, and the backups that they leave.

#include <vector>

#include "arena.hpp"
#include "host_memory.hpp"
#include "report.hpp"
#include "tags.hpp"
#include "transfer.hpp"

namespace vmm::python {
namespace {

/// Addresses in the buffers to load first.
using Order = std::vector<const void*>;

Order null_terminated(Order order) {
  std::erase(order, nullptr);
  order.push_back(nullptr);
  return order;
}

template <class Function, class... Arguments>
Ref run_reporting(Function function, Arguments... arguments) {
  auto report = sized<vmm_report>();
  run([&] { return function(arguments..., &report); });
  return dictionary_of(report);
}

Ref prepare(const Held<Arena>& arena, const Tags& tags, const Ref& unused) {
  UnusedRanges ranges{arena->callbacks, unused};
  return run_reporting(vmm_prepare_with, arena->get(), TagArray{tags}.get(), ranges.options());
}

Ref pause_tags(const Held<Arena>& arena, const Tags& tags, const Ref& unused) {
  UnusedRanges ranges{arena->callbacks, unused};
  const auto change = arena->copies.begin(CopyGuard::Kind::pause, tags);
  return run_reporting(vmm_pause_with, arena->get(), TagArray{tags}.get(), ranges.options());
}

Ref resume_tags(const Held<Arena>& arena, const Tags& tags) {
  return run_reporting(vmm_resume, arena->get(), TagArray{tags}.get());
}

Ref swap_tags(const Held<Arena>& arena, const Tags& out, const Tags& in, const Ref& unused) {
  UnusedRanges ranges{arena->callbacks, unused};
  const auto change = arena->copies.begin(CopyGuard::Kind::pause, out);
  return run_reporting(vmm_swap_with, arena->get(), TagArray{out}.get(), TagArray{in}.get(),
                       ranges.options());
}

Ref pause_async(const Held<Arena>& arena, const Tags& tags) {
  const TagArray names{tags};
  return start_transfer(arena, tags, [&](vmm_transfer** transfer) {
    return vmm_pause_async(arena->get(), names.get(), transfer);
  });
}

Ref resume_async(const Held<Arena>& arena, const Tags& tags, const Order& order) {
  const TagArray names{tags};
  const Order first = null_terminated(order);
  return start_transfer(arena, std::vector<std::string>{}, [&](vmm_transfer** transfer) {
    return vmm_resume_async(arena->get(), names.get(), first.data(), transfer);
  });
}

Ref swap_async(const Held<Arena>& arena, const Tags& out, const Tags& in, const Order& order) {
  const TagArray out_names{out};
  const TagArray in_names{in};
  const Order first = null_terminated(order);
  return start_transfer(arena, out, [&](vmm_transfer** transfer) {
    return vmm_swap_async(arena->get(), out_names.get(), in_names.get(), first.data(), transfer);
  });
}

void read_backup(const Held<Arena>& arena, const void* data, const Ref& target) {
  const auto to = writable(target);
  run([&] { return vmm_read_backup(arena->get(), to.data, data, to.size); });
}

}  // namespace

void define_pausing(PyObject* module) {
  static PyMethodDef functions[] = {bind<prepare>("prepare"),
                                    bind<pause_tags>("pause"),
                                    bind<resume_tags>("resume"),
                                    bind<swap_tags>("swap"),
                                    bind<pause_async>("pause_async"),
                                    bind<resume_async>("resume_async"),
                                    bind<swap_async>("swap_async"),
                                    bind<read_backup>("read_backup"),
                                    {}};
  add_functions(module, functions);
}

}  // namespace vmm::python
