/* vmm for C. Names follow the C++ headers, whose contracts hold here too.
 * A type that has the name of a function has no typedef, as in `struct vmm_stats`.
 *
 * Every call is thread-safe, and one that fails has changed nothing unless it says so.
 * Set `struct_size` in each struct to its size. Rebuild the program for each release of vmm.
 * A `stream` is the backend's own handle; null is the default stream, and the only one on the host.
 * A null `tag` is "default". `tags` is a null-terminated array of names, or null for all tags.
 * Pausing, resuming, freezing and the like refuse a name that `vmm_list_tags` would not give. */
#ifndef VMM_H
#define VMM_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming) */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define VMM_HEADER_VERSION "0.3.0"

#define VMM_UNLIMITED SIZE_MAX
#define VMM_ALL_TAGS NULL
/* C only: vmm_pause(arena, VMM_TAGS("weights", "kv"), NULL). */
#define VMM_TAGS(...) ((const char* const[]){__VA_ARGS__, NULL})

typedef struct vmm_arena vmm_arena;
typedef struct vmm_buffer vmm_buffer;
typedef struct vmm_capture vmm_capture;
typedef struct vmm_capture_exclusion vmm_capture_exclusion;
typedef struct vmm_group vmm_group;
typedef struct vmm_growable vmm_growable;
typedef struct vmm_host_registration vmm_host_registration;
typedef struct vmm_import vmm_import;
typedef struct vmm_layer_use vmm_layer_use;
typedef struct vmm_lease vmm_lease;
typedef struct vmm_quota vmm_quota;
typedef struct vmm_residency vmm_residency;
typedef struct vmm_streamer vmm_streamer;
typedef struct vmm_transfer vmm_transfer;
typedef const char* const* vmm_tags;

/* Errors */

typedef enum vmm_status {
  VMM_OK,
  VMM_INVALID_ARGUMENT,
  VMM_INVALID_STATE, /* Not now: the tag is paused or frozen, a stream is capturing, ... */
  VMM_OUT_OF_MEMORY,
  VMM_UNAVAILABLE, /* There is no such driver, device or feature. */
  VMM_DAMAGED,
  VMM_DRIVER,
  VMM_SYSTEM,
  VMM_CANCELLED, /* A callback did not return 0. */
  VMM_TIMED_OUT
} vmm_status;

typedef enum vmm_resource {
  VMM_RESOURCE_DEVICE,
  VMM_RESOURCE_HOST,
  VMM_RESOURCE_ADDRESS_SPACE,
  VMM_RESOURCE_QUOTA,
  VMM_RESOURCE_FILE_DESCRIPTORS,
  VMM_RESOURCE_DISK
} vmm_resource;

typedef struct vmm_error {
  vmm_status status;
  int code; /* The vendor's code, `errno`, or what the callback returned. */
  const char* message;
  vmm_resource resource; /* This and the next two are for VMM_OUT_OF_MEMORY. */
  size_t requested;
  size_t available;
} vmm_error;

/* This thread's latest failure. Never null; the next failure overwrites it. */
const vmm_error* vmm_last_error(void);
/* Stands in for `on_error` in every arena that has none. Null, as at first, drops the failures.
 * Another thread may still be running the handler that this replaces, with its `user`. */
void vmm_set_default_error_handler(void (*handler)(const char* message, void* user), void* user);

/* The library */

/* The library's own VMM_HEADER_VERSION. */
const char* vmm_version(void);
/* VMM_UNAVAILABLE unless the library is of that release. Opening an arena checks it. */
vmm_status vmm_check_version(const char* header_version);
/* "cuda" or "hip"; "host" in a build for no GPU. */
const char* vmm_built_backend(void);
/* 0 without a driver. */
vmm_status vmm_gpu_count(int* count);
vmm_status vmm_parse_size(const char* text, size_t* bytes);
vmm_status vmm_parse_duration(const char* text, double* seconds);
/* Gives text for `vmm_text_destroy`. */
vmm_status vmm_format_size(size_t bytes, char** text);

/* Quotas. Arenas and child quotas keep the account alive after its handle is destroyed. */

vmm_status vmm_quota_create(size_t limit, const vmm_quota* parent_or_null, vmm_quota** quota);
/* Shared by this user's processes on this machine. */
vmm_status vmm_quota_named(const char* name, size_t limit, vmm_quota** quota);
void vmm_quota_destroy(vmm_quota* quota);
vmm_status vmm_quota_set_limit(vmm_quota* quota, size_t bytes);
vmm_status vmm_quota_limit(const vmm_quota* quota, size_t* bytes);
vmm_status vmm_quota_used(const vmm_quota* quota, size_t* bytes);
vmm_status vmm_quota_available(const vmm_quota* quota, size_t* bytes);

/* Arenas */

typedef enum vmm_backend {
  VMM_AUTO, /* The GPU if there is one, and else the host. */
  VMM_GPU,
  VMM_HOST
} vmm_backend;

