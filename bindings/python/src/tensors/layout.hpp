#pragma once

// Reads PyTorch's tensors and storages without its headers, so that one build serves every version.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../torch/torch_library.hpp"
#include "common/python.hpp"

namespace vmm::torch {

/// Offsets in bytes, which layout.py has measured on the PyTorch that is loaded.
struct Layout {
  std::size_t impl_in_tensor;      ///< From a Python tensor to its `TensorImpl*`.
  std::size_t storage_in_impl;     ///< From a `TensorImpl` to its `StorageImpl*`.
  std::size_t impl_in_storage;     ///< From a Python storage to its `StorageImpl*`.
  std::size_t data_in_storage;     ///< From a `StorageImpl` to its `DataPtr`.
  std::size_t flags_in_storage;    ///< From there to the word that has its flags.
  std::uint64_t forbidding_flags;  ///< The bits of that word that make every access throw.
};

/// Set once, before all else here is used.
inline Layout layout{};

template <class Value>
[[nodiscard]] Value read_at(const void* object, std::size_t offset) noexcept {
  Value value{};
  std::memcpy(static_cast<void*>(&value), static_cast<const std::byte*>(object) + offset,
              sizeof value);
  return value;
}

/// A `c10::StorageImpl`, or none. It stays readable while there is a weak reference to it.
class Storage {
 public:
  explicit Storage(void* impl) noexcept : impl_(static_cast<std::byte*>(impl)) {}

  /// None for a sparse tensor.
  static Storage of_tensor(const PyObject* tensor) noexcept {
    const auto* impl = read_at<void*>(tensor, layout.impl_in_tensor);
    return Storage{impl != nullptr ? read_at<void*>(impl, layout.storage_in_impl) : nullptr};
  }
  static Storage of_python_storage(const PyObject* storage) noexcept {
    return Storage{read_at<void*>(storage, layout.impl_in_storage)};
  }

  [[nodiscard]] const void* impl() const noexcept { return impl_; }

  /// Null if it has no memory, or has died.
  [[nodiscard]] const void* address() const noexcept {
    return impl_ != nullptr ? data().data : nullptr;
  }

  /// False if the block has another owner too: CUDA IPC, a lazy clone, or another library.
  [[nodiscard]] bool is_sole_owner() const noexcept { return data().owner.get() == address(); }

  [[nodiscard]] std::uint64_t flags() const noexcept {
    return read_at<std::uint64_t>(impl_, layout.flags_in_storage) & layout.forbidding_flags;
  }
  [[nodiscard]] bool is_forbidden() const noexcept {
    return impl_ != nullptr && flags() == layout.forbidding_flags;
  }

  /// Each flag is a byte of its own. The other bytes of the word are not written.
  void set_flags(std::uint64_t flags) const noexcept {
    static_assert(std::endian::native == std::endian::little);
    for (std::uint64_t rest = layout.forbidding_flags; rest != 0; rest &= rest - 1) {
      const auto bit = static_cast<unsigned>(std::countr_zero(rest));
      impl_[layout.flags_in_storage + (bit / 8)] = static_cast<std::byte>(flags >> bit);
    }
  }

 private:
  [[nodiscard]] const DataPtr& data() const noexcept {
    return *reinterpret_cast<const DataPtr*>(impl_ + layout.data_in_storage);
  }

  std::byte* impl_;
};

}  // namespace vmm::torch
