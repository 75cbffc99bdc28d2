#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/python.hpp"
#include "vmm.h"

namespace vmm::python {

/// The Python functions that one arena calls, kept for as long as libvmm may call them.
class Callbacks {
 public:
  /// Puts C functions in `options` that call these. Each may be null.
  void attach(vmm_arena_options& options, Ref on_progress, Ref trace_begin, Ref trace_end);

  /// `vmm_update`, or without `members` `vmm_configure`. The hooks may be null.
  void configure(vmm_arena* arena, const std::string& tag, vmm_tag_options options,
                 std::optional<unsigned> members, Ref before_unmap, Ref after_remap);

  /// `vmm_set_hooks`. Each may be null.
  void set_hooks(vmm_arena* arena, Ref before_unmap, Ref after_change, Ref find_unused);

  /// `vmm_remove_tag`, which also lets go of the hooks.
  void remove_tag(vmm_arena* arena, const std::string& tag);

  /// Each transfer, and each other call whose callbacks run on libvmm's threads, is counted from
  /// before it starts until its outcome is known.
  void transfer_begins() noexcept { ++transfers_; }
  void transfer_ends() noexcept;
  /// The exception for which a callback on a transfer's thread returned `code`, or null.
  Ref take_failure(int code);
  /// The same, but it stays for others who wait for the same failure.
  [[nodiscard]] Ref find_failure(int code) const;

  /// Calls a function that takes nothing, and returns what a C callback must.
  int call(const Ref& function) noexcept;

  /// A `check_cancelled` that runs the signal handlers. `user` is a `Callbacks`.
  static int check_signals(void* user) noexcept;

  void traverse(Visitor& visit) const;

 private:
  friend class PauseOptions;

  struct Hooks {
    Callbacks& owner;
    Ref before_unmap;
    Ref after_remap;
  };

  struct ArenaHooks {
    Callbacks& owner;
    Ref before_unmap;
    Ref after_change;
    Ref find_unused;
  };
  /// The `user` of an arena's hooks. libvmm deletes it on any thread, so it owns no Python object.
  using HooksToken = std::shared_ptr<ArenaHooks*>;
  struct KeptHooks {
    std::unique_ptr<ArenaHooks> hooks;
    std::weak_ptr<ArenaHooks*> token;
  };

  /// Runs a call that replaces those of a tag's hooks that `members` has with `hooks`, which may be
  /// null.
  template <class Call>
  void replace_hooks(const std::string& tag, unsigned members, const std::shared_ptr<Hooks>& hooks,
                     Call call);

  /// Runs `body` with the GIL, and returns what a C callback must.
  template <class Body>
  int call_back(Body body) noexcept;

  /// Calls a `find_unused` function. The array lasts until this thread calls the next.
  int find_unused(const Ref& function, const vmm_range** ranges, std::size_t* count) noexcept;

  template <Ref Hooks::* Hook>
  static int run_hook(void* user) noexcept;
  template <Ref ArenaHooks::* Hook>
  static int run_arena_hook(vmm_tags tags, void* user) noexcept;
  static int report_progress(std::size_t done, std::size_t total, void* user) noexcept;

  Ref on_progress_;
  Ref trace_begin_;
  Ref trace_end_;
  /// A tag has several after an update of one hook, or after calls of `configure` overlapped, since
  /// either may have come last.
  std::map<std::string, std::vector<std::shared_ptr<Hooks>>> hooks_;
  std::vector<KeptHooks> arena_hooks_;  // The present ones, and any that a call may still run.
  std::map<int, Ref> transfer_failures_;
  int transfers_ = 0;
};

/// Keeps the exceptions of callbacks that run on libvmm's threads, for as long as it lives.
class BackgroundFailures {
 public:
  explicit BackgroundFailures(std::vector<Callbacks*> owners) noexcept;
  BackgroundFailures(const BackgroundFailures&) = delete;
  BackgroundFailures& operator=(const BackgroundFailures&) = delete;
  ~BackgroundFailures();

  /// As `vmm::python::check`, which it follows a call in place of.
  void check(vmm_status status) const;

 private:
  std::vector<Callbacks*> owners_;
};

/// The options of one call, with its `find_unused`, `confirm` and `wait_for_room` functions.
class PauseOptions {
 public:
  /// `given` is a dictionary.
  PauseOptions(Callbacks& owner, const Ref& given);
  PauseOptions(const PauseOptions&) = delete;
  PauseOptions& operator=(const PauseOptions&) = delete;

  [[nodiscard]] const vmm_pause_options* get() const { return &options_; }
  /// `order` must outlive the result.
  [[nodiscard]] vmm_resume_options for_resume(std::span<const vmm_range> order = {}) const;

  void traverse(Visitor& visit) const {
    visit(find_unused_);
    visit(confirm_);
    visit(wait_for_room_);
  }

 private:
  static int find(const vmm_range** ranges, std::size_t* count, void* user) noexcept;
  static int confirm(void* user) noexcept;
  static bool wait_for_room(void* user) noexcept;

  Callbacks& owner_;
  Ref find_unused_;
  Ref confirm_;
  Ref wait_for_room_;
  vmm_pause_options options_;
};

}  // namespace vmm::python
