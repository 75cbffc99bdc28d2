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

Ref allocate_growable(const Held<Arena>& arena, std::size_t capacity, std::size_t page_size,
                      const std::string& tag) {
  auto buffer = std::make_unique<Growable>(Growable{arena});
  acquire(buffer->handle, vmm_growable_create, arena->get(), capacity, page_size, tag.c_str());
  return Object<Growable>::wrap(std::move(buffer));
}

Ref describe_growable(const Held<Growable>& buffer) {
  auto info = sized<vmm_growable_info>();
  run([&] { return vmm_growable_describe(buffer->handle.get(), &info); });
  return dictionary_of({{"data", info.data},
                        {"size", info.size},
                        {"capacity", info.capacity},
                        {"page_size", info.page_size},
                        {"committed_bytes", info.committed_bytes}});
}

template <auto Function, class... Values>
void change_pages(const Held<Growable>& buffer, Values... values) {
  run([&] { return Function(buffer->handle.get(), values...); });
}

void alias_pages(const Held<Growable>& buffer, std::size_t offset, const Held<Growable>& source,
                 std::size_t source_offset, std::size_t size, vmm_wait wait) {
  change_pages<vmm_growable_alias>(buffer, offset, source->handle.get(), source_offset, size, wait);
}

bool is_committed(const Held<Growable>& buffer, std::size_t offset, std::size_t size) {
  return ask<bool>(vmm_growable_is_committed, buffer->handle.get(), offset, size);
}

}  // namespace

void define_growable(PyObject* module) {
  Object<Growable>::define(
      module, "vmm._native.Growable",
      {bind<describe_growable>("describe"),
       bind<&change_pages<vmm_growable_resize, std::size_t, vmm_wait>>("resize"),
       bind<&change_pages<vmm_growable_commit, std::size_t, std::size_t>>("commit"),
       bind<&change_pages<vmm_growable_commit_offloaded, std::size_t, std::size_t>>(
           "commit_offloaded"),
       bind<&change_pages<vmm_growable_commit_ahead, std::size_t>>("commit_ahead"),
       bind<&change_pages<vmm_growable_decommit, std::size_t, std::size_t, vmm_wait>>("decommit"),
       bind<alias_pages>("alias"), bind<is_committed>("is_committed")});
  add_functions(module, {bind<allocate_growable>("allocate_growable")});
}

}  // namespace vmm::python
