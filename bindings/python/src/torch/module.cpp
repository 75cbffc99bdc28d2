// vmm.torch._internals._allocator. Its stub, _allocator.pyi, says what each function does.

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "allocation.hpp"
#include "allocation_log.hpp"
#include "common/module.hpp"
#include "interpreter.hpp"
#include "pools.hpp"
#include "routing.hpp"
#include "scope.hpp"
#include "scope_type.hpp"
#include "tags.hpp"
#include "workspaces.hpp"
#include "wrappers.hpp"

namespace vmm::torch {
namespace {

using python::bind;

void install(const std::string& path, PyObject* segments, PyObject* task_scopes,
             unsigned long main_thread) {
  static std::mutex installing;
  const auto lock = python::without_gil([] { return std::unique_lock{installing}; });
  if (library != nullptr) return;
  connect_interpreter(segments, task_scopes, main_thread);
  install_wrappers(path.c_str());
}

std::uint64_t new_serial() {
  const auto lock = lock_state();
  return next_serial();
}

std::optional<std::vector<std::pair<PoolId, bool>>> current_pools() {
  const auto lock = lock_state();
  return has_tag_pools() ? std::optional{current_tag_pools()} : std::nullopt;
}

void retire_pool(PoolId id) {
  const auto lock = lock_state();
  retire_tag_pool(id);
}

void retire_pools_of_tag(int device, const std::string& tag) {
  const auto lock = lock_state();
  for (const Marking marking : {Marking::none, Marking::keep}) {
    pools_of_tag(device, tag, marking).retire_all();
  }
}

std::vector<PoolId> pools_that_keep() {
  const auto lock = lock_state();
  return tag_pools_with(Marking::keep);
}

void keep_in_open_scopes(int device, const std::string& tag) {
  const auto lock = lock_state();
  keep_contents_of_open_scopes(device, tag);
}

void empty_whole_cache() { empty_cache(); }

void withdraw_workspaces_in(int device, const std::optional<std::string>& wanted) {
  withdraw_workspaces_on(device, [&](Stream /*stream*/, const DataPtr& workspace) {
    const char* tag = tag_around(device, workspace.data);
    return tag != nullptr && (!wanted || *wanted == tag);
  });
}

python::Ref share_untagged_workspaces() {
  auto shares = std::make_unique<WorkspaceShares>(
      share_workspaces([](Stream stream, const DataPtr& workspace) {
        return can_be_captured(stream) && tag_around(workspace.device, workspace.data) == nullptr;
      }));
  python::Ref capsule = python::checked(PyCapsule_New(shares.get(), nullptr, [](PyObject* self) {
    delete static_cast<WorkspaceShares*>(PyCapsule_GetPointer(self, nullptr));
  }));
  shares.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now.
  return capsule;
}

void define_allocator(PyObject* module) {
  python::add_functions(
      module, {bind<allocation_count>("allocation_count"),
               bind<allocation_count_in_scopes>("allocation_count_in_scopes"),
               bind<allocation_number_of>("allocation_number"), bind<avoid_blocks>("avoid_blocks"),
               bind<current_pools>("current_pools"), bind<empty_whole_cache>("empty_cache"),
               bind<free_placeholders>("free_placeholders"), bind<install>("install"),
               bind<is_scope_open>("is_open"), bind<keep_in_open_scopes>("keep_in_open_scopes"),
               bind<set_logging>("log_allocations"), bind<new_serial>("new_serial"),
               bind<pools_that_keep>("pools_that_keep"), bind<retire_pool>("retire_pool"),
               bind<retire_pools_of_tag>("retire_pools_of_tag"),
               bind<share_untagged_workspaces>("share_untagged_workspaces"),
               bind<withdraw_workspaces_in>("withdraw_workspaces"),
               bind<workspace_addresses>("workspaces")});
  python::add_value(module, {"Scope", make_scope_type()});
  python::add_value(module, {"FIRST_TAG_POOL", first_tag_pool});
}

}  // namespace
}  // namespace vmm::torch

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__allocator() {
  return vmm::python::create_module("vmm.torch._internals._allocator",
                                    vmm::torch::define_allocator);
}
