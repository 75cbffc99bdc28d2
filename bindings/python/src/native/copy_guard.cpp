#include "copy_guard.hpp"

#include <algorithm>
#include <utility>

#include "callback_scope.hpp"
#include "errors.hpp"

namespace vmm::python {
namespace {

bool includes(const Tags& tags, const std::string& tag) {
  return !tags || std::ranges::count(*tags, tag) != 0;
}

bool has_ended(const CopyGuard::Change& change) {
  bool done = false;
  return change.transfer != nullptr &&
         (vmm_transfer_is_done(change.transfer, &done) != VMM_OK || done);
}

template <class T>
std::shared_ptr<T> add_to(std::vector<std::weak_ptr<T>>& list, T value) {
  std::erase_if(list, [](const auto& one) { return one.expired(); });
  auto added = std::make_shared<T>(std::move(value));
  list.push_back(added);
  return added;
}

[[noreturn]] void refuse_tag(const std::string& tag, const char* state) {
  refuse(VMM_INVALID_STATE, "tag \"" + tag + "\" is " + state);
}

}  // namespace

std::shared_ptr<CopyGuard::Change> CopyGuard::begin(Kind kind, Tags tags) {
  auto change = add_to(changes_, {std::move(tags), kind});
  std::vector<std::shared_future<void>> earlier;
  for (const auto& one : copies_) {
    const auto copy = one.lock();
    if (copy && includes(change->tags, copy->tag)) earlier.push_back(copy->ended);
  }
  for (const auto& ended : earlier) without_gil([&] { ended.wait(); });
  return change;
}

std::shared_ptr<CopyGuard::Model> CopyGuard::add_model(const std::vector<std::string>& tags) {
  auto model = add_to(models_, {tags});
  static_cast<void>(begin(Kind::pause, tags));
  return model;
}

std::shared_ptr<void> CopyGuard::share_lease(const std::string& tag) const {
  // The tag's own hooks run while nothing else can change it.
  if (std::ranges::count(CallbackScope::hook_tags(), tag) != 0) return nullptr;
  for (const auto& one : models_) {
    const auto model = one.lock();
    if (!model || !includes(model->tags, tag)) continue;
    for (const auto& lease : model->leases) {
      if (auto shared = lease.lock()) return shared;
    }
    refuse_tag(tag, "part of a model that has no lease");
  }
  return nullptr;
}

void CopyGuard::copy(const vmm_arena* arena, const std::string& tag, Use use,
                     const std::function<vmm_status()>& call) {
  const std::shared_ptr<void> lease = share_lease(tag);
  if (!lease) refuse_during_change(tag, use);  // With one, it is the change that is refused.
  std::promise<void> ending;
  const auto copy = add_to(copies_, {tag, ending.get_future().share()});
  bool paused = false;
  bool frozen = false;
  run([&] {
    vmm_status status = vmm_is_paused(arena, tag.c_str(), &paused);
    if (status == VMM_OK && use == Use::write) status = vmm_is_frozen(arena, tag.c_str(), &frozen);
    if (status == VMM_OK && !paused && !frozen) status = call();
    ending.set_value();  // Now, because exit may never give this thread the GIL again.
    return status;
  });
  if (paused) refuse_tag(tag, "paused");
  if (frozen) refuse_tag(tag, "frozen");
}

void CopyGuard::refuse_during_change(const std::string& tag, Use use) const {
  for (const auto& one : changes_) {
    const auto change = one.lock();
    if (!change || !includes(change->tags, tag) || has_ended(*change)) continue;
    // While a tag's hook runs, no change that includes that tag can move memory.
    const auto is_changed = [&](const std::string& name) { return includes(change->tags, name); };
    if (std::ranges::any_of(CallbackScope::hook_tags(), is_changed)) continue;
    if (change->kind == Kind::pause) refuse_tag(tag, "paused, or being paused");
    if (use == Use::write) refuse_tag(tag, "frozen, or being frozen");
  }
}

}  // namespace vmm::python
