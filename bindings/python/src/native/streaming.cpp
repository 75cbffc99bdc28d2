// Weight streamers, and the uses of their layers.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "arena.hpp"
#include "file_callback.hpp"
#include "host_memory.hpp"

namespace vmm::python {
namespace {

using StreamerHandle = Handle<vmm_streamer, vmm_streamer_destroy>;

struct Streamer {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  [[nodiscard]] std::shared_ptr<StreamerHandle> open() const {
    if (!handle) refuse(VMM_INVALID_STATE, "the streamer is closed");
    return handle;
  }

  Held<Arena> arena;
  /// Null once closed. Each call shares it, so that closing takes effect after the call.
  std::shared_ptr<StreamerHandle> handle = std::make_shared<StreamerHandle>();
};

struct LayerUse {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  Held<Arena> arena;
  Handle<vmm_layer_use, vmm_layer_use_end_quietly> handle = {};  ///< Null once ended.
};

/// The layers as vmm.h takes them, with all that they point to. _native.pyi describes the tuples.
class Layers {
 public:
  using File = std::tuple<std::string, Ref, bool>;
  using Part = std::tuple<std::size_t, std::size_t, Ref, std::optional<std::size_t>, std::uint64_t>;
  using Layer = std::tuple<std::size_t, std::vector<Part>, unsigned, bool>;

  Layers(const std::vector<Layer>& layers, std::vector<File> files)
      : given_files_(std::move(files)), files_(given_files_.size(), sized<vmm_file>()) {
    for (const auto& [size, parts, slot, always_resident] : layers) {
      std::vector<vmm_layer_part>& converted = parts_.emplace_back();
      for (const auto& [offset, bytes, data, file, file_offset] : parts) {
        converted.push_back(
            {offset, bytes, address_of(data), file ? &files_.at(*file) : nullptr, file_offset});
      }
      layers_.push_back({size, converted.data(), converted.size(), slot, always_resident});
    }
    // Last, since only libvmm releases a callback.
    refuse_if_threads_were_stopped();
    for (std::size_t i = 0; i < files_.size(); ++i) {
      const auto& [path, read, is_immutable] = given_files_[i];
      files_[i].path = path.c_str();
      files_[i].immutable = is_immutable;
      if (read) callbacks_.push_back(FileCallback::attach(files_[i], read));
    }
  }

  [[nodiscard]] const vmm_streamed_layer* data() const { return layers_.data(); }
  [[nodiscard]] std::size_t size() const { return layers_.size(); }

 private:
  const void* address_of(const Ref& data) {
    if (!data) return nullptr;
    if (PyLong_Check(data.get()) != 0) return from_python<const void*>(data.get());
    return host_memory_.emplace_back(readable(data)).data;
  }

