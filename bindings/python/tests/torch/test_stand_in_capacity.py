"""What the CUDA stand-in does on a full device, as a GPU does."""

import pytest
from neighbours import Neighbour, share_device

pytestmark = [pytest.mark.stand_in, pytest.mark.isolated(VMM_CUDA_STAND_IN_CONTEXT_MIB="100")]

OUT_OF_MEMORY, OPERATING_SYSTEM = 2, 304


@pytest.fixture(autouse=True)
def shared_device(monkeypatch, tmp_path):
    share_device(monkeypatch, tmp_path)


def test_a_stream_needs_three_free_mebibytes():
    with Neighbour() as program:
        program("leave_free(4)")
        assert program("create_stream()") == 0
        program("leave_free(2)")
        assert program("create_stream()") == OUT_OF_MEMORY


def test_a_checkpoint_gives_back_the_memory_and_the_context():
    with Neighbour() as sleeper, Neighbour() as other:
        sleeper("take(50)")
        assert other("free_mib()") == 4096 - 250
        assert sleeper("step('Lock'), step('Checkpoint')") == (0, 0)
        assert other("free_mib()") == 4096 - 100
        other("leave_free(150)")
        assert sleeper("step('Restore'), step('Unlock')") == (0, 0)
        assert other("free_mib()") == 0


def test_a_restore_without_room_fails_for_good():
    with Neighbour() as sleeper, Neighbour() as other:
        assert sleeper("step('Lock'), step('Checkpoint')") == (0, 0)
        other("leave_free(98)")
        assert sleeper("step('Restore')") == OUT_OF_MEMORY
        other("give_back()")
        assert sleeper("step('Restore')") == OPERATING_SYSTEM