typedef struct vmm_arena_options {
  size_t struct_size;
  size_t max_cached_bytes;
  size_t max_host_bytes;
  bool huge_pages;
  bool renew_addresses;
  vmm_backend backend;
  unsigned threads;
  size_t margin;
  const vmm_quota* quota;
  int (*on_progress)(size_t done, size_t total, void* user);
  /* For failures that no call can return. It may run in the middle of a call, so it can read
   * counters, but must not allocate, free, pause or resume. */
  void (*on_error)(const char* message, void* user);
  void* user; /* For all four callbacks. */
  void (*trace_begin)(const char* name, void* user);
  void (*trace_end)(void* user);
} vmm_arena_options;

#define VMM_ARENA_OPTIONS_INIT \
  {sizeof(vmm_arena_options),  \
   VMM_UNLIMITED,              \
   VMM_UNLIMITED,              \
   true,                       \
   false,                      \
   VMM_AUTO,                   \
   0,                          \
   0,                          \
   0,                          \
   0,                          \
   0,                          \
   0,                          \
   0,                          \
   0}

/* Null `options` are the defaults, here and below. */
vmm_status vmm_arena_create(int device, const vmm_arena_options* options, vmm_arena** arena);
/* Its memory goes too, once its buffer handles and transfers are gone. */
void vmm_arena_destroy(vmm_arena* arena);

typedef struct vmm_device_info {
  size_t struct_size;
  const char* backend; /* "cuda", "hip" or "host". */
  int ordinal;
  bool has_kernels; /* For `detect_changes`, `pack`, `verify`, `vmm_load_all` and `vmm_save_ahead`.
                     */
  size_t granularity;
  bool offloading; /* If false, the calls that offload give VMM_UNAVAILABLE. */
} vmm_device_info;

vmm_status vmm_device(const vmm_arena* arena, vmm_device_info* info);
/* As the driver sees it, so other processes change it. */
vmm_status vmm_memory_info(const vmm_arena* arena, size_t* free_bytes, size_t* total_bytes);
/* These three block. The first two refuse memory of the arena that is paused, frozen or in a model
 * with no lease, and wait for a call that is changing it. */
vmm_status vmm_copy(const vmm_arena* arena, void* to, const void* from, size_t size);
vmm_status vmm_fill(const vmm_arena* arena, void* to, uint8_t value, size_t size);
vmm_status vmm_synchronize(const vmm_arena* arena);

/* Pins memory that must outlive the registration. */
vmm_status vmm_host_register(const vmm_arena* arena, void* data, size_t size, void** device_data,
                             vmm_host_registration** registration);
void vmm_host_unregister(vmm_host_registration* registration);

vmm_status vmm_set_margin(vmm_arena* arena, size_t bytes);
vmm_status vmm_get_margin(const vmm_arena* arena, size_t* bytes);
vmm_status vmm_set_max_cached_bytes(vmm_arena* arena, size_t bytes);
vmm_status vmm_set_max_host_bytes(vmm_arena* arena, size_t bytes);

/* Allocation */

vmm_status vmm_allocate(vmm_arena* arena, size_t size, const char* tag, void** data);
/* `alignment` is a power of two, and at most the device's granularity. */
vmm_status vmm_allocate_aligned(vmm_arena* arena, size_t size, size_t alignment, const char* tag,
                                void** data);
vmm_status vmm_allocate_async(vmm_arena* arena, size_t size, void* stream, const char* tag,
                              void** data);

/* Zero is the default for each member. */
typedef struct vmm_allocate_options {
  size_t struct_size;
  size_t offloaded_bytes; /* This much of its end begins on the host. */
  size_t chunk_size;      /* The unit that is offloaded: a multiple of the device's granularity. */
} vmm_allocate_options;

/* Gives the buffer pages of its own. */
vmm_status vmm_allocate_with(vmm_arena* arena, size_t size, const char* tag,
                             const vmm_allocate_options* options, void** data);
/* Waits for the device. During an announced capture it returns at once, and frees afterwards. */
vmm_status vmm_deallocate(vmm_arena* arena, void* data);
/* Frees as a destructor does: a failure goes to `on_error`, and a later call finishes the free. */
void vmm_deallocate_quietly(vmm_arena* arena, void* data);
vmm_status vmm_deallocate_async(vmm_arena* arena, void* data, void* stream);
vmm_status vmm_record_use(vmm_arena* arena, const void* data, void* stream);
vmm_status vmm_release_held(vmm_arena* arena, vmm_tags tags);
vmm_status vmm_trim(vmm_arena* arena, size_t keep, size_t* released_or_null);

typedef struct vmm_buffer_info {
  size_t struct_size;
  void* data; /* Null if the pointer is in no live buffer. */
  size_t size;
  const char* tag; /* Lasts as long as the process. */
} vmm_buffer_info;

vmm_status vmm_find(const vmm_arena* arena, const void* pointer, vmm_buffer_info* info);

