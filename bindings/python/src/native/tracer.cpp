#include "tracer.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "callback_scope.hpp"
#include "common/convert.hpp"
#include "errors.hpp"
#include "signals.hpp"

namespace vmm::python {
namespace {

constexpr std::size_t most_tracers = 256;

std::array<const Tracer*, most_tracers> tracers;

template <std::size_t... Slots>
constexpr auto make_trace_functions(std::index_sequence<Slots...> /*slots*/) {
  return std::array{std::pair{+[](const char* name) { tracers[Slots]->begin(name); },
                              +[] { tracers[Slots]->end(); }}...};
}

constexpr auto trace_functions = make_trace_functions(std::make_index_sequence<most_tracers>{});

std::size_t free_slot() {
  const auto find = [] {
    return static_cast<std::size_t>(std::ranges::find(tracers, nullptr) - tracers.begin());
  };
  if (find() == most_tracers) PyGC_Collect();
  if (find() != most_tracers) return find();
  refuse(VMM_UNAVAILABLE,
         "at most " + std::to_string(most_tracers) + " arenas can have a tracer at once");
}

}  // namespace

Tracer::Tracer(Ref begin, Ref end, vmm_arena_options& options)
    : begin_(std::move(begin)), end_(std::move(end)), slot_(free_slot()) {
  tracers[slot_] = this;
  options.trace_begin = trace_functions[slot_].first;
  options.trace_end = trace_functions[slot_].second;
}

Tracer::~Tracer() { tracers[slot_] = nullptr; }

void Tracer::trace(const Ref& function, const char* name_or_null) noexcept {
  const CallbackScope scope;
  if (!scope.is_open()) return;
  const bool succeeded = attempt([&] {
    const Ref name = name_or_null != nullptr ? to_python(name_or_null) : Ref{};
    Ref exception = call_uninterrupted(function, name);
    if (!exception) return;
    const bool is_error = PyErr_GivenExceptionMatches(exception.get(), PyExc_Exception) != 0;
    if (is_error || !scope.is_on_python_thread()) throw_exception(exception);
    keep_interrupt(std::move(exception));
  });
  // A tracer cannot fail the call.
  if (!succeeded) sleep_if_ended([&] { PyErr_WriteUnraisable(function.get()); });
}

}  // namespace vmm::python
