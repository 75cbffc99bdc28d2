#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/streaming/planner.hpp"
#include "vmm/detail/streaming/speed_probe.hpp"
#include "vmm/detail/streaming/stored_layer.hpp"

namespace vmm::detail {

inline std::string layer_name(std::size_t layer) { return "layer " + std::to_string(layer); }

/// All of a streamer's memory: the layers, the slots, the prefetch buffers and the frame table.
/// Whoever changes it has the tag in use, has waited for the device, and excludes all other calls.
class LayerStore {
 public:
  /// Checks the layers and reserves their addresses. It takes no device memory.
  LayerStore(const StreamedTag& tag, std::span<const StreamedLayer> layers) : tag_(tag) {
    const std::size_t page_size = page_size_for(layers);
    std::map<unsigned, std::size_t> slot_numbers;
    std::vector<std::size_t> slot_sizes(layers.size());
    std::size_t frames = 0;
    layers_.reserve(layers.size());
    for (const StreamedLayer& layer : layers) {
      with_context(layer_name(layers_.size()),
                   [&] { layers_.emplace_back(tag, layer, page_size); });
      LayerFacts& facts = facts_.layers.emplace_back();
      facts.size = layer.size;
      facts.resident_bytes = layers_.back().resident_bytes();
      facts.slot = slot_numbers.try_emplace(layer.slot, slot_numbers.size()).first->second;
      facts.always_resident = layer.always_resident || layer.size == 0;
      first_frames_.push_back(frames);
      if (facts.always_resident) continue;
      slot_sizes[facts.slot] = std::max(slot_sizes[facts.slot], layer.size);
      if (tag.context().has_kernels()) frames += divide_up(layer.size, tag.context().frame_size());
    }
    facts_.table_bytes = tag.allocated_size(frames * sizeof(ImageFrame));
    for (std::size_t slot = 0; slot < slot_numbers.size(); ++slot) {
      slots_.push_back(tag.reserve(slot_sizes[slot], page_size));
      tag.mark(slots_.back(), Mark::skip);
    }
  }

  LayerStore(const LayerStore&) = delete;
  LayerStore& operator=(const LayerStore&) = delete;
  ~LayerStore() {
    tag_.device().quietly([&] { free_host_memory_when_idle(); });
  }

  [[nodiscard]] std::span<const StoredLayer> layers() const noexcept { return layers_; }
  [[nodiscard]] std::size_t slot_count() const noexcept { return slots_.size(); }
  [[nodiscard]] std::size_t slot_of(std::size_t layer) const { return facts_.layers[layer].slot; }
  [[nodiscard]] std::byte* prefetch_buffer(std::size_t index) const {
    return bytes_of(prefetch_buffers_[index]);
  }

  /// All but the layers' `seconds`.
  [[nodiscard]] ModelFacts facts() const {
    ModelFacts facts = facts_;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      facts.layers[i].can_stay_in_file = layers_[i].source().is_lasting();
    }
    return facts;
  }

