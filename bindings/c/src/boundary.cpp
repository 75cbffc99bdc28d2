#include "boundary.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <set>

namespace vmm::c {
namespace {

// Nothing here has a destructor, because hooks are called while threads and the process end.
thread_local char short_message[1024];
thread_local vmm_error last_error{VMM_OK, 0, "", VMM_RESOURCE_DEVICE, 0, 0};

/// Keeps the two ends of a message that does not fit: the operation and the cause.
void keep_short_message(const char* message) noexcept {
  constexpr int end_size = (sizeof short_message - sizeof " ... ") / 2;
  const std::size_t size = std::strlen(message);
  if (size < sizeof short_message) {
    std::memmove(short_message, message, size + 1);
  } else {
    std::snprintf(short_message, sizeof short_message, "%.*s ... %s", end_size, message,
                  message + size - end_size);
  }
}

/// A copy that lasts until this thread makes the next, or ends. Null if there is no memory for it.
const char* keep_long_message(const char* message) noexcept {
  static pthread_key_t key;
  static const bool has_key = ::pthread_key_create(&key, [](void* copy) {
                                if (last_error.message == copy) last_error.message = short_message;
                                std::free(copy);
                              }) == 0;
  if (!has_key) return nullptr;
  void* earlier = ::pthread_getspecific(key);
  char* copy = ::strdup(message);
  const bool is_kept = ::pthread_setspecific(key, copy) == 0;
  std::free(is_kept ? earlier : copy);
  return is_kept ? copy : nullptr;
}

vmm_status record(vmm_status status, const char* message, int code = 0) noexcept {
  keep_short_message(message);
  const bool fits = std::strlen(message) < sizeof short_message;
  const char* whole = fits ? nullptr : keep_long_message(message);
  last_error = {status, code, whole != nullptr ? whole : short_message, VMM_RESOURCE_HOST, 0, 0};
  return status;
}

vmm_status status_of(Cause cause) noexcept {
  switch (cause) {
    case Cause::invalid_argument: return VMM_INVALID_ARGUMENT;
    case Cause::invalid_state: return VMM_INVALID_STATE;
    case Cause::out_of_memory: return VMM_OUT_OF_MEMORY;
    case Cause::unavailable: return VMM_UNAVAILABLE;
    case Cause::damaged: return VMM_DAMAGED;
    case Cause::driver: return VMM_DRIVER;
    case Cause::timed_out: return VMM_TIMED_OUT;
    case Cause::system: break;
  }
  return VMM_SYSTEM;
}

}  // namespace

vmm_status record_failure() noexcept {
  static_assert(static_cast<int>(Resource::disk) == VMM_RESOURCE_DISK);
  try {
    throw;
  } catch (const OutOfMemory& error) {
    record(VMM_OUT_OF_MEMORY, error.what(), error.code());
    last_error.resource = static_cast<vmm_resource>(error.resource());
    last_error.requested = error.requested();
    last_error.available = error.available();
    return VMM_OUT_OF_MEMORY;
  } catch (const Error& error) {
    return record(status_of(error.cause()), error.what(), error.code());
  } catch (const Refusal& error) {
    return record(error.status, error.what(), error.code);
  } catch (const std::bad_alloc&) {
    return record(VMM_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(VMM_SYSTEM, error.what());
  } catch (...) {
    return record(VMM_SYSTEM, "a callback threw");
  }
}

const char* intern(std::string_view text) {
  static std::mutex mutex;
  static auto* texts = new std::set<std::string, std::less<>>;
  const std::lock_guard lock{mutex};
  return texts->emplace(text).first->c_str();
}

// One allocation: the array, and after it the texts.
char** names_of(const std::vector<std::string>& names) {
  std::size_t text_bytes = 0;
  for (const std::string& name : names) text_bytes += name.size() + 1;
  auto** array = new char* [names.size() + 1 + text_bytes / sizeof(char*) + 1] {};
  char* text = reinterpret_cast<char*>(array + names.size() + 1);
  for (std::size_t i = 0; i < names.size(); ++i) {
    array[i] = text;
    text += names[i].copy(text, names[i].size()) + 1;
  }
  return array;
}

}  // namespace vmm::c

void vmm_names_destroy(char** names) { delete[] names; }

const vmm_error* vmm_last_error() { return &vmm::c::last_error; }
