#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "tags.hpp"
#include "vmm.h"

namespace vmm::python {

/// Keeps one arena's reads and writes apart from its pauses and freezes. `vmm_copy` and `vmm_fill`
/// know nothing of tags, so beside those they would fault, or write what is already saved.
///
/// A change waits for the copies that came before it. A later copy is refused rather than made to
/// wait, since the change may itself be waiting for the thread that copies. The GIL guards this.
class CopyGuard {
 public:
  enum class Use { read, write };
  enum class Kind { pause, freeze };

  struct Change {
    Tags tags;
    Kind kind;
    const vmm_transfer* transfer = nullptr;  ///< If set, the change ends with it.
  };

  /// A residency can evict a model at any time, so a copy in one of its tags shares a lease.
  struct Model {
    std::vector<std::string> tags;
    std::vector<std::weak_ptr<void>> leases = {};
  };

  /// The tags are a model's until the result is dropped. It waits for the copies in them.
  [[nodiscard]] std::shared_ptr<Model> add_model(const std::vector<std::string>& tags);

  /// The change lasts until the result is dropped.
  [[nodiscard]] std::shared_ptr<Change> begin(Kind kind, Tags tags);

  /// Runs `call` without the GIL, unless the state of the tag forbids the `use`.
  void copy(const vmm_arena* arena, const std::string& tag, Use use,
            const std::function<vmm_status()>& call);

 private:
  struct Copy {
    std::string tag;
    std::shared_future<void> ended;
  };

  /// Null if the tag needs none.
  [[nodiscard]] std::shared_ptr<void> share_lease(const std::string& tag) const;
  void refuse_during_change(const std::string& tag, Use use) const;

  std::vector<std::weak_ptr<Change>> changes_;
  std::vector<std::weak_ptr<Copy>> copies_;
  std::vector<std::weak_ptr<Model>> models_;
};

}  // namespace vmm::python
