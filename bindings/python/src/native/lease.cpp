#include "lease.hpp"

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace vmm::python {
namespace {

using LeaseHandle = Handle<vmm_lease, vmm_lease_end>;

struct Lease {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  /// Runs `call(lease)` without the GIL. An `end` on another thread takes effect after that.
  template <class Call>
  void use(Call call) const {
    const std::shared_ptr<LeaseHandle> shared = handle;
    const std::shared_ptr<BackgroundFailures> of_wake = failures;
    if (!shared) refuse(VMM_INVALID_STATE, "this lease has ended");
    refuse_if_threads_were_stopped();
    const vmm_status status = without_gil([&] { return call(shared->get()); });
    return of_wake ? of_wake->check(status) : check(status);
  }

  Held<Arena> arena;
  std::shared_ptr<LeaseHandle> handle = std::make_shared<LeaseHandle>();  ///< Null once ended.
  std::shared_ptr<BackgroundFailures> failures = {};  ///< Null if the wake can no longer fail.
};

void block_on_lease(const Held<Lease>& lease, void* stream, const void* data, std::size_t size) {
  lease->use([&](const vmm_lease* handle) { return vmm_lease_block(handle, stream, data, size); });
}

void wait_for_model(const Held<Lease>& lease) { lease->use(vmm_lease_wait); }

void end_lease(const Held<Lease>& lease, std::optional<void*> stream) {
  std::shared_ptr<LeaseHandle> handle = std::move(lease->handle);
  vmm_status status = VMM_OK;
  if (stream && handle.use_count() == 1) {
    vmm_lease* own = handle->release();
    status = without_gil([&] { return vmm_lease_end_after(own, *stream); });
    if (status != VMM_OK) lease->handle = std::make_shared<LeaseHandle>(own);
  }
  check(status);
  lease->failures.reset();
}

}  // namespace

Ref take_lease(const Held<Arena>& arena, bool is_streamed,
               const std::function<vmm_status(vmm_lease**)>& acquire) {
  auto lease = std::make_unique<Lease>(Lease{arena});
  const auto failures = std::make_shared<BackgroundFailures>(std::vector{&arena->callbacks});
  refuse_if_threads_were_stopped();
  vmm_lease* taken = nullptr;
  const vmm_status status = without_gil([&] { return acquire(&taken); });
  lease->handle->reset(taken);
  failures->check(status);
  if (is_streamed) lease->failures = failures;
  return Object<Lease>::wrap(std::move(lease));
}

void define_lease(PyObject* module) {
  Object<Lease>::define(
      module, "vmm._native.Lease",
      {bind<block_on_lease>("block"), bind<wait_for_model>("wait"), bind<end_lease>("end")});
}

}  // namespace vmm::python
