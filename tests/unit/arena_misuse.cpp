// Mistakes that C++ would let pass.

#include <catch2/catch_test_macros.hpp>
#include <utility>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

/// Counts the functions that accept `{names...}` as their one tag.
template <class Arena, class... Names>
constexpr int functions_accepting([[maybe_unused]] Names... names) {
  [[maybe_unused]] Arena* arena = nullptr;
  // clang-format off
  return requires { arena->allocate(1, {names...}); } +
         requires { arena->allocate_async(1, nullptr, {names...}); } +
         requires { arena->allocate_growable(1, {names...}); } +
         requires { arena->set_limit({names...}, 1); } +
         requires { arena->set_properties({names...}, {}); } +
         requires { arena->set_access({names...}, arena->device(), {}); } +
         requires { arena->configure({names...}, {}); } +
         requires { arena->options({names...}); } +
         requires { arena->freeze({names...}); } +
         requires { arena->unfreeze({names...}); } +
         requires { arena->is_paused({names...}); } +
         requires { arena->is_frozen({names...}); } +
         requires { arena->generation({names...}); } +
         requires { arena->remove_tag({names...}); } +
         requires { arena->pause({{names...}}); } +
         requires { Tags::all().contains({names...}); };
  // clang-format on
}

TEST_CASE("two tags do not compile where one is expected") {
  CHECK(functions_accepting<PausableArena<Host>>("kv") == 16);
  CHECK(functions_accepting<PausableArena<Host>>("kv", "scratch") == 0);
}

TEST_CASE("an arena whose allocator was replaced through its base class refuses to pause") {
  SmallRig rig;
  PausableArena other{rig.gpu};
  VmmAllocator<small::Fake>& base = rig.arena;
  SECTION("by an allocator") { base = VmmAllocator{rig.gpu}; }
  SECTION("by a swap with another arena's") {
    std::swap(base, static_cast<VmmAllocator<small::Fake>&>(other));
    CHECK_REFUSED(other.pause(), Cause::invalid_state, "base class");
  }
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "base class");
  CHECK_REFUSED(rig.arena.freeze("a"), Cause::invalid_state, "base class");

  rig.arena = PausableArena{rig.gpu};
  const Buffer again = rig.filled(rig.page, "a", 2);
  CHECK(rig.arena.pause().released_bytes == rig.page);
}

}  // namespace
}  // namespace vmm::test
