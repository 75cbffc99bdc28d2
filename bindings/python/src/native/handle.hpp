#pragma once

#include <memory>

#include "python.hpp"

namespace vmm::python {

template <auto Destroy>
struct DestroyWithoutGil {
  void operator()(auto* handle) const noexcept {
    without_gil([&] { Destroy(handle); });
  }
};

/// Owns a handle of vmm.h.
template <class T, void (*Destroy)(T*)>
using Handle = std::unique_ptr<T, DestroyWithoutGil<Destroy>>;

}  // namespace vmm::python
