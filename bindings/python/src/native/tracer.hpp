#pragma once

#include <cstddef>

#include "common/python.hpp"
#include "vmm.h"

namespace vmm::python {

/// A tracer's two Python functions. libvmm passes no `user` to a tracer, so each one that exists
/// has a pair of C functions to itself, out of a fixed number.
class Tracer {
 public:
  /// Puts the C functions in `options`.
  Tracer(Ref begin, Ref end, vmm_arena_options& options);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  void begin(const char* name) const noexcept { trace(begin_, name); }
  void end() const noexcept { trace(end_, nullptr); }

  void traverse(Visitor& visit) const {
    visit(begin_);
    visit(end_);
  }

 private:
  static void trace(const Ref& function, const char* name_or_null) noexcept;

  Ref begin_;
  Ref end_;
  std::size_t slot_;
};

}  // namespace vmm::python
