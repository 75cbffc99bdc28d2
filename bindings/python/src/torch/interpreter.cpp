#include "interpreter.hpp"

#include <pthread.h>

#include "common/convert.hpp"

// Every CPython exports this, though the limited API does not declare it.
extern "C" int PyGILState_Check();  // NOLINT(readability-identifier-naming)

namespace vmm::torch {
namespace {

PyObject* segments_module = nullptr;
PyObject* task_scopes_variable = nullptr;
unsigned long main_thread_id = 0;

int raise_pending(void* exception) {
  python::set_exception(python::Ref::adopt(static_cast<PyObject*>(exception)));
  return -1;
}

/// No Python exception can pass through PyTorch's allocator. On the main thread it may be a signal
/// handler's, such as `KeyboardInterrupt`, so it is raised once PyTorch has returned.
void pass_on_exception() {
  if (::pthread_self() != main_thread_id) return PyErr_WriteUnraisable(nullptr);
  python::Ref exception = python::take_exception();
  if (Py_AddPendingCall(raise_pending, exception.get()) == 0) exception.release();
}

/// An exception that is being raised on this thread stays as it is.
template <class Body>
void with_gil(Body body) noexcept {
  if (Py_IsInitialized() == 0) return;
  PyGILState_STATE state{};
  python::sleep_if_ended([&] { state = PyGILState_Ensure(); });
  {
    const python::Ref raised = python::take_exception();
    if (!python::attempt(body)) pass_on_exception();
    if (raised) python::set_exception(raised);
  }
  PyGILState_Release(state);
}

template <class... Arguments>
bool ask_segments(const char* function, const char* format, Arguments... arguments) {
  bool answer = false;
  with_gil([&] {
    PyObject* result = PyObject_CallMethod(segments_module, function, format, arguments...);
    answer = python::checked(result).get() == Py_True;
  });
  return answer;
}

}  // namespace

WithoutGil::WithoutGil() noexcept {
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (state_ != nullptr) python::sleep_if_ended([&] { PyEval_RestoreThread(state_); });
}

std::unique_lock<std::recursive_mutex> lock_state() {
  static std::recursive_mutex mutex;
  std::unique_lock lock{mutex, std::defer_lock};
  // The GIL is taken back without the mutex, since at exit a daemon thread never gets it.
  while (!lock.try_lock()) {
    const WithoutGil released;
    const std::lock_guard wait{mutex};
  }
  return lock;
}

void connect_interpreter(PyObject* segments, PyObject* task_scopes, unsigned long main_thread) {
  segments_module = Py_NewRef(segments);
  task_scopes_variable = Py_NewRef(task_scopes);
  main_thread_id = main_thread;
}

bool retire_pools() { return ask_segments("retire_if_cheap", nullptr); }

bool retire_pools_for(int device, std::size_t size) {
  return ask_segments("retire_to_fit", "iK", device, static_cast<unsigned long long>(size));
}

bool evict_models_for(int device, std::size_t size) {
  return ask_segments("evict_to_fit", "iK", device, static_cast<unsigned long long>(size));
}

std::vector<std::uint64_t> scopes_of_task() {
  std::vector<std::uint64_t> serials;
  with_gil([&] {
    serials = python::from_python<std::vector<std::uint64_t>>(
        python::checked(PyObject_CallMethod(task_scopes_variable, "get", nullptr)).get());
  });
  return serials;
}

}  // namespace vmm::torch
