// Residencies, their models and leases.

#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

namespace {

std::string_view model_of(const char* model) { return &required(model, "the model"); }

vmm::ModelOptions model_options_of(const vmm_model_options* options) {
  const vmm_model_options given = read_struct(options);
  return {.priority = given.priority,
          .pinned = given.pinned,
          .minimum_stay = vmm::Seconds{given.minimum_stay},
          .idle_timeout = given.has_idle_timeout ? vmm::Seconds{given.idle_timeout} : vmm::forever};
}

vmm::AcquireOptions acquire_options_of(const vmm_acquire_options& given) {
  vmm::AcquireOptions options{.order = ranges_of(given.order, given.order_count, "the order")};
  if (given.has_timeout) options.timeout = vmm::Seconds{given.timeout};
  if (given.check_cancelled != nullptr) {
    options.check_cancelled = [&given] {
      check_callback(given.check_cancelled(given.user), "check_cancelled");
    };
  }
  return options;
}

}  // namespace

vmm_status vmm_residency_create(vmm_arena* arena, vmm_residency** residency) {
  return ask(arena, residency,
             [&](auto& a) { return new vmm_residency{vmm::Residency{a}, arena->is_host}; });
}

void vmm_residency_destroy(vmm_residency* residency) { delete residency; }

vmm_status vmm_model_add(vmm_residency* residency, const char* model, vmm_tags tags,
                         const vmm_model_options* options) {
  return run(residency,
             [&](auto& r) { r.add(model_of(model), tags_of(tags), model_options_of(options)); });
}

vmm_status vmm_model_configure(vmm_residency* residency, const char* model,
                               const vmm_model_options* options) {
  return run(residency, [&](auto& r) { r.configure(model_of(model), model_options_of(options)); });
}

vmm_status vmm_model_get_options(const vmm_residency* residency, const char* model,
                                 vmm_model_options* options) {
  return produce_struct(options, [&] {
    const auto present = with(residency, [&](auto& r) { return r.options(model_of(model)); });
    return vmm_model_options{0,
                             present.priority,
                             present.pinned,
                             present.idle_timeout != vmm::forever,
                             present.minimum_stay.count(),
                             present.idle_timeout.count()};
  });
}

vmm_status vmm_model_remove(vmm_residency* residency, const char* model) {
  return run(residency, [&](auto& r) { r.remove(model_of(model)); });
}

vmm_status vmm_model_prefetch(vmm_residency* residency, const char* model) {
  return run(residency, [&](auto& r) { r.prefetch(model_of(model)); });
}

vmm_status vmm_model_sleep(vmm_residency* residency, const char* model) {
  return run(residency, [&](auto& r) { r.sleep(model_of(model)); });
}

vmm_status vmm_models_prefetch(vmm_residency* residency, vmm_tags models) {
  return run(residency, [&](auto& r) { r.prefetch(tags_of(models)); });
}

vmm_status vmm_models_sleep(vmm_residency* residency, vmm_tags models) {
  return run(residency, [&](auto& r) { r.sleep(tags_of(models)); });
}

vmm_status vmm_residency_make_room(vmm_residency* residency, size_t bytes,
                                   size_t* released_or_null) {
  return run(residency, [&](auto& r) {
    const std::size_t released = r.make_room(bytes);
    if (released_or_null != nullptr) *released_or_null = released;
  });
}

vmm_status vmm_model_stats(const vmm_residency* residency, const char* model,
                           struct vmm_model_stats* stats) {
  return produce_struct(stats, [&] {
    const vmm::ModelStats s = with(residency, [&](auto& r) { return r.stats(model_of(model)); });
    const struct vmm_model_stats converted{0,
                                           s.is_awake,
                                           s.leases,
                                           s.waiters,
                                           s.hits,
                                           s.misses,
                                           s.wakes,
                                           s.failed_wakes,
                                           s.evictions,
                                           s.timeouts,
                                           s.loaded_bytes,
                                           s.saved_bytes,
                                           s.wait_seconds};
    return converted;
  });
}

vmm_status vmm_list_models(const vmm_residency* residency, char*** names) {
  return ask(residency, names, [](auto& r) { return names_of(r.models()); });
}

vmm_status vmm_acquire(vmm_residency* residency, const char* model,
                       const vmm_acquire_options* options, vmm_lease** lease) {
  return ask(residency, lease, [&](auto& r) {
    const vmm_acquire_options given = read_struct(options);
    const vmm::AcquireOptions converted = acquire_options_of(given);
    return new vmm_lease{given.streamed ? r.acquire_streamed(model_of(model), converted)
                                        : r.acquire(model_of(model), converted),
                         residency->is_host};
  });
}

vmm_status vmm_lease_block(const vmm_lease* lease, void* stream, const void* data, size_t size) {
  return run(lease, [&](auto& l) { l.block(stream_for(*lease, stream), data, size); });
}

vmm_status vmm_lease_wait(const vmm_lease* lease) {
  return run(lease, [](auto& l) { l.wait(); });
}

void vmm_lease_end(vmm_lease* lease) { delete lease; }

vmm_status vmm_lease_end_after(vmm_lease* lease, void* stream) {
  const vmm_status status = run(lease, [&](auto& l) { l.end_after(stream_for(*lease, stream)); });
  if (status == VMM_OK) delete lease;
  return status;
}
