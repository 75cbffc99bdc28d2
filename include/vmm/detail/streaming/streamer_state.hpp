#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/streaming/layer_store.hpp"
#include "vmm/detail/streaming/planner.hpp"
#include "vmm/detail/streaming/use_sequence.hpp"

namespace vmm::detail {

/// What a streamer shares with its uses. It keeps uses, reads and changes of plan apart.
/// Thread-safe.
class StreamerState {
 public:
  StreamerState(const ArenaImpl& arena, std::string_view tag, std::span<const StreamedLayer> layers,
                const StreamingOptions& options)
      : tag_(arena, tag), store_(tag_, layers), uses_(tag_, store_) {
    const StreamingSpeeds& speeds = options.speeds;
    check_numbers(std::array{speeds.link, speeds.unpack, speeds.file}, "speeds");
    check_layer_seconds(options.layer_seconds);
    if (options.device_bytes != 0) check_device_budget(store_.facts(), options.device_bytes);
    const Change change{*this};
    tag_.device().synchronize();
    store_.measure(speeds);
    carry_out(choose({{options.device_bytes, options.host_bytes}, options.layer_seconds}));
  }

  [[nodiscard]] const StreamedTag& tag() const noexcept { return tag_; }
  [[nodiscard]] std::size_t layer_count() const noexcept { return store_.layers().size(); }

  void check_layer(std::size_t layer) const {
    if (layer < layer_count()) return;
    fail(Cause::invalid_argument,
         "there is no " + layer_name(layer) + ", but only " + std::to_string(layer_count()));
  }

  [[nodiscard]] const void* data(std::size_t layer) const {
    check_layer(layer);
    return store_.layers()[layer].data();
  }

  [[nodiscard]] LayerPlace place(std::size_t layer) const {
    check_layer(layer);
    const std::lock_guard lock{mutex_};
    return current_.plan.places[layer];
  }

  [[nodiscard]] StreamingStats stats() const {
    const std::lock_guard lock{mutex_};
    return current_.stats;
  }

  /// The caller has the tag in use until `end_use`.
  [[nodiscard]] UseRecord begin_use(StreamHandle stream, std::optional<std::size_t> layer) {
    if (layer) check_layer(*layer);
    Lock lock{mutex_};
    refuse_during_change();
    return uses_.begin(stream, layer, lock);
  }

  void end_use(const UseRecord& use) {
    Lock lock{mutex_};
    uses_.end(use, lock);
  }

  void read(std::byte* to, std::size_t layer, std::size_t offset, std::size_t size) {
    check_layer(layer);
    const StoredLayer& stored = store_.layers()[layer];
    check_within(offset, size, stored.size(), layer_name(layer).c_str());
    if (to == nullptr && size != 0) fail(Cause::invalid_argument, "the target is null");
    const Reading reading{*this};
    std::vector<std::byte> bytes;
    split_at(tag_.context().window_size(), {offset, offset + size}, [&](Range part) {
      bytes.resize(part.size());
      stored.read(part.begin, bytes);
      tag_.allocator().copy(to + (part.begin - offset), bytes.data(), bytes.size());
    });
  }

  void set_budget(std::size_t device_bytes, std::optional<std::size_t> host_bytes) {
    const Change change{*this};
    Wishes wishes = current_.wishes;
    wishes.budget = {device_bytes, host_bytes.value_or(wishes.budget.host_bytes)};
    change_to(choose(std::move(wishes)));
  }

  void set_layer_seconds(std::vector<double> seconds) {
    check_layer_seconds(seconds);
    const Change change{*this};
    change_to(choose({current_.wishes.budget, std::move(seconds)}));
  }

  void tune(const std::function<void()>& pass) {
    if (!pass) fail(Cause::invalid_argument, "the function is empty");
    Lock lock{mutex_};
    uses_.start_timing();
    try {
      const Unlocked unlocked{lock};
      pass();
    } catch (...) {
      static_cast<void>(uses_.stop_timing());
      throw;
    }
    std::vector<double> seconds = uses_.stop_timing();
    lock.unlock();
    if (seconds.size() != layer_count()) {
      fail(Cause::invalid_argument, "the pass has used no layer, and a graph cannot be timed");
    }
    set_layer_seconds(std::move(seconds));
  }

  void forget_graphs() {
    const std::lock_guard lock{mutex_};
    uses_.forget_graphs();
  }

 private:
  /// What the user has said.
  struct Wishes {
    StreamingBudget budget;
    std::vector<double> layer_seconds;
  };

  /// A plan, and what it was chosen from.
  struct Choice {
    Wishes wishes;
    ModelFacts model;
    StreamingPlan plan;
    StreamingStats stats;
  };

