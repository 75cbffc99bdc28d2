// Frameworks call their allocators with no handle, so this file holds the process's arenas.

#include <array>
#include <atomic>
#include <mutex>
#include <stdexcept>

#include "handles.hpp"

using namespace vmm::c;

namespace {

// Never destroyed: frameworks free memory from their own static destructors.
std::array<std::atomic<vmm_arena*>, most_devices> process_arenas;
std::mutex opening;
std::atomic<const char*> process_tag;
thread_local std::array<const char*, most_devices> thread_tags;

vmm_arena* process_arena(int device, const vmm_arena_options* options) {
  std::atomic<vmm_arena*>& slot = process_arenas[index_of(device)];
  if (options == nullptr && slot != nullptr) return slot;
  const std::lock_guard lock{opening};
  if (slot == nullptr) {
    auto arena = make_arena(device, options, VMM_GPU);
    arena->lasts = true;
    slot = arena.release();
  } else if (options != nullptr) {
    throw Refusal{VMM_INVALID_STATE, "the process's arena for device " + std::to_string(device) +
                                         " is in use already; give its options first"};
  }
  return slot;
}

vmm_status hook_allocate(int device, std::size_t size, const char* tag, void** data) {
  if (tag == nullptr) tag = vmm_thread_tag(device);
  if (tag == nullptr) tag = process_tag;
  vmm_arena* arena = nullptr;
  const vmm_status status = vmm_process_arena(device, nullptr, &arena);
  return status != VMM_OK ? status : vmm_allocate(arena, size, tag, data);
}

/// A hook cannot return a failure, so nobody would try again. It frees as a destructor does.
void hook_deallocate(vmm_arena* arena, void* data) {
  run(arena, [&](auto& a) {
    try {
      a.deallocate(data);
    } catch (const vmm::Error& error) {
      if (error.cause() != vmm::Cause::invalid_argument) a.deallocate_quietly(data);
      throw;
    }
  });
}

void hook_deallocate(int device, void* data) {
  vmm_arena* arena = nullptr;
  if (vmm_process_arena(device, nullptr, &arena) == VMM_OK) hook_deallocate(arena, data);
}

}  // namespace

vmm_status vmm_process_arena(int device, const vmm_arena_options* options, vmm_arena** arena) {
  return produce(arena, [&] { return process_arena(device, options); });
}

vmm_arena* vmm_process_arena_if_open(int device) {
  const auto index = static_cast<std::size_t>(device);
  return index < most_devices ? process_arenas[index].load() : nullptr;
}

vmm_status vmm_set_thread_tag(int device, const char* tag) {
  return guarded([&] { thread_tags[index_of(device)] = tag != nullptr ? intern(tag) : nullptr; });
}

const char* vmm_thread_tag(int device) {
  const auto index = static_cast<std::size_t>(device);
  return index < most_devices ? thread_tags[index] : nullptr;
}

vmm_status vmm_set_process_tag(const char* tag) {
  return guarded([&] { process_tag = tag != nullptr ? intern(tag) : nullptr; });
}

void vmm_throw_last_error() { throw std::runtime_error{vmm_last_error()->message}; }

void* vmm_malloc(size_t size) {
  int device = 0;
  const vmm_status status = produce(&device, [] {
    return vmm::Device<vmm::DefaultBackend>::count() > 1 ? vmm::DefaultBackend::current_device()
                                                         : 0;
  });
  void* data = nullptr;
  if (status == VMM_OK) hook_allocate(device, size, nullptr, &data);
  return data;
}

void vmm_free(void* data) {
  if (data == nullptr) return;
  guarded([&] {
    for (vmm_arena* arena : process_arenas) {
      if (arena == nullptr || !with(arena, [&](auto& a) { return a.find(data); })) continue;
      return hook_deallocate(arena, data);
    }
    throw Refusal{VMM_INVALID_ARGUMENT, "vmm_free: the address is in no live buffer"};
  });
}

void* vmm_torch_malloc(size_t size, int device, void* /*stream*/) {
  void* data = nullptr;
  const vmm_status status = hook_allocate(device, size, nullptr, &data);
  if (status != VMM_OK && status != VMM_OUT_OF_MEMORY) vmm_throw_last_error();
  return data;
}

void vmm_torch_free(void* data, size_t /*size*/, int device, void* /*stream*/) {
  hook_deallocate(device, data);
}

void* vmm_cupy_malloc(void* tag, size_t size, int device) {
  void* data = nullptr;
  hook_allocate(device, size, static_cast<const char*>(tag), &data);
  return data;
}

void vmm_cupy_free(void* /*tag*/, void* data, int device) { hook_deallocate(device, data); }
