#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "vmm/detail/arena/writable_alias.hpp"
#include "vmm/detail/streaming/layer_image.hpp"
#include "vmm/detail/streaming/layer_source.hpp"
#include "vmm/detail/streaming/streamed_tag.hpp"
#include "vmm/streaming_options.hpp"

namespace vmm::detail {

/// One layer: its addresses, and the one copy of its bytes. It starts in its source, as
/// `LayerPlace::file`. Unless it is always resident its addresses are read-only, since a write to
/// them would be lost.
///
/// Each move makes the new copy before it gives up the old one, so after a failure `place` says
/// where the bytes are. The device must be idle. Moves between the two places on the device go
/// through host memory, so that they need no room for both.
class StoredLayer {
 public:
  StoredLayer(const StreamedTag& tag, const StreamedLayer& layer, std::size_t page_size)
      : tag_(&tag),
        source_(tag, layer),
        image_(tag.context(), layer.size),
        addresses_(tag.reserve(layer.size, page_size)) {
    if (!layer.always_resident && layer.size != 0) addresses_.region().make_read_only();
    source_.hold();
  }

  [[nodiscard]] const std::byte* data() const noexcept { return bytes_of(addresses_); }
  /// The writable addresses of the slot that it points at.
  [[nodiscard]] std::byte* slot() const noexcept { return slot_; }
  [[nodiscard]] std::size_t size() const noexcept { return image_.layer_size(); }
  [[nodiscard]] std::size_t resident_bytes() const noexcept { return addresses_.capacity(); }
  [[nodiscard]] LayerPlace place() const noexcept { return place_; }
  [[nodiscard]] const LayerSource& source() const noexcept { return source_; }
  [[nodiscard]] const LayerImage& image() const noexcept { return image_; }
  // Each is for its own place only.
  [[nodiscard]] std::byte* device_image() const noexcept { return bytes_of(device_image_); }
  [[nodiscard]] const PinnedBuffer& host_image() const noexcept { return *host_image_; }

  /// `copy` is device memory that holds its bytes.
  void measure(std::byte* copy) { image_.measure(copy); }

  /// From its source, only while its addresses point at a slot.
  void move_to_host() {
    if (place_ == LayerPlace::host) return;
    if (place_ == LayerPlace::device) {
      host_image_ = image_.copy_to_host(device_image());
    } else {
      if (place_ == LayerPlace::file) source_.load(slot_);
      host_image_ = image_.save(bytes_of(addresses_));
    }
    arrive(LayerPlace::host);
  }

  void move_to_device() {
    if (place_ == LayerPlace::device) return;
    move_to_host();
    Buffer buffer = tag_->allocate(image_.size());
    image_.copy_to_device(bytes_of(buffer), *host_image_);
    device_image_ = std::move(buffer);
    arrive(LayerPlace::device);
  }

  void move_to_file() {
    if (place_ == LayerPlace::file) return;
    source_.hold();
    if (!source_.is_lasting()) {
      source_.drop_holds();
      fail(Cause::invalid_state, "a writer has come for a file that a layer was to stay in");
    }
    arrive(LayerPlace::file);
  }

  /// Only after `unmap`.
  void make_resident() {
    if (place_ == LayerPlace::resident) return;
    if (place_ == LayerPlace::device) move_to_host();
    tag_->mark(addresses_, Mark::keep);
    addresses_.commit(0, resident_bytes());
    if (size() != 0) load_own_memory();
    arrive(LayerPlace::resident);
  }

  // These two are for a layer that is not resident.

  void unmap() { addresses_.decommit(0, resident_bytes(), Wait::none); }

  void point_at(const GrowableImpl& slot) {
    tag_->mark(addresses_, Mark::skip);
    addresses_.alias(0, slot, 0, resident_bytes(), Wait::none);
    slot_ = bytes_of(slot);
  }

  /// Counts its host memory against the arena's cap, until it moves.
  void charge_host_memory() {
    if (place_ != LayerPlace::host || charge_) return;
    charge_ = tag_->charge_host_memory(host_image_->size());
  }
  [[nodiscard]] std::size_t charged_bytes() const noexcept {
    return charge_ ? host_image_->size() : 0;
  }

  /// For the end of its life.
  [[nodiscard]] std::unique_ptr<PinnedBuffer> take_host_image() noexcept {
    return std::move(host_image_);
  }

  /// `to` is host memory.
  void read(std::size_t offset, std::span<std::byte> to) const {
    if (place_ == LayerPlace::resident) return tag_->read(data() + offset, to);
    if (place_ == LayerPlace::file) return source_.read(offset, to);
    image_.read(offset, to, [&](std::size_t at, std::span<std::byte> part) {
      if (place_ == LayerPlace::device) return tag_->read(device_image() + at, part);
      std::memcpy(part.data(), host_image_->data() + at, part.size());
    });
  }

 private:
  void load_own_memory() {
    WritableAlias alias{tag_->device(), addresses_.region()};
    std::byte* const to = alias.map({0, resident_bytes()});
    place_ == LayerPlace::file ? source_.load(to) : image_.load(to, *host_image_);
  }

  /// Gives up the copy in the old place.
  void arrive(LayerPlace place) {
    const LayerPlace old = std::exchange(place_, place);
    if (old == LayerPlace::file) source_.drop_holds();
    if (old == LayerPlace::device) device_image_.reset();
    if (old == LayerPlace::host) {
      host_image_.reset();
      charge_.reset();
    }
    if (old == LayerPlace::resident) unmap();
  }

  const StreamedTag* tag_;
  LayerSource source_;
  LayerImage image_;
  GrowableImpl addresses_;
  std::byte* slot_ = nullptr;
  Buffer device_image_;
  std::optional<Charge> charge_;
  std::unique_ptr<PinnedBuffer> host_image_;
  LayerPlace place_ = LayerPlace::file;
};

}  // namespace vmm::detail
