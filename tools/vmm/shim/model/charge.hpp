#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <utility>

#include "shim/cuda_device.hpp"

namespace vmm::run {

/// Bytes that count against a device's limit, or against its overflow while they are offloaded, for
/// as long as it lives.
class Charge {
 public:
  /// Throws if they would exceed the limit.
  Charge(Device& device, std::size_t bytes) : device_(&device) { resize(bytes); }
  /// The same, with `offloaded` of the bytes in host memory.
  Charge(Device& device, std::size_t bytes, std::size_t offloaded)
      : Charge(device, bytes - offloaded) {
    if (offloaded != 0) device.overflow().charge(offloaded);
    offloaded_ = offloaded;
  }
  Charge(Charge&& other) noexcept
      : device_(other.device_),
        bytes_(std::exchange(other.bytes_, 0)),
        offloaded_(std::exchange(other.offloaded_, 0)),
        stays_(other.stays_) {}
  Charge& operator=(Charge&&) = delete;
  ~Charge() {
    shrink_by(bytes_);
    device_->overflow().uncharge(offloaded_);
  }

  [[nodiscard]] Device& device() const noexcept { return *device_; }
  /// Without those that are offloaded.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t offloaded_bytes() const noexcept { return offloaded_; }

  void resize(std::size_t bytes) {
    if (bytes <= bytes_) return shrink_by(bytes_ - bytes);
    device_->limit().charge(bytes - bytes_);
    if (stays_) device_->status().unpausable += bytes - bytes_;
    bytes_ = bytes;
  }

  /// For memory that the driver has taken already. What is beyond the limit is not charged, and
  /// nothing more can be allocated until it fits.
  void follow(std::size_t bytes) noexcept try {
    const Limit& limit = device_->limit();
    const bool may_exceed = bytes > bytes_ && limit.bytes() != unlimited;
    resize(may_exceed ? std::min(bytes, bytes_ + excess(limit.bytes(), limit.charged_by_group()))
                      : bytes);
  } catch (const std::exception&) {
    // Another process of the group has just taken the rest.
  }

  /// For bytes that have been offloaded. In an exchange they may exceed the overflow, until the
  /// other side of it has moved.
  void move_to_host(std::size_t bytes) {
    device_->overflow().force_charge(bytes);
    offloaded_ += bytes;
    shrink_by(bytes);
  }

  /// Throws if they would exceed the limit. `move` brings the bytes back, and may throw too.
  template <class Move>
  void move_to_device(std::size_t bytes, Move move) {
    Charge added{*device_, bytes};
    move();
    bytes_ += std::exchange(added.bytes_, 0);
    offloaded_ -= bytes;
    device_->overflow().uncharge(bytes);
  }

  /// Whether a sleep leaves the bytes on the device.
  [[nodiscard]] bool stays() const noexcept { return stays_; }
  void mark_staying() noexcept {
    if (!std::exchange(stays_, true)) device_->status().unpausable += bytes_;
  }
  void mark_pausable() noexcept {
    if (std::exchange(stays_, false)) device_->status().unpausable -= bytes_;
  }

 private:
  void shrink_by(std::size_t bytes) noexcept {
    if (bytes == 0) return;
    device_->limit().uncharge(bytes);
    if (stays_) device_->status().unpausable -= bytes;
    bytes_ -= bytes;
  }

  Device* device_;
  std::size_t bytes_ = 0;
  std::size_t offloaded_ = 0;
  bool stays_ = false;
};

/// For a call of the driver that takes `bytes` of a device.
inline void check(CUresult result, const char* call, const Device& device, std::size_t bytes) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw Shortage{device.ordinal(), bytes};
  check(result, call);
}

}  // namespace vmm::run
