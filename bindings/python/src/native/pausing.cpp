// Pauses, resumes and swaps, and the backups that they leave.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "arena.hpp"
#include "file_callback.hpp"
#include "host_memory.hpp"
#include "tags.hpp"
#include "transfer.hpp"

namespace vmm::python {
namespace {

template <auto Function>
Ref save_early(const Held<Arena>& arena, const Tags& tags, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  return run_reporting(Function, arena->get(), TagArray{tags}.get(), options.get());
}

/// A pause releases `VMM_UNLIMITED`.
Ref release_tags(const Held<Arena>& arena, const Tags& tags, std::size_t bytes, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  return run_reporting(vmm_release, arena->get(), TagArray{tags}.get(), bytes, options.get());
}

Ref prepare_release(const Held<Arena>& arena, const Tags& tags, std::size_t bytes) {
  return run_reporting(vmm_prepare_release, arena->get(), TagArray{tags}.get(), bytes);
}

/// `triples` gives the address, size and offset of each range. `read` may be null.
Ref load(const Held<Arena>& arena, const std::string& path, const Ref& read,
         const std::vector<std::tuple<void*, std::size_t, std::uint64_t>>& triples,
         bool is_immutable) {
  std::vector<vmm_load_range> ranges;
  ranges.reserve(triples.size());
  for (const auto& [data, size, offset] : triples) ranges.push_back({data, size, offset});
  refuse_if_threads_were_stopped();
  auto file = sized<vmm_file>();
  file.path = path.c_str();
  file.immutable = is_immutable;
  const auto callback = read ? FileCallback::attach(file, read) : nullptr;  // For its failure.
  return run_reporting(vmm_load_all, arena->get(), &file, ranges.data(), ranges.size());
}

std::size_t move_backups(const Held<Arena>& arena, const Tags& tags, vmm_storage to) {
  return ask<std::size_t>(vmm_move_backups, arena->get(), TagArray{tags}.get(), to);
}

Ref resume_tags(const Held<Arena>& arena, const Tags& tags, const Ref& given, bool keep_offloaded) {
  PauseOptions callbacks{arena->callbacks, given};
  vmm_resume_options options = callbacks.for_resume();
  options.keep_offloaded = keep_offloaded;
  return run_reporting(vmm_resume_with, arena->get(), TagArray{tags}.get(), &options);
}

Ref swap_tags(const Held<Arena>& arena, const Tags& out, const Tags& in, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  return run_reporting(vmm_swap_with, arena->get(), TagArray{out}.get(), TagArray{in}.get(),
                       options.get());
}

Ref pause_async(const Held<Arena>& arena, const Tags& tags) {
  return start_transfer(arena, {.out = tags}, nullptr, [&](vmm_transfer** transfer) {
    return vmm_pause_async(arena->get(), TagArray{tags}.get(), transfer);
  });
}

/// `start` takes the options and the place for the transfer.
template <class Start>
Ref start_wake(const Held<Arena>& arena, TransferTags tags, const Ref& given, const Ref& order,
               Start start) {
  const std::vector<vmm_range> first = ranges_of(order, "order");
  auto callbacks = std::make_unique<PauseOptions>(arena->callbacks, given);
  const vmm_resume_options options = callbacks->for_resume(first);
  return start_transfer(arena, std::move(tags), std::move(callbacks),
                        [&](vmm_transfer** transfer) { return start(&options, transfer); });
}

Ref resume_async(const Held<Arena>& arena, const Tags& tags, const Ref& given, const Ref& order) {
  return start_wake(arena, {.in = tags}, given, order, [&](auto... rest) {
    return vmm_resume_async_with(arena->get(), TagArray{tags}.get(), rest...);
  });
}

Ref swap_async(const Held<Arena>& arena, const Tags& out, const Tags& in, const Ref& given,
               const Ref& order) {
  return start_wake(arena, {out, in}, given, order, [&](auto... rest) {
    return vmm_swap_async_with(arena->get(), TagArray{out}.get(), TagArray{in}.get(), rest...);
  });
}

void read_backup(const Held<Arena>& arena, const void* data, const Ref& target) {
  const auto to = writable(target);
  run([&] { return vmm_read_backup(arena->get(), to.data, data, to.size); });
}

}  // namespace

void define_pausing(PyObject* module) {
  add_functions(
      module, {bind<save_early<vmm_prepare_with>>("prepare"),
               bind<save_early<vmm_save_ahead>>("save_ahead"), bind<load>("load"),
               bind<prepare_release>("prepare_release"), bind<move_backups>("move_backups"),
               bind<release_tags>("release"), bind<resume_tags>("resume"), bind<swap_tags>("swap"),
               bind<pause_async>("pause_async"), bind<resume_async>("resume_async"),
               bind<swap_async>("swap_async"), bind<read_backup>("read_backup")});
}

}  // namespace vmm::python
