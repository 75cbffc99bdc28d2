// The options and the state of one tag.

#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

namespace {

static_assert(static_cast<int>(vmm::Contents::poison) == VMM_CONTENTS_POISON);
static_assert(static_cast<int>(vmm::Storage::spill) == VMM_STORAGE_SPILL);
static_assert(static_cast<int>(vmm::Mark::skip) == VMM_MARK_SKIP);
static_assert(static_cast<int>(vmm::Access::read_write) == VMM_ACCESS_READ_WRITE);

std::function<void()> hook_of(int (*callback)(void*), void* user, const char* name) {
  if (callback == nullptr) return {};
  return [=] { check_callback(callback(user), name); };
}

vmm::TagOptions options_of(const vmm_tag_options& given) {
  vmm::TagOptions options{.contents = enum_of(given.contents, vmm::Contents::poison, "contents"),
                          .retain = given.retain,
                          .detect_changes = given.detect_changes,
                          .pack = given.pack,
                          .verify = given.verify,
                          .storage = enum_of(given.storage, vmm::Storage::spill, "storage"),
                          .overflow = given.overflow,
                          .before_unmap = hook_of(given.before_unmap, given.user, "before_unmap"),
                          .after_remap = hook_of(given.after_remap, given.user, "after_remap")};
  if (given.directory != nullptr) options.directory = given.directory;
  return options;
}

std::function<void(const std::vector<std::string>&)> arena_hook_of(
    int (*callback)(vmm_tags, void*), const std::shared_ptr<void>& user, const char* name) {
  if (callback == nullptr) return {};
  return [=](const std::vector<std::string>& tags) {
    std::vector<const char*> names;
    names.reserve(tags.size() + 1);
    for (const std::string& tag : tags) names.push_back(tag.c_str());
    names.push_back(nullptr);
    check_callback(callback(names.data(), user.get()), name);
  };
}

/// The last copy of any of them calls `release`.
vmm::ArenaHooks hooks_of(const vmm_arena_hooks& given) {
  const std::shared_ptr<void> user = share_user(given.user, given.release);
  vmm::ArenaHooks hooks{arena_hook_of(given.before_unmap, user, "before_unmap"),
                        arena_hook_of(given.after_change, user, "after_change")};
  if (const auto find = find_unused_of(given)) hooks.find_unused = [find, user] { return find(); };
  return hooks;
}

void check_kernels_for(const vmm_arena& arena, const vmm::TagOptions& options) {
  if (options.detect_changes || options.pack || options.verify) {
    require_kernels(arena, "detect_changes, pack and verify need");
  }
}

}  // namespace

vmm_status vmm_configure(vmm_arena* arena, const char* tag, const vmm_tag_options* options) {
  return run(arena, [&](auto& a) {
    const vmm::TagOptions given = options_of(read_struct(options));
    check_kernels_for(*arena, given);
    a.configure(tag_of(tag), given);
  });
}

vmm_status vmm_update(vmm_arena* arena, const char* tag, const vmm_tag_options* options,
                      unsigned members) {
  return run(arena, [&](auto& a) {
    enum_of<unsigned>(members, 2U * VMM_OPTION_OVERFLOW - 1, "members");
    const vmm::TagOptions given = options_of(read_struct(options));
    a.update(tag_of(tag), [&](vmm::TagOptions& present) {
      const auto take = [&](unsigned option, auto member) {
        if ((members & option) != 0) present.*member = given.*member;
      };
      take(VMM_OPTION_CONTENTS, &vmm::TagOptions::contents);
      take(VMM_OPTION_STORAGE, &vmm::TagOptions::storage);
      take(VMM_OPTION_RETAIN, &vmm::TagOptions::retain);
      take(VMM_OPTION_DETECT_CHANGES, &vmm::TagOptions::detect_changes);
      take(VMM_OPTION_PACK, &vmm::TagOptions::pack);
      take(VMM_OPTION_VERIFY, &vmm::TagOptions::verify);
      take(VMM_OPTION_DIRECTORY, &vmm::TagOptions::directory);
      take(VMM_OPTION_BEFORE_UNMAP, &vmm::TagOptions::before_unmap);
      take(VMM_OPTION_AFTER_REMAP, &vmm::TagOptions::after_remap);
      take(VMM_OPTION_OVERFLOW, &vmm::TagOptions::overflow);
      check_kernels_for(*arena, present);
    });
  });
}

