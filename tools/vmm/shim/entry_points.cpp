// The functions that a program calls in place of the driver's. This file must not see cuda.h, which
// declares them with their true signatures.

#include <array>
#include <cstddef>
#include <utility>

#include "shim/call.hpp"
#include "shim/needs.hpp"

// driver_exports.inc has VMM_EXPORT(number, name) for each function of the toolkit's stub library.
#define VMM_EXPORT(number, name)                                                    \
  extern "C" [[gnu::visibility("default")]] int name(VMM_ANY_PARAMETERS) noexcept { \
    if constexpr (vmm::run::is_frequent_query(#name)) {                             \
      return vmm::run::dispatch_query(w0, w1, w2, number);                          \
    }                                                                               \
    return vmm::run::dispatch(number, VMM_THIS_CALL);                               \
  }
#include "driver_exports.inc"
#undef VMM_EXPORT

namespace vmm::run {
namespace {

using EntryPoint = int (*)(VMM_ANY_PARAMETERS) noexcept;

struct Export {
  const char* name;
  EntryPoint function;
};

#define VMM_EXPORT(number, name) {#name, name},
constexpr Export exports[] = {
#include "driver_exports.inc"
};
#undef VMM_EXPORT

template <std::size_t Number>
int spare(VMM_ANY_PARAMETERS) noexcept {
  return dispatch(std::size(exports) + Number, VMM_THIS_CALL);
}

constexpr auto spares = []<std::size_t... Numbers>(std::index_sequence<Numbers...>) {
  return std::array<EntryPoint, spare_count>{spare<Numbers>...};
}(std::make_index_sequence<spare_count>{});

}  // namespace

std::size_t export_count() noexcept { return std::size(exports); }

const char* export_name(std::size_t entry) noexcept { return exports[entry].name; }

void* entry_point(std::size_t entry) noexcept {
  const bool is_export = entry < export_count();
  return reinterpret_cast<void*>(is_export ? exports[entry].function
                                           : spares[entry - export_count()]);
}

}  // namespace vmm::run
