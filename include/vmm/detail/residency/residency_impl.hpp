#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/residency_options.hpp"

namespace vmm::detail {

class Model;
class ResidencyState;
class Scheduler;
struct Wake;

/// How much of a model must be on the device before a lease is given.
enum class Arrival { whole, streamed };

/// What a `Lease` forwards to: see there.
class LeaseImpl {
 public:
  LeaseImpl() = default;
  /// `wake` is null if the model has arrived.
  LeaseImpl(std::shared_ptr<ResidencyState> state, Model& model, std::uint64_t number,
            std::shared_ptr<Wake> wake) noexcept
      : state_(std::move(state)), model_(&model), number_(number), wake_(std::move(wake)) {}
  LeaseImpl(LeaseImpl&&) noexcept = default;
  LeaseImpl& operator=(LeaseImpl&& other) noexcept {
    LeaseImpl old{std::move(other)};
    std::swap(state_, old.state_);
    std::swap(model_, old.model_);
    std::swap(number_, old.number_);
    std::swap(wake_, old.wake_);
    return *this;
  }
  ~LeaseImpl() { end(); }

  [[nodiscard]] bool is_active() const noexcept { return state_ != nullptr; }

  void block(StreamHandle stream, ByteRange range) const;
  void wait() const;
  void end() noexcept;
  void end_after(StreamHandle stream);

 private:
  [[nodiscard]] ResidencyState& state() const;

  std::shared_ptr<ResidencyState> state_;  // Null once the lease has ended.
  Model* model_ = nullptr;
  std::uint64_t number_ = 0;
  std::shared_ptr<Wake> wake_;
};

/// What a `Residency` forwards to: see there.
class ResidencyImpl {
 public:
  explicit ResidencyImpl(const ArenaImpl& arena);

  void add(std::string_view model, const Tags& tags, const ModelOptions& options) const;
  void configure(std::string_view model, const ModelOptions& options) const;
  void remove(std::string_view model) const;
  [[nodiscard]] ModelOptions options(std::string_view model) const;
  [[nodiscard]] std::vector<std::string> models() const;
  [[nodiscard]] ModelStats stats(std::string_view model) const;

  [[nodiscard]] LeaseImpl acquire(std::string_view model, const AcquireOptions& options,
                                  Arrival arrival) const;
  void prefetch(const Tags& models) const;
  void sleep(const Tags& models) const;
  [[nodiscard]] std::size_t make_room(std::size_t bytes) const;

 private:
  [[nodiscard]] const std::shared_ptr<ResidencyState>& state() const;

  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace vmm::detail
