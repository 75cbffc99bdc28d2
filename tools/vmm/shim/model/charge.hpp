#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <utility>

#include "shim/cuda_device.hpp"

namespace vmm::run {

/// Bytes that count against a device's limit for as long as it lives.
class Charge {
 public:
  /// Throws if they would exceed the limit.
  Charge(Device& device, std::size_t bytes) : device_(&device) { resize(bytes); }
  Charge(Charge&& other) noexcept
      : device_(other.device_), bytes_(std::exchange(other.bytes_, 0)), stays_(other.stays_) {}
  Charge& operator=(Charge&&) = delete;
  ~Charge() { shrink_by(bytes_); }

  [[nodiscard]] Device& device() const noexcept { return *device_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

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
  bool stays_ = false;
};

/// For a call of the driver that takes `bytes` of a device.
inline void check(CUresult result, const char* call, const Device& device, std::size_t bytes) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw Shortage{device.ordinal(), bytes};
  check(result, call);
}

}  // namespace vmm::run