/* Memory with shared ownership: it is freed when the handle and all its exports are gone. */

vmm_status vmm_buffer_create(vmm_arena* arena, size_t size, const char* tag, vmm_buffer** buffer);
vmm_status vmm_buffer_create_aligned(vmm_arena* arena, size_t size, size_t alignment,
                                     const char* tag, vmm_buffer** buffer);
vmm_status vmm_buffer_create_async(vmm_arena* arena, size_t size, void* stream, const char* tag,
                                   vmm_buffer** buffer);
vmm_status vmm_buffer_create_with(vmm_arena* arena, size_t size, const char* tag,
                                  const vmm_allocate_options* options, vmm_buffer** buffer);
void* vmm_buffer_data(const vmm_buffer* buffer);
void vmm_buffer_destroy(vmm_buffer* buffer);
/* Frees in stream order, unless an export is left. After a failure the handle is still valid. */
vmm_status vmm_buffer_destroy_async(vmm_arena* arena, vmm_buffer* buffer, void* stream);
/* Makes a one-dimensional tensor of bytes: a `DLManagedTensor` if `major_version` is 0, and else a
 * `DLManagedTensorVersioned`. */
vmm_status vmm_buffer_to_dlpack(const vmm_buffer* buffer, int major_version, void** tensor);
/* The destructor for a Python capsule that holds such a tensor. */
void vmm_dlpack_capsule_destructor(void* capsule);

/* Growable buffers: addresses whose pages come and go, with no move and no copy. */

typedef enum vmm_wait { VMM_WAIT_DEVICE, VMM_WAIT_NONE } vmm_wait;

/* A `page_size` of 0 is the device's granularity. */
vmm_status vmm_growable_create(vmm_arena* arena, size_t capacity, size_t page_size, const char* tag,
                               vmm_growable** buffer);
void vmm_growable_destroy(vmm_growable* buffer);

typedef struct vmm_growable_info {
  size_t struct_size;
  void* data;
  size_t size, capacity, page_size, committed_bytes;
} vmm_growable_info;

vmm_status vmm_growable_describe(const vmm_growable* buffer, vmm_growable_info* info);
vmm_status vmm_growable_is_committed(const vmm_growable* buffer, size_t offset, size_t size,
                                     bool* committed);
/* These two are for one thread at a time. */
vmm_status vmm_growable_resize(vmm_growable* buffer, size_t size, vmm_wait wait);
vmm_status vmm_growable_commit_ahead(vmm_growable* buffer, size_t size);
vmm_status vmm_growable_commit(vmm_growable* buffer, size_t offset, size_t size);
vmm_status vmm_growable_commit_offloaded(vmm_growable* buffer, size_t offset, size_t size);
vmm_status vmm_growable_decommit(vmm_growable* buffer, size_t offset, size_t size, vmm_wait wait);
vmm_status vmm_growable_alias(vmm_growable* buffer, size_t offset, const vmm_growable* source,
                              size_t source_offset, size_t size, vmm_wait wait);

/* Tags */

typedef enum vmm_contents {
  VMM_CONTENTS_KEEP,
  VMM_CONTENTS_FROZEN,
  VMM_CONTENTS_DISCARD,
  VMM_CONTENTS_ZERO,
  VMM_CONTENTS_POISON
} vmm_contents;
typedef enum vmm_storage { VMM_STORAGE_HOST, VMM_STORAGE_DISK, VMM_STORAGE_SPILL } vmm_storage;
enum vmm_mark { VMM_MARK_INHERIT, VMM_MARK_KEEP, VMM_MARK_SKIP };
typedef enum vmm_access { VMM_ACCESS_NONE, VMM_ACCESS_READ, VMM_ACCESS_READ_WRITE } vmm_access;
typedef enum vmm_property {
  VMM_PROPERTY_SHAREABLE = 1,
  VMM_PROPERTY_RDMA = 2,
  VMM_PROPERTY_UNCLEARED = 4 /* It needs no support, so `vmm_supported_properties` leaves it out. */
} vmm_property;

/* Zero is the default for each member. */
typedef struct vmm_tag_options {
  size_t struct_size;
  vmm_contents contents;
  vmm_storage storage;
  bool retain;
  bool detect_changes;
  bool pack;
  bool verify;
  const char* directory;
  int (*before_unmap)(void* user);
  int (*after_remap)(void* user);
  void* user;
  bool overflow; /* What does not fit on the device is allocated offloaded. */
} vmm_tag_options;

vmm_status vmm_configure(vmm_arena* arena, const char* tag, const vmm_tag_options* options);

