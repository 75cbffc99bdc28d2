// Residencies and their models.

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "arena.hpp"
#include "callback_scope.hpp"
#include "finishing.hpp"
#include "lease.hpp"
#include "tags.hpp"

namespace vmm::python {
namespace {

/// Each call shares this, so that closing the residency takes effect after the call.
using OpenResidency = Handle<vmm_residency, vmm_residency_destroy>;
using Slot = std::shared_ptr<OpenResidency>;

/// Those that exit has to close.
std::vector<std::weak_ptr<Slot>>& residency_slots() {
  static auto* list = new std::vector<std::weak_ptr<Slot>>;
  return *list;
}

struct Residency {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  [[nodiscard]] std::shared_ptr<OpenResidency> open() const {
    if (!*slot) refuse(VMM_INVALID_STATE, "the residency is closed");
    return *slot;
  }

  // Closing waits for a wake, so neither the collector nor a callback may do it.
  void collected(PyObject* object) const noexcept {
    if (*slot) finish_on_new_thread([&] { return Ref::share(object); });
  }
  static void dropped(std::unique_ptr<Residency> residency) noexcept {
    if (!*residency->slot || (CallbackScope::depth() == 0 && Py_IsInitialized() != 0)) return;
    finish_on_new_thread([&] { return Object<Residency>::wrap(std::move(residency)); });
    [[maybe_unused]] const Residency* kept_for_good = residency.release();
  }

  Held<Arena> arena;
  std::shared_ptr<Slot> slot = std::make_shared<Slot>(std::make_shared<OpenResidency>());
};

Ref create_residency(const Held<Arena>& arena) {
  auto residency = std::make_unique<Residency>(Residency{arena});
  acquire(*residency->open(), vmm_residency_create, arena->get());
  std::erase_if(residency_slots(), [](const auto& one) { return one.expired(); });
  residency_slots().push_back(residency->slot);
  return Object<Residency>::wrap(std::move(residency));
}

void close_residency(const Held<Residency>& residency) {
  if (CallbackScope::depth() != 0) refuse(VMM_INVALID_STATE, "a callback cannot close a residency");
  residency->slot->reset();
}

/// Wakes end while their callbacks can still run.
void close_all() {
  for (const auto& one : std::vector{residency_slots()}) {
    if (const auto slot = one.lock()) slot->reset();
  }
}

vmm_model_options model_options_of(const Ref& given) {
  auto options = sized<vmm_model_options>();
  read_item(given, "priority", options.priority);
  read_item(given, "pinned", options.pinned);
  read_item(given, "minimum_stay", options.minimum_stay);
  const auto idle_timeout = item_of<std::optional<double>>(given, "idle_timeout");
  options.has_idle_timeout = idle_timeout.has_value();
  options.idle_timeout = idle_timeout.value_or(0);
  return options;
}

void add_model(const Held<Residency>& residency, const std::string& model, const Tags& tags,
               const Ref& given) {
  const vmm_model_options options = model_options_of(given);
  const auto open = residency->open();
  run([&] { return vmm_model_add(open->get(), model.c_str(), TagArray{tags}.get(), &options); });
}

void configure_model(const Held<Residency>& residency, const std::string& model, const Ref& given) {
  const vmm_model_options options = model_options_of(given);
  const auto open = residency->open();
  run([&] { return vmm_model_configure(open->get(), model.c_str(), &options); });
}

Ref get_model_options(const Held<Residency>& residency, const std::string& model) {
  const auto open = residency->open();
  auto options = sized<vmm_model_options>();
  run([&] { return vmm_model_get_options(open->get(), model.c_str(), &options); });
  const Ref timeout = options.has_idle_timeout ? to_python(options.idle_timeout) : Ref{};
  return dictionary_of({{"priority", options.priority},
                        {"pinned", options.pinned},
                        {"minimum_stay", options.minimum_stay},
                        {"idle_timeout", timeout}});
}

void remove_model(const Held<Residency>& residency, const std::string& model) {
  const auto open = residency->open();
  run([&] { return vmm_model_remove(open->get(), model.c_str()); });
}

template <auto Function>
void change_models(const Held<Residency>& residency, const Tags& models) {
  const auto open = residency->open();
  run([&] { return Function(open->get(), TagArray{models}.get()); });
}

std::size_t make_room(const Held<Residency>& residency, std::size_t bytes) {
  const auto open = residency->open();
  return ask<std::size_t>(vmm_residency_make_room, open->get(), bytes);
}

Ref list_models(const Held<Residency>& residency) {
  const auto open = residency->open();
  Handle<char*, vmm_names_destroy> names;
  acquire(names, vmm_list_models, open->get());
  return to_python(names_in(names.get()));
}

Ref model_stats(const Held<Residency>& residency, const std::string& model) {
  const auto open = residency->open();
  auto s = sized<struct vmm_model_stats>();
  run([&] { return vmm_model_stats(open->get(), model.c_str(), &s); });
  return dictionary_of({{"is_awake", s.is_awake},
                        {"leases", s.leases},
                        {"waiters", s.waiters},
                        {"hits", s.hits},
                        {"misses", s.misses},
                        {"wakes", s.wakes},
                        {"failed_wakes", s.failed_wakes},
                        {"evictions", s.evictions},
                        {"timeouts", s.timeouts},
                        {"loaded_bytes", s.loaded_bytes},
                        {"saved_bytes", s.saved_bytes},
                        {"wait_seconds", s.wait_seconds}});
}

Ref acquire_model(const Held<Residency>& residency, const std::string& model, bool is_streamed,
                  double timeout, const Ref& order) {
  const std::vector<vmm_range> first = ranges_of(order, "order");
  const vmm_acquire_options options{.struct_size = sizeof options,
                                    .streamed = is_streamed,
                                    .has_timeout = true,
                                    .timeout = timeout,
                                    .order = first.data(),
                                    .order_count = first.size(),
                                    .check_cancelled = Callbacks::check_signals,
                                    .user = &residency->arena->callbacks};
  const auto open = residency->open();
  return take_lease(residency->arena, is_streamed, [&](vmm_lease** lease) {
    return vmm_acquire(open->get(), model.c_str(), &options, lease);
  });
}

}  // namespace

void define_residency(PyObject* module) {
  Object<Residency>::define(
      module, "vmm._native.Residency",
      {bind<add_model>("add"), bind<configure_model>("configure"),
       bind<get_model_options>("options"), bind<remove_model>("remove"),
       bind<list_models>("models"), bind<model_stats>("stats"), bind<acquire_model>("acquire"),
       bind<change_models<vmm_models_prefetch>>("prefetch"),
       bind<change_models<vmm_models_sleep>>("sleep"), bind<make_room>("make_room"),
       bind<close_residency>("finish")});
  define_lease(module);
  add_functions(module, {bind<create_residency>("create_residency")});
  static PyMethodDef handler = bind<close_all>("close_residencies");
  run_at_exit(module, handler);
}

}  // namespace vmm::python
