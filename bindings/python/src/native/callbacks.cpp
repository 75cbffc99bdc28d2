#include "callbacks.hpp"

#include <utility>

#include "callback_scope.hpp"
#include "errors.hpp"
#include "signals.hpp"
#include "structs.hpp"

namespace vmm::python {
namespace {

/// What a callback returns when it has no exception of its own to show.
constexpr int cancelled = -1;
constexpr unsigned both_hooks = VMM_OPTION_BEFORE_UNMAP | VMM_OPTION_AFTER_REMAP;

/// A tracer cannot fail the call, so its errors are only shown.
void trace(const Ref& function, const char* name_or_null) noexcept {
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
  if (!succeeded) sleep_if_ended([&] { PyErr_WriteUnraisable(function.get()); });
}

}  // namespace

template <class Body>
int Callbacks::call_back(Body body) noexcept {
  const CallbackScope scope;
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
  return hooks.owner.call_back([&] {
    if (const Ref exception = call_uninterrupted(hooks.*Hook)) throw_exception(exception);
  });
}

template <Ref Callbacks::ArenaHooks::* Hook>
int Callbacks::run_arena_hook(vmm_tags tags, void* user) noexcept {
  const ArenaHooks& hooks = ***static_cast<HooksToken*>(user);
  return hooks.owner.call_back([&] {
    const Ref exception = call_uninterrupted(hooks.*Hook, to_python(names_in(tags)));
    if (exception) throw_exception(exception);
  });
}

int Callbacks::find_unused(const Ref& function, const vmm_range** ranges,
                           std::size_t* count) noexcept {
  thread_local std::vector<vmm_range> found;  // Several threads can call one function at once.
  return call_back([&] {
    found = ranges_of(checked(PyObject_CallNoArgs(function.get())), "find_unused");
    *ranges = found.data();
    *count = found.size();
  });
}

int Callbacks::report_progress(std::size_t done, std::size_t total, void* user) noexcept {
  // Inside a callback, the interrupt may belong to the call around it.
  if (is_interrupted() && CallbackScope::depth() == 0) return cancelled;
  Callbacks& self = *static_cast<Callbacks*>(user);
  if (!self.on_progress_) return 0;
  return self.call_back([&] {
    checked(PyObject_CallFunctionObjArgs(self.on_progress_.get(), to_python(done).get(),
                                         to_python(total).get(), nullptr));
  });
}

int Callbacks::call(const Ref& function) noexcept {
  return call_back([&] { checked(PyObject_CallNoArgs(function.get())); });
}

int Callbacks::check_signals(void* user) noexcept {
  return static_cast<Callbacks*>(user)->call_back([] {
    if (PyErr_CheckSignals() != 0) throw PythonError{};
  });
}

void Callbacks::attach(vmm_arena_options& options, Ref on_progress, Ref trace_begin,
                       Ref trace_end) {
  on_progress_ = std::move(on_progress);
  options.on_progress = report_progress;
  options.user = this;
  if (!trace_begin || !trace_end) return;
  trace_begin_ = std::move(trace_begin);
  trace_end_ = std::move(trace_end);
  options.trace_begin = [](const char* name, void* user) {
    trace(static_cast<Callbacks*>(user)->trace_begin_, name);
  };
  options.trace_end = [](void* user) { trace(static_cast<Callbacks*>(user)->trace_end_, nullptr); };
}

template <class Call>
void Callbacks::replace_hooks(const std::string& tag, unsigned members,
                              const std::shared_ptr<Hooks>& hooks, Call call) {
  refuse_if_threads_were_stopped();
  const auto replaced = hooks_[tag];  // These were set before this call began.
  const vmm_status status = without_gil(call);
  std::vector<Ref> dropped;  // Dropping a function can run any code, so that comes last.
  auto& kept = hooks_[tag];
  if (status == VMM_OK) {
    for (const auto& old : replaced) {
      if ((members & VMM_OPTION_BEFORE_UNMAP) != 0) dropped.push_back(std::move(old->before_unmap));
      if ((members & VMM_OPTION_AFTER_REMAP) != 0) dropped.push_back(std::move(old->after_remap));
    }
    if (hooks) kept.push_back(hooks);
    std::erase_if(kept, [](const auto& one) { return !one->before_unmap && !one->after_remap; });
  }
  if (kept.empty()) hooks_.erase(tag);
  check(status);
}

void Callbacks::configure(vmm_arena* arena, const std::string& tag, vmm_tag_options options,
                          std::optional<unsigned> members, Ref before_unmap, Ref after_remap) {
  if (before_unmap) options.before_unmap = run_hook<&Hooks::before_unmap>;
  if (after_remap) options.after_remap = run_hook<&Hooks::after_remap>;
  const auto hooks =
      std::make_shared<Hooks>(Hooks{*this, std::move(before_unmap), std::move(after_remap)});
  options.user = hooks.get();
  replace_hooks(tag, members.value_or(both_hooks), hooks, [&] {
    return members ? vmm_update(arena, tag.c_str(), &options, *members)
                   : vmm_configure(arena, tag.c_str(), &options);
  });
}

void Callbacks::set_hooks(vmm_arena* arena, Ref before_unmap, Ref after_change, Ref find_unused) {
  refuse_if_threads_were_stopped();
  auto given = sized<vmm_arena_hooks>();
  if (before_unmap) given.before_unmap = run_arena_hook<&ArenaHooks::before_unmap>;
  if (after_change) given.after_change = run_arena_hook<&ArenaHooks::after_change>;
  if (find_unused) {
    given.find_unused = [](const vmm_range** ranges, std::size_t* count, void* user) {
      const ArenaHooks& hooks = ***static_cast<HooksToken*>(user);
      return hooks.owner.find_unused(hooks.find_unused, ranges, count);
    };
  }
  given.release = [](void* user) { delete static_cast<HooksToken*>(user); };
  auto hooks = std::make_unique<ArenaHooks>(
      ArenaHooks{*this, std::move(before_unmap), std::move(after_change), std::move(find_unused)});
  auto token = std::make_unique<HooksToken>(std::make_shared<ArenaHooks*>(hooks.get()));
  arena_hooks_.push_back({std::move(hooks), *token});
  given.user = token.release();
  const vmm_status status = without_gil([&] { return vmm_set_hooks(arena, &given); });

  std::vector<KeptHooks> dropped;  // Dropping a function can run any code, so that comes last.
  for (KeptHooks& kept : arena_hooks_) {
    if (kept.token.expired()) dropped.push_back(std::move(kept));
  }
  std::erase_if(arena_hooks_, [](const KeptHooks& kept) { return !kept.hooks; });
  check(status);
}

void Callbacks::remove_tag(vmm_arena* arena, const std::string& tag) {
  replace_hooks(tag, both_hooks, nullptr, [&] { return vmm_remove_tag(arena, tag.c_str()); });
}

void Callbacks::transfer_ends() noexcept {
  // What is left was raised after its transfer had failed already.
  if (--transfers_ == 0) std::exchange(transfer_failures_, {});
}

Ref Callbacks::take_failure(int code) {
  auto node = transfer_failures_.extract(code);
  return node ? std::move(node.mapped()) : Ref{};
}

Ref Callbacks::find_failure(int code) const {
  const auto found = transfer_failures_.find(code);
  return found != transfer_failures_.end() ? found->second : Ref{};
}

void Callbacks::traverse(Visitor& visit) const {
  visit(on_progress_);
  visit(trace_begin_);
  visit(trace_end_);
  for (const auto& [tag, kept] : hooks_) {
    for (const auto& hooks : kept) {
      visit(hooks->before_unmap);
      visit(hooks->after_remap);
    }
  }
  for (const KeptHooks& kept : arena_hooks_) {
    visit(kept.hooks->before_unmap);
    visit(kept.hooks->after_change);
    visit(kept.hooks->find_unused);
  }
  for (const auto& [code, exception] : transfer_failures_) visit(exception);
}

BackgroundFailures::BackgroundFailures(std::vector<Callbacks*> owners) noexcept
    : owners_(std::move(owners)) {
  for (Callbacks* owner : owners_) owner->transfer_begins();
}

BackgroundFailures::~BackgroundFailures() {
  for (Callbacks* owner : owners_) owner->transfer_ends();
}

void BackgroundFailures::check(vmm_status status) const {
  Ref failure;
  for (const Callbacks* owner : owners_) {
    if (status == VMM_CANCELLED && !failure) failure = owner->find_failure(vmm_last_error()->code);
  }
  python::check(failure ? VMM_OK : status);
  if (failure) throw_exception(failure);
}

PauseOptions::PauseOptions(Callbacks& owner, const Ref& given)
    : owner_(owner),
      find_unused_(item_of<Ref>(given, "find_unused")),
      confirm_(item_of<Ref>(given, "confirm")),
      wait_for_room_(item_of<Ref>(given, "wait_for_room")),
      options_(sized<vmm_pause_options>()) {
  if (find_unused_) options_.find_unused = find;
  if (confirm_) options_.confirm = confirm;
  options_.user = this;
  if (const auto contents = item_of<std::optional<vmm_contents>>(given, "contents")) {
    options_.overrides_contents = true;
    options_.contents = *contents;
  }
}

vmm_resume_options PauseOptions::for_resume(std::span<const vmm_range> order) const {
  return {sizeof(vmm_resume_options),
          options_.confirm,
          options_.user,
          order.data(),
          order.size(),
          wait_for_room_ ? wait_for_room : nullptr,
          false};
}

int PauseOptions::confirm(void* user) noexcept {
  PauseOptions& self = *static_cast<PauseOptions*>(user);
  return self.owner_.call(self.confirm_);
}

bool PauseOptions::wait_for_room(void* user) noexcept {
  PauseOptions& self = *static_cast<PauseOptions*>(user);
  int answer = 0;
  self.owner_.call_back([&] {
    const Ref result = Ref::adopt(PyObject_CallNoArgs(self.wait_for_room_.get()));
    answer = result ? PyObject_IsTrue(result.get()) : -1;
    // The resume fails for lack of memory, and the exception is raised in place of that error.
    if (answer < 0) keep_interrupt(take_exception());
  });
  return answer > 0;
}

int PauseOptions::find(const vmm_range** ranges, std::size_t* count, void* user) noexcept {
  PauseOptions& self = *static_cast<PauseOptions*>(user);
  return self.owner_.find_unused(self.find_unused_, ranges, count);
}

}  // namespace vmm::python
