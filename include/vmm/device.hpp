#pragma once

#include <concepts>
#include <cstddef>
#include <exception>
#include <memory>
#include <string_view>
#include <utility>

#include "vmm/backend/backend.hpp"
#include "vmm/capture_gate.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/driver/device_state.hpp"
#include "vmm/error.hpp"

namespace vmm {

struct DeviceOptions {
  /// For everything made from this handle and its copies. By default such failures are dropped.
  ErrorHandler on_error = {};
  /// Where the program announces its graph captures. Give all handles of one GPU the same gate.
  CaptureGate captures = {};
};

struct AnyBackend;

namespace detail {
struct DeviceEraser;
}

/// One GPU. A cheap handle that can be copied and used from any thread. In a forked child, and
/// once the process is exiting, calls throw and destructors leave the driver alone.
template <Backend B>
class Device {
 public:
  /// Throws if there is no driver, no such device, or no virtual memory management on it.
  explicit Device(int ordinal = 0, DeviceOptions options = {}) {
    detail::include_vmm_implementation_hpp_in_exactly_one_file();
    detail::check_ordinal(B::name, ordinal, device_count());
    const typename B::Context context = B::open(ordinal);
    if (detail::queue_of(options.captures).is_inherited()) options.captures = {};
    state_ = std::make_shared<const State>(
        State{{B::name, ordinal, B::granularity(context), B::capabilities(context),
               std::move(options.on_error), options.captures},
              context});
  }

  // Moving copies, so that no handle is ever empty.
  Device(const Device&) = default;
  Device& operator=(const Device&) = default;
  ~Device() = default;

  /// How many devices there are; 0 if there is no driver.
  [[nodiscard]] static int count() {
    try {
      return device_count();
    } catch (const Error& error) {
      if (error.cause() != Cause::unavailable) throw;
      return 0;
    }
  }

  /// `B::name`; for `AnyBackend`, that of the backend behind it.
  [[nodiscard]] std::string_view backend_name() const noexcept { return state_->backend_name; }
  [[nodiscard]] int ordinal() const noexcept { return state_->ordinal; }
  /// The page size: physical memory and addresses come in multiples of it.
  [[nodiscard]] std::size_t granularity() const noexcept { return state_->granularity; }
  [[nodiscard]] Capabilities capabilities() const noexcept { return state_->capabilities; }
  [[nodiscard]] const CaptureGate& captures() const noexcept { return state_->captures; }
  /// As the driver sees it, so other processes change it.
  [[nodiscard]] MemoryInfo memory_info() const { return B::memory_info(context()); }
  /// Whether this device can be given access to memory on `owner`.
  [[nodiscard]] bool can_access(const Device& owner) const {
    return *this == owner || B::can_access(context(), owner.context());
  }

  /// Copies in any direction, after the work on the default stream, and waits for the copy.
  void copy(void* to, const void* from, std::size_t size) const {
    if (size == 0) return;
    run_and_wait([&](typename B::Stream stream) { B::copy(context(), to, from, size, stream); });
  }

  /// Sets device bytes. Ordered and blocking like `copy`.
  void fill(void* to, std::byte value, std::size_t size) const {
    if (size == 0) return;
    run_and_wait([&](typename B::Stream stream) { B::fill(context(), to, value, size, stream); });
  }

  /// Waits for announced captures, and then for all streams. During a capture that was not
  /// announced the driver refuses, and may cancel the capture.
  void synchronize() const {
    const typename B::Context& usable = context();
    const CaptureExclusion no_captures{captures()};
    detail::Leftovers& leftovers = detail::queue_of(captures()).leftovers();
    for (const auto& task :
         leftovers.take_after(ordinal(), [&] { B::synchronize_device(usable); })) {
      quietly(task.run);
    }
  }

  /// For calling the backend directly.
  [[nodiscard]] const typename B::Context& context() const {
    if (!is_usable()) {
      detail::fail(Cause::invalid_state,
                   "the device cannot be used in a forked child, or while the process exits");
    }
    return state_->context;
  }

  /// Runs clean-up that must not throw: a failure goes to the error handler. Returns whether it
  /// succeeded. In a forked child or at exit it does not run.
  template <class Function>
  bool quietly(Function&& function) const noexcept {
    if (!is_usable()) return false;
    try {
      std::forward<Function>(function)();
      return true;
    } catch (const std::exception&) {
      detail::report_failure(state_, std::current_exception());
    } catch (...) {
      detail::report_failure(state_, std::make_exception_ptr(std::bad_exception{}));
    }
    return false;
  }

  friend bool operator==(const Device& a, const Device& b) noexcept {
    return a.ordinal() == b.ordinal() && a.backend_name() == b.backend_name();
  }

 private:
  friend struct detail::DeviceEraser;

  struct State : detail::DeviceState {
    typename B::Context context;
  };

  Device(std::in_place_t /*unused*/, State state)
      : state_(std::make_shared<const State>(std::move(state))) {}

  static int device_count() {
    static_assert(!std::same_as<B, AnyBackend>,
                  "open a device of a real backend, and pass it to vmm::erase_backend");
    return B::device_count();
  }

  [[nodiscard]] bool is_usable() const noexcept {
    return detail::Process::is(state_->generation) && !detail::Process::exiting();
  }

  /// Uses the default stream, unless that would break a capture.
  template <class Enqueue>
  void run_and_wait(Enqueue enqueue) const {
    struct Spare {
      const Device& device;
      typename B::Stream stream;
      ~Spare() {
        if (stream) device.quietly([&] { B::destroy_stream(device.context(), stream); });
      }
    };
    const Spare spare{*this, B::identify(context(), {}) ? nullptr : B::create_stream(context())};
    enqueue(spare.stream);
    B::synchronize_stream(context(), spare.stream);
  }

  std::shared_ptr<const State> state_;
};

/// What must be finished before memory is unmapped.
enum class Wait {
  device,  ///< All work on every device that can reach the memory.
  none,    ///< Nothing: the caller knows that no work uses it.
};

}  // namespace vmm
