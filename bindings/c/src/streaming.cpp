// Weight streamers, and the uses of their layers.

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "files.hpp"
#include "handles.hpp"
#include "pausing.hpp"

using namespace vmm::c;

namespace {

static_assert(static_cast<int>(vmm::LayerPlace::file) == VMM_LAYER_PLACE_FILE);

std::vector<vmm::StreamedLayer> layers_of(const vmm_streamed_layer* layers, std::size_t count) {
  // Each file is converted once, so that its `release` is called once.
  std::map<const vmm_file*, vmm::FileRange> files{{nullptr, {}}};
  std::vector<vmm::StreamedLayer> converted;
  for (const vmm_streamed_layer& layer : array_of(layers, count, "the array of layers")) {
    converted.push_back({layer.size, {}, layer.slot, layer.always_resident});
    for (const vmm_layer_part& part : array_of(layer.parts, layer.part_count, "a layer's parts")) {
      if (!files.contains(part.file)) files.emplace(part.file, file_range_of(part.file));
      vmm::FileRange file = files.at(part.file);
      file.offset = part.file_offset;
      converted.back().parts.push_back({part.offset, part.size, part.data, std::move(file)});
    }
  }
  return converted;
}

std::vector<double> seconds_of(const double* seconds, std::size_t count) {
  const std::span<const double> given = array_of(seconds, count, "the array of seconds");
  return {given.begin(), given.end()};
}

vmm::StreamingOptions streaming_options_of(const vmm_streaming_options* options,
                                           std::size_t layer_count) {
  const auto given = read_struct<vmm_streaming_options>(options, VMM_STREAMING_OPTIONS_INIT);
  return {.device_bytes = given.device_bytes,
          .host_bytes = given.host_bytes,
          .layer_seconds =
              seconds_of(given.layer_seconds, given.layer_seconds != nullptr ? layer_count : 0),
          .speeds = {given.speeds.link, given.speeds.unpack, given.speeds.file}};
}

}  // namespace

vmm_status vmm_streamer_create(vmm_arena* arena, const char* tag, const vmm_streamed_layer* layers,
                               size_t count, const vmm_streaming_options* options,
                               vmm_streamer** streamer) {
  std::vector<vmm::StreamedLayer> given;  // First, so that files are released after any failure.
  if (const vmm_status status = guarded([&] { given = layers_of(layers, count); })) return status;
  return ask(arena, streamer, [&](auto& a) {
    return new vmm_streamer{
        vmm::WeightStreamer{a, tag_of(tag), given, streaming_options_of(options, count)},
        arena->is_host};
  });
}

void vmm_streamer_destroy(vmm_streamer* streamer) { delete streamer; }

vmm_status vmm_streamer_layer_count(const vmm_streamer* streamer, size_t* count) {
  return ask(streamer, count, [](auto& s) { return s.layer_count(); });
}

vmm_status vmm_streamer_data(const vmm_streamer* streamer, size_t layer, const void** data) {
  return ask(streamer, data, [&](auto& s) { return s.data(layer); });
}

vmm_status vmm_streamer_place(const vmm_streamer* streamer, size_t layer, vmm_layer_place* place) {
  return ask(streamer, place,
             [&](auto& s) { return static_cast<vmm_layer_place>(s.place(layer)); });
}

vmm_status vmm_streamer_stats(const vmm_streamer* streamer, vmm_streaming_stats* stats) {
  return produce_struct(stats, [&] {
    const vmm::StreamingStats present = with(streamer, [](auto& s) { return s.stats(); });
    return vmm_streaming_stats{0,
                               present.device_bytes,
                               present.host_bytes,
                               present.least_device_bytes,
                               present.copied_bytes,
                               present.pass_seconds,
                               {present.speeds.link, present.speeds.unpack, present.speeds.file}};
  });
}

vmm_status vmm_streamer_use(vmm_streamer* streamer, void* stream, size_t layer,
                            vmm_layer_use** use) {
  return ask(streamer, use, [&](auto& s) {
    return new vmm_layer_use{s.use(stream_for(*streamer, stream), layer)};
  });
}

vmm_status vmm_streamer_use_in_replay(vmm_streamer* streamer, void* stream, vmm_layer_use** use) {
  return ask(streamer, use, [&](auto& s) {
    return new vmm_layer_use{s.use_in_replay(stream_for(*streamer, stream))};
  });
}

vmm_status vmm_layer_use_end(vmm_layer_use* use) {
  const std::unique_ptr<vmm_layer_use> owned{use};
  return run(use, [](auto& u) { u.end(); });
}

void vmm_layer_use_end_quietly(vmm_layer_use* use) { delete use; }

vmm_status vmm_streamer_read(const vmm_streamer* streamer, void* to, size_t layer, size_t offset,
                             size_t size) {
  return run(streamer, [&](auto& s) { s.read(to, layer, offset, size); });
}

vmm_status vmm_streamer_set_budget(vmm_streamer* streamer, size_t device_bytes,
                                   const size_t* host_bytes_or_null) {
  std::optional<std::size_t> host_bytes;
  if (host_bytes_or_null != nullptr) host_bytes = *host_bytes_or_null;
  return run(streamer, [&](auto& s) { s.set_budget(device_bytes, host_bytes); });
}

vmm_status vmm_streamer_set_layer_seconds(vmm_streamer* streamer, const double* seconds,
                                          size_t count) {
  return run(streamer, [&](auto& s) { s.set_layer_seconds(seconds_of(seconds, count)); });
}

vmm_status vmm_streamer_tune(vmm_streamer* streamer, int (*pass)(void*), void* user) {
  return run(streamer, [&](auto& s) {
    required(pass, "the pass");
    s.tune([&] { check_callback(pass(user), "the pass"); });
  });
}

vmm_status vmm_streamer_forget_graphs(vmm_streamer* streamer) {
  return run(streamer, [](auto& s) { s.forget_graphs(); });
}
