// An arena's device, and host memory that is registered with it.

#include <cstddef>
#include <memory>
#include <utility>

#include "arena.hpp"
#include "host_memory.hpp"

namespace vmm::python {
namespace {

struct Registration {
  void traverse(Visitor& /*visit*/) const {}  // The collector must not release `memory` first.

  HostMemory<void> memory;
  void* device_data = nullptr;
  Handle<vmm_host_registration, vmm_host_unregister> handle = {};
};

Ref device_info(const Held<Arena>& arena) {
  auto info = sized<vmm_device_info>();
  run([&] { return vmm_device(arena->get(), &info); });
  return dictionary_of({{"backend", info.backend},
                        {"ordinal", info.ordinal},
                        {"granularity", info.granularity},
                        {"has_kernels", info.has_kernels},
                        {"offloading", info.offloading}});
}

Ref memory_info(const Held<Arena>& arena) {
  std::size_t free = 0;
  const auto total = ask<std::size_t>(vmm_memory_info, arena->get(), &free);
  return dictionary_of({{"free", free}, {"total", total}});
}

void synchronize(const Held<Arena>& arena) {
  run([&] { return vmm_synchronize(arena->get()); });
}

Ref register_host(const Held<Arena>& arena, const Ref& memory) {
  auto registration = std::make_unique<Registration>(Registration{writable(memory)});
  acquire(registration->handle, vmm_host_register, arena->get(), registration->memory.data,
          registration->memory.size, &registration->device_data);
  return Object<Registration>::wrap(std::move(registration));
}

void* device_data(const Held<Registration>& registration) { return registration->device_data; }

void unregister(const Held<Registration>& registration) {
  const Ref view = std::move(registration->memory.view);
  registration->handle.reset();
}

}  // namespace

void define_device(PyObject* module) {
  Object<Registration>::define(module, "vmm._native.Registration",
                               {bind<device_data>("device_data"), bind<unregister>("unregister")});
  add_functions(module, {bind<device_info>("device_info"), bind<memory_info>("memory_info"),
                         bind<synchronize>("synchronize"), bind<register_host>("register_host")});
}

}  // namespace vmm::python
