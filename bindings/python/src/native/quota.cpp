#include "quota.hpp"

#include <cstddef>
#include <memory>
#include <string>

namespace vmm::python {
namespace {

template <auto Make, class... Arguments>
Ref make_quota(Arguments... arguments) {
  auto quota = std::make_unique<Quota>();
  acquire(quota->handle, Make, arguments...);
  return Object<Quota>::wrap(std::move(quota));
}

Ref create_quota(std::size_t limit, const Ref& parent) {
  return make_quota<vmm_quota_create>(limit, Quota::in(parent));
}

Ref named_quota(const std::string& name, std::size_t limit) {
  return make_quota<vmm_quota_named>(name.c_str(), limit);
}

template <auto Function>
std::size_t quota_bytes(const Held<Quota>& quota) {
  return ask<std::size_t>(Function, quota->handle.get());
}

void set_quota_limit(const Held<Quota>& quota, std::size_t bytes) {
  run([&] { return vmm_quota_set_limit(quota->handle.get(), bytes); });
}

}  // namespace

void define_quota(PyObject* module) {
  Object<Quota>::define(
      module, "vmm._native.Quota",
      {bind<quota_bytes<vmm_quota_limit>>("limit"), bind<quota_bytes<vmm_quota_used>>("used"),
       bind<quota_bytes<vmm_quota_available>>("available"), bind<set_quota_limit>("set_limit")});
  add_functions(module, {bind<create_quota>("create_quota"), bind<named_quota>("named_quota")});
}

}  // namespace vmm::python
