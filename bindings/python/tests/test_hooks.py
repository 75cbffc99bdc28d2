"""The hooks of an arena and of its tags, and reading a tag's options, on the host backend."""

import asyncio
import gc
import threading
import weakref

import pytest

import vmm

MIB = 1 << 20
SIZE = 4 * MIB


def test_the_hooks_follow_a_residency_and_can_use_the_buffers(arena):
    buffer = arena.allocate(4, "chat")
    seen = []

    def after_change(tags):
        seen.append((tags, None if arena.is_paused("chat") else buffer.read()))

    arena.set_hooks(before_unmap=lambda tags: buffer.write(b"last"), after_change=after_change)
    residency = vmm.Residency(arena)
    residency.add("chat", "chat")
    residency.sleep("chat")
    with residency.acquire("chat"):
        assert seen == [(["chat"], None), (["chat"], b"last")]


def test_an_exception_of_a_hook_fails_a_transfer(arena):
    buffer = arena.allocate(4, "a")
    changed = []

    def refuse(tags):
        raise KeyError(*tags)

    arena.set_hooks(before_unmap=refuse, after_change=changed.append)
    with pytest.raises(KeyError, match="a"):
        arena.pause_async().wait()
    assert changed == [["a"]]
    assert not arena.is_paused(buffer.tag)


def test_find_unused_stands_in_for_calls_that_give_none(arena):
    buffer = arena.allocate(4 * MIB)
    arena.set_hooks(find_unused=lambda: [(buffer.data, 3 * MIB)])
    assert arena.pause_async().wait().kept_bytes == MIB
    arena.resume()
    assert arena.pause(find_unused=list).kept_bytes == 4 * MIB


def test_a_call_keeps_the_hooks_that_it_began_with(arena):
    buffer = arena.allocate(4, "a")
    changed = []
    arena.set_hooks(before_unmap=lambda tags: arena.set_hooks(), after_change=changed.append)
    arena.pause(buffer.tag)
    arena.resume(buffer.tag)
    assert changed == [["a"]]


def test_hooks_that_are_replaced_or_refer_to_their_arena_are_collected():
    class Hook:
        def __init__(self, arena):
            self.arena = arena

        def __call__(self, tags):
            pass

    arena = vmm.Arena(backend="host")
    first, second = Hook(arena), Hook(arena)
    alive = [weakref.ref(first), weakref.ref(second)]
    arena.set_hooks(after_change=first)
    arena.set_hooks(after_change=second)
    del first, second
    assert [hook() is not None for hook in alive] == [False, True]
    del arena
    gc.collect()
    assert alive[1]() is None


def test_a_hook_must_be_callable(arena):
    with pytest.raises(TypeError, match="after_change must be callable"):
        arena.set_hooks(after_change=1)


def test_options_are_read_as_they_were_given(arena, tmp_path):
    defaults = {
        "contents": "keep",
        "retain": False,
        "detect_changes": False,
        "pack": False,
        "verify": False,
        "storage": "host",
        "directory": "/var/tmp",
        "overflow": False,
    }
    assert arena.options("a") == defaults
    given = {"contents": "zero", "pack": True, "directory": str(tmp_path.resolve())}
    arena.configure("a", **given)
    assert arena.options("a") == defaults | given


def test_update_keeps_the_other_options_and_hook():
    arena = vmm.Arena(backend="host")
    buffer = arena.allocate(1, "a")
    calls = []

    def old():
        calls.append("old")

    arena.configure(
        "a", contents="poison", before_unmap=old, after_remap=lambda: calls.append("after")
    )
    arena.update("a", retain=True)
    arena.update("a", before_unmap=lambda: calls.append("new"))
    gone = weakref.ref(old)
    del old
    assert gone() is None
    arena.pause()
    arena.resume()
    assert (calls, buffer.read()) == (["new", "after"], b"\xff")


def test_a_transfer_can_be_awaited_while_other_tasks_run():
    arena, may_go_on = vmm.Arena(backend="host"), threading.Event()
    arena.configure("a", before_unmap=may_go_on.wait)
    buffer = arena.allocate(SIZE, "a")

    async def pause():
        asyncio.get_running_loop().call_soon(may_go_on.set)
        return await arena.pause_async()

    assert asyncio.run(pause()).saved_bytes == buffer.size