typedef enum vmm_option {
  VMM_OPTION_CONTENTS = 1,
  VMM_OPTION_STORAGE = 2,
  VMM_OPTION_RETAIN = 4,
  VMM_OPTION_DETECT_CHANGES = 8,
  VMM_OPTION_PACK = 16,
  VMM_OPTION_VERIFY = 32,
  VMM_OPTION_DIRECTORY = 64,
  VMM_OPTION_BEFORE_UNMAP = 128, /* Each hook keeps the `user` that it was given with. */
  VMM_OPTION_AFTER_REMAP = 256,
  VMM_OPTION_OVERFLOW = 512
} vmm_option;

/* Takes only the `members`, a sum of `vmm_option` values, from `options`. The rest stay. */
vmm_status vmm_update(vmm_arena* arena, const char* tag, const vmm_tag_options* options,
                      unsigned members);
/* Fills in all but the hooks and their `user`. `directory` lasts as long as the process. */
vmm_status vmm_get_options(const vmm_arena* arena, const char* tag, vmm_tag_options* options);
/* Gives a sorted, null-terminated array. */
vmm_status vmm_list_tags(const vmm_arena* arena, char*** names);
void vmm_names_destroy(char** names);
/* For a buffer of at least a page that was not allocated in stream order. It copies nothing. */
vmm_status vmm_move_buffer(vmm_arena* arena, const void* data, const char* tag);
/* Forgets a tag that has no buffers. */
vmm_status vmm_remove_tag(vmm_arena* arena, const char* tag);
vmm_status vmm_mark(vmm_arena* arena, const void* data, size_t size, enum vmm_mark mark);
vmm_status vmm_freeze(vmm_arena* arena, const char* tag);
vmm_status vmm_unfreeze(vmm_arena* arena, const char* tag);
vmm_status vmm_set_limit(vmm_arena* arena, const char* tag, size_t bytes);
/* `properties` is a sum of `vmm_property` values. */
vmm_status vmm_set_properties(vmm_arena* arena, const char* tag, unsigned properties);
vmm_status vmm_supported_properties(const vmm_arena* arena, unsigned* properties);
vmm_status vmm_set_access(vmm_arena* arena, const char* tag, int peer, vmm_access access);
vmm_status vmm_tag_contents(const vmm_arena* arena, const char* tag, vmm_contents* contents);
vmm_status vmm_is_paused(const vmm_arena* arena, const char* tag, bool* paused);
vmm_status vmm_is_frozen(const vmm_arena* arena, const char* tag, bool* frozen);
/* False if `pointer` is in a tag that is paused or frozen, or that a call is changing. */
vmm_status vmm_is_writable(const vmm_arena* arena, const void* pointer, bool* writable);
vmm_status vmm_generation(const vmm_arena* arena, const char* tag, uint64_t* generation);

/* Sharing with another process, over a connected Unix socket. The calls block. */

/* The buffer's tag must be shareable. It cannot be paused until every import is unmapped or gone.
 */
vmm_status vmm_export_buffer(vmm_arena* arena, const void* data, int socket);
/* Maps what was sent on the arena's device. The import is in no tag and no quota. */
vmm_status vmm_import_buffer(const vmm_arena* arena, int socket, vmm_access access,
                             vmm_import** imported);
void* vmm_import_data(const vmm_import* imported);
size_t vmm_import_size(const vmm_import* imported);
bool vmm_import_is_mapped(const vmm_import* imported);
/* These two are for one thread at a time. The first lets go of the memory and keeps the addresses,
 * and the second maps what was sent next at them. */
vmm_status vmm_import_unmap(vmm_import* imported);
vmm_status vmm_import_remap(vmm_import* imported, int socket);
void vmm_import_destroy(vmm_import* imported);

/* Pausing. A `report` may be null. */

typedef struct vmm_report {
  size_t struct_size;
  size_t released_bytes, restored_bytes, kept_bytes, saved_bytes, loaded_bytes, hoarded_bytes;
  size_t offloaded_bytes;
  double wait_seconds, scan_seconds, pin_seconds, copy_seconds, map_seconds, total_seconds;
} vmm_report;

vmm_status vmm_prepare(vmm_arena* arena, vmm_tags tags, vmm_report* report);
vmm_status vmm_pause(vmm_arena* arena, vmm_tags tags, vmm_report* report);
vmm_status vmm_resume(vmm_arena* arena, vmm_tags tags, vmm_report* report);
/* After a failure `in` is still paused, and each tag of `out` is resident or paused. */
vmm_status vmm_swap(vmm_arena* arena, vmm_tags out, vmm_tags in, vmm_report* report);

typedef struct vmm_range {
  const void* data;
  size_t size; /* Except for `find_unused`, VMM_UNLIMITED means the whole buffer. */
} vmm_range;

/* For one call. Zero is the default for each member. */
typedef struct vmm_pause_options {
  size_t struct_size;
  /* Lists bytes that need not be saved. The array must last until the call returns. */
  int (*find_unused)(const vmm_range** ranges, size_t* count, void* user);
  void* user;
  bool overrides_contents; /* If true, `contents` stands in for each tag's own. */
  vmm_contents contents;
  /* Called once, when all that is left of the call cannot fail. */
  int (*confirm)(void* user);
} vmm_pause_options;

