#pragma once

#include <optional>
#include <string>
#include <vector>

#include "vmm.h"

namespace vmm::python {

/// Some names, or none for all tags.
using Tags = std::optional<std::vector<std::string>>;

/// `tags` as vmm.h takes them. They must outlive this.
class TagArray {
 public:
  explicit TagArray(const Tags& tags) {
    if (!tags) return;
    for (const std::string& name : *tags) names_.push_back(name.c_str());
    names_.push_back(nullptr);
  }

  [[nodiscard]] vmm_tags get() const { return names_.empty() ? VMM_ALL_TAGS : names_.data(); }

 private:
  std::vector<const char*> names_;
};

}  // namespace vmm::python
