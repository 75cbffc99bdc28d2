#pragma once

// CuPy keeps freed memory in a pool, which it empties only when the driver refuses an allocation.
// The shim cannot use a refusal for that, since a program that has turned the pool off would fail.
// It calls CuPy through Python's stable ABI instead.

#include <dlfcn.h>

#include <functional>

#include "shim/turns/loaded_libraries.hpp"

namespace vmm::run {

class CupyCache {
 public:
  [[nodiscard]] static bool is_loaded() { return is_library_loaded("/cupy/"); }

  /// Runs `work` with Python's global lock, if Python is running. If Python ends meanwhile, it may
  /// end this thread with `pthread_exit`. So call it on a thread of the shim's, outside `noexcept`.
  static void with_interpreter(const std::function<void(const CupyCache&)>& work) {
    const auto is_running = python<int()>("Py_IsInitialized");
    if (is_running == nullptr || is_running() == 0) return;
    const int state = python<int()>("PyGILState_Ensure")();
    work(CupyCache{});
    python<void(int)>("PyGILState_Release")(state);
  }

  /// As `cupy.get_default_memory_pool().free_all_blocks()`, which is for the current device.
  void empty() const {
    void* const modules = python<void*(const char*)>("PySys_GetObject")("modules");
    if (modules == nullptr) return;
    void* const cupy = python<void*(void*, const char*)>("PyDict_GetItemString")(modules, "cupy");
    void* const pool = call_method(cupy, "get_default_memory_pool");
    void* const none = call_method(pool, "free_all_blocks");
    python<void()>("PyErr_Clear")();  // CuPy may still be being imported.
    for (void* const result : {none, pool}) python<void(void*)>("Py_DecRef")(result);
  }

 private:
  CupyCache() = default;

  template <class Function>
  static Function* python(const char* name) {
    return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
  }

  /// Null if `object` is, or if the call fails.
  static void* call_method(void* object, const char* name) {
    using CallMethod = void*(void*, const char*, const char*, ...);
    if (object == nullptr) return nullptr;
    return python<CallMethod>("PyObject_CallMethod")(object, name, nullptr);
  }
};

}  // namespace vmm::run
