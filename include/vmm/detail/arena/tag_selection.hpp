#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/arena/relocation_plan.hpp"
#include "vmm/error.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Which tags an operation pauses and which it resumes, and what it moves between the device and
/// the host. A tag that one side names is left out of the other side's `Tags::all()`.
class TagSelection {
 public:
  /// A side that the operation does not have is null. The tags must outlive this.
  TagSelection(const Tags* out, const Tags* in) : out_(out), in_(in) {
    if (out == nullptr || in == nullptr) return;
    if (out->is_all() && in->is_all()) {
      fail(Cause::invalid_argument, "swap: only one side can be all tags");
    }
    for (const std::string& name : out->names()) is_named_out_.emplace(name, true);
    for (const std::string& name : in->names()) {
      if (!is_named_out_.emplace(name, false).first->second) continue;
      fail(Cause::invalid_argument, "swap: " + quoted_tag(name) + " is on both sides");
    }
  }

  /// A resume that also brings back what is offloaded.
  [[nodiscard]] static TagSelection to_resume_on_device(const Tags& tags) {
    TagSelection selection{nullptr, &tags};
    selection.relocation_.emplace(RelocationRequest{Location::device});
    return selection;
  }

  /// An offload or its way back, which leaves paused tags alone.
  [[nodiscard]] static TagSelection to_relocate(const Tags& tags,
                                                const RelocationRequest& request) {
    TagSelection selection{nullptr, &tags};
    selection.relocation_ = request;
    selection.only_relocates_ = true;
    return selection;
  }

  /// Those of both sides.
  [[nodiscard]] Tags tags() const {
    if (out_ == nullptr || in_ == nullptr) return out_ != nullptr ? *out_ : *in_;
    if (out_->is_all() || in_->is_all()) return Tags::all();
    std::vector<std::string> names = out_->names();
    for (const std::string& name : in_->names()) names.push_back(name);
    return names;
  }

  [[nodiscard]] const std::optional<RelocationRequest>& relocation() const noexcept {
    return relocation_;
  }
  [[nodiscard]] bool only_relocates() const noexcept { return only_relocates_; }

  /// A resume does only if it has offloaded memory to bring back.
  [[nodiscard]] bool waits_for_device(const AllocatorImpl& allocator) const {
    if (out_ != nullptr || only_relocates_) return true;
    return relocation_ && allocator.stats(*in_).offloaded_bytes != 0;
  }

  /// For one of `tags()`: whether it is to be paused, rather than resumed.
  [[nodiscard]] bool is_out(std::string_view name) const {
    if (out_ == nullptr || in_ == nullptr) return out_ != nullptr;
    const auto named = is_named_out_.find(name);
    return named != is_named_out_.end() ? named->second : out_->is_all();
  }

  /// For error messages and profilers.
  [[nodiscard]] std::string title() const {
    if (relocation_) {
      const std::string name = relocation_->name();
      return relocation_->ranges.empty() ? name + ' ' + describe(*in_) : name;
    }
    if (in_ == nullptr) return "pause " + describe(*out_);
    if (out_ == nullptr) return "resume " + describe(*in_);
    return "swap " + describe(*out_) + " for " + describe(*in_);
  }

 private:
  static std::string describe(const Tags& tags) {
    if (tags.is_all()) return "all tags";
    std::string text;
    for (const std::string& name : tags.names())
      text += (text.empty() ? "" : ", ") + quoted_tag(name);
    return text.empty() ? "no tag" : text;
  }

  const Tags* out_;
  const Tags* in_;
  std::map<std::string_view, bool> is_named_out_;  // Only for a swap.
  std::optional<RelocationRequest> relocation_;
  bool only_relocates_ = false;
};

}  // namespace vmm::detail