vmm_status vmm_get_options(const vmm_arena* arena, const char* tag, vmm_tag_options* options) {
  return produce_struct(options, [&] {
    const vmm::TagOptions present = with(arena, [&](auto& a) { return a.options(tag_of(tag)); });
    vmm_tag_options converted{};
    converted.contents = static_cast<vmm_contents>(present.contents);
    converted.storage = static_cast<vmm_storage>(present.storage);
    converted.retain = present.retain;
    converted.detect_changes = present.detect_changes;
    converted.pack = present.pack;
    converted.verify = present.verify;
    converted.overflow = present.overflow;
    converted.directory = intern(present.directory);
    return converted;
  });
}

vmm_status vmm_set_hooks(vmm_arena* arena, const vmm_arena_hooks* hooks) {
  return guarded([&] {
    const vmm::ArenaHooks given = hooks_of(read_struct(hooks));
    with(arena, [&](auto& a) { a.set_hooks(given); });
  });
}

vmm_status vmm_list_tags(const vmm_arena* arena, char*** names) {
  return ask(arena, names, [](auto& a) { return names_of(a.tags()); });
}

vmm_status vmm_move_buffer(vmm_arena* arena, const void* data, const char* tag) {
  return run(arena, [&](auto& a) { a.move_buffer(data, tag_of(tag)); });
}

vmm_status vmm_remove_tag(vmm_arena* arena, const char* tag) {
  return run(arena, [&](auto& a) { a.remove_tag(tag_of(tag)); });
}

vmm_status vmm_mark(vmm_arena* arena, const void* data, size_t size, enum vmm_mark mark) {
  return run(arena, [&](auto& a) { a.mark(data, size, enum_of(mark, vmm::Mark::skip, "mark")); });
}

vmm_status vmm_freeze(vmm_arena* arena, const char* tag) {
  return run(arena, [&](auto& a) { a.freeze(tag_of(tag)); });
}

vmm_status vmm_unfreeze(vmm_arena* arena, const char* tag) {
  return run(arena, [&](auto& a) { a.unfreeze(tag_of(tag)); });
}

vmm_status vmm_set_limit(vmm_arena* arena, const char* tag, size_t bytes) {
  return run(arena, [&](auto& a) { a.set_limit(tag_of(tag), bytes); });
}

vmm_status vmm_set_properties(vmm_arena* arena, const char* tag, unsigned properties) {
  return run(arena, [&](auto& a) {
    enum_of<unsigned>(properties,
                      VMM_PROPERTY_SHAREABLE | VMM_PROPERTY_RDMA | VMM_PROPERTY_UNCLEARED,
                      "properties");
    a.set_properties(tag_of(tag), {.shareable = (properties & VMM_PROPERTY_SHAREABLE) != 0,
                                   .rdma = (properties & VMM_PROPERTY_RDMA) != 0,
                                   .uncleared = (properties & VMM_PROPERTY_UNCLEARED) != 0});
  });
}

vmm_status vmm_supported_properties(const vmm_arena* arena, unsigned* properties) {
  return ask(arena, properties, [](auto& a) {
    const vmm::Capabilities can = a.device().capabilities();
    return static_cast<unsigned>((can.shareable ? VMM_PROPERTY_SHAREABLE : 0) |
                                 (can.rdma ? VMM_PROPERTY_RDMA : 0));
  });
}

vmm_status vmm_set_access(vmm_arena* arena, const char* tag, int peer, vmm_access access) {
  return run(arena, [&](auto& a) {
    a.set_access(tag_of(tag), open_device(arena->is_host ? VMM_HOST : VMM_GPU, peer),
                 enum_of(access, vmm::Access::read_write, "access"));
  });
}

vmm_status vmm_is_paused(const vmm_arena* arena, const char* tag, bool* paused) {
  return ask(arena, paused, [&](auto& a) { return a.is_paused(tag_of(tag)); });
}

vmm_status vmm_tag_contents(const vmm_arena* arena, const char* tag, vmm_contents* contents) {
  return ask(arena, contents,
             [&](auto& a) { return static_cast<vmm_contents>(a.options(tag_of(tag)).contents); });
}

vmm_status vmm_is_frozen(const vmm_arena* arena, const char* tag, bool* frozen) {
  return ask(arena, frozen, [&](auto& a) { return a.is_frozen(tag_of(tag)); });
}

vmm_status vmm_is_writable(const vmm_arena* arena, const void* pointer, bool* writable) {
  return ask(arena, writable, [&](auto& a) { return a.is_writable(pointer); });
}

vmm_status vmm_generation(const vmm_arena* arena, const char* tag, uint64_t* generation) {
  return ask(arena, generation, [&](auto& a) { return a.generation(tag_of(tag)); });
}
