#include "stand_ins/cuda/driver/streams.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>

#include "stand_ins/cuda/controls.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/pool.hpp"
#include "stand_ins/cuda/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// With less free memory than this, a GPU makes no stream.
constexpr std::size_t room_for_a_stream = 3_MiB;

std::atomic<unsigned> stream_releases{0};

CUstream add_stream(Stream::Kind kind, int priority) {
  static unsigned long long last_id = 0;
  std::erase_if(all_streams(), [](const auto& entry) { return entry.second->queue->is_over(); });
  auto stream = std::make_unique<Stream>(Stream{&current_context(), kind, priority, ++last_id});
  auto* handle = reinterpret_cast<CUstream>(stream.get());
  all_streams()[handle] = std::move(stream);
  return handle;
}

CUstream default_stream(CUstream& handle, Stream::Kind kind) {
  if (handle == nullptr) handle = add_stream(kind, 0);
  return handle;
}

void order_with_legacy_stream(Stream& stream) {
  if (stream.kind == Stream::Kind::non_blocking) return;
  const auto awaited =
      stream.kind == Stream::Kind::legacy ? Stream::Kind::blocking : Stream::Kind::legacy;
  for (const auto& [handle, other] : all_streams()) {
    if (other->context != stream.context || other->kind != awaited) continue;
    if (other->capture) other->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    stream.queue->push([point = other->end()] { point.wait(); });
  }
}

void destroy_stream(Stream& stream) {
  stream.destroyed = true;
  stream.capture.reset();
  stream.queue->close();
}

/// Most questions about a stream break its capture.
Stream& stream_outside_capture(CUstream handle) {
  Stream& stream = stream_of(handle);
  if (stream.capture) stream.capture->invalidate();
  return stream;
}

/// Whether a wait for the stream has also waited for the point, once that is reached.
bool covers(const Stream& stream, const Point& point) {
  if (point.queue == stream.queue || stream.follows(point)) return true;
  return stream.kind == Stream::Kind::legacy &&
         std::ranges::any_of(all_streams(), [&](const auto& entry) {
           return entry.second->queue == point.queue &&
                  entry.second->kind == Stream::Kind::blocking;
         });
}

Point mark_for_host(CUstream handle) {
  Stream& stream = stream_outside_capture(handle);
  require_capture_mode_allows();
  return mark(stream);
}

}  // namespace

Stream& stream_of(CUstream handle) {
  if (handle == nullptr) handle = this_thread().default_stream;
  if (handle == CU_STREAM_LEGACY) {
    handle = default_stream(current_context().legacy_stream, Stream::Kind::legacy);
  } else if (handle == CU_STREAM_PER_THREAD) {
    handle = default_stream(current_context().per_thread_streams[std::this_thread::get_id()],
                            Stream::Kind::blocking);
  }
  const auto found = all_streams().find(handle);
  require(found != all_streams().end() && !found->second->destroyed, CUDA_ERROR_INVALID_HANDLE);
  return *found->second;
}

void submit(Stream& stream, Work work) {
  require_no_fault();
  if (stream.capture) {
    stream.capture->valid_graph().add(CU_GRAPH_NODE_TYPE_HOST, std::move(work));
    ++stream.capture->progress[stream.id][stream.id];
    return;
  }
  order_with_legacy_stream(stream);
  stream.queue->push([work = std::move(work)] {
    try {
      if (!has_faulted()) work();
    } catch (const std::exception& error) {
      record_fault(error.what());
    }
  });
}

Point mark(Stream& stream) {
  require_no_fault();
  order_with_legacy_stream(stream);
  return stream.end();
}

void make_wait(Stream& stream, const Point& point) {
  submit(stream, [point] { point.wait(); });
  std::erase_if(stream.awaited, [](const auto& entry) { return entry.first.expired(); });
  if (!stream.follows(point)) stream.awaited[point.queue] = point.position;
}

std::vector<Point> ends_of(const CUctx_st& context) {
  std::vector<Point> ends;
  for (const auto& [handle, stream] : all_streams()) {
    if (stream->context == &context) ends.push_back(stream->end());
  }
  return ends;
}

void wait_unlocked(const std::vector<Point>& points, DriverLock& lock) {
  lock.unlock();
  for (const Point& point : points) point.wait();
  lock.lock();
}

void wait_for(const std::vector<Point>& points, DriverLock& lock) {
  wait_unlocked(points, lock);
  require_no_fault();
}

void destroy_streams_of(const CUctx_st& context) {
  for (const auto& [handle, stream] : all_streams()) {
    if (stream->context == &context) destroy_stream(*stream);
  }
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  const auto kind =
      (flags & CU_STREAM_NON_BLOCKING) != 0 ? Stream::Kind::non_blocking : Stream::Kind::blocking;
  return serve([&] {
    require(stream != nullptr && flags <= CU_STREAM_NON_BLOCKING);
    require(capacity().free_bytes(current_device()) >= room_for_a_stream, CUDA_ERROR_OUT_OF_MEMORY);
    *stream = add_stream(kind, priority);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return serve([&] {
    require(all_streams().contains(handle), CUDA_ERROR_INVALID_HANDLE);
    destroy_stream(stream_of(handle));
  });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return serve([&] { store(priority, stream_of(handle).priority); });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return serve([&] {
    const bool is_blocking = stream_outside_capture(handle).kind != Stream::Kind::non_blocking;
    store(flags, is_blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return serve([&] { store(context, stream_of(handle).context); });
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext* context, CUgreenCtx* green) {
  if (green != nullptr) *green = nullptr;
  return cuStreamGetCtx(handle, context);
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice* device) {
  return serve([&] { store(device, stream_outside_capture(handle).context->device); });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return serve([&] { store(id, stream_outside_capture(handle).id); });
}

CUresult cuStreamQuery(CUstream handle) {
  crash_if_checkpointed();
  return serve([&] {
    require(mark_for_host(handle).is_reached(), CUDA_ERROR_NOT_READY);
    require_no_fault();
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  crash_if_checkpointed();
  return serve([&](DriverLock& lock) {
    const Point end = mark_for_host(handle);
    const Stream synchronized = stream_of(handle);  // A copy, as it may be destroyed meanwhile.
    wait_for({end}, lock);
    synchronize_pools([&](const Point& point) { return covers(synchronized, point); });
  });
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  crash_if_checkpointed();
  return serve([&](DriverLock& lock) {
    const CUctx_st& context = context_or_current(handle);
    require_no_capture_in(context);
    wait_for(ends_of(context), lock);
    synchronize_pools(any_point);
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

CUresult cuda_stand_in_hold_stream(CUstream handle) {
  return serve([&] {
    submit(stream_of(handle), [seen = stream_releases.load()] { stream_releases.wait(seen); });
  });
}

void cuda_stand_in_release_streams() {
  ++stream_releases;
  stream_releases.notify_all();
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
