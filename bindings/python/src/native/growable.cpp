// Buffers that grow and shrink in place.

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "arena.hpp"

namespace vmm::python {
namespace {

struct Growable {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  Held<Arena> arena;
  Handle<vmm_growable, vmm_growable_destroy> handle = {};
};

Ref allocate_growable(const Held<Arena>& arena, std::size_t capacity, const std::string& tag) {
  auto buffer = std::make_unique<Growable>(Growable{arena});
  acquire(buffer->handle, vmm_growable_create, arena->get(), capacity, std::size_t{0}, tag.c_str());
  return Object<Growable>::wrap(std::move(buffer));
}

Ref describe_growable(const Held<Growable>& buffer) {
  auto info = sized<vmm_growable_info>();
  run([&] { return vmm_growable_describe(buffer->handle.get(), &info); });
  return dictionary_of({{"data", info.data}, {"size", info.size}, {"capacity", info.capacity}});
}

void resize_growable(const Held<Growable>& buffer, std::size_t size) {
  run([&] { return vmm_growable_resize(buffer->handle.get(), size, VMM_WAIT_DEVICE); });
}

}  // namespace

void define_growable(PyObject* module) {
  Object<Growable>::define(module, "vmm._native.Growable",
                           {bind<describe_growable>("describe"), bind<resize_growable>("resize")});
  add_functions(module, {bind<allocate_growable>("allocate_growable")});
}

}  // namespace vmm::python
