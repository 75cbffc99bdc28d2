// vmm.torch._internals._allocator. Its stub, _allocator.pyi, says what each function does.

#include <array>
#include <memory>
#include <mutex>
#include <string_view>

#include "allocation.hpp"
#include "allocation_log.hpp"
#include "binding.hpp"
#include "interpreter.hpp"
#include "pools.hpp"
#include "routing.hpp"
#include "scope.hpp"
#include "tags.hpp"
#include "workspaces.hpp"
#include "wrappers.hpp"

namespace vmm::torch {
namespace {

Ref install(PyObject* arguments) {
  const char* path = nullptr;
  PyObject* segments = nullptr;
  PyObject* task_scopes = nullptr;
  unsigned long main_thread = 0;
  parse(arguments, "yOOk", &path, &segments, &task_scopes, &main_thread);
  static std::mutex installing;
  const auto lock = python::without_gil([] { return std::unique_lock{installing}; });
  if (library == nullptr) {
    connect_interpreter(segments, task_scopes, main_thread);
    install_wrappers(path);
  }
  return none();
}

Ref new_serial(PyObject* /*arguments*/) {
  const auto lock = lock_state();
  return checked(PyLong_FromUnsignedLongLong(next_serial()));
}

Ref is_open(PyObject* arguments) {
  unsigned long long serial = 0;
  parse(arguments, "K", &serial);
  return to_python(is_scope_open(serial));
}

Ref current_pools(PyObject* /*arguments*/) {
  const auto lock = lock_state();
  return has_tag_pools() ? list_of(current_tag_pools()) : none();
}

Ref retire_pool(PyObject* arguments) {
  PoolId id;
  parse(arguments, "(KK)", &id.first, &id.second);
  const auto lock = lock_state();
  retire_tag_pool(id);
  return none();
}

Ref avoid_blocks_by(PyObject* arguments) {
  unsigned long long test = 0;
  parse(arguments, "K", &test);
  avoid_blocks(reinterpret_cast<BlockTest>(test));
  return none();
}

Ref empty_whole_cache(PyObject* /*arguments*/) {
  empty_cache();
  return none();
}

Ref free_all_placeholders(PyObject* /*arguments*/) { return to_python(free_placeholders()); }

Ref withdraw_workspaces_in(PyObject* arguments) {
  int device = 0;
  const char* wanted = nullptr;
  parse(arguments, "iz", &device, &wanted);
  withdraw_workspaces_on(device, [&](Stream /*stream*/, const DataPtr& workspace) {
    const char* tag = tag_around(device, workspace.data);
    return tag != nullptr && (wanted == nullptr || std::string_view{tag} == wanted);
  });
  return none();
}

Ref share_untagged_workspaces(PyObject* /*arguments*/) {
  auto shares = std::make_unique<WorkspaceShares>(
      share_workspaces([](Stream stream, const DataPtr& workspace) {
        return can_be_captured(stream) && tag_around(workspace.device, workspace.data) == nullptr;
      }));
  Ref capsule = checked(PyCapsule_New(shares.get(), nullptr, [](PyObject* self) {
    delete static_cast<WorkspaceShares*>(PyCapsule_GetPointer(self, nullptr));
  }));
  shares.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now.
  return capsule;
}

Ref list_workspaces(PyObject* /*arguments*/) { return list_of(workspace_addresses()); }

Ref count_allocations(PyObject* /*arguments*/) { return to_python(allocation_count()); }

Ref count_allocations_in_scopes(PyObject* /*arguments*/) {
  return to_python(allocation_count_in_scopes());
}

Ref log_allocations(PyObject* arguments) {
  int is_on = 0;
  parse(arguments, "p", &is_on);
  set_logging(is_on != 0 ? Logging::on : Logging::off);
  return none();
}

Ref number_of_allocation(PyObject* arguments) {
  unsigned long long address = 0;
  parse(arguments, "K", &address);
  return to_python(allocation_number_of(reinterpret_cast<const void*>(address)));
}

Ref keep_in_open_scopes(PyObject* arguments) {
  int device = 0;
  const char* tag = nullptr;
  parse(arguments, "is", &device, &tag);
  const auto lock = lock_state();
  keep_contents_of_open_scopes(device, tag);
  return none();
}

Ref list_pools_that_keep(PyObject* /*arguments*/) {
  const auto lock = lock_state();
  return list_of(tag_pools_with(Marking::keep));
}

Ref retire_pools_of_tag(PyObject* arguments) {
  int device = 0;
  const char* tag = nullptr;
  parse(arguments, "is", &device, &tag);
  const auto lock = lock_state();
  for (const Marking marking : {Marking::none, Marking::keep}) {
    pools_of_tag(device, tag, marking).retire_all();
  }
  return none();
}

std::array methods{method<count_allocations>("allocation_count"),
                   method<count_allocations_in_scopes>("allocation_count_in_scopes"),
                   method<log_allocations>("log_allocations"),
                   method<number_of_allocation>("allocation_number"),
                   method<keep_in_open_scopes>("keep_in_open_scopes"),
                   method<list_pools_that_keep>("pools_that_keep"),
                   method<retire_pools_of_tag>("retire_pools_of_tag"),
                   method<install>("install"),
                   method<new_serial>("new_serial"),
                   method<is_open>("is_open"),
                   method<current_pools>("current_pools"),
                   method<retire_pool>("retire_pool"),
                   method<avoid_blocks_by>("avoid_blocks"),
                   method<empty_whole_cache>("empty_cache"),
                   method<free_all_placeholders>("free_placeholders"),
                   method<withdraw_workspaces_in>("withdraw_workspaces"),
                   method<share_untagged_workspaces>("share_untagged_workspaces"),
                   method<list_workspaces>("workspaces"),
                   PyMethodDef{}};

PyModuleDef definition{PyModuleDef_HEAD_INIT,
                       "vmm.torch._internals._allocator",
                       nullptr,
                       -1,
                       methods.data(),
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr};

Ref make_module() {
  Ref module = checked(PyModule_Create(&definition));
  const auto add = [&](const char* name, const Ref& value) {
    if (PyModule_AddObjectRef(module.get(), name, value.get()) != 0) throw python::PythonError{};
  };
  add("Scope", make_scope_type());
  add("FIRST_TAG_POOL", checked(PyLong_FromUnsignedLongLong(first_tag_pool)));
  return module;
}

}  // namespace
}  // namespace vmm::torch

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__allocator() { return vmm::torch::result_of(vmm::torch::make_module); }
