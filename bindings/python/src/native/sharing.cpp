// Buffers that two processes have.

#include <memory>
#include <utility>

#include "arena.hpp"

namespace vmm::python {
namespace {

struct Import {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  Held<Arena> arena;
  Handle<vmm_import, vmm_import_destroy> handle = {};
};

void export_buffer(const Held<Arena>& arena, const void* data, int socket) {
  run([&] { return vmm_export_buffer(arena->get(), data, socket); });
}

Ref import_buffer(const Held<Arena>& arena, int socket, vmm_access rights) {
  auto imported = std::make_unique<Import>(Import{arena});
  acquire(imported->handle, vmm_import_buffer, arena->get(), socket, rights);
  return Object<Import>::wrap(std::move(imported));
}

template <auto Function>
auto ask_import(const Held<Import>& imported) {
  return Function(imported->handle.get());
}

void unmap_import(const Held<Import>& imported) {
  run([&] { return vmm_import_unmap(imported->handle.get()); });
}

void remap_import(const Held<Import>& imported, int socket) {
  run([&] { return vmm_import_remap(imported->handle.get(), socket); });
}

}  // namespace

void define_sharing(PyObject* module) {
  Object<Import>::define(module, "vmm._native.Import",
                         {bind<&ask_import<vmm_import_data>>("data"),
                          bind<&ask_import<vmm_import_is_mapped>>("is_mapped"),
                          bind<&ask_import<vmm_import_size>>("size"), bind<unmap_import>("unmap"),
                          bind<remap_import>("remap")});
  add_functions(module,
                {bind<export_buffer>("export_buffer"), bind<import_buffer>("import_buffer")});
}

}  // namespace vmm::python
