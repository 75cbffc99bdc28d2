#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "shim/model/scopes.hpp"

namespace vmm::run {

/// A handle can come to mean another stream, and an id cannot.
struct IdentifiedStream {
  CUstream handle;
  std::uint64_t id;
};

/// The captures in progress. A wait for the whole device would cancel them. It is thread-safe.
class Captures {
 public:
  using Exclusion = std::shared_lock<std::shared_mutex>;

  [[nodiscard]] bool any() const noexcept { return count_ != 0; }

  /// Unless there is a capture, keeps one from beginning for as long as the result lives.
  [[nodiscard]] std::optional<Exclusion> try_exclude() const {
    Exclusion exclusion{beginning_};
    return any() ? std::nullopt : std::optional{std::move(exclusion)};
  }

  /// Waits for the work of a context, and cancels no capture.
  void wait_for(CUcontext context) const {
    const std::optional<Exclusion> no_captures = try_exclude();
    no_captures ? synchronize(context) : synchronize_beside_captures(context);
  }

  /// Whether work on the stream would be captured, or be refused because of a capture.
  [[nodiscard]] bool involve(CUstream stream) const {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return any() && (REAL(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS ||
                     status != CU_STREAM_CAPTURE_STATUS_NONE);
  }

  /// Nothing if a capture involves it, or if it is no stream.
  [[nodiscard]] std::optional<IdentifiedStream> identify(CUstream stream) const {
    unsigned long long id = 0;
    // In this order: asking a capturing stream for its id cancels the capture.
    if (involve(stream) || REAL(cuStreamGetId)(stream, &id) != CUDA_SUCCESS) return std::nullopt;
    return IdentifiedStream{stream, id};
  }

  /// Allocations and frees fail during some captures, and cancel them. The driver knows which, and
  /// treats a free of nothing in the same way.
  void check_unsafe_call() const {
    if (any()) check(REAL(cuMemFree)(0), "cuMemFree");
  }

  /// `begin_in_driver` makes the program's call.
  template <class Begin>
  CUresult begin(CUstream stream, Begin begin_in_driver) {
    ++count_;
    const AtEnd uncount{[&] { --count_; }};
    {
      const std::lock_guard after_earlier_exclusions{beginning_};
    }
    CUcontext context = nullptr;
    REAL(cuStreamGetCtx)(stream, &context);
    const CUresult result = begin_in_driver();
    if (result != CUDA_SUCCESS) return result;
    const std::lock_guard lock{mutex_};
    if (contexts_.emplace(key_of(stream), context).second) ++count_;
    return result;
  }

  /// For a stream that has stopped capturing, or has been destroyed.
  void end(CUstream stream) {
    if (!any()) return;
    const std::lock_guard lock{mutex_};
    count_ -= contexts_.erase(key_of(stream));
  }

  /// Cancels the captures of a context that is about to end, so that its work can be waited for.
  void forget(CUcontext context) {
    const std::lock_guard lock{mutex_};
    count_ -= std::erase_if(contexts_, [&](const auto& entry) {
      if (entry.second != context) return false;
      const ContextScope scope{context};
      CUgraph graph = nullptr;
      if (REAL(cuStreamEndCapture)(std::get<CUstream>(entry.first), &graph) == CUDA_SUCCESS)
        REAL(cuGraphDestroy)(graph);
      return true;
    });
  }

 private:
  using Key = std::tuple<CUstream, std::thread::id, CUcontext>;

  /// One handle stands for a stream of each thread in each context.
  static Key key_of(CUstream stream) {
    if (stream != CU_STREAM_PER_THREAD) return {stream, {}, nullptr};
    return {stream, std::this_thread::get_id(), current_context()};
  }

  std::atomic<std::size_t> count_ = 0;  // With those that are about to begin.
  mutable std::shared_mutex beginning_;
  std::mutex mutex_;
  std::map<Key, CUcontext> contexts_;
};

}  // namespace vmm::run
