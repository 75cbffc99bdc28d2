// Swaps, and calls that run on a thread of their own.

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "unit/arena_small.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::test {
namespace {

/// The usual kernels, but each piece is unpacked late.
Kernels slow_to_unpack() {
  Kernels kernels = detail::host_kernels();
  kernels.unpack = [](detail::Frame* frames, std::size_t count, detail::PackedOn where,
                      void* stream) {
    delay(static_cast<NativeStream>(stream), std::chrono::milliseconds{20});
    detail::host_kernels().unpack(frames, count, where, stream);
  };
  return kernels;
}

TEST_CASE("plain copies stop for other streams after each window, and no more often") {
  SmallRig rig;
  const Buffer large = rig.filled(4 * rig.window, "large", 1);
  std::vector<Buffer> small;
  small.reserve(8);
  for (int i = 0; i < 8; ++i) small.push_back(rig.filled(rig.page, std::to_string(i), 2));
  const auto waits_in = [&](const auto& call) {
    const std::size_t before = rig.faults.calls(Call::wait);
    call();
    return rig.faults.calls(Call::wait) - before;
  };
  CHECK(waits_in([&] { rig.arena.pause("large"); }) == 3);
  CHECK(waits_in([&] { rig.arena.resume("large"); }) == 3);
  CHECK(waits_in([&] { rig.arena.pause({"0", "1", "2", "3", "4", "5", "6", "7"}); }) == 0);
  CHECK(holds(rig.gpu, large, 1));
}

TEST_CASE("a swap works when the two tags do not fit together") {
  const bool by_quota = GENERATE(true, false);
  const std::size_t room = small::chunk + 4 * small::page;
  const Quota quota{by_quota ? room : unlimited};
  SmallRig rig{{.quota = quota}};
  if (!by_quota) rig.faults.set_memory(room);
  const Buffer a = rig.filled(small::chunk + rig.page, "a", 1);
  const Buffer a_small = rig.filled(1024, "a", 2);
  rig.arena.pause();
  const Buffer b = rig.filled(small::chunk + 3 * rig.page, "b", 3);

  const Report report = rig.arena.swap("b", "a");
  CHECK(report.released_bytes == b.size());
  CHECK(report.saved_bytes == b.size());
  CHECK(report.restored_bytes == a.size() + rig.page);
  CHECK(report.loaded_bytes == a.size() + 1024);
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, a_small, 2));

  rig.arena.swap_async(Tags::all(), "b").wait();
  CHECK(rig.arena.is_paused("a"));
  CHECK(holds(rig.gpu, b, 3));
  CHECK(rig.faults.bytes(Object::handle) == b.size());
}

TEST_CASE("a swap with nothing to save gives back all first") {
  const std::size_t size = 3 * SmallRig::window;
  SmallRig rig;
  const Buffer in = rig.filled(size + rig.page, "in", 1);
  rig.arena.pause();
  const Buffer out = rig.filled(size, "out", 2);
  rig.arena.freeze("out");
  rig.arena.pause();
  rig.arena.resume("out");

  std::vector<std::size_t> in_use;
  rig.faults.before(Call::create, [&] { in_use.push_back(rig.faults.bytes(Object::handle)); });
  CHECK(rig.arena.swap("out", "in").saved_bytes == 0);
  rig.faults.before(Call::create, nullptr);
  CHECK(in_use == std::vector<std::size_t>{0});
  CHECK(holds(rig.gpu, in, 1));
  CHECK(rig.has_saved(out, 2));
}

TEST_CASE("on a full device, a swap gives back all that is saved before it takes memory") {
  const std::size_t size = 3 * SmallRig::window;
  SmallRig rig;
  rig.faults.set_memory(size + rig.page);
  const Buffer in = rig.filled(size, "in", 1);
  rig.arena.pause();
  std::vector<Buffer> out(3);
  for (Buffer& each : out) each = rig.filled(SmallRig::window, "out", 2);
  rig.arena.freeze("out");
  rig.arena.pause();
  rig.arena.resume("out");
  const Buffer changed = rig.filled(rig.page, "changed", 3);

  std::vector<std::size_t> in_use;
  rig.faults.before(Call::create, [&] { in_use.push_back(rig.faults.bytes(Object::handle)); });
  CHECK(rig.arena.swap({"out", "changed"}, "in").saved_bytes == changed.size());
  rig.faults.before(Call::create, nullptr);
  CHECK(in_use.size() == 2);  // One refusal, and one success.
  CHECK(holds(rig.gpu, in, 1));
  for (const Buffer& each : out) CHECK(rig.has_saved(each, 2));
  CHECK(rig.has_saved(changed, 3));
}

