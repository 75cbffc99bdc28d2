// Arenas, their devices and their quotas.

#include "handles.hpp"

using namespace vmm::c;

namespace {

int gpu_count() { return built_for_gpu ? vmm::Device<vmm::DefaultBackend>::count() : 0; }

/// For `vmm_text_destroy`.
char* text_of(const std::string& text) {
  char* copy = new char[text.size() + 1];
  std::memcpy(copy, text.c_str(), text.size() + 1);
  return copy;
}

vmm::ArenaOptions arena_options_of(const vmm_arena_options& given) {
  vmm::ArenaOptions options{.margin = given.margin,
                            .max_cached_bytes = given.max_cached_bytes,
                            .max_host_bytes = given.max_host_bytes,
                            .threads = given.threads,
                            .huge_pages = given.huge_pages,
                            .renew_addresses = given.renew_addresses};
  if (given.quota != nullptr) options.quota = given.quota->object;
  if (given.on_progress != nullptr) {
    options.on_progress = [given](std::size_t done, std::size_t total) {
      check_callback(given.on_progress(done, total, given.user), "on_progress");
    };
  }
  if (given.trace_begin != nullptr) {
    options.tracer.begin = [given](const char* name) { given.trace_begin(name, given.user); };
  }
  if (given.trace_end != nullptr) options.tracer.end = [given] { given.trace_end(given.user); };
  return options;
}

std::unique_ptr<vmm_arena> open_arena(vmm_backend backend, int ordinal,
                                      const vmm_arena_options& given) {
  vmm::ErrorHandler on_error = report_to_default_handler;
  if (given.on_error != nullptr) {
    on_error = [given](const std::exception& e) { given.on_error(e.what(), given.user); };
  }
  const auto device = open_device(backend, ordinal, std::move(on_error));
  vmm::ArenaOptions options = arena_options_of(given);
  const auto open = [&](std::string why_no_kernels) {
    return std::make_unique<vmm_arena>(vmm_arena{vmm::PausableArena{device, options},
                                                 backend == VMM_HOST, std::move(why_no_kernels)});
  };

  if (backend == VMM_HOST) return open("");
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

}  // namespace

vmm::Device<vmm::AnyBackend> vmm::c::open_device(vmm_backend backend, int ordinal,
                                                 ErrorHandler on_error) {
  // An arena on the host has nothing to do with a GPU's captures.
  if (backend == VMM_HOST) return erase_backend(Device<Host>{ordinal, {std::move(on_error)}});
  if (!built_for_gpu) {
    throw Refusal{VMM_UNAVAILABLE, "this build of vmm is for the host: it found no CUDA or ROCm"};
  }
  const bool may_exist = static_cast<std::size_t>(ordinal) < most_devices;
  const CaptureGate captures = may_exist ? capture_gate_of(ordinal) : CaptureGate{};
  return erase_backend(Device<DefaultBackend>{ordinal, {std::move(on_error), captures}});
}

std::unique_ptr<vmm_arena> vmm::c::make_arena(int device, const vmm_arena_options* given,
                                              vmm_backend automatic) {
  const auto options = read_struct<vmm_arena_options>(given, VMM_ARENA_OPTIONS_INIT);
  vmm_backend backend = enum_of(options.backend, VMM_HOST, "backend");
  if (backend == VMM_AUTO) backend = automatic;
  if (backend == VMM_AUTO) backend = gpu_count() != 0 ? VMM_GPU : VMM_HOST;
  return open_arena(backend, device, options);
}

static_assert(std::string_view{VMM_VERSION} == VMM_HEADER_VERSION,
              "vmm.h must have the version that CMakeLists.txt has");

const char* vmm_version() { return VMM_VERSION; }

vmm_status vmm_check_version(const char* header_version) {
  return guarded([&] {
    const std::string wanted = &required(header_version, "the version");
    if (wanted == VMM_VERSION) return;
    throw Refusal{VMM_UNAVAILABLE, "the program was built with vmm.h of release " + wanted +
                                       ", but has loaded libvmm " VMM_VERSION
                                       ": rebuild it, or load the library of that release"};
  });
}

const char* vmm_built_backend() { return vmm::DefaultBackend::name; }

vmm_status vmm_gpu_count(int* count) { return produce(count, gpu_count); }

vmm_status vmm_parse_size(const char* text, size_t* bytes) {
  return produce(bytes, [&] { return vmm::parse_size(&required(text, "text")); });
}

vmm_status vmm_parse_duration(const char* text, double* seconds) {
  return produce(seconds, [&] { return vmm::parse_duration(&required(text, "text")).count(); });
}

vmm_status vmm_format_size(size_t bytes, char** text) {
  return produce(text, [&] { return text_of(vmm::format_size(bytes)); });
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
  return run(quota, [&](auto& q) { q.set_limit(bytes); });
}

vmm_status vmm_quota_limit(const vmm_quota* quota, size_t* bytes) {
  return ask(quota, bytes, [](auto& q) { return q.limit(); });
}

vmm_status vmm_quota_used(const vmm_quota* quota, size_t* bytes) {
  return ask(quota, bytes, [](auto& q) { return q.used(); });
}

vmm_status vmm_quota_available(const vmm_quota* quota, size_t* bytes) {
  return ask(quota, bytes, [](auto& q) { return q.available(); });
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
      return vmm_device_info{0,
                             intern(a.device().backend_name()),
                             a.device().ordinal(),
                             arena->why_no_kernels.empty(),
                             a.device().granularity(),
                             a.device().capabilities().offloading};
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
    a.copy(&required(static_cast<char*>(to), "to"),
           &required(static_cast<const char*>(from), "from"), size);
  });
}

vmm_status vmm_fill(const vmm_arena* arena, void* to, uint8_t value, size_t size) {
  return run(arena, [&](auto& a) {
    if (size != 0) a.fill(&required(static_cast<char*>(to), "to"), std::byte{value}, size);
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

vmm_status vmm_stats(const vmm_arena* arena, vmm_tags tags, struct vmm_stats* stats) {
  return produce_struct(stats, [&] {
    const vmm::Stats s = with(arena, [&](auto& a) { return a.stats(tags_of(tags)); });
    const struct vmm_stats converted{0,
                                     s.live_buffers,
                                     s.live_bytes,
                                     s.resident_bytes,
                                     s.paused_bytes,
                                     s.cached_bytes,
                                     s.pending_bytes,
                                     s.held_bytes,
                                     s.reserved_bytes,
                                     s.backup_bytes,
                                     s.disk_bytes,
                                     s.offloaded_bytes};
    return converted;
  });
}

vmm_status vmm_host_bytes(const vmm_arena* arena, size_t* bytes) {
  return ask(arena, bytes, [](auto& a) { return a.host_bytes(); });
}

vmm_status vmm_to_json(const vmm_arena* arena, char** text) {
  return ask(arena, text, [](auto& a) { return text_of(a.to_json()); });
}

void vmm_text_destroy(char* text) { delete[] text; }
