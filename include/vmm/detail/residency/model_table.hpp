#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/detail/residency/model.hpp"

namespace vmm::detail {

/// A residency's models, with indices so that no request takes time for models that it does not
/// concern. The residency's lock guards it.
class ModelTable {
 public:
  using ByName = std::map<std::string, Model, std::less<>>;

  [[nodiscard]] ByName::iterator begin() noexcept { return by_name_.begin(); }
  [[nodiscard]] ByName::iterator end() noexcept { return by_name_.end(); }
  [[nodiscard]] ByName::const_iterator begin() const noexcept { return by_name_.begin(); }
  [[nodiscard]] ByName::const_iterator end() const noexcept { return by_name_.end(); }

  // These two give null if there is none.
  [[nodiscard]] Model* find(std::string_view name) {
    const auto found = by_name_.find(name);
    return found != by_name_.end() ? &found->second : nullptr;
  }
  [[nodiscard]] Model* owner_of(std::string_view tag) const {
    const auto found = by_tag_.find(tag);
    return found != by_tag_.end() ? found->second : nullptr;
  }

  /// The name must be new, and the tags without an owner. If it throws, nothing has changed.
  void add(std::string_view name, const Tags& tags, Model::TagStates&& states,
           const ModelOptions& options) {
    Model& model =
        by_name_.try_emplace(std::string(name), name, tags, std::move(states)).first->second;
    try {
      for (const std::string& tag : model.tags.names()) by_tag_.emplace(tag, &model);
      idle_checks_.emplace(model.idle_check, &model);
      configure(model, options);
    } catch (...) {
      remove(model);
      throw;
    }
  }

  void configure(Model& model, const ModelOptions& options) {
    if (options.pinned) {
      pinned_.insert(&model);
    } else {
      pinned_.erase(&model);
    }
    model.options = options;
    const bool times_out = !options.pinned && options.idle_timeout != forever;
    schedule_idle_check(model, times_out ? steady_now() : forever);
  }

  /// The result owns the model.
  ByName::node_type remove(Model& model) noexcept {
    for (const std::string& tag : model.tags.names()) by_tag_.erase(tag);
    pinned_.erase(&model);
    working_.erase(&model);
    idle_checks_.erase({model.idle_check, &model});
    return by_name_.extract(by_name_.find(model.name));
  }

  [[nodiscard]] const std::set<Model*>& pinned() const noexcept { return pinned_; }

  // The work of leases that ended in stream order.

  void add_unfinished_work(Model& model, Fence fence) {
    working_.insert(&model);
    model.unfinished_work.add(fence);
  }

  void forget_finished_work(const FenceProgress& progress) {
    for (Model* model : working_) model->forget_finished_work(progress);
    std::erase_if(working_, [](const Model* model) { return model->unfinished_work.empty(); });
  }

  // Each model has a time before which its idle timeout cannot pass.

  /// The model with the earliest; null if there are none.
  [[nodiscard]] Model* next_idle_check() const noexcept {
    return idle_checks_.empty() ? nullptr : idle_checks_.begin()->second;
  }

  void schedule_idle_check(Model& model, Seconds time) noexcept {
    auto entry = idle_checks_.extract({model.idle_check, &model});
    entry.value().first = model.idle_check = time;
    idle_checks_.insert(std::move(entry));
  }

 private:
  ByName by_name_;
  std::map<std::string_view, Model*> by_tag_;  // The models own the names.
  std::set<Model*> pinned_;
  std::set<Model*> working_;
  std::set<std::pair<Seconds, Model*>> idle_checks_;
};

}  // namespace vmm::detail
