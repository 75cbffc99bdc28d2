#include "workspaces.hpp"

#include <array>
#include <cstddef>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>
#include <utility>

#include "interpreter.hpp"

namespace vmm::torch {
namespace {

/// From PyTorch 2.13 on a size follows each `DataPtr`. So entries are freed without stating theirs.
template <class T>
struct UnsizedAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  UnsizedAllocator() = default;
  template <class Other>
  explicit UnsizedAllocator(const UnsizedAllocator<Other>& /*unused*/) noexcept {}

  T* allocate(std::size_t count) { return static_cast<T*>(::operator new(count * sizeof(T))); }
  void deallocate(T* entry, std::size_t /*count*/) noexcept { ::operator delete(entry); }
};

/// The layout of `at::cuda::WorkspaceMapWithMutex`.
struct Table {
  using Key = std::tuple<void*, Stream>;  ///< A thread's cuBLAS handle, and a stream.

  std::map<Key, DataPtr, std::less<>, UnsizedAllocator<std::pair<const Key, DataPtr>>> entries;
  std::shared_mutex mutex;
};

std::array<Table*, 2> tables;

/// Calls `use(entries)` for each table, under its lock.
template <class Use>
void for_each_table(Use use) {
  const WithoutGil released;
  for (Table* table : tables) {
    const std::lock_guard lock{table->mutex};
    use(table->entries);
  }
}

void delete_share(void* share) { delete static_cast<std::shared_ptr<void>*>(share); }

std::shared_ptr<void> share(DataPtr& workspace) {
  if (workspace.owner.get_deleter() != delete_share) {
    auto shared = std::make_unique<std::shared_ptr<void>>(std::move(workspace.owner));
    workspace.owner = {shared.release(), delete_share};
  }
  return *static_cast<std::shared_ptr<void>*>(workspace.owner.get());
}

}  // namespace

void connect_workspaces(const TorchLibrary& torch) {
  const auto table = [&](const char* name) {
    return &reinterpret_cast<Table& (*)()>(torch.symbol({name}))();
  };
  tables = {table("_ZN2at4cuda33cublas_handle_stream_to_workspaceEv"),
            table("_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv")};
}

void drop_workspaces(const WorkspaceTest& test) {
  std::vector<DataPtr> dropped;  // They are freed outside the tables' locks.
  for_each_table([&](auto& entries) {
    for (auto entry = entries.begin(); entry != entries.end();) {
      if (test(std::get<1>(entry->first), entry->second)) {
        dropped.push_back(std::move(entry->second));
        entry = entries.erase(entry);
      } else {
        ++entry;
      }
    }
  });
}

WorkspaceShares share_workspaces(const WorkspaceTest& test) {
  WorkspaceShares shares;
  for_each_table([&](auto& entries) {
    for (auto& [key, workspace] : entries) {
      if (test(std::get<1>(key), workspace)) shares.push_back(share(workspace));
    }
  });
  return shares;
}

std::vector<const void*> workspace_addresses() {
  std::vector<const void*> addresses;
  for_each_table([&](auto& entries) {
    for (const auto& entry : entries) addresses.push_back(entry.second.data);
  });
  return addresses;
}

}  // namespace vmm::torch
