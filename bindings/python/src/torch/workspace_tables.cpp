#include "workspace_tables.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>
#include <utility>

#include "interpreter.hpp"
#include "tags.hpp"

namespace vmm::torch {
namespace {

/// From PyTorch 2.13 on a size follows each `DataPtr`. So entries are freed without stating theirs.
template <class T>
struct UnsizedAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  UnsizedAllocator() = default;
  template <class Other>
  explicit UnsizedAllocator(const UnsizedAllocator<Other>& /*unused*/) noexcept {}

  friend bool operator==(UnsizedAllocator, UnsizedAllocator) = default;

  T* allocate(std::size_t count) { return static_cast<T*>(::operator new(count * sizeof(T))); }
  void deallocate(T* entry, std::size_t /*count*/) noexcept { ::operator delete(entry); }
};

/// The layout of `at::cuda::WorkspaceMapWithMutex`.
struct TorchTable {
  using Key = std::tuple<void*, Stream>;  ///< A thread's cuBLAS handle, and a stream.
  using Entries =
      std::map<Key, DataPtr, std::less<>, UnsizedAllocator<std::pair<const Key, DataPtr>>>;

  Entries entries;
  std::shared_mutex mutex;
};

/// A workspace that is set aside stays in its table, with the address of this record in place of
/// its stream. So PyTorch frees it when it clears the table, as its compiler relies on.
struct SetAside {
  TorchTable::Key key;
  std::vector<PoolId> pools;

  [[nodiscard]] TorchTable::Key hidden_key() { return {std::get<0>(key), this}; }
};

struct Table {
  TorchTable* torch = nullptr;
  std::list<SetAside> set_aside;  ///< Under PyTorch's mutex.

  /// Calls `use(entry)`, which may remove it, for each workspace that PyTorch can find.
  template <class Use>
  void for_each_visible(Use use) {
    for (auto next = torch->entries.begin(); next != torch->entries.end();) {
      const auto entry = next++;
      const auto hides_it = [&](const SetAside& record) {
        return &record == std::get<1>(entry->first);
      };
      if (std::ranges::none_of(set_aside, hides_it)) use(entry);
    }
  }

  /// Calls `use(record, entry)` for each that is set aside. It returns whether that has ended.
  template <class Use>
  void for_each_set_aside(Use use) {
    set_aside.remove_if([&](SetAside& record) {
      const auto entry = torch->entries.find(record.hidden_key());
      return entry == torch->entries.end() || use(record, entry);
    });
  }

  void change_key(TorchTable::Entries::iterator entry, TorchTable::Key key) const {
    auto node = torch->entries.extract(entry);
    node.key() = key;
    torch->entries.insert(std::move(node));
  }
};

/// Never destroyed, because PyTorch's static objects still call its allocator at exit.
std::array<Table, 2>& tables = *new std::array<Table, 2>;

template <class Use>
void for_each_table(Use use) {
  const WithoutGil released;
  for (Table& table : tables) {
    const std::lock_guard lock{table.torch->mutex};
    use(table);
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

void connect_workspace_tables(const TorchLibrary& torch) {
  const auto table = [&](const char* name) {
    return &reinterpret_cast<TorchTable& (*)()>(torch.symbol({name}))();
  };
  tables[0].torch = table("_ZN2at4cuda33cublas_handle_stream_to_workspaceEv");
  tables[1].torch = table("_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv");
}

void withdraw_workspaces(const WorkspaceTest& test, const std::vector<PoolId>& pools) {
  for_each_table([&](Table& table) {
    table.for_each_visible([&](auto entry) {
      Stream stream = std::get<1>(entry->first);
      if (!test(stream, entry->second)) return;
      if (can_be_captured(stream) && !pools.empty()) {
        table.set_aside.push_back({entry->first, pools});
        table.change_key(entry, table.set_aside.back().hidden_key());
      } else {
        table.torch->entries.erase(entry);
      }
    });
  });
}

void restore_workspaces(int device, PoolId pool) {
  for_each_table([&](Table& table) {
    table.for_each_set_aside([&](const SetAside& record, auto entry) {
      const bool can_return = entry->second.device == device && record.pools.back() == pool &&
                              !table.torch->entries.contains(record.key) &&
                              is_writable(device, entry->second.data);
      if (can_return) table.change_key(entry, record.key);
      return can_return;
    });
  });
}

void free_workspaces_of_dead_pools() {
  for_each_table([&](Table& table) {
    table.for_each_set_aside([&](const SetAside& record, auto entry) {
      const bool is_dead = !library->is_any_pool_in_use(entry->second.device, record.pools);
      if (is_dead) table.torch->entries.erase(entry);
      return is_dead;
    });
  });
}

WorkspaceShares share_workspaces(const WorkspaceTest& test) {
  WorkspaceShares shares;
  for_each_table([&](Table& table) {
    table.for_each_visible([&](auto entry) {
      if (test(std::get<1>(entry->first), entry->second)) shares.push_back(share(entry->second));
    });
  });
  return shares;
}

std::vector<const void*> workspace_addresses() {
  std::vector<const void*> addresses;
  for_each_table([&](const Table& table) {
    for (const auto& entry : table.torch->entries) addresses.push_back(entry.second.data);
  });
  return addresses;
}

}  // namespace vmm::torch
