// Arenas, their devices and their quotas.

#include "handles.hpp"

using namespace vmm::c;

namespace {

int gpu_count() { return built_for_gpu ? vmm::Device<vmm::DefaultBackend>::count() : 0; }

template <class B>
std::unique_ptr<vmm_arena> open_arena(int ordinal, const vmm_arena_options& given) {
  vmm::ErrorHandler on_error = report_to_default_handler;
  if (given.on_error != nullptr) {
    on_error = [given](const std::exception& e) { given.on_error(e.what(), given.user); };
  }
  const vmm::Device<B> device = open_device<B>(ordinal, std::move(on_error));

  vmm::ArenaOptions options{.margin = given.margin,
                            .max_cached_bytes = given.max_cached_bytes,
                            .max_host_bytes = given.max_host_bytes,
                            .threads = given.threads,
                            .huge_pages = given.huge_pages,
                            .renew_addresses = given.renew_addresses,
                            .tracer = {given.trace_begin, given.trace_end}};
  if (given.quota != nullptr) options.quota = given.quota->object;
  if (given.on_progress != nullptr) {
    options.on_progress = [given](std::size_t done, std::size_t total) {
      check_callback(given.on_progress(done, total, given.user), "on_progress");
    };
  }
  const auto open = [&](std::string why_no_kernels) {
    return std::make_unique<vmm_arena>(
        vmm_arena{vmm::PausableArena<B>{device, options}, B::name, std::move(why_no_kernels)});
  };

  if constexpr (std::is_same_v<B, vmm::Host>) {
    return open("");
  } else {
#ifdef VMM_HAS_KERNELS
    try {
      options.kernels = built_in_kernels();
      return open("");
    } catch (const vmm::Error& error) {
      // A driver or a GPU that is too old for the kernels can still do all the rest.
      if (error.cause() != vmm::Cause::driver) throw;
      options.kernels = {};
      return open(error.what());
    }
#else
    return open("the library was built without a GPU compiler");
#endif
  }
}

}  // namespace

std::unique_ptr<vmm_arena> vmm::c::make_arena(int device, const vmm_arena_options* given,
                                              vmm_backend automatic) {
  const auto options = read_struct<vmm_arena_options>(given, VMM_ARENA_OPTIONS_INIT);
  vmm_backend backend = enum_of(options.backend, VMM_HOST, "backend");
  if (backend == VMM_AUTO) backend = automatic;
  if (backend == VMM_HOST || (backend == VMM_AUTO && gpu_count() == 0)) {
    return open_arena<Host>(device, options);
  }
  if (!built_for_gpu) {
    throw Refusal{VMM_UNAVAILABLE, "this build of vmm is for the host: it found no CUDA or ROCm"};
  }
  return open_arena<DefaultBackend>(device, options);
}

const char* vmm_version() { return VMM_VERSION; }

const char* vmm_built_backend() { return vmm::DefaultBackend::name; }

vmm_status vmm_gpu_count(int* count) { return produce(count, gpu_count); }

vmm_status vmm_parse_size(const char* text, size_t* bytes) {
  return produce(bytes, [&] { return vmm::parse_size(&required(text, "text")); });
}

vmm_status vmm_quota_create(size_t limit, const vmm_quota* parent, vmm_quota** quota) {
  return produce(quota, [&] {
    return new vmm_quota{parent != nullptr ? vmm::Quota{limit, parent->object} : vmm::Quota{limit}};
  });
}

vmm_status vmm_quota_named(const char* name, size_t limit, vmm_quota** quota) {
  return produce(quota,
                 [&] { return new vmm_quota{vmm::Quota::named(&required(name, "name"), limit)}; });
}

void vmm_quota_destroy(vmm_quota* quota) { delete quota; }

vmm_status vmm_quota_set_limit(vmm_quota* quota, size_t bytes) {
  return guarded([&] { required(quota, "quota").object.set_limit(bytes); });
}

vmm_status vmm_quota_limit(const vmm_quota* quota, size_t* bytes) {
  return produce(bytes, [&] { return required(quota, "quota").object.limit(); });
}

vmm_status vmm_quota_used(const vmm_quota* quota, size_t* bytes) {
  return produce(bytes, [&] { return required(quota, "quota").object.used(); });
}

