// Opening an arena, its limits and its counters.

#include "arena.hpp"

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "quota.hpp"
#include "tags.hpp"

namespace vmm::python {
namespace {

template <auto Open>
Ref open_arena(int device, const Ref& given) {
  Ref object = Object<Arena>::wrap(std::make_unique<Arena>());
  Arena& arena = Object<Arena>::of(object.get());
  vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
  Ref quota;
  if (given) {
    read_item(given, "backend", options.backend);
    read_item(given, "margin", options.margin);
    read_item(given, "max_cached_bytes", options.max_cached_bytes);
    read_item(given, "max_host_bytes", options.max_host_bytes);
    read_item(given, "threads", options.threads);
    read_item(given, "huge_pages", options.huge_pages);
    read_item(given, "renew_addresses", options.renew_addresses);
    quota = item_of<Ref>(given, "quota");
    options.quota = Quota::in(quota);
    arena.callbacks.attach(options, item_of<Ref>(given, "on_progress"),
                           item_of<Ref>(given, "trace_begin"), item_of<Ref>(given, "trace_end"));
  }
  acquire(arena.handle, Open, device, given ? &options : nullptr);
  return object;
}

/// Each device has one object, which lasts for good as the arena does, and has all its callbacks.
Ref process_arena(int device, const Ref& options) {
  static auto* objects = new std::map<int, Ref>;
  static std::recursive_mutex opening;  // A collection in here can run any code.
  const auto lock = without_gil([] { return std::unique_lock{opening}; });
  // Raises an earlier interrupt now, and not with the arena open but not yet listed.
  check(VMM_OK);
  Ref object = open_arena<vmm_process_arena>(device, options);
  return objects->try_emplace(device, std::move(object)).first->second;
}

template <auto Function>
void set_bytes(const Held<Arena>& arena, std::size_t bytes) {
  run([&] { return Function(arena->get(), bytes); });
}

std::size_t trim(const Held<Arena>& arena, std::size_t keep) {
  return ask<std::size_t>(vmm_trim, arena->get(), keep);
}

template <auto Function>
std::size_t get_bytes(const Held<Arena>& arena) {
  return ask<std::size_t>(Function, arena->get());
}

Ref stats(const Held<Arena>& arena, const Tags& tags) {
  const TagArray names{tags};
  auto s = sized<struct vmm_stats>();
  run([&] { return vmm_stats(arena->get(), names.get(), &s); });
  return dictionary_of({{"live_buffers", s.live_buffers},
                        {"live_bytes", s.live_bytes},
                        {"resident_bytes", s.resident_bytes},
                        {"paused_bytes", s.paused_bytes},
                        {"cached_bytes", s.cached_bytes},
                        {"pending_bytes", s.pending_bytes},
                        {"held_bytes", s.held_bytes},
                        {"reserved_bytes", s.reserved_bytes},
                        {"backup_bytes", s.backup_bytes},
                        {"disk_bytes", s.disk_bytes},
                        {"offloaded_bytes", s.offloaded_bytes}});
}

Ref to_json(const Held<Arena>& arena) {
  Handle<char, vmm_text_destroy> text;
  acquire(text, vmm_to_json, arena->get());
  return to_python<const char*>(text.get());
}

}  // namespace

void define_arena(PyObject* module) {
  Object<Arena>::define(module, "vmm._native.Arena", {});
  add_functions(
      module,
      {bind<open_arena<vmm_arena_create>>("create_arena"), bind<process_arena>("process_arena"),
       bind<set_bytes<vmm_set_margin>>("set_margin"),
       bind<set_bytes<vmm_set_max_cached_bytes>>("set_max_cached_bytes"),
       bind<set_bytes<vmm_set_max_host_bytes>>("set_max_host_bytes"), bind<trim>("trim"),
       bind<get_bytes<vmm_get_margin>>("margin"), bind<get_bytes<vmm_host_bytes>>("host_bytes"),
       bind<stats>("stats"), bind<to_json>("to_json")});
}

}  // namespace vmm::python
