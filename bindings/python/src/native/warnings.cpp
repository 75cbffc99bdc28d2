#include "warnings.hpp"

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "common/python.hpp"
#include "vmm.h"

namespace vmm::python {
namespace {

struct UnreportedFailure {
  std::string message;
  UnreportedFailure* next;
};

/// The newest comes first. It has no lock, which a forked child could find taken.
std::atomic<UnreportedFailure*> unreported_failures;

int warn_on_main_thread(void* /*unused*/) {
  warn_of_failures();
  return 0;
}

void keep_unreported_failure(const char* message, void* /*user*/) {
  if (Py_IsInitialized() == 0) return;
  auto* const failure = new UnreportedFailure{message, nullptr};
  UnreportedFailure* older = nullptr;
  while (!unreported_failures.compare_exchange_weak(older, failure)) failure->next = older;
  if (older == nullptr) Py_AddPendingCall(warn_on_main_thread, nullptr);
}

}  // namespace

void collect_failures() noexcept {
  vmm_set_default_error_handler(keep_unreported_failure, nullptr);
}

void warn_of_failures() noexcept {
  if (unreported_failures == nullptr || Py_IsInitialized() == 0) return;
  UnreportedFailure* oldest = nullptr;
  for (UnreportedFailure* rest = unreported_failures.exchange(nullptr); rest != nullptr;) {
    UnreportedFailure* const failure = std::exchange(rest, rest->next);
    failure->next = std::exchange(oldest, failure);
  }
  const Ref pending = take_exception();
  while (oldest != nullptr) {
    const std::unique_ptr<UnreportedFailure> failure{std::exchange(oldest, oldest->next)};
    sleep_if_ended([&] {
      // A filter can make it an exception, which has nobody to go to.
      if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                           "vmm: a destructor or background work failed: %s",
                           failure->message.c_str()) != 0) {
        PyErr_WriteUnraisable(nullptr);
      }
    });
  }
  if (pending) set_exception(pending);
}

}  // namespace vmm::python
