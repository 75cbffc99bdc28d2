#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/channel.hpp"
#include "shim/cuda_device.hpp"
#include "shim/model/buffer.hpp"
#include "shim/model/captures.hpp"
#include "shim/model/peer_rights.hpp"

namespace vmm::run {

/// What a `CUipcMemHandle` holds for memory of an arena, which the driver's IPC does not cover.
struct IpcHandle {
  static constexpr std::uint64_t own_mark = 0x6e75'725f'6d6d'7632;

  std::uint64_t mark = own_mark;
  Token owner;
  Range range;
  std::uint64_t id = 0;    ///< Since the owner can use the address again.
  std::size_t offset = 0;  ///< In its block.
};
static_assert(sizeof(IpcHandle) == sizeof(CUipcMemHandle));

/// The plain memory of other processes that is mapped here. Each import ends with its context. It
/// is thread-safe.
class Imports {
 public:
  Imports(const Contexts& contexts, const Captures& captures) noexcept
      : contexts_(contexts), captures_(captures) {}

  /// As with the driver, opening a handle again gives the same address, and needs its own close.
  CUdeviceptr open(const IpcHandle& handle, Device& device, CUcontext context) {
    const std::lock_guard one_at_a_time{opening_};
    std::unique_lock lock{mutex_};
    for (auto& [address, known] : imports_) {
      const bool is_same = known.handle.owner == handle.owner && known.handle.id == handle.id;
      if (!is_same || known.context != context || known.uses == 0) continue;
      ++known.uses;
      return known.visible.start;
    }
    lock.unlock();
    Mapping mapping = fetch(handle, device);
    const Range block{address_of(LIBVMM(vmm_import_data)(mapping.get())),
                      LIBVMM(vmm_import_size)(mapping.get())};
    const Range range{block.start + handle.offset, handle.range.size};
    if (!block.has(range)) throw Failure{CUDA_ERROR_INVALID_HANDLE, "the handle is damaged"};
    lock.lock();
    Import opened{block, range, handle, &device, context, std::move(mapping)};
    update_peer_access(imports_.emplace(block.start, std::move(opened)).first->second);
    return range.start;
  }

  /// False if it is no such memory. The last close waits for the work that may use it.
  bool close(CUdeviceptr address) {
    if (!owns({address, 1})) return false;
    captures_.check_unsafe_call();
    std::unique_lock lock{mutex_};
    if (opened_at(address).uses == 1) {
      CUcontext context = opened_at(address).context;
      lock.unlock();
      for (const auto& [user, ordinal] : contexts_.users_of(context)) captures_.wait_for(user);
      captures_.wait_for(context);
      lock.lock();
    }
    const bool was_last = --opened_at(address).uses == 0;
    lock.unlock();
    if (was_last) unmap_closed();
    return true;
  }

  /// Unmapping waits for the whole device. So during a capture it is left for a later call.
  void unmap_closed() {
    const std::optional<Captures::Exclusion> no_captures = captures_.try_exclude();
    if (!no_captures) return;
    std::vector<ImportMap::node_type> closed;  // They are unmapped after the unlocking.
    const std::lock_guard lock{mutex_};
    for (auto next = imports_.begin(); next != imports_.end();) {
      if (const auto entry = next++; entry->second.uses == 0)
        closed.push_back(imports_.extract(entry));
    }
  }

  /// After a change of peer access.
  void update_peer_access() {
    const std::lock_guard lock{mutex_};
    for (auto& [address, known] : imports_) update_peer_access(known);
  }

  void forget(CUcontext context) {
    const std::lock_guard lock{mutex_};
    std::erase_if(imports_, [&](const auto& entry) { return entry.second.context == context; });
  }

  [[nodiscard]] bool owns(Range range) const {
    const std::lock_guard lock{mutex_};
    return find_overlap(imports_, range) != nullptr;
  }

  [[nodiscard]] std::optional<Buffer> find(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    const Import* found = find_around(imports_, address);
    if (found == nullptr || found->uses == 0 || !found->visible.has(address)) return std::nullopt;
    return Buffer{.kind = Buffer::Kind::imported,
                  .range = found->visible,
                  .id = found->id,
                  .device = found->device->ordinal(),
                  .block = found->range,
                  .block_id = found->id,
                  .context = found->context,
                  .synchronizes_copies = found->synchronizes_copies};
  }

  void set_synchronizes_copies(const Buffer& buffer) {
    const std::lock_guard lock{mutex_};
    if (Import* found = find_around(imports_, buffer.range.start))
      found->synchronizes_copies = buffer.synchronizes_copies;
  }

 private:
  struct Unmap {
    void operator()(vmm_import* imported) const { LIBVMM(vmm_import_destroy)(imported); }
  };
  using Mapping = std::unique_ptr<vmm_import, Unmap>;

  struct Import {
    Range range;  ///< The owner's whole block.
    Range visible;
    IpcHandle handle;
    const Device* device;
    CUcontext context;
    Mapping mapping;
    std::uint64_t id = new_id();
    int uses = 1;  ///< Zero once it is closed.
    bool synchronizes_copies = false;
    PeerRights peer_rights = {};
  };
  using ImportMap = std::map<CUdeviceptr, Import>;

  Import& opened_at(CUdeviceptr address) {
    Import* found = find_around(imports_, address);
    if (found == nullptr || found->visible.start != address || found->uses == 0)
      throw Failure{CUDA_ERROR_INVALID_VALUE, "no import starts there"};
    return *found;
  }

  void update_peer_access(Import& known) const try {
    known.peer_rights.update(known.range, *known.device, known.context, contexts_);
  } catch (const Failure& failure) {
    // The memory may be on a third device, which the peer cannot reach.
    warn(std::string{"a peer cannot use the memory of an IPC handle: "} + failure.what());
  }

  static Mapping fetch(const IpcHandle& handle, Device& device) {
    const Time deadline = now() + settings().reply_timeout;
    const std::optional<Channel> owner = Channel::connect(std::string{handle.owner.view()});
    if (owner) {
      owner->send(Request{
          .command = Command::export_buffer, .bytes = handle.id, .address = handle.range.start});
    }
    const auto reply =
        owner ? owner->receive<Reply>([&] { return now() < deadline; }) : std::nullopt;
    if (!reply || !reply->error.view().empty()) {
      throw Failure{CUDA_ERROR_INVALID_HANDLE, "the memory or its owner has gone"};
    }
    vmm_import* imported = nullptr;
    check(LIBVMM(vmm_import_buffer)(device.open_arena_and_context(), owner->socket(),
                                    VMM_ACCESS_READ_WRITE, &imported));
    return Mapping{imported};
  }

  const Contexts& contexts_;
  const Captures& captures_;
  std::mutex opening_;
  mutable std::mutex mutex_;
  ImportMap imports_;
};

}  // namespace vmm::run
