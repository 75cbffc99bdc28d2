"""Keyword options change only what they name, and make no older data discardable."""

import pytest
from support import MIB, fill, filled, holds, torch
from tensors import has_values, stack, tag_of, values_of

import vmm.torch

pytestmark = pytest.mark.gpu


def nap():
    report = vmm.torch.pause()
    vmm.torch.resume()
    return report


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: vmm.torch.region("a", **options).__enter__(),
        lambda **options: vmm.torch.adopt(stack(1), "a", **options),
        lambda **options: vmm.torch.GrowableTensor((4,), "a", **options),
    ],
    ids=["region", "adopt", "growable"],
)
def test_one_option_leaves_the_others_and_the_hooks(call):
    calls, arena = [], vmm.torch.arena()
    arena.configure("a", contents="zero", before_unmap=lambda: calls.append("before"))
    with vmm.torch.region("a"):
        cache = filled(MIB, 1)
    call(retain=True)
    nap()
    assert (arena.contents("a"), arena.options("a")["retain"]) == ("zero", True)
    assert (calls, holds(cache, 0)) == (["before"], True)


@pytest.mark.parametrize("tag", ["default", "a"])
@pytest.mark.parametrize("is_graph_first", [False, True])
def test_a_graph_that_discards_spares_the_weights_of_its_tag(tag, is_graph_first):
    graph = torch.cuda.CUDAGraph()

    def capture():
        with vmm.torch.graph(graph, tag, contents="poison"):
            return filled(32 * MIB, 1)

    output = capture() if is_graph_first else None
    model = stack()
    values = values_of(model)
    vmm.torch.adopt(model, tag)
    output = capture() if output is None else output
    model.later = filled(MIB, 2)
    assert nap().kept_bytes < 32 * MIB
    assert (tag_of(model.later), holds(model.later, 2)) == (tag, True)
    assert has_values(model, values)
    assert holds(output, 255)


@pytest.mark.parametrize("tag", ["default", "a"])
def test_a_region_that_discards_spares_what_the_tag_had(tag):
    buffer = vmm.torch.arena().allocate(1000, tag)
    buffer.fill(6)
    growing = vmm.torch.GrowableTensor((8, MIB), tag, dtype=torch.uint8)
    fill(growing.resize(1), 5)
    with vmm.torch.region(tag):
        older, freed = filled(1000, 7), filled(1000, 7)
        del freed
        with vmm.torch.region(tag, contents="zero"):
            cache = filled(1000, 1)
        of_outer_region = filled(1000, 8)
    fill(growing.resize(4), 5)
    nap()
    assert (holds(older, 7), holds(of_outer_region, 8), holds(cache, 0)) == (True, True, True)
    assert (set(buffer.read()), holds(growing.tensor, 5)) == ({6}, True)


def test_only_a_named_tag_passes_its_contents_on_to_later_regions():
    made = {}
    for tag in ("default", "kv"):
        with vmm.torch.region(tag, contents="zero"):
            first = filled(MIB, 1)
        with vmm.torch.region(tag):
            made[tag] = first, filled(MIB, 2)
    nap()
    assert [holds(*each) for each in zip(made["default"], (0, 2), strict=True)] == [True] * 2
    assert all(holds(tensor, 0) for tensor in made["kv"])


def test_a_dead_kept_tensor_does_not_end_the_protection_of_its_block():
    with vmm.torch.region(contents="zero"):
        cache = filled(MIB, 1)
    with vmm.torch.region():
        neighbour, kept = filled(1000, 1), filled(1000, 2)
        vmm.torch.keep(kept)
        del kept
        weights = filled(1000, 3)
    nap()
    assert (holds(weights, 3), holds(neighbour, 1), holds(cache, 0)) == (True, True, True)


def test_adopting_with_contents_applies_them_to_the_owner_alone():
    with vmm.torch.region("a"):
        weights, cache = filled(1000, 7), filled(1000, 1)
    vmm.torch.adopt(cache, "a", contents="zero")
    nap()
    assert (holds(weights, 7), holds(cache, 0)) == (True, True)


def test_the_arena_can_still_make_a_whole_tag_discard():
    with vmm.torch.region("a"):
        tensor = filled(MIB, 7)
    vmm.torch.arena().update("a", contents="zero")
    nap()
    assert holds(tensor, 0)


def test_a_wrong_option_changes_nothing():
    with vmm.torch.region("a"):
        tensor = filled(MIB, 7)
    with pytest.raises(TypeError, match="retian"):
        vmm.torch.adopt(stack(1), "a", contents="zero", retian=True)
    vmm.torch.pause(contents="zero")
    vmm.torch.resume()
    assert (vmm.torch.arena().contents("a"), holds(tensor, 0)) == ("keep", True)


@pytest.mark.parametrize(
    "call",
    [
        vmm.torch.pause,
        vmm.torch.resume,
        vmm.torch.resume_async,
        vmm.torch.prepare,
        vmm.torch.freeze,
        lambda tag: vmm.torch.release(["weights", tag], 1),
        lambda tag: vmm.torch.swap("weights", tag),
    ],
)
def test_a_misspelt_tag_is_named_and_changes_nothing(call):
    with vmm.torch.region("weights"):
        tensor = filled(MIB, 7)
    with pytest.raises(vmm.InvalidArgument, match='"weight"'):
        call("weight")
    assert holds(tensor, 7)


def test_a_tag_is_known_from_its_first_region_even_if_that_is_empty():
    with vmm.torch.region("kv"):
        pass
    assert vmm.torch.pause("kv").released_bytes == 0
    vmm.torch.arena().remove_tag("kv")
    with vmm.torch.region("kv"):
        pass
    assert vmm.torch.pause("kv").released_bytes == 0


@pytest.mark.parametrize("tag", ["weights", "kv"])
def test_what_a_discarded_object_shares_with_a_kept_one_is_kept(tag):
    model, draft = stack(), stack(1)
    vmm.torch.adopt(torch.nn.Module(), tag)  # So that a pause comes to this tag first.
    vmm.torch.adopt(model, "weights")
    draft.append(model[0])
    draft.table = model[1].weight.detach()
    vmm.torch.adopt(draft, tag, contents="zero")
    model.register_buffer("later", filled(MIB, 3))
    draft.later = model.later
    values = values_of(model)
    nap()
    assert has_values(model, values)
    assert holds(draft[0].weight, 0)


@pytest.mark.parametrize(("contents", "expected"), [("discard", 0), ("poison", 7)])
def test_a_tensor_that_was_promised_zeros_gets_no_garbage(contents, expected):
    with vmm.torch.region("a", contents="zero"):
        cache = filled(MIB, 7)
    with vmm.torch.region("a", contents=contents):
        scratch = filled(MIB, 1)
    nap()
    assert (holds(cache, expected), holds(scratch, 255 if contents == "poison" else 0)) == (
        True,
        True,
    )


def test_a_tensor_in_the_block_of_a_dead_kept_one_is_spared_too():
    with vmm.torch.region("a"):
        vmm.torch.keep(filled(1000, 1))
        weights = filled(1000, 7)
    with vmm.torch.region("a", contents="zero"):
        pass
    nap()
    assert holds(weights, 7)
