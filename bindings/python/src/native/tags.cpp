// The options and the state of tags.

#include "tags.hpp"

#include <cstddef>
#include <cstdint>
#include <string>

#include "arena.hpp"

namespace vmm::python {
namespace {

void configure(const Held<Arena>& arena, const std::string& tag, const Ref& given,
               std::optional<unsigned> members) {
  auto options = sized<vmm_tag_options>();
  read_item(given, "contents", options.contents);
  read_item(given, "storage", options.storage);
  read_item(given, "retain", options.retain);
  read_item(given, "detect_changes", options.detect_changes);
  read_item(given, "pack", options.pack);
  read_item(given, "verify", options.verify);
  read_item(given, "overflow", options.overflow);
  const auto directory = item_of<std::optional<std::string>>(given, "directory");
  if (directory) options.directory = directory->c_str();
  arena->callbacks.configure(arena->get(), tag, options, members,
                             item_of<Ref>(given, "before_unmap"),
                             item_of<Ref>(given, "after_remap"));
}

Ref get_options(const Held<Arena>& arena, const std::string& tag) {
  auto options = sized<vmm_tag_options>();
  run([&] { return vmm_get_options(arena->get(), tag.c_str(), &options); });
  return dictionary_of({{"contents", options.contents},
                        {"retain", options.retain},
                        {"detect_changes", options.detect_changes},
                        {"pack", options.pack},
                        {"verify", options.verify},
                        {"storage", options.storage},
                        {"overflow", options.overflow},
                        {"directory", checked(PyUnicode_DecodeFSDefault(options.directory))}});
}

void set_hooks(const Held<Arena>& arena, const Ref& before_unmap, const Ref& after_change,
               const Ref& find_unused) {
  arena->callbacks.set_hooks(arena->get(), before_unmap, after_change, find_unused);
}

Ref list_tags(const Held<Arena>& arena) {
  Handle<char*, vmm_names_destroy> names;
  acquire(names, vmm_list_tags, arena->get());
  return to_python(names_in(names.get()));
}

void remove_tag(const Held<Arena>& arena, const std::string& tag) {
  arena->callbacks.remove_tag(arena->get(), tag);
}

void mark(const Held<Arena>& arena, const void* data, std::size_t size, enum vmm_mark marking) {
  run([&] { return vmm_mark(arena->get(), data, size, marking); });
}

void set_properties(const Held<Arena>& arena, const std::string& tag, bool shareable, bool rdma) {
  const unsigned properties =
      (shareable ? unsigned{VMM_PROPERTY_SHAREABLE} : 0) | (rdma ? unsigned{VMM_PROPERTY_RDMA} : 0);
  run([&] { return vmm_set_properties(arena->get(), tag.c_str(), properties); });
}

template <auto Function, class... Values>
void change_tag(const Held<Arena>& arena, const std::string& tag, Values... values) {
  run([&] { return Function(arena->get(), tag.c_str(), values...); });
}

template <auto Function>
void change_tags(const Held<Arena>& arena, const Tags& tags) {
  const TagArray names{tags};
  run([&] { return Function(arena->get(), names.get()); });
}

template <auto Function, class T>
T ask_tag(const Held<Arena>& arena, const std::string& tag) {
  return ask<T>(Function, arena->get(), tag.c_str());
}

}  // namespace

void define_tags(PyObject* module) {
  add_functions(
      module,
      {bind<configure>("configure"), bind<get_options>("get_options"), bind<set_hooks>("set_hooks"),
       bind<list_tags>("list_tags"), bind<remove_tag>("remove_tag"),
       bind<ask_tag<vmm_tag_contents, vmm_contents>>("tag_contents"), bind<mark>("mark"),
       bind<&change_tag<vmm_freeze>>("freeze"), bind<set_properties>("set_properties"),
       bind<&change_tag<vmm_unfreeze>>("unfreeze"),
       bind<&change_tag<vmm_set_limit, std::size_t>>("set_limit"),
       bind<&change_tag<vmm_set_access, int, vmm_access>>("set_access"),
       bind<change_tags<vmm_release_held>>("release_held"),
       bind<change_tags<vmm_drop_backups>>("drop_backups"),
       bind<ask_tag<vmm_is_paused, bool>>("is_paused"),
       bind<ask_tag<vmm_is_frozen, bool>>("is_frozen"),
       bind<ask_tag<vmm_generation, std::uint64_t>>("generation")});
}

}  // namespace vmm::python
