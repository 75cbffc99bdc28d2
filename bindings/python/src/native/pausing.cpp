// Pauses, resumes and swaps, and the backups that they leave.

#include <cstddef>
#include <string>
#include <vector>

#include "arena.hpp"
#include "file_callback.hpp"
#include "host_memory.hpp"
#include "tags.hpp"
#include "transfer.hpp"

namespace vmm::python {
namespace {

template <class Function, class... Arguments>
Ref run_reporting(Function function, Arguments... arguments) {
  auto report = sized<vmm_report>();
  run([&] { return function(arguments..., &report); });
  return dictionary_of(report);
}

template <auto Function>
Ref save_early(const Held<Arena>& arena, const Tags& tags, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  return run_reporting(Function, arena->get(), TagArray{tags}.get(), options.get());
}

/// A pause releases `VMM_UNLIMITED`.
Ref release_tags(const Held<Arena>& arena, const Tags& tags, std::size_t bytes, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  const auto change = arena->copies.begin(CopyGuard::Kind::pause, tags);
  return run_reporting(vmm_release, arena->get(), TagArray{tags}.get(), bytes, options.get());
}

/// `triples` gives the address, size and offset of each range. `read` may be null.
Ref load(const Held<Arena>& arena, const std::string& path, const Ref& read,
         const std::vector<std::vector<std::size_t>>& triples, bool is_immutable) {
  std::vector<vmm_load_range> ranges;
  ranges.reserve(triples.size());
  for (const auto& triple : triples) {
    ranges.push_back({reinterpret_cast<void*>(triple.at(0)), triple.at(1), triple.at(2)});
  }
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

Ref resume_tags(const Held<Arena>& arena, const Tags& tags, const Ref& given) {
  PauseOptions callbacks{arena->callbacks, given};
  const vmm_resume_options options = callbacks.for_resume();
  return run_reporting(vmm_resume_with, arena->get(), TagArray{tags}.get(), &options);
}

Ref swap_tags(const Held<Arena>& arena, const Tags& out, const Tags& in, const Ref& given) {
  PauseOptions options{arena->callbacks, given};
  const auto change = arena->copies.begin(CopyGuard::Kind::pause, out);
  return run_reporting(vmm_swap_with, arena->get(), TagArray{out}.get(), TagArray{in}.get(),
                       options.get());
}

Ref pause_async(const Held<Arena>& arena, const Tags& tags) {
  const TagArray names{tags};
  return start_transfer(arena, tags, [&](vmm_transfer** transfer) {
    return vmm_pause_async(arena->get(), names.get(), transfer);
  });
}

Ref resume_async(const Held<Arena>& arena, const Tags& tags, const Ref& order) {
  const TagArray names{tags};
  const std::vector<vmm_range> first = ranges_of(order, "order");
  return start_transfer(arena, std::vector<std::string>{}, [&](vmm_transfer** transfer) {
    return vmm_resume_async_with(arena->get(), names.get(), first.data(), first.size(), transfer);
  });
}

Ref swap_async(const Held<Arena>& arena, const Tags& out, const Tags& in, const Ref& order) {
  const TagArray out_names{out};
  const TagArray in_names{in};
  const std::vector<vmm_range> first = ranges_of(order, "order");
  return start_transfer(arena, out, [&](vmm_transfer** transfer) {
    return vmm_swap_async_with(arena->get(), out_names.get(), in_names.get(), first.data(),
                               first.size(), transfer);
  });
}

void read_backup(const Held<Arena>& arena, const void* data, const Ref& target) {
  const auto to = writable(target);
  run([&] { return vmm_read_backup(arena->get(), to.data, data, to.size); });
}

}  // namespace

void define_pausing(PyObject* module) {
  add_functions(module, {bind<save_early<vmm_prepare_with>>("prepare"),
                         bind<save_early<vmm_save_ahead>>("save_ahead"), bind<load>("load"),
                         bind<move_backups>("move_backups"), bind<release_tags>("release"),
                         bind<resume_tags>("resume"), bind<swap_tags>("swap"),
                         bind<pause_async>("pause_async"), bind<resume_async>("resume_async"),
                         bind<swap_async>("swap_async"), bind<read_backup>("read_backup")});
}

}  // namespace vmm::python