TEST_CASE("a blocking resume loads the first window before the last has memory") {
  SmallRig rig;
  const Buffer first = rig.filled(SmallRig::window, "w", 1);
  const Buffer last = rig.filled(SmallRig::window, "w", 2);
  rig.arena.pause();
  std::vector<std::size_t> in_use;
  rig.faults.before(Call::copy, [&] { in_use.push_back(rig.faults.bytes(Object::handle)); });
  rig.arena.resume();
  rig.faults.before(Call::copy, nullptr);
  CHECK(in_use == std::vector{SmallRig::window, 2 * SmallRig::window});
  CHECK(holds(rig.gpu, first, 1));
  CHECK(holds(rig.gpu, last, 2));
}

TEST_CASE("a pause whose last copy fails maps again what it has unmapped meanwhile") {
  SmallRig rig;
  const Buffer first = rig.filled(SmallRig::window, "w", 1);
  const Buffer last = rig.filled(SmallRig::window, "w", 2);
  bool has_failed = false;
  rig.faults.before(Call::synchronize_event, [&] {
    if (rig.faults.access(first.data()) || std::exchange(has_failed, true)) return;
    detail::fail(Cause::driver, "injected");
  });
  CHECK_REFUSED(rig.arena.pause(), Cause::driver, "injected");
  rig.faults.before(Call::synchronize_event, nullptr);
  CHECK_FALSE(rig.arena.is_paused("w"));
  CHECK(holds(rig.gpu, first, 1));
  CHECK(holds(rig.gpu, last, 2));
}

TEST_CASE("a swap for a tag that can never fit leaves both wholly backed up") {
  SmallRig rig;
  const Buffer in = rig.filled(3 * rig.page, "in", 1);
  rig.arena.pause();
  const Buffer out = rig.filled(rig.page, "out", 2);
  rig.faults.set_memory(2 * rig.page);
  CHECK_OUT_OF(rig.arena.swap("out", "in"), Resource::device, "swap tag \"out\" for tag \"in\"");
  CHECK(rig.arena.stats().resident_bytes == 0);
  CHECK(rig.has_saved(in, 1));
  CHECK(rig.has_saved(out, 2));

  rig.faults.set_memory(3 * rig.page);
  rig.arena.swap("out", "in");
  CHECK(holds(rig.gpu, in, 1));
}

TEST_CASE("a swap refuses a tag that is on both sides") {
  SmallRig rig;
  for (const char* tag : {"a", "b"}) rig.arena.configure(tag, {});
  CHECK_REFUSED(rig.arena.swap({"a", "b"}, "b"), Cause::invalid_argument, "on both sides");
  CHECK_REFUSED(rig.arena.swap(Tags::all(), Tags::all()), Cause::invalid_argument, "one side");
}

TEST_CASE("a swap that waits for room still fills the memory that it had got") {
  SmallRig rig;
  rig.arena.configure("in", {.contents = Contents::poison});
  const Buffer in = rig.arena.allocate(rig.page, "in");
  rig.arena.pause();
  const Buffer out = rig.arena.allocate(rig.page, "out");
  bool refused = false;
  rig.faults.before(Call::fill, [&] {
    if (!std::exchange(refused, true)) throw OutOfMemory(Resource::device, "fill", 1, 0);
  });
  rig.arena.swap("out", "in");
  CHECK(is_filled(rig.gpu, in.data(), in.size(), poison_byte));
}

