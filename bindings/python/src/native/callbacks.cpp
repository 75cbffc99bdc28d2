#include "callbacks.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "callback_scope.hpp"
#include "convert.hpp"
#include "signals.hpp"

namespace vmm::python {
namespace {

/// What a callback returns when it has no exception of its own to show.
constexpr int cancelled = -1;

int next_failure_code() {
  static int code = 0;
  code = code % std::numeric_limits<int>::max() + 1;
  return code;
}

}  // namespace

template <class Body>
int Callbacks::call_back(const std::string* hook_tag, Body body) noexcept {
  const CallbackScope scope{hook_tag};
  if (!scope.is_open()) return cancelled;
  if (attempt(body)) return 0;
  const int code = next_failure_code();
  const bool is_kept = attempt([&] {
    Ref exception = take_exception();
    if (scope.is_on_python_thread()) {
      keep_failure(code, std::move(exception));
    } else if (transfers_ != 0) {
      transfer_failures_.emplace(code, std::move(exception));
    }
  });
  if (!is_kept) PyErr_Clear();
  return code;
}

template <Ref Callbacks::Hooks::* Hook>
int Callbacks::run_hook(void* user) noexcept {
  const Hooks& hooks = *static_cast<Hooks*>(user);
  return hooks.owner.call_back(&hooks.tag, [&] {
    if (const Ref exception = call_uninterrupted(hooks.*Hook)) throw_exception(exception);
  });
}

int Callbacks::report_progress(std::size_t done, std::size_t total, void* user) noexcept {
  // Inside a callback, the interrupt may belong to the call around it.
  if (is_interrupted() && CallbackScope::depth() == 0) return cancelled;
  Callbacks& self = *static_cast<Callbacks*>(user);
  if (!self.on_progress_) return 0;
  return self.call_back(nullptr, [&] {
    checked(PyObject_CallFunctionObjArgs(self.on_progress_.get(), to_python(done).get(),
                                         to_python(total).get(), nullptr));
  });
}

void Callbacks::attach(vmm_arena_options& options, Ref on_progress, Ref trace_begin,
                       Ref trace_end) {
  on_progress_ = std::move(on_progress);
  options.on_progress = report_progress;
  options.user = this;
  if (trace_begin && trace_end) {
    tracer_.emplace(std::move(trace_begin), std::move(trace_end), options);
  }
}

void Callbacks::configure(vmm_arena* arena, const std::string& tag, vmm_tag_options options,
                          Ref before_unmap, Ref after_remap) {
  if (before_unmap) options.before_unmap = run_hook<&Hooks::before_unmap>;
  if (after_remap) options.after_remap = run_hook<&Hooks::after_remap>;
  const auto hooks =
      std::make_shared<Hooks>(Hooks{*this, tag, std::move(before_unmap), std::move(after_remap)});
  options.user = hooks.get();

  refuse_if_threads_were_stopped();
  auto& kept = hooks_[tag];
  const auto replaced = kept;  // These were set before this call began.
  const vmm_status status =
      without_gil([&] { return vmm_configure(arena, tag.c_str(), &options); });
  if (status == VMM_OK) {
    std::erase_if(kept, [&](const auto& one) { return std::ranges::count(replaced, one) != 0; });
    kept.push_back(hooks);
  }
  check(status);
}

void Callbacks::transfer_ends() noexcept {
  // What is left was raised after its transfer had failed already.
  if (--transfers_ == 0) std::exchange(transfer_failures_, {});
}

Ref Callbacks::take_failure(int code) {
  auto node = transfer_failures_.extract(code);
  return node ? std::move(node.mapped()) : Ref{};
}

void Callbacks::traverse(Visitor& visit) const {
  visit(on_progress_);
  if (tracer_) tracer_->traverse(visit);
  for (const auto& [tag, kept] : hooks_) {
    for (const auto& hooks : kept) {
      visit(hooks->before_unmap);
      visit(hooks->after_remap);
    }
  }
  for (const auto& [code, exception] : transfer_failures_) visit(exception);
}

UnusedRanges::UnusedRanges(Callbacks& owner, Ref function_or_null)
    : owner_(owner), function_(std::move(function_or_null)), options_(sized<vmm_pause_options>()) {
  options_.find_unused = find;
  options_.user = this;
}

int UnusedRanges::find(const vmm_range** ranges, std::size_t* count, void* user) noexcept {
  UnusedRanges& self = *static_cast<UnusedRanges*>(user);
  return self.owner_.call_back(nullptr, [&] {
    self.ranges_.clear();
    for_each_item(checked(PyObject_CallNoArgs(self.function_.get())).get(), [&](PyObject* item) {
      const auto pair = from_python<std::vector<std::size_t>>(item);
      if (pair.size() != 2) refuse(VMM_INVALID_ARGUMENT, "unused must give (address, size) pairs");
      self.ranges_.push_back({reinterpret_cast<const void*>(pair[0]), pair[1]});
    });
    *ranges = self.ranges_.data();
    *count = self.ranges_.size();
  });
}

}  // namespace vmm::python
