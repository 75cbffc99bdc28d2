"""A lease keeps other threads' changes out, so they cannot fail a copy under it."""

import threading

import pytest

import vmm


@pytest.mark.parametrize(
    "change",
    [
        lambda arena, buffer: arena.pause("model"),
        lambda arena, buffer: arena.pause(),
        lambda arena, buffer: arena.pause_async("model"),
        lambda arena, buffer: arena.freeze("model"),
        lambda arena, buffer: arena.move_buffer(buffer, "other"),
    ],
)
def test_a_copy_under_a_lease_works_while_a_change_is_being_refused(change):
    arena = vmm.Arena(backend="host")
    residency = vmm.Residency(arena)
    residency.add("model", "model")
    refusals = []

    def keep_trying():
        for _ in range(200):
            try:
                change(arena, buffer)
            except vmm.InvalidState as error:
                refusals.append(str(error))

    with residency.acquire("model"):
        buffer = arena.allocate("2MiB", "model")
        thread = threading.Thread(target=keep_trying)
        thread.start()
        value = 0
        while thread.is_alive():
            value = (value + 1) % 256
            buffer.write(bytes([value]))
            assert buffer.read(size=1)[0] == value
    assert len(refusals) == 200
    assert all("is leased" in refusal for refusal in refusals)