TEST_CASE("the buffer that is asked for first can be used before the others are on their way") {
  SmallRig rig;
  std::vector<Buffer> layers(3);
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i] = rig.filled(rig.page, "w", i);
  const Buffer other = rig.arena.allocate(1, "other");
  const Stream stream{rig.gpu};
  const Checker checker;
  rig.arena.pause("w");
  std::atomic<int> copies{0};
  std::atomic<int> allowed{1};
  rig.faults.before(Call::copy, [&] {
    comes_true([&] { return copies < allowed; });
    ++copies;
  });

  const bool swaps = GENERATE(false, true);
  if (swaps) rig.arena.configure("other", {.contents = Contents::discard});
  const PausableArena<small::Fake>::Order order{layers[2].data(), byte_at(layers[0].data(), 9)};
  const Transfer transfer =
      swaps ? rig.arena.swap_async("other", "w", order) : rig.arena.resume_async("w", order);
  for (const std::size_t i : {2U, 0U, 1U}) {
    CHECK_FALSE(transfer.is_done());
    if (i != 2) ++allowed;
    transfer.block(stream, layers[i]);
    checker.check(stream, layers[i].data(), rig.page, i);
    stream.synchronize();
    CHECK(copies == allowed);
  }
  transfer.wait();
  CHECK(transfer.is_done());
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("the bytes of one buffer can arrive in any order, and be used as they do") {
  SmallRig rig;
  const Buffer weights = rig.filled(3 * rig.window, "w", 1);
  const Buffer other = rig.arena.allocate(1, "other");
  const Bytes expected = pattern(weights.size(), 1);
  const Stream stream{rig.gpu};
  const auto layer = [&](std::size_t i) { return byte_at(weights.data(), i * rig.window + 7); };
  rig.arena.configure("other", {.contents = Contents::discard});
  rig.arena.pause("w");
  CHECK_REFUSED(rig.arena.resume_async_with("w", {{{layer(2), rig.window}}}),
                Cause::invalid_argument, "lie outside");
  std::atomic<int> copies{0};
  std::atomic<int> allowed{1};
  rig.faults.before(Call::copy, [&] {
    comes_true([&] { return copies < allowed; });
    ++copies;
  });

  const ResumeOptions options{.order = {{layer(2), 100}, {layer(1), 0}, {layer(0), 100}}};
  const Transfer transfer = GENERATE(false, true) ? rig.arena.swap_async_with("other", "w", options)
                                                  : rig.arena.resume_async_with("w", options);
  transfer.block(stream, layer(1), 0);
  for (const std::size_t i : {2U, 0U, 1U}) {
    if (i != 2) ++allowed;
    transfer.block(stream, layer(i), 100);
    stream.synchronize();
    CHECK(copies == allowed);
    CHECK(same_bytes({layer(i), 100}, slice(expected, i * rig.window + 7, 100)));
  }
  transfer.wait();
}

TEST_CASE("a range waits for a shared chunk that starts in the window before it") {
  SmallRig rig{{.kernels = slow_to_unpack()}};
  rig.arena.configure("w", {.pack = true});
  const GrowableOptions three_pages{.page_size = 3 * rig.page};
  GrowableBuffer buffer = rig.arena.allocate_growable(36 * rig.page, "w", three_pages);
  buffer.commit(30 * rig.page, 3 * rig.page);
  rig.gpu.fill(byte_at(buffer.data(), 30 * rig.page), std::byte{7}, 3 * rig.page);
  {
    GrowableBuffer alias = rig.arena.allocate_growable(3 * rig.page, "w", three_pages);
    alias.alias(0, buffer, 30 * rig.page, 3 * rig.page);
    rig.arena.pause();
  }
  const Stream stream{rig.gpu};
  const Transfer transfer = rig.arena.resume_async();
  std::byte seen{};
  transfer.block(stream, byte_at(buffer.data(), rig.window), 1);
  stream.copy(&seen, byte_at(buffer.data(), rig.window), 1);
  stream.synchronize();
  CHECK(seen == std::byte{7});
}