/* For one call. Zero is the default for each member. */
typedef struct vmm_resume_options {
  size_t struct_size;
  int (*confirm)(void* user); /* Called once the contents are back, before any backup is dropped. */
  void* user;
  const vmm_range* order; /* The bytes that are to arrive first. */
  size_t order_count;
  /* For `vmm_resume_with`, which then loads what fits, and calls it whenever the device is full.
   * If it returns true the resume tries again, and otherwise it fails as usual. */
  bool (*wait_for_room)(void* user);
  bool keep_offloaded; /* Only end the pause, and leave offloaded memory on the host. */
} vmm_resume_options;

/* For a framework that has to follow all of an arena's tags, whoever changes them. Zero is the
 * default for each member. */
typedef struct vmm_arena_hooks {
  size_t struct_size;
  int (*before_unmap)(vmm_tags tags, void* user);
  int (*after_change)(vmm_tags tags, void* user);
  /* For calls that give none. The array is copied as soon as this returns. */
  int (*find_unused)(const vmm_range** ranges, size_t* count, void* user);
  /* Called once, on any thread, when the others are no longer needed; also if setting them fails.
   */
  void (*release)(void* user);
  void* user;
} vmm_arena_hooks;

/* Replaces all of them, at any time. A call that is running keeps those that it began with. */
vmm_status vmm_set_hooks(vmm_arena* arena, const vmm_arena_hooks* hooks);

vmm_status vmm_prepare_with(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                            vmm_report* report);
vmm_status vmm_pause_with(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                          vmm_report* report);
vmm_status vmm_resume_with(vmm_arena* arena, vmm_tags tags, const vmm_resume_options* options,
                           vmm_report* report);
vmm_status vmm_swap_with(vmm_arena* arena, vmm_tags out, vmm_tags in,
                         const vmm_pause_options* options, vmm_report* report);
/* Saves while the device works, so that the next pause copies only what has changed since. */
vmm_status vmm_save_ahead(vmm_arena* arena, vmm_tags tags, const vmm_pause_options* options,
                          vmm_report* report);
/* Pauses the tags, but gives back only `bytes`, rounded up to whole chunks. */
vmm_status vmm_release(vmm_arena* arena, vmm_tags tags, size_t bytes,
                       const vmm_pause_options* options, vmm_report* report);
/* As `vmm_prepare`, but only for what a release of `bytes` would save. */
vmm_status vmm_prepare_release(vmm_arena* arena, vmm_tags tags, size_t bytes, vmm_report* report);

/* `order` is null, or a null-terminated array of pointers into the buffers to load first. */
vmm_status vmm_pause_async(vmm_arena* arena, vmm_tags tags, vmm_transfer** transfer);
vmm_status vmm_resume_async(vmm_arena* arena, vmm_tags tags, const void* const* order,
                            vmm_transfer** transfer);
vmm_status vmm_swap_async(vmm_arena* arena, vmm_tags out, vmm_tags in, const void* const* order,
                          vmm_transfer** transfer);
/* The `user` of the options must last until the transfer has ended. */
vmm_status vmm_resume_async_with(vmm_arena* arena, vmm_tags tags, const vmm_resume_options* options,
                                 vmm_transfer** transfer);
vmm_status vmm_swap_async_with(vmm_arena* arena, vmm_tags out, vmm_tags in,
                               const vmm_resume_options* options, vmm_transfer** transfer);
/* Holds back later work on `stream` until the buffer around `data` has arrived. */
vmm_status vmm_transfer_block(vmm_transfer* transfer, void* stream, const void* data);
vmm_status vmm_transfer_block_range(vmm_transfer* transfer, void* stream, const void* data,
                                    size_t size);
vmm_status vmm_transfer_is_done(const vmm_transfer* transfer, bool* done);
vmm_status vmm_transfer_wait(vmm_transfer* transfer, vmm_report* report);
/* Waits for the end. */
void vmm_transfer_destroy(vmm_transfer* transfer);

vmm_status vmm_read_backup(const vmm_arena* arena, void* to, const void* data, size_t size);
/* `*view` is null unless the bytes lie plain and in one run. It lasts until the tag is resumed. */
vmm_status vmm_view_backup(const vmm_arena* arena, const void* data, size_t size,
                           const void** view);
/* The same, also for a resident tag that retains its backup: what its last pause saved. */
vmm_status vmm_view_retained_backup(const vmm_arena* arena, const void* data, size_t size,
                                    const void** view);
/* To VMM_STORAGE_HOST or VMM_STORAGE_DISK: all or none. */
vmm_status vmm_move_backups(vmm_arena* arena, vmm_tags tags, vmm_storage to, size_t* moved_or_null);
vmm_status vmm_drop_backups(vmm_arena* arena, vmm_tags tags);