  /// The sole right to change the store. No mutex is held, since allocating can run users' hooks.
  class Change {
   public:
    explicit Change(StreamerState& state)
        : state_(state),
          no_captures_(state.tag_.allocator().exclude_captures(state.tag_.name())),
          in_use_(state.tag_) {
      const std::lock_guard lock{state.mutex_};
      state.refuse_during_change();
      if (state.uses_.any_open() || state.readers_ != 0) {
        fail(Cause::invalid_state, "a layer is in use");
      }
      state.is_changing_ = true;
    }
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change() {
      const std::lock_guard lock{state_.mutex_};
      state_.is_changing_ = false;
    }

   private:
    StreamerState& state_;
    const CaptureExclusions no_captures_;
    const StreamedTag::InUse in_use_;
  };

  /// Keeps the layers in their places.
  class Reading {
   public:
    explicit Reading(StreamerState& state) : state_(state) {
      const std::lock_guard lock{state.mutex_};
      state.refuse_during_change();
      ++state.readers_;
    }
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading() {
      const std::lock_guard lock{state_.mutex_};
      --state_.readers_;
    }

   private:
    StreamerState& state_;
  };

  static void check_numbers(std::span<const double> numbers, const std::string& name) {
    if (std::ranges::all_of(numbers, [](double n) { return std::isfinite(n) && n >= 0; })) return;
    fail(Cause::invalid_argument, name + " must be finite, and not negative");
  }

  void check_layer_seconds(std::span<const double> seconds) const {
    check_numbers(seconds, "layer_seconds");
    if (seconds.empty() || seconds.size() == layer_count()) return;
    fail(Cause::invalid_argument, "layer_seconds has " + std::to_string(seconds.size()) +
                                      " times for " + std::to_string(layer_count()) + " layers");
  }

  void refuse_during_change() const {
    if (is_changing_) fail(Cause::invalid_state, "another call is changing the plan");
  }

  /// For the layers, with what they have now.
  [[nodiscard]] std::size_t host_room() const {
    std::size_t room = tag_.host_room();
    for (const StoredLayer& layer : store_.layers()) room += layer.charged_bytes();
    return room;
  }

  [[nodiscard]] Choice choose(Wishes wishes) const {
    // No work on a layer is faster than reading it once, and a GPU reads its own memory about this
    // many times as fast as the link.
    constexpr double reading_by_link = 40;
    ModelFacts model = store_.facts();
    for (std::size_t i = 0; i < layer_count() && model.speeds.link != 0; ++i) {
      LayerFacts& layer = model.layers[i];
      const double least = static_cast<double>(layer.size) / (reading_by_link * model.speeds.link);
      layer.seconds = std::max(least, wishes.layer_seconds.empty() ? 0 : wishes.layer_seconds[i]);
    }
    StreamingStats stats;
    stats.least_device_bytes = least_device_bytes(model);
    const auto [device_bytes, host_bytes] = wishes.budget;
    StreamingPlan plan =
        choose_plan(model, {device_bytes != 0 ? device_bytes : stats.least_device_bytes,
                            std::min(host_bytes, host_room())});
    const Footprint footprint = footprint_of(model, plan);
    stats.device_bytes = footprint.device_bytes;
    stats.host_bytes = footprint.host_bytes;
    stats.copied_bytes = copied_bytes(model, plan);
    stats.pass_seconds = pass_seconds(model, plan);
    stats.speeds = model.speeds;
    return {std::move(wishes), std::move(model), std::move(plan), stats};
  }

  // The rest need a `Change`.

  void change_to(Choice choice) {
    Lock lock{mutex_};
    const bool is_same = uses_.has_plan() && choice.plan == current_.plan;
    if (!is_same && uses_.has_graphs()) {
      fail(Cause::invalid_state,
           "captured graphs depend on the present plan: destroy them, and call forget_graphs");
    }
    if (is_same) return publish(std::move(choice));
    lock.unlock();
    tag_.device().synchronize();
    try {
      carry_out(std::move(choice));
    } catch (...) {
      tag_.device().quietly([&] { carry_out(current_); });
      throw;
    }
  }

  void carry_out(Choice choice) {
    Lock lock{mutex_};
    uses_.drop_plan();
    {
      const Unlocked unlocked{lock};
      store_.apply(choice.plan);
    }
    publish(std::move(choice));
  }

  /// Needs the mutex too.
  void publish(Choice choice) {
    uses_.set_plan(choice.model, choice.plan);
    current_ = std::move(choice);
  }

  const StreamedTag tag_;
  LayerStore store_;
  mutable Mutex mutex_;
  UseSequence uses_;
  Choice current_;  // Changing it takes a `Change` and the mutex, and reading it either.
  std::size_t readers_ = 0;
  bool is_changing_ = false;
};

}  // namespace vmm::detail
