// What a streamer refuses, and what it prefetches.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <limits>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "support/temporary_file.hpp"
#include "unit/streamer_small.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/backup/source_files.hpp"
#include "vmm/detail/codec/layer_unpacking.hpp"
#include "vmm/detail/streaming/layer_image.hpp"
#include "vmm/residency.hpp"

namespace vmm::test {
namespace {

using FakeStreamer = WeightStreamer<small::Fake>;

struct UseRig : Watch, SmallModelRig<small::Fake> {
  UseRig() : Watch(small_machine), SmallModelRig(6) {}
};

TEST_CASE("a streamer refuses layers and options that make no sense, and keeps no memory") {
  UseRig rig;
  const auto make = [&](const StreamedLayer& layer, const StreamingOptions& options = {}) {
    return FakeStreamer{rig.arena, "weights", std::vector{rig.model.layers[0], layer}, options};
  };
  const char text[] = "0123456789";
  constexpr Cause invalid = Cause::invalid_argument;
  CHECK_REFUSED(make({8, {{4, 5, text}}}), invalid, "layer 1: a part: 5 bytes at offset 4");
  CHECK_REFUSED(make({8, {{3, 2, text}, {0, 4, text}}}), invalid, "overlap at 3");
  CHECK_REFUSED(make({8, {{0, 8}}}), invalid, "neither data nor a file");
  CHECK_REFUSED(make({8, {{0, 8, nullptr, {"/no/such/file"}}}}), Cause::system, "/no/such/file");
  CHECK_OUT_OF(make({unlimited}), Resource::address_space);
  CHECK_OUT_OF(make({8}, {.device_bytes = 1}), Resource::quota, "the least");
  CHECK_REFUSED(make({8}, {.layer_seconds = {1}}), invalid, "1 times for 2 layers");
  CHECK_REFUSED(make({8}, {.speeds = {.link = std::numeric_limits<double>::quiet_NaN()}}), invalid);
  const Buffer asleep = rig.arena.allocate(8, "asleep");
  rig.arena.pause("asleep");
  CHECK_REFUSED(make({8, {{0, 8, asleep.data()}}}), Cause::invalid_state,
                "layer 1: copy: tag \"asleep\" is paused");
  CHECK(rig.arena.stats("weights") == Stats{});

  FakeStreamer streamer = make({});
  CHECK(streamer.data(1) == nullptr);
  streamer.use(rig.stream, 1).end();
  CHECK_REFUSED(streamer.use(rig.stream, 2), invalid, "there is no layer 2");
  std::byte byte{};
  CHECK_REFUSED(streamer.read(&byte, 1, 0, 1), invalid, "outside");
  const FakeStreamer moved = std::move(streamer);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_REFUSED(streamer.stats(), Cause::invalid_state, "moved from");
  CHECK(FakeStreamer{rig.arena, "empty", {}}.stats().device_bytes == 0);
}

TEST_CASE("layers are in use together only if they do not share a slot") {
  UseRig rig;
  rig.model.layers[1].slot = 7;
  rig.model.layers[2].always_resident = true;
  FakeStreamer streamer = rig.make(0);
  {
    const auto outer = streamer.use(rig.stream, 0);
    rig.observer.use(streamer, rig.stream, 1);
    rig.observer.use(streamer, rig.stream, 2);
    rig.observer.use(streamer, rig.stream, 0);
    CHECK_REFUSED(streamer.use(rig.stream, 3), Cause::invalid_state, "layer 0 is still in use");
    CHECK_REFUSED(streamer.use_in_replay(rig.stream), Cause::invalid_state, "layer 0");
    CHECK_REFUSED(streamer.set_budget(unlimited), Cause::invalid_state, "in use");
    CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "in use by its streamer");
    CHECK(reads_as(streamer, rig.model));
    rig.observer.look(streamer, rig.stream, 0);
  }
  for (const std::size_t layer : {0U, 1U, 2U}) CHECK(rig.observer.saw(layer));
  const auto replaying = streamer.use_in_replay(rig.stream);
  CHECK_REFUSED(streamer.use(rig.stream, 3), Cause::invalid_state, "a replay has the slots");
}

TEST_CASE("a streamed tag is never frozen") {
  UseRig rig;
  FakeStreamer streamer = rig.make(12);
  CHECK_REFUSED(rig.arena.freeze("weights"), Cause::invalid_state, "is streamed");
  rig.arena.configure("weights", {.contents = Contents::frozen});
  rig.arena.pause();
  rig.arena.resume();
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
}

TEST_CASE("a pause of a streamed tag saves no slot") {
  UseRig rig;
  const FakeStreamer streamer = rig.make(0);
  CHECK(rig.arena.pause().saved_bytes == small::page);  // The frame table.
}

TEST_CASE("a use that a capture cuts in two is an error, and later uses are right") {
  UseRig rig;
  FakeStreamer streamer = rig.make(0);
  LayerUse in_use = streamer.use(rig.stream, 0);
  static_cast<void>(capture(rig.stream, [&] {
    CHECK_REFUSED(in_use.end(), Cause::invalid_state, "in the middle of the use");
  }));
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
}

/// The null stream is another one on each thread, as CUDA's per-thread default stream is.
struct PerThreadStreams : small::Fake {
  static std::optional<std::uint64_t> identify(const Context& context, Stream stream) {
    if (stream != nullptr) return small::Fake::identify(context, stream);
    return std::hash<std::thread::id>{}(std::this_thread::get_id());
  }
};

TEST_CASE("a use of a per-thread stream that ends on another thread is an error") {
  const Faults faults{small_machine};
  SmallModelRig<PerThreadStreams> rig{6};
  WeightStreamer streamer = rig.make(0);
  LayerUse in_use = streamer.use(nullptr, 0);
  std::future<void> ended = std::async(std::launch::async, [&] { in_use.end(); });
  CHECK_REFUSED(ended.get(), Cause::invalid_state, "on the thread that began it");
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
}

TEST_CASE("a graph that is captured inside one use does not depend on the plan") {
  UseRig rig;
  FakeStreamer streamer = rig.make(0);
  LayerUse in_use = streamer.use(rig.stream, 3);
  const Replay graph = capture(rig.stream, [&] { rig.observer.look(streamer, rig.stream, 3); });
  in_use.end();
  streamer.set_budget(12 * small::page);
  in_use = streamer.use(rig.stream, 3);
  graph(rig.stream);
  in_use.end();
  CHECK(rig.observer.saw(3));
}

TEST_CASE("two threads that share a streamer each get the right bytes or an error") {
  UseRig rig;
  FakeStreamer streamer = rig.make(9);
  const auto use_in_turn = [&](std::size_t first) {
    const Stream stream{rig.gpu};
    for (std::size_t turn = 0; turn < 12;) {
      try {
        rig.observer.use(streamer, stream, first + turn % 3);
        ++turn;
      } catch (const Error& error) {
        if (error.cause() != Cause::invalid_state) throw;
        std::this_thread::yield();
      }
    }
  };
  std::thread other{use_in_turn, 3};
  use_in_turn(0);
  other.join();
  CHECK(rig.observer.saw_all());
}

TEST_CASE("a streamer's layers can be read while another thread pauses and resumes them") {
  UseRig rig;
  const FakeStreamer streamer = rig.make(20);
  const std::jthread sleeper{[&] {
    for (int cycle = 0; cycle < 20; ++cycle) {
      rig.arena.pause("weights");
      rig.arena.resume("weights");
    }
  }};
  for (int i = 0; i < 5; ++i) CHECK(reads_as(streamer, rig.model));
}

TEST_CASE("the layers of an idle model can be read without a lease") {
  UseRig rig;
  const FakeStreamer streamer = rig.make(20);
  REQUIRE(layers_in(streamer, LayerPlace::host) != 6);
  Residency residency{rig.arena};
  residency.add("model", "weights");
  CHECK(reads_as(streamer, rig.model));
  residency.sleep("model");
  CHECK(reads_as(streamer, rig.model));
}

/// The frames that were unpacked from host memory although their layer has a prefetch buffer.
std::size_t frames_not_prefetched = 0;
std::size_t frames_prefetched = 0;

TEST_CASE("passes in either direction find every frame prefetched, also in a graph") {
  const Faults faults{small_machine};
  Kernels counting = detail::host_kernels();
  counting.unpack_layer = [](const detail::LayerUnpacking& job, void* stream) {
    Host::launch(static_cast<Host::Stream>(stream), [job] {
      for (std::size_t i = 0; i < job.count && job.prefetched != nullptr; ++i) {
        const bool is_there = detail::coding::is_prefetched(job, job.frames[i]);
        ++(is_there ? frames_prefetched : frames_not_prefetched);
      }
    });
  };
  Rig<small::Fake> rig{{.kernels = counting}};
  const ModelBytes model{8, 16 * small::page};
  WeightStreamer streamer{rig.arena, "weights", model.layers,
                          fixed_speeds(model, 40 * small::page)};
  const Stream stream{rig.gpu};
  const auto forwards = [&] {
    for (std::size_t i = 0; i < 8; ++i) streamer.use(stream, i).end();
  };
  const auto backwards = [&] {
    for (std::size_t i = 8; i-- != 0;) streamer.use(stream, i).end();
  };
  const auto misses_in = [&](const auto& pass) {
    stream.synchronize();
    frames_prefetched = frames_not_prefetched = 0;
    pass();
    stream.synchronize();
    CHECK(frames_prefetched != 0);
    return frames_not_prefetched;
  };

  CHECK(misses_in(forwards) != 0);
  CHECK(misses_in(forwards) == 0);
  const Replay graph = capture(stream, forwards);
  CHECK(misses_in([&] { graph(stream); }) == 0);
  // Only the turn is a surprise, to the first two layers from host memory.
  CHECK(misses_in(backwards) <= 2 * std::size_t{16});
}

TEST_CASE("no prefetch can fit between the two stamps of another layer's frame") {
  UseRig rig;
  detail::BackupContext context{erase_backend(rig.gpu), {}, detail::host_kernels()};
  Bytes layer = pattern(9 * small::page, 1);
  std::fill_n(&layer[3 * small::page], 4 * small::page, std::byte{0});  // Frames of only stamps.
  detail::LayerImage image{context, layer.size()};
  image.measure(layer.data());

  std::size_t covered = 0;
  detail::split_at(1000, {0, image.size()}, [&](detail::Range piece) {
    const detail::Range copy = image.to_prefetch(piece);
    if (copy.empty()) return;
    CHECK((copy.begin == 0 || copy.size() >= small::page + 2 * sizeof(detail::Stamp)));
    CHECK(copy.begin <= covered);
    covered = copy.end;
  });
  CHECK(covered == image.size());
}

TEST_CASE("a streamed tag can be offloaded between uses, and its budget changed meanwhile") {
  UseRig rig;
  FakeStreamer streamer = rig.make(12);
  LayerUse in_use = streamer.use(rig.stream, 0);
  CHECK_REFUSED(rig.arena.offload("weights"), Cause::invalid_state, "in use by its streamer");
  in_use.end();
  rig.arena.offload("weights");
  for (const std::size_t pages : {20U, 9U}) {
    rig.observer.pass(streamer, rig.stream);
    CHECK(rig.observer.saw_all());
    streamer.set_budget(pages * small::page);
  }
  rig.arena.resume("weights");
  CHECK(rig.arena.stats("weights").resident_bytes == streamer.stats().device_bytes);
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
}

TEST_CASE("tuning plans for the times of a pass, and a pass that throws changes nothing") {
  UseRig rig;
  FakeStreamer streamer = rig.make(12);
  const double planned = streamer.stats().pass_seconds;
  CHECK_THROWS_AS(streamer.tune([] { throw Cancelled{}; }), Cancelled);
  CHECK(streamer.stats().pass_seconds == planned);

  streamer.set_layer_seconds(std::vector(6, 1e6));
  CHECK(streamer.stats().pass_seconds >= 6e6);
  streamer.tune([&] { rig.observer.pass(streamer, rig.stream); });
  CHECK(rig.observer.saw_all());
  CHECK(streamer.stats().pass_seconds < 1e6);
}

TEST_CASE("tuning refuses a pass that uses no layer, and keeps the times that it had") {
  UseRig rig;
  FakeStreamer streamer = rig.make(12);
  const double planned = streamer.stats().pass_seconds;
  CHECK_REFUSED(streamer.tune([] {}), Cause::invalid_argument, "has used no layer");
  const Replay graph = capture(rig.stream, [&] { rig.observer.pass(streamer, rig.stream); });
  const auto replay = [&] {
    const auto replaying = streamer.use_in_replay(rig.stream);
    graph(rig.stream);
  };
  CHECK_REFUSED(streamer.tune(replay), Cause::invalid_argument, "has used no layer");
  CHECK(streamer.stats().pass_seconds == planned);
}

TEST_CASE("layers can change places with those in host memory while the arena's cap is full") {
  const Faults faults{small_machine};
  SmallModelRig<KernelFree> rig{6};
  WeightStreamer streamer = rig.make(16);
  streamer.set_layer_seconds({0, 0, 0, 1, 1, 1});
  REQUIRE(streamer.place(0) == LayerPlace::resident);
  rig.arena.set_max_host_bytes(rig.arena.host_bytes() + small::page);
  streamer.set_layer_seconds({1, 1, 1, 0, 0, 0});
  CHECK(streamer.place(0) == LayerPlace::host);
  CHECK(rig.arena.host_bytes() == streamer.stats().host_bytes);
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
}

TEST_CASE("spare host chunks give way to a streamer's layers under the arena's cap") {
  UseRig rig;
  const Buffer other = rig.arena.allocate(24 * small::page, "other");
  rig.arena.set_max_host_bytes(other.size());
  rig.arena.prepare_offload("other");
  const FakeStreamer streamer = rig.make(0);
  CHECK(rig.arena.host_bytes() == streamer.stats().host_bytes);
  CHECK(reads_as(streamer, rig.model));
}

TEST_CASE("the arena's cap sends layers to their file, which a writer cannot take from them") {
  UseRig rig;
  const TemporaryFile file{rig.model.joined()};
  rig.model.take_from({.path = file.path()});
  rig.arena.set_max_host_bytes(0);
  const auto protection = [&] {
    return detail::SourceFiles{}.open({.path = file.path()}, "/var/tmp")->protection();
  };
  if (protection() == detail::SourceFile::Protection::none) {
    CHECK_OUT_OF(rig.make(0), Resource::host);
    return;
  }
  FakeStreamer streamer = rig.make(0);
  CHECK(layers_in(streamer, LayerPlace::file) == 6);
  file.overwrite(0, pattern(rig.model.joined().size(), 77));
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
  streamer.set_budget(unlimited);
  CHECK(reads_as(streamer, rig.model));
}

}  // namespace
}  // namespace vmm::test
