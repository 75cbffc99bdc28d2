// Weight streaming, on every backend.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <optional>

#include "suite/streamer_rig.hpp"
#include "support/temporary_file.hpp"
#include "vmm/residency.hpp"

namespace vmm::test {
namespace {

using RealStreamer = WeightStreamer<DefaultBackend>;

/// Six layers of three pages.
struct StreamerRig : RealRig {
  [[nodiscard]] RealStreamer make(std::size_t pages) {
    return {arena, "weights", model.layers, fixed_speeds(model, pages * page)};
  }

  ModelBytes model{6, 3 * page};
  Stream<DefaultBackend> stream{gpu};
  LayerObserver<DefaultBackend> observer{gpu, model};
};

TEST_CASE("streamed layers have their bytes in use, within a quota that they exceed") {
  require_device();
  const Device<DefaultBackend> gpu;
  const std::size_t budget = 12 * gpu.granularity();
  RealRig rig{{.quota = Quota{budget}}};
  const ModelBytes model{6, 3 * rig.page};
  const Stream stream{rig.gpu};
  const LayerObserver observer{rig.gpu, model};

  WeightStreamer streamer{rig.arena, "weights", model.layers, {.device_bytes = budget}};
  CHECK(streamer.stats().speeds.link > 0);
  CHECK(streamer.stats().speeds.unpack > 0);
  CHECK(streamer.stats().device_bytes == rig.arena.stats("weights").resident_bytes);
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const auto in_use = streamer.use(stream, i);
    observer.look(streamer, stream, i);
  }
  CHECK(observer.saw_all());
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a streamer's graphs replay among eager uses, and after a pause that discards") {
  StreamerRig rig;
  RealStreamer streamer = rig.make(7);
  // The slot and the frame table take four pages, two packed layers one each, and so the last one
  // is a prefetch buffer.
  REQUIRE(layers_in(streamer, LayerPlace::device) == 2);
  REQUIRE(layers_in(streamer, LayerPlace::host) == 4);
  REQUIRE(streamer.stats().device_bytes == 7 * rig.page);
  const Replay whole = capture(rig.stream, [&] { rig.observer.pass(streamer, rig.stream); });
  const Replay part = capture(rig.stream, [&] {
    rig.observer.use(streamer, rig.stream, 4);
    rig.observer.use(streamer, rig.stream, 1);
  });

  whole(rig.stream);
  CHECK(rig.observer.saw_all());
  for (std::size_t i = 0; i < 6; ++i) {
    rig.observer.use(streamer, rig.stream, i);
    CHECK(rig.observer.saw(i));
    part(rig.stream);
  }
  CHECK(rig.observer.saw(4));
  CHECK(rig.observer.saw(1));

