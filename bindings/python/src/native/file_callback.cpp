#include "file_callback.hpp"

#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "callback_scope.hpp"
#include "common/convert.hpp"
#include "errors.hpp"
#include "host_memory.hpp"

namespace vmm::python {
namespace {

/// By their codes.
std::map<int, FileCallback*>& file_callbacks() {
  static auto* all = new std::map<int, FileCallback*>;
  return *all;
}

}  // namespace

FileCallback::FileCallback(Ref function)
    : function_(std::move(function)), code_(next_failure_code()) {
  file_callbacks().emplace(code_, this);
}

FileCallback::~FileCallback() { file_callbacks().erase(code_); }

std::shared_ptr<FileCallback> FileCallback::attach(vmm_file& file, Ref function) {
  auto callback = std::make_shared<FileCallback>(std::move(function));
  callback->self_ = callback;
  file.read = read;
  file.release = release;
  file.user = callback.get();
  return callback;
}

Ref FileCallback::take_failure(int code) {
  const auto found = file_callbacks().find(code);
  return found != file_callbacks().end() ? std::move(found->second->failure_) : Ref{};
}

int FileCallback::read(std::uint64_t offset, void* to, std::size_t size, void* user) noexcept {
  FileCallback& self = *static_cast<FileCallback*>(user);
  const CallbackScope scope;
  if (!scope.is_open()) return self.code_;
  const bool is_done = attempt([&] {
    const auto bytes = readable(checked(PyObject_CallFunctionObjArgs(
        self.function_.get(), to_python(offset).get(), to_python(size).get(), nullptr)));
    if (bytes.size != size) {
      refuse(VMM_DAMAGED, "the function that stands in for a file gave " +
                              std::to_string(bytes.size) + " bytes at offset " +
                              std::to_string(offset) + ", and not " + std::to_string(size));
    }
    without_gil([&] { return std::memcpy(to, bytes.data, size); });
  });
  if (is_done) return 0;
  self.failure_ = take_exception();
  return self.code_;
}

// This can run under the lock of PyTorch's allocator, for which a thread with the GIL may be
// waiting. So it leaves the function to the main thread, which also does for earlier ones.
void FileCallback::release(void* user) noexcept {
  auto* self = static_cast<FileCallback*>(user);
  self->next_released_ = released;
  while (!released.compare_exchange_weak(self->next_released_, self)) continue;
  if (Py_IsInitialized() != 0) Py_AddPendingCall(destroy_released, nullptr);
}

int FileCallback::destroy_released(void* /*unused*/) noexcept {
  for (FileCallback* rest = released.exchange(nullptr); rest != nullptr;) {
    const std::shared_ptr<FileCallback> last_share = std::move(rest->self_);
    rest = rest->next_released_;
  }
  return 0;
}

}  // namespace vmm::python
