#pragma once

#include <cstddef>
#include <optional>

#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/backup_eviction.hpp"
#include "vmm/detail/arena/save_plan.hpp"
#include "vmm/detail/backup/blocking_saver.hpp"
#include "vmm/detail/backup/saver.hpp"

namespace vmm::detail {

/// Saves for a pause, which must not need device memory in order to give some back. Its functions
/// are those of a `Saver`. If one fails because the device is full, a `BlockingSaver` saves all
/// that is left, and the later ones have nothing to do.
class PauseSaver {
 public:
  PauseSaver(ArenaState& arena, Reporter& reporter, SavePlan& plan) noexcept
      : arena_(arena), reporter_(reporter), plan_(plan) {}

  void scan(Saver::Order order) {
    attempt([&] {
      saver_.emplace(arena_.backup_context(), reporter_, make_room());
      plan_.add_to(*saver_, SavePlan::DeviceIs::idle);
      saver_->scan(order, arena_.allocator()->margin());
    });
  }
  void start() {
    if (saver_) attempt([&] { saver_->start(); });
  }
  void finish_until(std::size_t backup, std::size_t end) {
    if (saver_) attempt([&] { saver_->finish_until(backup, end); });
  }
  [[nodiscard]] bool has_saved_until(std::size_t backup, std::size_t end) {
    bool has_saved = true;
    if (saver_) attempt([&] { has_saved = saver_->has_saved_until(backup, end); });
    return has_saved;
  }
  void finish() {
    if (saver_) attempt([&] { saver_->finish(); });
  }
  [[nodiscard]] bool is_finished() const noexcept { return !saver_ || saver_->is_finished(); }

 private:
  [[nodiscard]] StoragePlanner::MakeRoom make_room() const {
    return [this](const OutOfMemory& error) {
      if (error.resource() != Resource::host) return false;
      const bool has_dropped = drop_spares_over_cap(arena_, error.requested());
      return evict_resident_backups(arena_, error.requested()) || has_dropped;
    };
  }

  template <class Step>
  void attempt(Step step) {
    try {
      return step();
    } catch (const Error& error) {
      if (!is_due_to_full_device(error, arena_.device())) throw;
    }
    if (saver_) reporter_.cease_to_expect(saver_->bytes_left());
    saver_.reset();  // It waits for its copies. What it has finished is current, and stays.
    BlockingSaver blocking{arena_.backup_context(), reporter_, make_room()};
    plan_.add_to(blocking, SavePlan::DeviceIs::idle);
    blocking.run();
  }

  ArenaState& arena_;
  Reporter& reporter_;
  SavePlan& plan_;
  std::optional<Saver> saver_;
};

}  // namespace vmm::detail