  rig.arena.pause_with("weights", {.contents = Contents::discard});
  CHECK(rig.arena.stats("weights").resident_bytes == 0);
  CHECK_REFUSED(streamer.use(rig.stream, 0), Cause::invalid_state, "\"weights\" is paused");
  CHECK(reads_as(streamer, rig.model));
  rig.arena.resume("weights");
  whole(rig.stream);
  CHECK(rig.observer.saw_all());
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("only a layer that is always resident can be written, wherever the others are kept") {
  StreamerRig rig;
  rig.model.layers[2].always_resident = true;
  RealStreamer streamer = rig.make(10);
  const auto check_writes = [&](std::byte value) {
    for (std::size_t i = 0; i < 6; ++i) {
      const auto in_use = streamer.use({}, i);
      void* const data = const_cast<void*>(streamer.data(i));
      if (i == 2) {
        rig.gpu.fill(data, value, 1);
        rig.model.bytes[i][0] = value;
      } else {
        CHECK_THROWS_AS(rig.gpu.fill(data, value, 1), Error);
        CHECK_REFUSED(rig.arena.copy(data, &value, 1), Cause::invalid_state, "is read-only");
      }
    }
    rig.observer.pass(streamer, rig.stream);
    CHECK(rig.observer.saw_all());
  };
  REQUIRE(layers_in(streamer, LayerPlace::resident) == 1);
  check_writes(std::byte{1});
  rig.arena.pause_with("weights", {.contents = Contents::poison});
  rig.arena.resume("weights");
  check_writes(std::byte{2});

  streamer.set_budget(unlimited);
  REQUIRE(layers_in(streamer, LayerPlace::resident) == 6);
  check_writes(std::byte{3});
  rig.arena.pause("weights");
  rig.arena.resume("weights");
  check_writes(std::byte{4});
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a streamer's use waits for the use of its slot on another stream") {
  StreamerRig rig;
  RealStreamer streamer = rig.make(0);
  const Stream other{rig.gpu};
  const bool is_replay = GENERATE(false, true);
  const Replay graph = capture(other, [&] { rig.observer.use(streamer, other, 1); });
  LayerUse first = streamer.use(rig.stream, 0);
  Gate gate{rig.stream};
  rig.observer.look(streamer, rig.stream, 0);
  first.end();
  if (is_replay) {
    const auto replaying = streamer.use_in_replay(other);
    graph(other);
  } else {
    rig.observer.use(streamer, other, 1);
  }
  CHECK(gate.is_closed());
  gate.open_after(std::chrono::milliseconds{50});
  CHECK(rig.observer.saw(0));
  CHECK(rig.observer.saw(1));
}

TEST_CASE("a streamer works on the default stream") {
  StreamerRig rig;
  RealStreamer streamer = rig.make(7);
  for (std::size_t i = 0; i < 6; ++i) {
    const auto in_use = streamer.use({}, i);
    const Bytes& wanted = rig.model.bytes[i];
    CHECK(same_bytes(download(rig.gpu, streamer.data(i), wanted.size()), wanted));
  }
}

TEST_CASE("one capture can use a streamer on two streams") {
  StreamerRig rig;
  RealStreamer streamer = rig.make(7);
  const Stream other{rig.gpu};
  Event event{rig.gpu};
  const Replay graph = capture(rig.stream, [&] {
    event.record(rig.stream);
    event.block(other);
    for (std::size_t i = 0; i < 6; ++i) rig.observer.use(streamer, i % 2 ? other : rig.stream, i);
    event.record(other);
    event.block(rig.stream);
  });
  graph(rig.stream);
  CHECK(rig.observer.saw_all());
}

TEST_CASE("a streamer's budget changes at the same addresses, unless graphs depend on it") {
  StreamerRig rig;
  RealStreamer streamer = rig.make(18);
  const void* const address = streamer.data(3);
  CHECK(layers_in(streamer, LayerPlace::resident) == 6);
  CHECK(rig.arena.host_bytes() == 0);

  const Replay graph = capture(rig.stream, [&] { rig.observer.pass(streamer, rig.stream); });
  streamer.set_budget(19 * rig.page);
  CHECK_REFUSED(streamer.set_budget(0), Cause::invalid_state, "forget_graphs");
  streamer.forget_graphs();

  for (const std::size_t pages : {12U, 4U, 18U}) {
    rig.arena.set_limit("weights", std::max(pages * rig.page, streamer.stats().device_bytes));
    streamer.set_budget(pages * rig.page);
    CHECK(rig.arena.stats("weights").resident_bytes <= pages * rig.page);
    CHECK(rig.arena.host_bytes() == streamer.stats().host_bytes);
    rig.observer.pass(streamer, rig.stream);
    CHECK(rig.observer.saw_all());
  }
  CHECK(streamer.data(3) == address);
  CHECK(rig.arena.host_bytes() == 0);
}

TEST_CASE("layers that host memory has no room for stream from their file, while it is unchanged") {
  StreamerRig rig;
  const TemporaryFile file{rig.model.joined()};
  rig.model.take_from({.path = file.path(), .immutable = true});
  RealStreamer streamer{
      rig.arena, "weights", rig.model.layers, {.device_bytes = 0, .host_bytes = 0}};
  CHECK(layers_in(streamer, LayerPlace::file) == 6);
  CHECK(rig.arena.host_bytes() == 0);
  rig.observer.pass(streamer, rig.stream);
  CHECK(rig.observer.saw_all());
  CHECK(reads_as(streamer, rig.model));
  static_cast<void>(capture(rig.stream, [&] {
    CHECK_REFUSED(streamer.use(rig.stream, 0), Cause::invalid_state, "cannot be captured");
  }));

  file.overwrite(0, pattern(100, 9));
  CHECK_REFUSED(streamer.use(rig.stream, 0), Cause::damaged, "has changed");
}

TEST_CASE("a residency evicts a streamed model, and wakes it") {
  require_device();
  RealRig rig{{.quota = Quota{13 * Device<DefaultBackend>{}.granularity()}}};
  const ModelBytes model{6, 3 * rig.page};
  const Stream stream{rig.gpu};
  const LayerObserver observer{rig.gpu, model};
  RealStreamer streamer{rig.arena, "weights", model.layers, fixed_speeds(model, 12 * rig.page)};
  Residency residency{rig.arena};
  residency.add("large", "weights");

  const Buffer other = rig.arena.allocate(8 * rig.page, "other");
  CHECK(rig.arena.is_paused("weights"));
  residency.add("small", "other");
  const auto lease = residency.acquire("large");
  observer.pass(streamer, stream);
  CHECK(observer.saw_all());
}

TEST_CASE("queued work and an open use outlive their streamer and its arena") {
  std::optional<RealRig> rig{std::in_place};
  const Device gpu = rig->gpu;
  const Reports reports = rig->reports;
  const ModelBytes model{3, 3 * rig->page};
  const Stream stream{gpu};
  const LayerObserver observer{gpu, model};
  std::optional<RealStreamer> streamer{std::in_place, rig->arena, "weights", model.layers,
                                       StreamingOptions{.device_bytes = 0}};
  rig.reset();

  Gate gate{stream};
  LayerUse in_use = streamer->use(stream, 2);
  observer.look(*streamer, stream, 2);
  streamer.reset();
  gate.open_after(std::chrono::milliseconds{50});
  in_use.end();
  CHECK(observer.saw(2));
  CHECK(reports.messages().empty());
}

TEST_CASE("a streamer that is destroyed during an announced capture leaves it unharmed") {
  StreamerRig rig;
  std::optional<RealStreamer> streamer{rig.make(7)};
  rig.observer.pass(*streamer, rig.stream);
  const Buffer buffer = rig.arena.allocate(1000);
  Replay graph;
  {
    const AnnouncedCapture announced{rig.gpu.captures()};
    graph = capture(rig.stream, [&] {
      streamer.reset();
      write_pattern(rig.stream, buffer.data(), buffer.size(), 5);
    });
  }
  graph(rig.stream);
  CHECK(rig.observer.saw_all());
  CHECK(holds(rig.gpu, buffer, 5));
  CHECK(rig.arena.stats("weights").resident_bytes == 0);
  CHECK(rig.arena.host_bytes() == 0);
  CHECK(rig.reports.messages().empty());
}

}  // namespace
}  // namespace vmm::test
