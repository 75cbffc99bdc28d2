// What belongs to the process and not to an arena: announced captures, and the deep sleep.

#include <memory>
#include <utility>

#include "arena.hpp"

namespace vmm::python {
namespace {

/// A handle that `end` destroys, or else the garbage collector.
template <class T, vmm_status (*Begin)(int, T**), void (*End)(T*)>
struct Announcement {
  static Ref begin(int device) {
    auto announcement = std::make_unique<Announcement>();
    acquire(announcement->handle, Begin, device);
    return Object<Announcement>::wrap(std::move(announcement));
  }

  static void end(const Held<Announcement>& announcement) { announcement->handle.reset(); }

  void traverse(Visitor& /*visit*/) const {}

  Handle<T, End> handle;
};

using Capture = Announcement<vmm_capture, vmm_capture_begin, vmm_capture_end>;
using Exclusion =
    Announcement<vmm_capture_exclusion, vmm_capture_exclusion_begin, vmm_capture_exclusion_end>;

void begin_deep_sleep(void* afterwards) {
  run([&] {
    const vmm_status status = vmm_deep_sleep_begin();
    if (status == VMM_OK && afterwards != nullptr) reinterpret_cast<void (*)()>(afterwards)();
    return status;
  });
}

void end_deep_sleep() {
  if (vmm_deep_sleep_is_asleep()) run(vmm_deep_sleep_end);
}

void keep_for_good(Ref object) { object.release(); }

}  // namespace

void define_process(PyObject* module) {
  Object<Capture>::define(module, "vmm._native.Capture", {bind<Capture::end>("end")});
  Object<Exclusion>::define(module, "vmm._native.Exclusion", {bind<Exclusion::end>("end")});
  add_functions(
      module,
      {bind<Capture::begin>("begin_capture"), bind<Exclusion::begin>("exclude_captures"),
       bind<begin_deep_sleep>("begin_deep_sleep"), bind<end_deep_sleep>("end_deep_sleep"),
       bind<vmm_deep_sleep_is_asleep>("is_in_deep_sleep"), bind<keep_for_good>("keep_for_good")});
}

}  // namespace vmm::python
