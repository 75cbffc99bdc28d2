/* What vmm.h promises to programs that are built already: its functions, the values of its
 * enumerators and, on 64-bit Linux, the layout of its structs. A later version may add to these,
 * and a struct with `struct_size` may grow at its end. Any other edit here breaks those programs.
 */

#include <vmm.h>

#define HAS_TYPE(expression, ...) __builtin_types_compatible_p(__typeof__(expression), __VA_ARGS__)
/* The pointer makes the linker look for the function. */
#define FUNCTION(name, ...)                          \
  __typeof__(name)* const promised_##name = &(name); \
  _Static_assert(HAS_TYPE(name, __VA_ARGS__), #name)
#define VALUE(name, value) _Static_assert((name) == (value), #name)
#define SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), #type)
#define FIELD(type, name, offset, ...) \
  _Static_assert(offsetof(type, name) == (offset) && HAS_TYPE((type){0}.name, __VA_ARGS__), #name)

VALUE(VMM_UNLIMITED, SIZE_MAX);
_Static_assert(HAS_TYPE((vmm_tags)VMM_ALL_TAGS, const char* const*), "vmm_tags");

SIZE(vmm_status, 4);
VALUE(VMM_OK, 0);
VALUE(VMM_INVALID_ARGUMENT, 1);
VALUE(VMM_INVALID_STATE, 2);
VALUE(VMM_OUT_OF_MEMORY, 3);
VALUE(VMM_UNAVAILABLE, 4);
VALUE(VMM_DAMAGED, 5);
VALUE(VMM_DRIVER, 6);
VALUE(VMM_SYSTEM, 7);
VALUE(VMM_CANCELLED, 8);
VALUE(VMM_TIMED_OUT, 9);

SIZE(vmm_resource, 4);
VALUE(VMM_RESOURCE_DEVICE, 0);
VALUE(VMM_RESOURCE_HOST, 1);
VALUE(VMM_RESOURCE_ADDRESS_SPACE, 2);
VALUE(VMM_RESOURCE_QUOTA, 3);
VALUE(VMM_RESOURCE_FILE_DESCRIPTORS, 4);
VALUE(VMM_RESOURCE_DISK, 5);

SIZE(vmm_backend, 4);
VALUE(VMM_AUTO, 0);
VALUE(VMM_GPU, 1);
VALUE(VMM_HOST, 2);

SIZE(vmm_contents, 4);
VALUE(VMM_CONTENTS_KEEP, 0);
VALUE(VMM_CONTENTS_FROZEN, 1);
VALUE(VMM_CONTENTS_DISCARD, 2);
VALUE(VMM_CONTENTS_ZERO, 3);
VALUE(VMM_CONTENTS_POISON, 4);

SIZE(vmm_storage, 4);
VALUE(VMM_STORAGE_HOST, 0);
VALUE(VMM_STORAGE_DISK, 1);
VALUE(VMM_STORAGE_SPILL, 2);

SIZE(vmm_marking, 4);
VALUE(VMM_MARK_INHERIT, 0);
VALUE(VMM_MARK_KEEP, 1);
VALUE(VMM_MARK_SKIP, 2);

SIZE(vmm_access, 4);
VALUE(VMM_ACCESS_NONE, 0);
VALUE(VMM_ACCESS_READ, 1);
VALUE(VMM_ACCESS_READ_WRITE, 2);

SIZE(vmm_property, 4);
VALUE(VMM_PROPERTY_SHAREABLE, 1);
VALUE(VMM_PROPERTY_RDMA, 2);

SIZE(vmm_error, 40);
FIELD(vmm_error, status, 0, vmm_status);
FIELD(vmm_error, code, 4, int);
FIELD(vmm_error, message, 8, const char*);
FIELD(vmm_error, resource, 16, vmm_resource);
FIELD(vmm_error, requested, 24, size_t);
FIELD(vmm_error, available, 32, size_t);

SIZE(vmm_arena_options, 96);
FIELD(vmm_arena_options, struct_size, 0, size_t);
FIELD(vmm_arena_options, max_cached_bytes, 8, size_t);
FIELD(vmm_arena_options, max_host_bytes, 16, size_t);
FIELD(vmm_arena_options, huge_pages, 24, bool);
FIELD(vmm_arena_options, renew_addresses, 25, bool);
FIELD(vmm_arena_options, backend, 28, vmm_backend);
FIELD(vmm_arena_options, threads, 32, unsigned);
FIELD(vmm_arena_options, margin, 40, size_t);
FIELD(vmm_arena_options, quota, 48, const vmm_quota*);
FIELD(vmm_arena_options, on_progress, 56, int (*)(size_t, size_t, void*));
FIELD(vmm_arena_options, on_error, 64, void (*)(const char*, void*));
FIELD(vmm_arena_options, user, 72, void*);
FIELD(vmm_arena_options, trace_begin, 80, void (*)(const char*));
FIELD(vmm_arena_options, trace_end, 88, void (*)(void));

SIZE(vmm_device_info, 32);
FIELD(vmm_device_info, struct_size, 0, size_t);
FIELD(vmm_device_info, backend, 8, const char*);
FIELD(vmm_device_info, ordinal, 16, int);
FIELD(vmm_device_info, has_kernels, 20, bool);
FIELD(vmm_device_info, granularity, 24, size_t);

SIZE(vmm_range, 16);
FIELD(vmm_range, data, 0, const void*);
FIELD(vmm_range, size, 8, size_t);

SIZE(vmm_pause_options, 40);
FIELD(vmm_pause_options, struct_size, 0, size_t);
FIELD(vmm_pause_options, find_unused, 8, int (*)(const vmm_range**, size_t*, void*));
FIELD(vmm_pause_options, user, 16, void*);
FIELD(vmm_pause_options, overrides_contents, 24, bool);
FIELD(vmm_pause_options, contents, 28, vmm_contents);
FIELD(vmm_pause_options, confirm, 32, int (*)(void*));

SIZE(vmm_resume_options, 24);
FIELD(vmm_resume_options, struct_size, 0, size_t);
FIELD(vmm_resume_options, confirm, 8, int (*)(void*));
FIELD(vmm_resume_options, user, 16, void*);

SIZE(vmm_arena_hooks, 48);
FIELD(vmm_arena_hooks, struct_size, 0, size_t);
FIELD(vmm_arena_hooks, before_unmap, 8, int (*)(vmm_tags, void*));
FIELD(vmm_arena_hooks, after_change, 16, int (*)(vmm_tags, void*));
FIELD(vmm_arena_hooks, find_unused, 24, int (*)(const vmm_range**, size_t*, void*));
FIELD(vmm_arena_hooks, release, 32, void (*)(void*));
FIELD(vmm_arena_hooks, user, 40, void*);

SIZE(vmm_file, 48);
FIELD(vmm_file, struct_size, 0, size_t);
FIELD(vmm_file, path, 8, const char*);
FIELD(vmm_file, read, 16, int (*)(uint64_t, void*, size_t, void*));
FIELD(vmm_file, release, 24, void (*)(void*));
FIELD(vmm_file, user, 32, void*);
FIELD(vmm_file, immutable, 40, bool);

SIZE(vmm_load_range, 24);
FIELD(vmm_load_range, data, 0, void*);
FIELD(vmm_load_range, size, 8, size_t);
FIELD(vmm_load_range, offset, 16, uint64_t);

SIZE(vmm_buffer_info, 32);
FIELD(vmm_buffer_info, struct_size, 0, size_t);
FIELD(vmm_buffer_info, data, 8, void*);
FIELD(vmm_buffer_info, size, 16, size_t);
FIELD(vmm_buffer_info, tag, 24, const char*);

SIZE(vmm_tag_options, 56);
FIELD(vmm_tag_options, struct_size, 0, size_t);
FIELD(vmm_tag_options, contents, 8, vmm_contents);
FIELD(vmm_tag_options, storage, 12, vmm_storage);
FIELD(vmm_tag_options, retain, 16, bool);
FIELD(vmm_tag_options, detect_changes, 17, bool);
FIELD(vmm_tag_options, pack, 18, bool);
FIELD(vmm_tag_options, verify, 19, bool);
FIELD(vmm_tag_options, directory, 24, const char*);
FIELD(vmm_tag_options, before_unmap, 32, int (*)(void*));
FIELD(vmm_tag_options, after_remap, 40, int (*)(void*));
FIELD(vmm_tag_options, user, 48, void*);

SIZE(vmm_report, 104);
FIELD(vmm_report, struct_size, 0, size_t);
FIELD(vmm_report, released_bytes, 8, size_t);
FIELD(vmm_report, restored_bytes, 16, size_t);
FIELD(vmm_report, kept_bytes, 24, size_t);
FIELD(vmm_report, saved_bytes, 32, size_t);
FIELD(vmm_report, loaded_bytes, 40, size_t);
FIELD(vmm_report, hoarded_bytes, 48, size_t);
FIELD(vmm_report, wait_seconds, 56, double);
FIELD(vmm_report, scan_seconds, 64, double);
FIELD(vmm_report, pin_seconds, 72, double);
FIELD(vmm_report, copy_seconds, 80, double);
FIELD(vmm_report, map_seconds, 88, double);
FIELD(vmm_report, total_seconds, 96, double);

SIZE(vmm_wait, 4);
VALUE(VMM_WAIT_DEVICE, 0);
VALUE(VMM_WAIT_NONE, 1);

SIZE(vmm_option, 4);
VALUE(VMM_OPTION_CONTENTS, 1);
VALUE(VMM_OPTION_STORAGE, 2);
VALUE(VMM_OPTION_RETAIN, 4);
VALUE(VMM_OPTION_DETECT_CHANGES, 8);
VALUE(VMM_OPTION_PACK, 16);
VALUE(VMM_OPTION_VERIFY, 32);
VALUE(VMM_OPTION_DIRECTORY, 64);
VALUE(VMM_OPTION_BEFORE_UNMAP, 128);
VALUE(VMM_OPTION_AFTER_REMAP, 256);

SIZE(vmm_growable_info, 48);
FIELD(vmm_growable_info, struct_size, 0, size_t);
FIELD(vmm_growable_info, data, 8, void*);
FIELD(vmm_growable_info, size, 16, size_t);
FIELD(vmm_growable_info, capacity, 24, size_t);
FIELD(vmm_growable_info, page_size, 32, size_t);
FIELD(vmm_growable_info, committed_bytes, 40, size_t);

SIZE(vmm_model_options, 32);
FIELD(vmm_model_options, struct_size, 0, size_t);
FIELD(vmm_model_options, priority, 8, int);
FIELD(vmm_model_options, pinned, 12, bool);
FIELD(vmm_model_options, has_idle_timeout, 13, bool);
FIELD(vmm_model_options, minimum_stay, 16, double);
FIELD(vmm_model_options, idle_timeout, 24, double);

SIZE(vmm_model_statistics, 104);
FIELD(vmm_model_statistics, struct_size, 0, size_t);
FIELD(vmm_model_statistics, is_awake, 8, bool);
FIELD(vmm_model_statistics, leases, 16, size_t);
FIELD(vmm_model_statistics, waiters, 24, size_t);
FIELD(vmm_model_statistics, hits, 32, uint64_t);
FIELD(vmm_model_statistics, misses, 40, uint64_t);
FIELD(vmm_model_statistics, wakes, 48, uint64_t);
FIELD(vmm_model_statistics, failed_wakes, 56, uint64_t);
FIELD(vmm_model_statistics, evictions, 64, uint64_t);
FIELD(vmm_model_statistics, timeouts, 72, uint64_t);
FIELD(vmm_model_statistics, loaded_bytes, 80, uint64_t);
FIELD(vmm_model_statistics, saved_bytes, 88, uint64_t);
FIELD(vmm_model_statistics, wait_seconds, 96, double);

SIZE(vmm_acquire_options, 56);
FIELD(vmm_acquire_options, struct_size, 0, size_t);
FIELD(vmm_acquire_options, streamed, 8, bool);
FIELD(vmm_acquire_options, has_timeout, 9, bool);
FIELD(vmm_acquire_options, timeout, 16, double);
FIELD(vmm_acquire_options, order, 24, const vmm_range*);
FIELD(vmm_acquire_options, order_count, 32, size_t);
FIELD(vmm_acquire_options, check_cancelled, 40, int (*)(void*));
FIELD(vmm_acquire_options, user, 48, void*);

SIZE(vmm_statistics, 88);
FIELD(vmm_statistics, struct_size, 0, size_t);
FIELD(vmm_statistics, live_buffers, 8, size_t);
FIELD(vmm_statistics, live_bytes, 16, size_t);
FIELD(vmm_statistics, resident_bytes, 24, size_t);
FIELD(vmm_statistics, paused_bytes, 32, size_t);
FIELD(vmm_statistics, cached_bytes, 40, size_t);
FIELD(vmm_statistics, pending_bytes, 48, size_t);
FIELD(vmm_statistics, held_bytes, 56, size_t);
FIELD(vmm_statistics, reserved_bytes, 64, size_t);
FIELD(vmm_statistics, backup_bytes, 72, size_t);
FIELD(vmm_statistics, disk_bytes, 80, size_t);

FUNCTION(vmm_last_error, const vmm_error*(void));
FUNCTION(vmm_version, const char*(void));
FUNCTION(vmm_built_backend, const char*(void));
FUNCTION(vmm_gpu_count, vmm_status(int*));
FUNCTION(vmm_parse_size, vmm_status(const char*, size_t*));
FUNCTION(vmm_quota_create, vmm_status(size_t, const vmm_quota*, vmm_quota**));
FUNCTION(vmm_quota_named, vmm_status(const char*, size_t, vmm_quota**));
FUNCTION(vmm_quota_destroy, void(vmm_quota*));
FUNCTION(vmm_quota_set_limit, vmm_status(vmm_quota*, size_t));
FUNCTION(vmm_quota_limit, vmm_status(const vmm_quota*, size_t*));
FUNCTION(vmm_quota_used, vmm_status(const vmm_quota*, size_t*));
FUNCTION(vmm_quota_available, vmm_status(const vmm_quota*, size_t*));
FUNCTION(vmm_arena_create, vmm_status(int, const vmm_arena_options*, vmm_arena**));
FUNCTION(vmm_arena_destroy, void(vmm_arena*));
FUNCTION(vmm_device, vmm_status(const vmm_arena*, vmm_device_info*));
FUNCTION(vmm_memory_info, vmm_status(const vmm_arena*, size_t*, size_t*));
FUNCTION(vmm_copy, vmm_status(const vmm_arena*, void*, const void*, size_t));
FUNCTION(vmm_fill, vmm_status(const vmm_arena*, void*, uint8_t, size_t));
FUNCTION(vmm_synchronize, vmm_status(const vmm_arena*));
FUNCTION(vmm_host_register,
         vmm_status(const vmm_arena*, void*, size_t, void**, vmm_host_registration**));
FUNCTION(vmm_host_unregister, void(vmm_host_registration*));
FUNCTION(vmm_set_margin, vmm_status(vmm_arena*, size_t));
FUNCTION(vmm_set_max_cached_bytes, vmm_status(vmm_arena*, size_t));
FUNCTION(vmm_set_max_host_bytes, vmm_status(vmm_arena*, size_t));
FUNCTION(vmm_allocate, vmm_status(vmm_arena*, size_t, const char*, void**));
FUNCTION(vmm_allocate_async, vmm_status(vmm_arena*, size_t, void*, const char*, void**));
FUNCTION(vmm_deallocate, vmm_status(vmm_arena*, void*));
FUNCTION(vmm_deallocate_async, vmm_status(vmm_arena*, void*, void*));
FUNCTION(vmm_record_use, vmm_status(vmm_arena*, const void*, void*));
FUNCTION(vmm_release_held, vmm_status(vmm_arena*, vmm_tags));
FUNCTION(vmm_trim, vmm_status(vmm_arena*, size_t, size_t*));
FUNCTION(vmm_find, vmm_status(const vmm_arena*, const void*, vmm_buffer_info*));
FUNCTION(vmm_buffer_create, vmm_status(vmm_arena*, size_t, const char*, vmm_buffer**));
FUNCTION(vmm_buffer_create_async, vmm_status(vmm_arena*, size_t, void*, const char*, vmm_buffer**));
FUNCTION(vmm_buffer_data, void*(const vmm_buffer*));
FUNCTION(vmm_buffer_destroy, void(vmm_buffer*));
FUNCTION(vmm_buffer_destroy_async, vmm_status(vmm_arena*, vmm_buffer*, void*));
FUNCTION(vmm_buffer_to_dlpack, vmm_status(const vmm_buffer*, int, void**));
FUNCTION(vmm_dlpack_capsule_destructor, void(void*));
FUNCTION(vmm_configure, vmm_status(vmm_arena*, const char*, const vmm_tag_options*));
FUNCTION(vmm_mark, vmm_status(vmm_arena*, const void*, size_t, vmm_marking));
FUNCTION(vmm_freeze, vmm_status(vmm_arena*, const char*));
FUNCTION(vmm_unfreeze, vmm_status(vmm_arena*, const char*));
FUNCTION(vmm_set_limit, vmm_status(vmm_arena*, const char*, size_t));
FUNCTION(vmm_set_properties, vmm_status(vmm_arena*, const char*, unsigned));
FUNCTION(vmm_set_access, vmm_status(vmm_arena*, const char*, int, vmm_access));
FUNCTION(vmm_is_paused, vmm_status(const vmm_arena*, const char*, bool*));
FUNCTION(vmm_get_margin, vmm_status(const vmm_arena*, size_t*));
FUNCTION(vmm_get_options, vmm_status(const vmm_arena*, const char*, vmm_tag_options*));
FUNCTION(vmm_set_hooks, vmm_status(vmm_arena*, const vmm_arena_hooks*));
FUNCTION(vmm_tag_contents, vmm_status(const vmm_arena*, const char*, vmm_contents*));
FUNCTION(vmm_is_frozen, vmm_status(const vmm_arena*, const char*, bool*));
FUNCTION(vmm_is_writable, vmm_status(const vmm_arena*, const void*, bool*));
FUNCTION(vmm_supported_properties, vmm_status(const vmm_arena*, unsigned*));
FUNCTION(vmm_generation, vmm_status(const vmm_arena*, const char*, uint64_t*));
FUNCTION(vmm_prepare, vmm_status(vmm_arena*, vmm_tags, vmm_report*));
FUNCTION(vmm_pause, vmm_status(vmm_arena*, vmm_tags, vmm_report*));
FUNCTION(vmm_resume_with, vmm_status(vmm_arena*, vmm_tags, const vmm_resume_options*, vmm_report*));
FUNCTION(vmm_resume, vmm_status(vmm_arena*, vmm_tags, vmm_report*));
FUNCTION(vmm_swap, vmm_status(vmm_arena*, vmm_tags, vmm_tags, vmm_report*));
FUNCTION(vmm_prepare_with, vmm_status(vmm_arena*, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_pause_with, vmm_status(vmm_arena*, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_swap_with,
         vmm_status(vmm_arena*, vmm_tags, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_pause_async, vmm_status(vmm_arena*, vmm_tags, vmm_transfer**));
FUNCTION(vmm_resume_async, vmm_status(vmm_arena*, vmm_tags, const void* const*, vmm_transfer**));
FUNCTION(vmm_swap_async,
         vmm_status(vmm_arena*, vmm_tags, vmm_tags, const void* const*, vmm_transfer**));
FUNCTION(vmm_transfer_block, vmm_status(vmm_transfer*, void*, const void*));
FUNCTION(vmm_transfer_is_done, vmm_status(const vmm_transfer*, bool*));
FUNCTION(vmm_transfer_wait, vmm_status(vmm_transfer*, vmm_report*));
FUNCTION(vmm_transfer_destroy, void(vmm_transfer*));
FUNCTION(vmm_read_backup, vmm_status(const vmm_arena*, void*, const void*, size_t));
FUNCTION(vmm_view_backup, vmm_status(const vmm_arena*, const void*, size_t, const void**));
FUNCTION(vmm_view_retained_backup, vmm_status(const vmm_arena*, const void*, size_t, const void**));
FUNCTION(vmm_drop_backups, vmm_status(vmm_arena*, vmm_tags));
FUNCTION(vmm_remove_tag, vmm_status(vmm_arena*, const char*));
FUNCTION(vmm_load_all,
         vmm_status(vmm_arena*, const vmm_file*, const vmm_load_range*, size_t, vmm_report*));
FUNCTION(vmm_save_ahead, vmm_status(vmm_arena*, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_release,
         vmm_status(vmm_arena*, vmm_tags, size_t, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_move_backups, vmm_status(vmm_arena*, vmm_tags, vmm_storage, size_t*));
FUNCTION(vmm_resume_async_with,
         vmm_status(vmm_arena*, vmm_tags, const vmm_range*, size_t, vmm_transfer**));
FUNCTION(vmm_swap_async_with,
         vmm_status(vmm_arena*, vmm_tags, vmm_tags, const vmm_range*, size_t, vmm_transfer**));
FUNCTION(vmm_transfer_block_range, vmm_status(vmm_transfer*, void*, const void*, size_t));
FUNCTION(vmm_stats, vmm_status(const vmm_arena*, vmm_tags, vmm_statistics*));
FUNCTION(vmm_host_bytes, vmm_status(const vmm_arena*, size_t*));
FUNCTION(vmm_to_json, vmm_status(const vmm_arena*, char**));
FUNCTION(vmm_text_destroy, void(char*));
FUNCTION(vmm_process_arena, vmm_status(int, const vmm_arena_options*, vmm_arena**));
FUNCTION(vmm_process_arena_if_open, vmm_arena*(int));
FUNCTION(vmm_set_thread_tag, vmm_status(int, const char*));
FUNCTION(vmm_thread_tag, const char*(int));
FUNCTION(vmm_set_process_tag, vmm_status(const char*));
FUNCTION(vmm_torch_malloc, void*(size_t, int, void*));
FUNCTION(vmm_torch_free, void(void*, size_t, int, void*));
FUNCTION(vmm_throw_last_error, void(void));
FUNCTION(vmm_cupy_malloc, void*(void*, size_t, int));
FUNCTION(vmm_cupy_free, void(void*, void*, int));
FUNCTION(vmm_allocate_aligned, vmm_status(vmm_arena*, size_t, size_t, const char*, void**));
FUNCTION(vmm_buffer_create_aligned,
         vmm_status(vmm_arena*, size_t, size_t, const char*, vmm_buffer**));
FUNCTION(vmm_growable_create, vmm_status(vmm_arena*, size_t, size_t, const char*, vmm_growable**));
FUNCTION(vmm_growable_destroy, void(vmm_growable*));
FUNCTION(vmm_growable_describe, vmm_status(const vmm_growable*, vmm_growable_info*));
FUNCTION(vmm_growable_resize, vmm_status(vmm_growable*, size_t, vmm_wait));
FUNCTION(vmm_growable_commit_ahead, vmm_status(vmm_growable*, size_t));
FUNCTION(vmm_growable_commit, vmm_status(vmm_growable*, size_t, size_t));
FUNCTION(vmm_growable_decommit, vmm_status(vmm_growable*, size_t, size_t, vmm_wait));
FUNCTION(vmm_growable_alias,
         vmm_status(vmm_growable*, size_t, const vmm_growable*, size_t, size_t, vmm_wait));
FUNCTION(vmm_update, vmm_status(vmm_arena*, const char*, const vmm_tag_options*, unsigned));
FUNCTION(vmm_list_tags, vmm_status(const vmm_arena*, char***));
FUNCTION(vmm_names_destroy, void(char**));
FUNCTION(vmm_move_buffer, vmm_status(vmm_arena*, const void*, const char*));
FUNCTION(vmm_export_buffer, vmm_status(vmm_arena*, const void*, int));
FUNCTION(vmm_import_buffer, vmm_status(const vmm_arena*, int, vmm_access, vmm_import**));
FUNCTION(vmm_import_data, void*(const vmm_import*));
FUNCTION(vmm_import_size, size_t(const vmm_import*));
FUNCTION(vmm_import_unmap, vmm_status(vmm_import*));
FUNCTION(vmm_import_remap, vmm_status(vmm_import*, int));
FUNCTION(vmm_import_destroy, void(vmm_import*));
FUNCTION(vmm_group_create, vmm_status(vmm_arena* const*, size_t, vmm_group**));
FUNCTION(vmm_group_destroy, void(vmm_group*));
FUNCTION(vmm_group_pause, vmm_status(vmm_group*, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_group_resume, vmm_status(vmm_group*, vmm_tags, vmm_report*));
FUNCTION(vmm_group_swap,
         vmm_status(vmm_group*, vmm_tags, vmm_tags, const vmm_pause_options*, vmm_report*));
FUNCTION(vmm_residency_create, vmm_status(vmm_arena*, vmm_residency**));
FUNCTION(vmm_residency_destroy, void(vmm_residency*));
FUNCTION(vmm_model_add,
         vmm_status(vmm_residency*, const char*, vmm_tags, const vmm_model_options*));
FUNCTION(vmm_model_configure, vmm_status(vmm_residency*, const char*, const vmm_model_options*));
FUNCTION(vmm_model_remove, vmm_status(vmm_residency*, const char*));
FUNCTION(vmm_model_prefetch, vmm_status(vmm_residency*, const char*));
FUNCTION(vmm_model_sleep, vmm_status(vmm_residency*, const char*));
FUNCTION(vmm_models_prefetch, vmm_status(vmm_residency*, vmm_tags));
FUNCTION(vmm_models_sleep, vmm_status(vmm_residency*, vmm_tags));
FUNCTION(vmm_residency_make_room, vmm_status(vmm_residency*, size_t, size_t*));
FUNCTION(vmm_model_stats, vmm_status(const vmm_residency*, const char*, vmm_model_statistics*));
FUNCTION(vmm_list_models, vmm_status(const vmm_residency*, char***));
FUNCTION(vmm_acquire,
         vmm_status(vmm_residency*, const char*, const vmm_acquire_options*, vmm_lease**));
FUNCTION(vmm_lease_block, vmm_status(const vmm_lease*, void*, const void*, size_t));
FUNCTION(vmm_lease_wait, vmm_status(const vmm_lease*));
FUNCTION(vmm_lease_end, void(vmm_lease*));
FUNCTION(vmm_lease_end_after, vmm_status(vmm_lease*, void*));
FUNCTION(vmm_set_default_error_handler, void(void (*)(const char*)));
FUNCTION(vmm_capture_begin, vmm_status(int, vmm_capture**));
FUNCTION(vmm_capture_end, void(vmm_capture*));
FUNCTION(vmm_capture_exclusion_begin, vmm_status(int, vmm_capture_exclusion**));
FUNCTION(vmm_capture_exclusion_end, void(vmm_capture_exclusion*));
FUNCTION(vmm_deep_sleep_begin, vmm_status(void));
FUNCTION(vmm_deep_sleep_end, vmm_status(void));
FUNCTION(vmm_deep_sleep_is_asleep, bool(void));
FUNCTION(vmm_deep_sleep_needed_bytes, vmm_status(int, size_t*));
FUNCTION(vmm_deep_sleep_free_bytes, vmm_status(int, size_t*));
FUNCTION(vmm_malloc, void*(size_t));
FUNCTION(vmm_free, void(void*));

int main(void) {
  const vmm_arena_options given = VMM_ARENA_OPTIONS_INIT;
  vmm_tags tags = VMM_TAGS("weights", "kv");
  const bool holds = given.struct_size == sizeof given && given.max_cached_bytes == VMM_UNLIMITED &&
                     given.max_host_bytes == VMM_UNLIMITED && given.huge_pages &&
                     !given.renew_addresses && given.backend == VMM_AUTO && given.threads == 0 &&
                     given.margin == 0 && !given.quota && !given.on_progress && !given.on_error &&
                     !given.user && !given.trace_begin && !given.trace_end && tags[1] && !tags[2];
  return holds ? 0 : 1;
}