TEST_CASE("work behind block runs after a copy that is queued but slow") {
  SmallRig rig{{.kernels = slow_to_unpack()}};
  rig.arena.configure("w", {.pack = true, .storage = GENERATE(Storage::host, Storage::disk)});
  const Bytes bytes = weight_bytes(rig.page, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const Stream stream{rig.gpu};
  rig.arena.pause();

  Bytes seen(bytes.size());
  const Transfer transfer = rig.arena.resume_async();
  transfer.block(stream, buffer);
  stream.copy(seen.data(), buffer.data(), seen.size());
  stream.synchronize();
  CHECK(same_bytes(seen, bytes));
}

TEST_CASE("a write behind block is not undone by the copy into an alias") {
  SmallRig rig;
  GrowableBuffer pool = rig.arena.allocate_growable(rig.page, "kv");
  GrowableBuffer view = rig.arena.allocate_growable(rig.page, "kv");
  pool.resize(rig.page);
  view.alias(0, pool, 0, rig.page);
  const Stream stream{rig.gpu};
  rig.arena.pause();
  int copies = 0;
  rig.faults.before(Call::copy, [&] {
    if (++copies == 2) std::this_thread::sleep_for(std::chrono::milliseconds{50});
  });

  const Transfer transfer = rig.arena.resume_async();
  transfer.block(stream, pool.data());
  write_pattern(stream, pool.data(), rig.page, 1);
  transfer.wait();
  stream.synchronize();
  CHECK(holds(rig.gpu, view.data(), rig.page, 1));
}

TEST_CASE("a transfer that fails under a stream's work leaves the memory until the next call") {
  SmallRig rig;
  const Buffer first = rig.filled(rig.page, "w", 1);
  const Buffer second = rig.filled(rig.page, "w", 2);
  const Stream stream{rig.gpu};
  const Checker checker;
  rig.arena.pause();
  std::atomic<bool> awaited{false};
  rig.faults.before(Call::synchronize_event, [&] { comes_true([&] { return awaited.load(); }); });
  rig.faults.fail_nth(Call::synchronize_event, 1);

  const Transfer transfer = rig.arena.resume_async();
  transfer.block(stream, first);
  Gate gate{stream};
  checker.check(stream, first.data(), first.size(), 1);
  awaited = true;
  CHECK_REFUSED(transfer.wait(), Cause::driver, "injected");
  CHECK_REFUSED(transfer.block(stream, second), Cause::driver, "injected");
  CHECK(rig.arena.is_paused("w"));
  CHECK(rig.arena.stats().resident_bytes == 2 * rig.page);

  gate.open_after(std::chrono::milliseconds{10});
  if (GENERATE(true, false)) CHECK(rig.arena.pause().released_bytes == 2 * rig.page);
  rig.arena.resume();
  CHECK(checker.finished() == 1);
  CHECK(checker.mismatches() == 0);
  CHECK(holds(rig.gpu, second, 2));
}

TEST_CASE("block passes a resident buffer and refuses one that will not arrive") {
  SmallRig rig;
  const Buffer asleep = rig.arena.allocate(1, "asleep");
  const Buffer awake = rig.arena.allocate(1, "awake");
  const Buffer leaving = rig.arena.allocate(1, "leaving");
  rig.arena.pause("asleep");
  Transfer transfer = rig.arena.pause_async("leaving");
  CHECK_NOTHROW(transfer.block({}, awake));
  CHECK_NOTHROW(transfer.block({}, Buffer{}));
  CHECK_REFUSED(transfer.block({}, asleep), Cause::invalid_state, "does not resume");
  CHECK_REFUSED(transfer.block({}, leaving), Cause::invalid_state, "does not resume");

  const Transfer taken = std::move(transfer);
  CHECK(taken.wait().released_bytes == rig.page);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_REFUSED(transfer.wait(), Cause::invalid_state, "moved from");
}

TEST_CASE("the failure of a transfer goes to the handler only if nobody waited") {
  SmallRig rig;
  const Buffer buffer = rig.arena.allocate(1);
  rig.faults.fail_all(Call::copy);
  CHECK_THROWS_AS(rig.arena.pause_async().wait(), Error);
  CHECK(rig.reports.messages().empty());
  static_cast<void>(rig.arena.pause_async());
  CHECK(rig.reports.messages().size() == 1);
}

}  // namespace
}  // namespace vmm::test