  std::vector<File> given_files_;
  std::vector<vmm_file> files_;
  std::vector<std::shared_ptr<FileCallback>> callbacks_;  // For their failures.
  std::vector<HostMemory<const void>> host_memory_;
  std::vector<std::vector<vmm_layer_part>> parts_;
  std::vector<vmm_streamed_layer> layers_;
};

Ref create_streamer(const Held<Arena>& arena, const std::string& tag,
                    const std::vector<Layers::Layer>& given_layers, std::vector<Layers::File> files,
                    const Ref& given) {
  vmm_streaming_options options = VMM_STREAMING_OPTIONS_INIT;
  read_item(given, "device_bytes", options.device_bytes);
  read_item(given, "host_bytes", options.host_bytes);
  const auto [link, unpack, file] = item_of<std::array<double, 3>>(given, "speeds");
  options.speeds = {link, unpack, file};
  const auto seconds = item_of<std::vector<double>>(given, "layer_seconds");
  if (!seconds.empty()) {
    if (seconds.size() != given_layers.size()) {
      refuse_argument("layer_seconds has " + std::to_string(seconds.size()) + " times for " +
                      std::to_string(given_layers.size()) + " layers");
    }
    options.layer_seconds = seconds.data();
  }
  auto streamer = std::make_unique<Streamer>(Streamer{arena});
  const Layers layers{given_layers, std::move(files)};
  acquire(*streamer->handle, vmm_streamer_create, arena->get(), tag.c_str(), layers.data(),
          layers.size(), &options);
  return Object<Streamer>::wrap(std::move(streamer));
}

void close_streamer(const Held<Streamer>& streamer) { streamer->handle.reset(); }

template <auto Function, class T>
T ask_layer(const Held<Streamer>& streamer, std::size_t layer) {
  return ask<T>(Function, streamer->open()->get(), layer);
}

Ref streaming_stats(const Held<Streamer>& streamer) {
  const auto open = streamer->open();
  auto s = sized<vmm_streaming_stats>();
  run([&] { return vmm_streamer_stats(open->get(), &s); });
  return dictionary_of({{"device_bytes", s.device_bytes},
                        {"host_bytes", s.host_bytes},
                        {"least_device_bytes", s.least_device_bytes},
                        {"copied_bytes", s.copied_bytes},
                        {"pass_seconds", s.pass_seconds},
                        {"speeds", std::tuple{s.speeds.link, s.speeds.unpack, s.speeds.file}}});
}

template <auto Function, class... Values>
Ref begin_use(const Held<Streamer>& streamer, Values... values) {
  auto use = std::make_unique<LayerUse>(LayerUse{streamer->arena});
  acquire(use->handle, Function, streamer->open()->get(), values...);
  return Object<LayerUse>::wrap(std::move(use));
}

void end_use(const Held<LayerUse>& use) {
  vmm_layer_use* handle = use->handle.release();
  if (handle != nullptr) check(without_gil([&] { return vmm_layer_use_end(handle); }));
}

void read_layer(const Held<Streamer>& streamer, std::size_t layer, std::size_t offset,
                const Ref& target) {
  const auto open = streamer->open();
  const auto to = writable(target);
  run([&] { return vmm_streamer_read(open->get(), to.data, layer, offset, to.size); });
}

void set_budget(const Held<Streamer>& streamer, std::size_t device_bytes,
                std::optional<std::size_t> host_bytes) {
  const auto open = streamer->open();
  const std::size_t* host_bytes_or_null = host_bytes ? &*host_bytes : nullptr;
  run([&] { return vmm_streamer_set_budget(open->get(), device_bytes, host_bytes_or_null); });
}

void set_layer_seconds(const Held<Streamer>& streamer, const std::vector<double>& seconds) {
  const auto open = streamer->open();
  run([&] { return vmm_streamer_set_layer_seconds(open->get(), seconds.data(), seconds.size()); });
}

void tune(const Held<Streamer>& streamer, const Ref& function) {
  const auto open = streamer->open();
  auto pass = [&] { return streamer->arena->callbacks.call(function); };
  const auto run_pass = [](void* user) { return (*static_cast<decltype(pass)*>(user))(); };
  run([&] { return vmm_streamer_tune(open->get(), run_pass, &pass); });
}

void forget_graphs(const Held<Streamer>& streamer) {
  const auto open = streamer->open();
  run([&] { return vmm_streamer_forget_graphs(open->get()); });
}

}  // namespace

void define_streaming(PyObject* module) {
  Object<Streamer>::define(module, "vmm._native.Streamer",
                           {bind<ask_layer<vmm_streamer_data, const void*>>("data"),
                            bind<ask_layer<vmm_streamer_place, vmm_layer_place>>("place"),
                            bind<streaming_stats>("stats"),
                            bind<&begin_use<vmm_streamer_use, void*, std::size_t>>("use"),
                            bind<&begin_use<vmm_streamer_use_in_replay, void*>>("use_in_replay"),
                            bind<read_layer>("read"), bind<set_budget>("set_budget"),
                            bind<set_layer_seconds>("set_layer_seconds"), bind<tune>("tune"),
                            bind<forget_graphs>("forget_graphs"), bind<close_streamer>("close")});
  Object<LayerUse>::define(module, "vmm._native.LayerUse", {bind<end_use>("end")});
  add_functions(module, {bind<create_streamer>("create_streamer")});
}

}  // namespace vmm::python
