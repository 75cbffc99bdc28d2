#pragma once

// The calls of the driver that the shim does more to than let through.

#include <optional>
#include <string_view>
#include <vector>

#include "shim/call.hpp"
#include "shim/cuda_program.hpp"

namespace vmm::run {

/// A call of the program, with the driver's function for it.
struct DriverCall : Call {
  void* real;
  bool is_per_thread;  ///< A null stream is the thread's own, rather than the legacy one.

  [[nodiscard]] CUresult forward() const { return static_cast<CUresult>(forward_to(real)); }

  /// Makes the call with one argument replaced.
  [[nodiscard]] CUresult forward_with(std::size_t index, Word word) const {
    DriverCall changed = *this;
    changed.words.at(index) = word;
    return changed.forward();
  }

  /// For the calls whose first argument takes the address of an allocation.
  [[nodiscard]] CUresult allocate_in_driver(CUdeviceptr& address) const {
    const CUresult status = forward();
    if (status == CUDA_SUCCESS) address = result<CUdeviceptr>(0);
    return status;
  }

  /// Throws unless it succeeds.
  void pass_on() const { check(forward(), "the driver"); }

  [[nodiscard]] CUstream stream(std::size_t index) const {
    auto* const given = get<CUstream>(index);
    return given == nullptr && is_per_thread ? CU_STREAM_PER_THREAD : given;
  }

  /// An argument that the call writes its result to.
  template <class T>
  [[nodiscard]] T& result(std::size_t index) const {
    if (get<T*>(index) == nullptr) throw Failure{CUDA_ERROR_INVALID_VALUE, "an argument is null"};
    return *get<T*>(index);
  }
};

/// The driver takes memory of its own for code, stacks and streams, and does not say how much.
inline CUresult forward_with_room(Program& program, const DriverCall& call) {
  constexpr std::size_t step = std::size_t{64} << 20U;
  while (true) {
    const CUresult result = call.forward();
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
    const std::optional<int> ordinal = current_device_if_any();
    if (!ordinal) return result;
    const Device& device = program.device(*ordinal);
    if (!program.objects.give_back_unused(device).is_any)
      throw Shortage{*ordinal, device.free_bytes() + step};
  }
}

/// It runs inside the gate. It returns the call's result, or throws `Failure`.
using Handler = CUresult (*)(Program&, const DriverCall&);

struct NamedHandler {
  std::string_view name;  ///< With its version but no stream suffix; or, ending in *, a prefix.
  Handler handler;
};
/// Of those that match a function, the last counts.
using Handlers = std::vector<NamedHandler>;

Handlers allocation_handlers();
Handlers context_handlers();
Handlers copy_handlers();
Handlers graph_handlers();
Handlers mapping_handlers();
Handlers pointer_handlers();
Handlers pool_handlers();
Handlers sharing_handlers();

}  // namespace vmm::run
