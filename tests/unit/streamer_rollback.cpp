// A streamer under failures of the driver, and a random walk.

#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "unit/streamer_small.hpp"

namespace vmm::test {
namespace {

/// Stands in for a file that holds `bytes`.
FileRange file_with(Bytes bytes) {
  return {"model", 0, [all = std::move(bytes)](std::uint64_t offset, std::span<std::byte> to) {
            std::memcpy(to.data(), &all[offset], to.size());
          }};
}

/// A sweep makes hundreds of these, so the layers are few.
template <Backend B>
struct SweptModel : SmallModelRig<B> {
  explicit SweptModel(std::size_t layers = 3) : SmallModelRig<B>(layers) {}

  void check(WeightStreamer<B>& streamer) const {
    this->observer.pass(streamer, this->stream);
    REQUIRE(this->observer.saw_all());
  }
};

TEST_CASE("a streamer whose construction fails keeps nothing", "[slow]") {
  sweep({small_machine}, [](Trial& trial) {
    SweptModel<small::Fake> rig{2};
    rig.model.take_from(file_with(rig.model.joined()));
    std::optional<WeightStreamer<small::Fake>> streamer;
    if (trial.attempt([&] { streamer.emplace(rig.make(6)); })) return rig.check(*streamer);
    CHECK(rig.arena.stats("weights").live_buffers == 0);
    CHECK(rig.arena.host_bytes() == 0);
  });
}

TEST_CASE("a change of budget that fails leaves the old plan, and loses nothing", "[slow]") {
  const auto [from, to] = GENERATE(table<std::size_t, std::size_t>({{12, 11}, {11, 5}, {9, 12}}));
  sweep({small_machine}, [from = from, to = to](Trial& trial) {
    SweptModel<small::Fake> rig;
    WeightStreamer streamer = rig.make(from);
    const std::size_t before = streamer.stats().device_bytes;
    if (!trial.attempt([&] { streamer.set_budget(to * small::page); })) {
      CHECK(streamer.stats().device_bytes == before);
    }
    CHECK(rig.arena.host_bytes() == streamer.stats().host_bytes);
    rig.check(streamer);
  });
}

TEST_CASE("if the old plan cannot be restored either, the layers wait for the next change") {
  Faults faults{small_machine};
  SweptModel<small::Fake> rig;
  WeightStreamer streamer = rig.make(12);
  faults.fail_all(Call::create);
  CHECK_OUT_OF(streamer.set_budget(0), Resource::device);
  faults.heal();
  CHECK_REFUSED(streamer.use(rig.stream, 0), Cause::invalid_state, "call set_budget again");
  CHECK(reads_as(streamer, rig.model));
  streamer.set_budget(12 * small::page);
  rig.check(streamer);
}

TEMPLATE_TEST_CASE("after a use has failed, later ones on any stream are right", "", small::Fake,
                   KernelFree) {
  sweep({small_machine}, [](Trial& trial) {
    SweptModel<TestType> rig;
    WeightStreamer streamer = rig.make(8);
    const Stream other{rig.gpu};
    trial.attempt([&] {
      for (std::size_t i = 0; i < 3; ++i) streamer.use(other, i).end();
    });
    rig.check(streamer);
  });
}

/// Takes random steps. The reference is the layers' bytes, and whether the tag is paused.
template <Backend B>
class StreamerWalk : SmallModelRig<B> {
 public:
  explicit StreamerWalk(std::uint64_t seed) : SmallModelRig<B>(layers), random_(seed) {
    this->model.take_from(file_with(this->model.joined()));
    streamer_.emplace(this->make(budget_ / small::page));
  }

  void step() {
    const std::size_t kind = below(20);
    if (kind < 9) use_layers();
    if (kind >= 9 && kind < 11) capture_layers();
    if (kind >= 11 && kind < 16) replay();
    if (kind == 16) change_plan();
    if (kind == 17) pause_and_resume();
    if (kind == 18) read();
    if (kind == 19) check_unchecked();
    const StreamingStats stats = streamer_->stats();
    REQUIRE(stats.device_bytes <= budget_);
    REQUIRE(this->arena.stats("weights").resident_bytes == stats.device_bytes);
  }

  void finish() {
    check_unchecked();
    CHECK(this->reports.messages().empty());
  }

 private:
  static constexpr std::size_t layers = 7;