/* Offloading: host memory at the same addresses. Kernels, copies and graphs go on working, at the
 * link's speed. Memory moves in whole chunks, and `vmm_resume` brings all of it back. */

/* Offloads `bytes` more of the tags, or with VMM_UNLIMITED all. */
vmm_status vmm_offload(vmm_arena* arena, vmm_tags tags, size_t bytes, vmm_report* report);
/* Returns at once, and gets the host memory for such a call in the background. */
vmm_status vmm_prepare_offload(vmm_arena* arena, vmm_tags tags, size_t bytes);
/* These two move every chunk that a range touches. Each range lies in one buffer. */
vmm_status vmm_offload_ranges(vmm_arena* arena, const vmm_range* ranges, size_t count,
                              vmm_report* report);
vmm_status vmm_resume_ranges(vmm_arena* arena, const vmm_range* ranges, size_t count,
                             vmm_report* report);
/* Where the CPU can read offloaded bytes, up to the end of their chunk, until that moves or is
 * freed. `*view` is null if the chunk is not offloaded. */
vmm_status vmm_view_offloaded(const vmm_arena* arena, const void* data, size_t size,
                              const void** view, size_t* view_size);

/* Files as backups */

typedef struct vmm_file {
  size_t struct_size;
  const char* path;
  /* If set, it stands in for the file, and `path` only names it. Several threads call it at once,
   * in the load and in every resume. It fills all `size` bytes and returns 0. */
  int (*read)(uint64_t offset, void* to, size_t size, void* user);
  /* Called once, on any thread, when `read` is no longer needed; also after a load that fails. */
  void (*release)(void* user);
  void* user;
  /* A promise that nobody writes to the file. It then is a backup even where it cannot be
   * protected from writers. */
  bool immutable;
} vmm_file;

typedef struct vmm_load_range {
  void* data;
  size_t size;
  uint64_t offset; /* In the file. */
} vmm_load_range;

/* Fills ranges of buffers from a file, which then is their backup. */
vmm_status vmm_load_all(vmm_arena* arena, const vmm_file* file, const vmm_load_range* ranges,
                        size_t count, vmm_report* report);

/* Groups: arenas of one backend that change at the same time, and all or none. Each arena's
 * callbacks run on a thread of its own, but `confirm` runs once for all. `reports` is null, or has
 * one for each arena. */

vmm_status vmm_group_create(vmm_arena* const* arenas, size_t count, vmm_group** group);
void vmm_group_destroy(vmm_group* group);
vmm_status vmm_group_pause(vmm_group* group, vmm_tags tags, const vmm_pause_options* options,
                           vmm_report* reports);
vmm_status vmm_group_resume(vmm_group* group, vmm_tags tags, vmm_report* reports);
vmm_status vmm_group_swap(vmm_group* group, vmm_tags out, vmm_tags in,
                          const vmm_pause_options* options, vmm_report* reports);
vmm_status vmm_group_offload(vmm_group* group, vmm_tags tags, size_t bytes, vmm_report* reports);

/* Residencies: more models than fit. Times are in seconds. */

vmm_status vmm_residency_create(vmm_arena* arena, vmm_residency** residency);
/* Waits for a wake that is running. */
void vmm_residency_destroy(vmm_residency* residency);

/* Zero is the default for each member. */
typedef struct vmm_model_options {
  size_t struct_size;
  int priority;
  bool pinned;
  bool has_idle_timeout;
  double minimum_stay;
  double idle_timeout;
} vmm_model_options;

struct vmm_model_stats {
  size_t struct_size;
  bool is_awake;
  size_t leases, waiters;
  uint64_t hits, misses, wakes, failed_wakes, evictions, timeouts, loaded_bytes, saved_bytes;
  double wait_seconds;
};

vmm_status vmm_model_add(vmm_residency* residency, const char* model, vmm_tags tags,
                         const vmm_model_options* options);
vmm_status vmm_model_configure(vmm_residency* residency, const char* model,
                               const vmm_model_options* options);
vmm_status vmm_model_get_options(const vmm_residency* residency, const char* model,
                                 vmm_model_options* options);
vmm_status vmm_model_remove(vmm_residency* residency, const char* model);
vmm_status vmm_model_prefetch(vmm_residency* residency, const char* model);
vmm_status vmm_model_sleep(vmm_residency* residency, const char* model);
/* The same for several models, or for all with VMM_ALL_TAGS. If one is refused, all are. */
vmm_status vmm_models_prefetch(vmm_residency* residency, vmm_tags models);
vmm_status vmm_models_sleep(vmm_residency* residency, vmm_tags models);
/* Evicts idle models until the device has `bytes` free for memory outside the arena. It evicts
 * nothing if that would not be enough, waits for no lease, and does nothing in a callback. */
vmm_status vmm_residency_make_room(vmm_residency* residency, size_t bytes,
                                   size_t* released_or_null);
vmm_status vmm_model_stats(const vmm_residency* residency, const char* model,
                           struct vmm_model_stats* stats);
