// Moving memory to the host, and back, at the same addresses.

#include <cstddef>
#include <vector>

#include "arena.hpp"
#include "tags.hpp"

namespace vmm::python {
namespace {

Ref offload(const Held<Arena>& arena, const Tags& tags, std::size_t bytes) {
  return run_reporting(vmm_offload, arena->get(), TagArray{tags}.get(), bytes);
}

void prepare_offload(const Held<Arena>& arena, const Tags& tags, std::size_t bytes) {
  run([&] { return vmm_prepare_offload(arena->get(), TagArray{tags}.get(), bytes); });
}

template <auto Function>
Ref move_ranges(const Held<Arena>& arena, const Ref& pairs) {
  const std::vector<vmm_range> ranges = ranges_of(pairs, "ranges");
  return run_reporting(Function, arena->get(), ranges.data(), ranges.size());
}

}  // namespace

void define_offloading(PyObject* module) {
  add_functions(module, {bind<offload>("offload"), bind<prepare_offload>("prepare_offload"),
                         bind<move_ranges<vmm_offload_ranges>>("offload_ranges"),
                         bind<move_ranges<vmm_resume_ranges>>("resume_ranges")});
}

}  // namespace vmm::python