  struct Graph {
    Replay replay;
    std::vector<std::size_t> layers;
  };

  std::size_t below(std::size_t end) { return random_() % end; }
  const Stream<B>& any_stream() { return below(3) == 0 ? other_ : this->stream; }

  /// Mostly it goes on where the last run ended, in either direction.
  std::vector<std::size_t> next_run() {
    const std::size_t stride = below(4) == 0 ? 1 + below(layers) : 1;
    std::vector<std::size_t> run(1 + below(layers));
    for (std::size_t& layer : run) layer = last_ = (last_ + stride) % layers;
    return run;
  }

  /// Work is checked only when a second look would hide it, so that much of it is queued at once.
  void expect(std::span<const std::size_t> run) {
    const auto is_unchecked = [&](std::size_t i) { return std::ranges::count(unchecked_, i) != 0; };
    if (std::ranges::any_of(run, is_unchecked)) check_unchecked();
    for (const std::size_t layer : run) {
      if (!is_unchecked(layer)) unchecked_.push_back(layer);
    }
  }

  void check_unchecked() {
    for (const std::size_t layer : std::exchange(unchecked_, {}))
      REQUIRE(this->observer.saw(layer));
  }

  void use_layers() {
    for (const std::size_t layer : next_run()) {
      expect({&layer, 1});
      this->observer.use(*streamer_, any_stream(), layer);
    }
  }

  void capture_layers() {
    std::vector<std::size_t> run = next_run();
    std::erase_if(run, [&](std::size_t i) { return streamer_->place(i) == LayerPlace::file; });
    const Replay graph = capture(this->stream, [&] {
      for (const std::size_t layer : run) this->observer.use(*streamer_, this->stream, layer);
    });
    graphs_.push_back({graph, run});
  }

  void replay() {
    if (graphs_.empty()) return;
    const Graph& graph = graphs_[below(graphs_.size())];
    expect(graph.layers);
    const Stream<B>& on = any_stream();
    const auto replaying = streamer_->use_in_replay(on);
    graph.replay(on);
  }

  void change_plan() {
    const std::size_t budget = (5 + below(26)) * small::page;
    const std::size_t host_bytes = below(3) == 0 ? below(8) * small::page : unlimited;
    this->arena.set_limit("weights", std::max(budget, budget_));
    try {
      streamer_->set_budget(budget, host_bytes);  // The graphs stay good unless this is refused.
    } catch (const Error& error) {
      REQUIRE(error.cause() == Cause::invalid_state);
      REQUIRE(!graphs_.empty());
      graphs_.clear();
      streamer_->forget_graphs();
      streamer_->set_budget(budget, host_bytes);
    }
    budget_ = budget;
    REQUIRE(streamer_->stats().host_bytes <= host_bytes);
  }

  void pause_and_resume() {
    const Contents contents = below(2) == 0 ? Contents::poison : Contents::keep;
    this->arena.release_with("weights", 1 + below(budget_), {.contents = contents});
    CHECK_REFUSED(streamer_->use(any_stream(), 0), Cause::invalid_state, "paused");
    read();
    this->arena.resume("weights");
  }

  void read() {
    const std::size_t layer = below(layers);
    const Bytes& all = this->model.bytes[layer];
    const std::size_t offset = below(all.size());
    Bytes bytes(below(all.size() - offset + 1));
    streamer_->read(bytes.data(), layer, offset, bytes.size());
    REQUIRE(same_bytes(bytes, slice(all, offset, bytes.size())));
  }

  std::mt19937_64 random_;
  std::size_t budget_ = 12 * small::page;
  Stream<B> other_{this->gpu};
  std::optional<WeightStreamer<B>> streamer_;
  std::vector<Graph> graphs_;
  std::vector<std::size_t> unchecked_;
  std::size_t last_ = 0;
};

TEMPLATE_TEST_CASE("a random walk of a streamer always sees the right bytes", "", small::Fake,
                   KernelFree) {
  const std::uint64_t seed = GENERATE(1U, 2U, 3U);
  const Faults faults{small_machine};
  {
    StreamerWalk<TestType> walk{seed};
    for (int step = 0; step < 150; ++step) {
      CAPTURE(seed, step);
      walk.step();
    }
    walk.finish();
  }
  CHECK_BLANK(faults.leaks());
}

}  // namespace
}  // namespace vmm::test