/* As `vmm_list_tags`. */
vmm_status vmm_list_models(const vmm_residency* residency, char*** names);

/* Zero is the default for each member. */
typedef struct vmm_acquire_options {
  size_t struct_size;
  bool streamed;    /* Return before the contents have arrived: see `vmm_lease_block`. */
  bool has_timeout; /* If false, the timeout is 300. */
  double timeout;
  const vmm_range* order;
  size_t order_count;
  int (*check_cancelled)(void* user); /* Called about every 10 ms while the call waits. */
  void* user;
} vmm_acquire_options;

vmm_status vmm_acquire(vmm_residency* residency, const char* model,
                       const vmm_acquire_options* options, vmm_lease** lease);
/* As `vmm_transfer_block_range`. */
vmm_status vmm_lease_block(const vmm_lease* lease, void* stream, const void* data, size_t size);
vmm_status vmm_lease_wait(const vmm_lease* lease);
/* These two destroy the handle. After a failure it is still valid. */
void vmm_lease_end(vmm_lease* lease);
vmm_status vmm_lease_end_after(vmm_lease* lease, void* stream);

/* Weight streaming: a model that is larger than its device memory. A layer's bytes are at its
 * addresses only during a use of it, and are read-only, unless it is `always_resident`. */

typedef struct vmm_layer_part {
  size_t offset; /* In the layer. */
  size_t size;
  const void* data;     /* Host or device memory, which only `vmm_streamer_create` reads. */
  const vmm_file* file; /* Used if `data` is null. Parts can share one, which is released once. */
  uint64_t file_offset;
} vmm_layer_part;

typedef struct vmm_streamed_layer {
  size_t size;
  const vmm_layer_part* parts; /* They must not overlap. Bytes that are in none are zeros. */
  size_t part_count;
  unsigned slot; /* Layers that are in use at the same time need different numbers. */
  bool always_resident;
} vmm_streamed_layer;

typedef enum vmm_layer_place {
  VMM_LAYER_PLACE_RESIDENT,
  VMM_LAYER_PLACE_DEVICE,
  VMM_LAYER_PLACE_HOST,
  VMM_LAYER_PLACE_FILE
} vmm_layer_place;

/* In bytes a second. The streamer measures those that are zero. */
typedef struct vmm_streaming_speeds {
  double link, unpack, file;
} vmm_streaming_speeds;

typedef struct vmm_streaming_options {
  size_t struct_size;
  size_t device_bytes; /* Zero stands for the least that works. */
  size_t host_bytes;
  const double* layer_seconds; /* Null, or one for each layer. */
  vmm_streaming_speeds speeds;
} vmm_streaming_options;

#define VMM_STREAMING_OPTIONS_INIT \
  {sizeof(vmm_streaming_options), VMM_UNLIMITED, VMM_UNLIMITED, 0, {0, 0, 0}}

typedef struct vmm_streaming_stats {
  size_t struct_size;
  size_t device_bytes, host_bytes, least_device_bytes, copied_bytes;
  double pass_seconds;
  vmm_streaming_speeds speeds;
} vmm_streaming_stats;

/* `layers` are in the order in which a pass uses them. */
vmm_status vmm_streamer_create(vmm_arena* arena, const char* tag, const vmm_streamed_layer* layers,
                               size_t count, const vmm_streaming_options* options,
                               vmm_streamer** streamer);
/* Its memory goes too, once its uses have ended. */
void vmm_streamer_destroy(vmm_streamer* streamer);
vmm_status vmm_streamer_layer_count(const vmm_streamer* streamer, size_t* count);
vmm_status vmm_streamer_data(const vmm_streamer* streamer, size_t layer, const void** data);
vmm_status vmm_streamer_place(const vmm_streamer* streamer, size_t layer, vmm_layer_place* place);
vmm_status vmm_streamer_stats(const vmm_streamer* streamer, vmm_streaming_stats* stats);
/* Gives the layer its bytes for the work that is queued on `stream` until the use ends. */
vmm_status vmm_streamer_use(vmm_streamer* streamer, void* stream, size_t layer,
                            vmm_layer_use** use);
/* Put it around the launch of a graph that holds uses. */
vmm_status vmm_streamer_use_in_replay(vmm_streamer* streamer, void* stream, vmm_layer_use** use);
/* These two destroy the handle, even after a failure. The second reports that to `on_error`. */
vmm_status vmm_layer_use_end(vmm_layer_use* use);
void vmm_layer_use_end_quietly(vmm_layer_use* use);
/* Copies to host or device memory, and waits. It needs no use. */
vmm_status vmm_streamer_read(const vmm_streamer* streamer, void* to, size_t layer, size_t offset,
                             size_t size);
/* These three choose each layer's place anew, between passes. */
vmm_status vmm_streamer_set_budget(vmm_streamer* streamer, size_t device_bytes,
                                   const size_t* host_bytes_or_null);
