#pragma once

#include <memory>

#include "common/python.hpp"
#include "errors.hpp"
#include "warnings.hpp"

namespace vmm::python {

template <auto Destroy>
struct DestroyWithoutGil {
  void operator()(auto* handle) const noexcept {
    without_gil([&] { Destroy(handle); });
    warn_of_failures();
  }
};

/// Owns a handle of vmm.h.
template <class T, void (*Destroy)(T*)>
using Handle = std::unique_ptr<T, DestroyWithoutGil<Destroy>>;

/// Like `ask`, but `handle` owns the result even if an interrupt is raised after a success.
template <class T, class Destroy, class Function, class... Arguments>
void acquire(std::unique_ptr<T, Destroy>& handle, Function function, Arguments... arguments) {
  run([&] {
    T* result = nullptr;
    const vmm_status status = function(arguments..., &result);
    handle.reset(result);
    return status;
  });
}

}  // namespace vmm::python