vmm_status vmm_quota_available(const vmm_quota* quota, size_t* bytes) {
  return produce(bytes, [&] { return required(quota, "quota").object.available(); });
}

vmm_status vmm_arena_create(int device, const vmm_arena_options* options, vmm_arena** arena) {
  return produce(arena, [&] { return make_arena(device, options, VMM_AUTO).release(); });
}

void vmm_arena_destroy(vmm_arena* arena) {
  if (arena != nullptr && !arena->lasts) delete arena;
}

vmm_status vmm_device(const vmm_arena* arena, vmm_device_info* info) {
  return produce_struct(info, [&] {
    return with(arena, [&](auto& a) {
      return vmm_device_info{0, arena->backend, a.device().ordinal(), arena->why_no_kernels.empty(),
                             a.device().granularity()};
    });
  });
}

vmm_status vmm_memory_info(const vmm_arena* arena, size_t* free_bytes, size_t* total_bytes) {
  return run(arena, [&](auto& a) {
    const vmm::MemoryInfo info = a.device().memory_info();
    required(free_bytes, "free_bytes") = info.free;
    required(total_bytes, "total_bytes") = info.total;
  });
}

vmm_status vmm_copy(const vmm_arena* arena, void* to, const void* from, size_t size) {
  return run(arena, [&](auto& a) {
    if (size == 0) return;
    a.device().copy(&required(static_cast<char*>(to), "to"),
                    &required(static_cast<const char*>(from), "from"), size);
  });
}

vmm_status vmm_fill(const vmm_arena* arena, void* to, uint8_t value, size_t size) {
  return run(arena, [&](auto& a) {
    if (size != 0) a.device().fill(&required(static_cast<char*>(to), "to"), std::byte{value}, size);
  });
}

vmm_status vmm_synchronize(const vmm_arena* arena) {
  return run(arena, [](auto& a) { a.device().synchronize(); });
}

vmm_status vmm_host_register(const vmm_arena* arena, void* data, size_t size, void** device_data,
                             vmm_host_registration** registration) {
  return ask(arena, registration, [&](auto& a) {
    vmm::HostRegistration pinned{a.device(), data, size};
    if (device_data != nullptr) *device_data = pinned.device_data();
    return new vmm_host_registration{std::move(pinned)};
  });
}

void vmm_host_unregister(vmm_host_registration* registration) { delete registration; }

vmm_status vmm_set_margin(vmm_arena* arena, size_t bytes) {
  return run(arena, [&](auto& a) { a.set_margin(bytes); });
}

vmm_status vmm_get_margin(const vmm_arena* arena, size_t* bytes) {
  return ask(arena, bytes, [](auto& a) { return a.margin(); });
}

vmm_status vmm_set_max_cached_bytes(vmm_arena* arena, size_t bytes) {
  return run(arena, [&](auto& a) { a.set_max_cached_bytes(bytes); });
}

vmm_status vmm_set_max_host_bytes(vmm_arena* arena, size_t bytes) {
  return run(arena, [&](auto& a) { a.set_max_host_bytes(bytes); });
}

vmm_status vmm_stats(const vmm_arena* arena, vmm_tags tags, vmm_statistics* stats) {
  return produce_struct(stats, [&] {
    const vmm::Stats s = with(arena, [&](auto& a) { return a.stats(tags_of(tags)); });
    return vmm_statistics{0,
                          s.live_buffers,
                          s.live_bytes,
                          s.resident_bytes,
                          s.paused_bytes,
                          s.cached_bytes,
                          s.pending_bytes,
                          s.held_bytes,
                          s.reserved_bytes,
                          s.backup_bytes,
                          s.disk_bytes};
  });
}

vmm_status vmm_host_bytes(const vmm_arena* arena, size_t* bytes) {
  return ask(arena, bytes, [](auto& a) { return a.host_bytes(); });
}

vmm_status vmm_to_json(const vmm_arena* arena, char** text) {
  return ask(arena, text, [](auto& a) {
    const std::string json = a.to_json();
    char* copy = new char[json.size() + 1];
    std::memcpy(copy, json.c_str(), json.size() + 1);
    return copy;
  });
}

void vmm_text_destroy(char* text) { delete[] text; }