vmm_status vmm_streamer_set_layer_seconds(vmm_streamer* streamer, const double* seconds,
                                          size_t count);
vmm_status vmm_streamer_tune(vmm_streamer* streamer, int (*pass)(void* user), void* user);
/* Says that no graph which has captured a use will be launched again, so the plan may change. */
vmm_status vmm_streamer_forget_graphs(vmm_streamer* streamer);

/* Graph captures. A wait for the whole device breaks any thread's capture, unless that is announced
 * to the library. These hold for all arenas on a GPU, and do not initialise the driver. */

/* Call it before this thread begins a capture. Until `vmm_capture_end`, a call that must wait for
 * the device first waits for the capture, or gives VMM_INVALID_STATE on this thread. */
vmm_status vmm_capture_begin(int device, vmm_capture** capture);
/* On any thread, once the capture has ended. It finishes the frees that came meanwhile. */
void vmm_capture_end(vmm_capture* capture);
/* For the program's own waits for the device: waits for announced captures, and keeps other threads
 * from beginning one. It can be nested. On a capturing thread it gives VMM_INVALID_STATE. */
vmm_status vmm_capture_exclusion_begin(int device, vmm_capture_exclusion** exclusion);
void vmm_capture_exclusion_end(vmm_capture_exclusion* exclusion);

/* Deep sleep: the process gives back all its device memory, with its contexts. It needs CUDA,
 * driver 570 and nvidia-smi. Any call of this library that needs the driver ends it first. Until
 * then the program must not call CUDA: most calls wait until the sleep has ended. */

/* It waits for announced captures. Pause first, since the driver copies the rest slowly. */
vmm_status vmm_deep_sleep_begin(void);
/* Does nothing outside a deep sleep. After VMM_OUT_OF_MEMORY it can be tried again. */
vmm_status vmm_deep_sleep_end(void);
bool vmm_deep_sleep_is_asleep(void);
/* What `vmm_deep_sleep_end` needs to be free on a GPU, and what is. They do not end the sleep. */
vmm_status vmm_deep_sleep_needed_bytes(int device, size_t* bytes);
vmm_status vmm_deep_sleep_free_bytes(int device, size_t* bytes);

/* Statistics */

struct vmm_stats {
  size_t struct_size;
  size_t live_buffers, live_bytes, resident_bytes, paused_bytes, cached_bytes, pending_bytes;
  size_t held_bytes, reserved_bytes, backup_bytes, disk_bytes, offloaded_bytes;
};

vmm_status vmm_stats(const vmm_arena* arena, vmm_tags tags, struct vmm_stats* stats);
vmm_status vmm_host_bytes(const vmm_arena* arena, size_t* bytes);
vmm_status vmm_to_json(const vmm_arena* arena, char** text);
void vmm_text_destroy(char* text);

/* Allocator hooks */

/* The arena that the hooks use for `device`. It is made at first use and never destroyed, so
 * `options` are refused later. VMM_AUTO means VMM_GPU here. */
vmm_status vmm_process_arena(int device, const vmm_arena_options* options, vmm_arena** arena);
/* The same arena, or null if it has not been made. */
vmm_arena* vmm_process_arena_if_open(int device);
/* The tag that hooks use on this thread and device. Null, as at first, means the process's. */
vmm_status vmm_set_thread_tag(int device, const char* tag);
const char* vmm_thread_tag(int device);
vmm_status vmm_set_process_tag(const char* tag);

/* For hooks that are told no device. The first uses the thread's current one, and gives null after
 * any failure. The second finds the device by the address. */
void* vmm_malloc(size_t size);
void vmm_free(void* data);
/* For torch.cuda.memory.CUDAPluggableAllocator. Out of memory gives null. PyTorch would take any
 * null for that, so other failures end in `vmm_throw_last_error`. */
void* vmm_torch_malloc(size_t size, int device, void* stream);
void vmm_torch_free(void* data, size_t size, int device, void* stream);
/* Throws `std::runtime_error`, for a hook in C that a C++ framework calls. */
void vmm_throw_last_error(void);
/* For cupy.cuda.CFunctionAllocator. `tag` is a string, or null for the thread's. */
void* vmm_cupy_malloc(void* tag, size_t size, int device);
void vmm_cupy_free(void* tag, void* data, int device);

/* The two calls that open an arena first check that the library is of this header's release. */
static inline vmm_status vmm_check_version_and_open(
    vmm_status (*open_arena)(int, const vmm_arena_options*, vmm_arena**), int device,
    const vmm_arena_options* options, vmm_arena** arena) {
  const vmm_status status = vmm_check_version(VMM_HEADER_VERSION);
  return status != VMM_OK ? status : open_arena(device, options, arena);
}
#define vmm_arena_create(...) vmm_check_version_and_open(vmm_arena_create, __VA_ARGS__)
#define vmm_process_arena(...) vmm_check_version_and_open(vmm_process_arena, __VA_ARGS__)

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
