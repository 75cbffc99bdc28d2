#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>

#include "vmm/detail/streaming/layer_image.hpp"
#include "vmm/detail/streaming/streamed_tag.hpp"
#include "vmm/streaming_options.hpp"

namespace vmm::detail {

/// How long `work` takes. Never zero.
template <class Work>
double seconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return std::max(time.count(), 1e-9);
}

/// Measures those of `link` and `unpack` that are zero, on the start of a layer that `scratch`
/// holds. The rest of `scratch` is overwritten.
inline void measure_speeds(BackupContext& context, const Buffer& scratch, StreamingSpeeds& speeds) {
  if (speeds.link != 0 && speeds.unpack != 0) return;
  // The sample, then its image, and in the last eighth the frame table.
  const std::size_t eighth = std::min<std::size_t>(scratch.size(), 1_GiB) / 8;
  std::byte* const sample = bytes_of(scratch);
  LayerUnpacking job;
  job.to = sample;
  job.image = sample + 3 * eighth;
  job.is_damaged = reinterpret_cast<std::uint32_t*>(sample + 8 * eighth) - 1;
  auto* const table = reinterpret_cast<ImageFrame*>(sample + 7 * eighth);
  job.frames = table;

  LayerImage image{context, 3 * eighth};
  image.measure(sample);
  const std::unique_ptr<PinnedBuffer> host_image = image.save(sample);
  const CopyEngine engine{context};
  const AnyStream& stream = engine.side_stream();
  stream.copy(table, image.frames().data(), image.frames().size_bytes());

  const auto speed_of = [&](std::size_t bytes, auto queue) {
    double least = std::numeric_limits<double>::max();
    for (int run = 0; run < 3; ++run) {
      least = std::min(least, seconds_of([&] {
                         queue();
                         stream.synchronize();
                       }));
    }
    return static_cast<double>(bytes) / least;
  };
  const double link =
      speed_of(image.size(), [&] { stream.copy(job.image, host_image->data(), image.size()); });
  const double unpack = speed_of(image.layer_size(), [&] {
    if (image.is_packed()) return image.queue_unpacking(job, stream);
    stream.copy(sample, job.image, image.size());
  });
  if (speeds.link == 0) speeds.link = link;
  if (speeds.unpack == 0) speeds.unpack = unpack;
}

}  // namespace vmm::detail
