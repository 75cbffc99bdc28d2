#include "errors.hpp"

#include <algorithm>
#include <limits>
#include <list>
#include <thread>
#include <utility>

#include "callback_scope.hpp"
#include "common/convert.hpp"
#include "file_callback.hpp"

namespace vmm::python {
namespace {

PyObject* errors_module = nullptr;

struct Kept {
  std::thread::id thread;
  int depth;  ///< The number of callbacks around the call that it belongs to.
  int code;   ///< 0 for an interrupt.
  Ref exception;
};

std::list<Kept>& kept() {
  static auto* list = new std::list<Kept>;
  return *list;
}

thread_local int kept_interrupts = 0;

const char* class_for(vmm_status status) {
  switch (status) {
    case VMM_INVALID_ARGUMENT: return "InvalidArgument";
    case VMM_INVALID_STATE: return "InvalidState";
    case VMM_OUT_OF_MEMORY: return "OutOfMemory";
    case VMM_UNAVAILABLE: return "Unavailable";
    case VMM_DAMAGED: return "Damaged";
    case VMM_TIMED_OUT: return "TimedOut";
    default: return "Error";
  }
}

const char* name_of(vmm_resource resource) {
  switch (resource) {
    case VMM_RESOURCE_DEVICE: return "device";
    case VMM_RESOURCE_HOST: return "host";
    case VMM_RESOURCE_ADDRESS_SPACE: return "address_space";
    case VMM_RESOURCE_QUOTA: return "quota";
    case VMM_RESOURCE_FILE_DESCRIPTORS: return "file_descriptors";
    case VMM_RESOURCE_DISK: return "disk";
  }
  return "unknown";
}

/// `error` is a copy, since a collection in here can fail another call.
Ref exception_for(const vmm_error error) {
  const Ref message = to_python(error.message);
  Ref exception =
      checked(PyObject_CallMethod(errors_module, class_for(error.status), "O", message.get()));
  const auto set = [&](const Field& field) {
    if (PyObject_SetAttrString(exception.get(), field.name, field.value.get()) != 0) {
      throw PythonError{};
    }
  };
  set({"code", error.code});
  if (error.status == VMM_OUT_OF_MEMORY) {
    set({"resource", name_of(error.resource)});
    set({"requested", error.requested});
    set({"available", error.available});
  }
  return exception;
}

/// Removes what the callbacks of the call that has just returned have left.
std::list<Kept> take_kept() {
  std::list<Kept> taken;
  for (auto next = kept().begin(); next != kept().end();) {
    const auto one = next++;
    if (one->thread != std::this_thread::get_id() || one->depth < CallbackScope::depth()) continue;
    if (one->code == 0) --kept_interrupts;
    taken.splice(taken.end(), kept(), one);
  }
  return taken;
}

}  // namespace

void load_error_classes() {
  errors_module = checked(PyImport_ImportModule("vmm._errors")).release();
}

void refuse(vmm_status status, const std::string& message) {
  throw_exception(exception_for({status, 0, message.c_str(), VMM_RESOURCE_HOST, 0, 0}));
}

Ref last_error() {
  const vmm_error& error = *vmm_last_error();
  Ref from_file = error.status == VMM_CANCELLED ? FileCallback::take_failure(error.code) : Ref{};
  return from_file ? std::move(from_file) : exception_for(error);
}

int next_failure_code() noexcept {
  static int code = 0;
  code = code % std::numeric_limits<int>::max() + 1;
  return code;
}

void keep_failure(int code, Ref exception) {
  kept().push_back(
      {std::this_thread::get_id(), CallbackScope::depth() - 1, code, std::move(exception)});
}

void keep_interrupt(Ref exception) {
  keep_failure(0, std::move(exception));
  ++kept_interrupts;
}

bool is_interrupted() noexcept { return kept_interrupts != 0; }

void check(vmm_status status) {
  const std::list<Kept> taken = take_kept();
  // KeyboardInterrupt and SystemExit must not be lost behind an earlier failure.
  auto found = std::ranges::find_if(taken, [](const Kept& one) {
    return one.code == 0 || PyErr_GivenExceptionMatches(one.exception.get(), PyExc_Exception) == 0;
  });
  if (found == taken.end() && status == VMM_CANCELLED) {
    found = std::ranges::find(taken, vmm_last_error()->code, &Kept::code);
  }
  if (found != taken.end()) throw_exception(found->exception);
  if (status != VMM_OK) throw_exception(last_error());
}

void refuse_if_threads_were_stopped() {
  if (!CallbackScope::any_was_stopped()) return;
  refuse(VMM_INVALID_STATE, "the interpreter is exiting, and has stopped a thread in a callback");
}

}  // namespace vmm::python
