#pragma once

#include <cstddef>
#include <set>
#include <string>

#include "vmm/error.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Of many known tags it lists those that sort next to `name`, which a misspelling often does.
[[noreturn]] inline void fail_unknown_tag(const std::string& name,
                                          const std::set<std::string>& known,
                                          const char* operation) {
  constexpr std::size_t most_listed = 8;
  auto first = known.lower_bound(name);
  auto last = first;
  std::size_t count = 0;
  for (; count < most_listed && count < known.size(); ++count) {
    if (last == known.end() || (count % 2 == 1 && first != known.begin())) {
      --first;
    } else {
      ++last;
    }
  }
  std::string text = operation + (": there is no " + quoted_tag(name));
  if (known.empty()) text += ", nor any other yet";
  for (auto tag = first; tag != last; ++tag) {
    text += (tag == first ? "; the tags are \"" : ", \"") + *tag + '"';
  }
  if (count < known.size()) text += " and " + std::to_string(known.size() - count) + " more";
  fail(Cause::invalid_argument, text);
}

}  // namespace vmm::detail
