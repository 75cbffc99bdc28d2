#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/error.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Which tags an operation pauses and which it resumes. A tag that one side names is left out of
/// the other side's `Tags::all()`.
class TagSelection {
 public:
  /// A side that the operation does not have is null. The tags must outlive this.
  TagSelection(const Tags* out, const Tags* in) : out_(out), in_(in) {
    if (out == nullptr || in == nullptr) return;
    if (out->is_all() && in->is_all()) {
      fail(Cause::invalid_argument, "swap: only one side can be all tags");
    }
    named_out_.insert(out->names().begin(), out->names().end());
    named_in_.insert(in->names().begin(), in->names().end());
    for (const std::string& name : in->names()) {
      if (!named_out_.contains(name)) continue;
      fail(Cause::invalid_argument, "swap: " + quoted_tag(name) + " is on both sides");
    }
  }

  /// Those of both sides.
  [[nodiscard]] Tags tags() const {
    if (out_ == nullptr || in_ == nullptr) return out_ != nullptr ? *out_ : *in_;
    if (out_->is_all() || in_->is_all()) return Tags::all();
    std::vector<std::string> names = out_->names();
    names.insert(names.end(), in_->names().begin(), in_->names().end());
    return names;
  }

  /// For one of `tags()`: whether it is to be paused, rather than resumed.
  [[nodiscard]] bool is_out(std::string_view name) const {
    if (out_ == nullptr || in_ == nullptr) return out_ != nullptr;
    return out_->is_all() ? !named_in_.contains(name) : named_out_.contains(name);
  }

  /// For error messages and profilers.
  [[nodiscard]] std::string title() const {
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
  std::set<std::string_view> named_out_;  // These two only for a swap.
  std::set<std::string_view> named_in_;
};

}  // namespace vmm::detail