  /// Reads each layer that may stream, to learn the size of its image, and measures the speeds that
  /// are zero. It needs room for the largest of them.
  void measure(StreamingSpeeds speeds) {
    std::vector<std::size_t> order = streamable_layers(facts_, unlimited);
    std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair{layers_[i].size(), i}; });
    if (order.empty()) return;
    if (tag_.context().has_kernels()) {
      damage_flag_ = tag_.context().host_memory().make_scratch(sizeof(std::uint32_t));
    }
    const Buffer scratch = tag_.allocate(layers_[order.back()].size());
    double file_bytes = 0;
    double file_seconds = 0;
    for (const std::size_t i : order) {
      const double seconds =
          with_context(layer_name(i), [&] { return measure_layer(i, bytes_of(scratch)); });
      if (!layers_[i].source().has_only_files()) continue;
      file_bytes += static_cast<double>(layers_[i].size());
      file_seconds += seconds;
    }
    measure_speeds(tag_.context(), scratch, speeds);
    if (speeds.file == 0 && file_seconds != 0) speeds.file = file_bytes / file_seconds;
    facts_.speeds = speeds;
  }

  /// Moves each layer to its place. It can start from whatever a failure has left. All that gives
  /// back device memory comes first, so it never has more than at the start or at the end.
  void apply(const StreamingPlan& plan) {
    const Footprint footprint = footprint_of(facts_, plan);
    prefetch_buffers_.clear();
    table_.reset();
    for_each_layer(plan, [](StoredLayer& layer, LayerPlace to) {
      if (to == LayerPlace::file) layer.move_to_file();
    });
    for_each_layer(plan, [](StoredLayer& layer, LayerPlace to) {
      const LayerPlace from = layer.place();
      if (from == LayerPlace::resident || from == LayerPlace::device) store(layer, to);
      if (layer.place() != LayerPlace::resident) layer.unmap();
    });
    resize_slots(footprint.slot_bytes);
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (plan.places[i] != LayerPlace::resident) layers_[i].point_at(slots_[slot_of(i)]);
    }
    for_each_layer(plan, store);
    for_each_layer(plan, [](StoredLayer& layer, LayerPlace to) {
      if (to == LayerPlace::resident) layer.make_resident();
    });
    // Only now, when the layers that have left host memory have made room under the cap.
    for_each_layer(plan, [](StoredLayer& layer, LayerPlace) { layer.charge_host_memory(); });
    if (footprint.has_streamed_layers) make_table();
    make_prefetch_buffers(plan.prefetch_buffers, footprint.prefetch_buffer_bytes);
  }

  /// Queues the kernel that fills the slot of a packed layer in device or host memory.
  void queue_unpacking(std::size_t index, std::byte* prefetched, StreamHandle stream) const {
    const StoredLayer& layer = layers_[index];
    LayerUnpacking job;
    job.frames = table() + first_frames_[index];
    job.to = layer.slot();
    job.image = layer.place() == LayerPlace::device ? layer.device_image()
                                                    : layer.host_image().device_data();
    job.prefetched = prefetched;
    job.is_damaged = reinterpret_cast<std::uint32_t*>(damage_flag_->device_data());
    layer.image().queue_unpacking(job, stream);
  }

  /// Whether such a kernel has failed.
  [[nodiscard]] bool is_damaged() const noexcept {
    return damage_flag_ && __atomic_load_n(reinterpret_cast<std::uint32_t*>(damage_flag_->data()),
                                           __ATOMIC_RELAXED) != 0;
  }

 private:
  /// The driver's time goes by the page, so they are as large as wastes at most 0.5%.
  [[nodiscard]] std::size_t page_size_for(std::span<const StreamedLayer> layers) const {
    const std::size_t smallest = tag_.device().granularity();
    for (std::size_t page_size = 16 * smallest; page_size > smallest; page_size /= 2) {
      std::size_t needed = 0;
      std::size_t wasted = 0;
      for (const StreamedLayer& layer : layers) {
        const std::size_t size = checked_round_up(layer.size, smallest, "a layer");
        needed += size;
        wasted += round_up(size, page_size) - size;
      }
      if (wasted <= needed / 200) return page_size;
    }
    return smallest;
  }

  /// Returns how long it took to read it.
  double measure_layer(std::size_t index, std::byte* scratch) {
    StoredLayer& layer = layers_[index];
    const double seconds = seconds_of([&] { layer.source().load(scratch); });
    layer.measure(scratch);
    LayerFacts& facts = facts_.layers[index];
    facts.image_size = layer.image().size();
    facts.device_bytes = tag_.allocated_size(facts.image_size);
    facts.host_bytes = round_up(facts.image_size, system_page_size());
    return seconds;
  }

  template <class Visit>
  void for_each_layer(const StreamingPlan& plan, Visit visit) {
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      with_context(layer_name(i), [&] { visit(layers_[i], plan.places[i]); });
    }
  }

  static void store(StoredLayer& layer, LayerPlace to) {
    if (to == LayerPlace::host) layer.move_to_host();
    if (to == LayerPlace::device) layer.move_to_device();
  }

  void resize_slots(std::span<const std::size_t> sizes) {
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      slots_[i].decommit(sizes[i], slots_[i].capacity() - sizes[i], Wait::none);
    }
    for (std::size_t i = 0; i < slots_.size(); ++i) slots_[i].commit(0, sizes[i]);
  }

  [[nodiscard]] ImageFrame* table() const noexcept {
    return static_cast<ImageFrame*>(table_.data());
  }

  void make_table() {
    table_ = tag_.allocate(facts_.table_bytes);
    const CopyEngine engine{tag_.context()};
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const std::span<const ImageFrame> frames = layers_[i].image().frames();
      engine.side_stream().copy(table() + first_frames_[i], frames.data(), frames.size_bytes());
    }
    engine.side_stream().synchronize();
  }

  /// They start as zeros, since new memory may hold the stamps of an earlier buffer.
  void make_prefetch_buffers(std::size_t count, std::size_t size) {
    const CopyEngine engine{tag_.context()};
    while (prefetch_buffers_.size() < count) {
      prefetch_buffers_.push_back(tag_.allocate(size));
      engine.side_stream().fill(prefetch_buffers_.back().data(), std::byte{0}, size);
    }
    engine.side_stream().synchronize();
  }

  /// Queued work may still read it. Like a buffer, it goes when an announced capture ends, or with
  /// the next wait for the device if this one is refused.
  void free_host_memory_when_idle() {
    const auto memory = std::make_shared<std::vector<std::shared_ptr<PinnedBuffer>>>();
    memory->push_back(std::move(damage_flag_));
    for (StoredLayer& layer : layers_) memory->push_back(layer.take_host_image());
    const auto free = [memory, device = tag_.device()] {
      if (device.quietly([&] { device.synchronize(); })) return memory->clear();
      device.quietly([&] { captures_of(device).leftovers().add(device.ordinal(), [memory] {}); });
    };
    if (const auto no_captures = captures_of(tag_.device()).exclude_or_postpone(free)) free();
  }

  const StreamedTag& tag_;
  ModelFacts facts_;
  std::vector<StoredLayer> layers_;
  std::vector<GrowableImpl> slots_;
  std::vector<Buffer> prefetch_buffers_;
  Buffer table_;                           // The frames of all images.
  std::vector<std::size_t> first_frames_;  // Where each layer's are in it.
  std::shared_ptr<PinnedBuffer> damage_flag_;
};

}  // namespace vmm::detail
