"""safetensors checkpoints. Only with kernels do their files become the backup."""

import json
import struct

import pytest
from support import MIB, filled, holds, torch

import vmm
import vmm.torch
from vmm.torch._checkpoints import _checkpoint, _safetensors

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.gpu


def raw(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


def of_every_type():
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3), 'é "/': torch.ones(MIB + 1)}
    for name in _safetensors._TORCH_DTYPES.values():
        dtype = getattr(torch, name)
        limit = 2 if dtype == torch.bool else 256
        tensors[name] = torch.randint(limit, (3, dtype.itemsize), dtype=torch.uint8).view(dtype)
    return tensors


def load_on_host(path):
    """What `load_file` does, with the host backend as the device."""
    arena, tensors = vmm.Arena(backend="host"), {}
    for shard in _checkpoint.Checkpoint(path).shards:
        for entry in shard.entries:
            buffer = arena.allocate(max(entry.size, 16))
            arena.load(buffer, entry.size, shard.path, entry.offset)
            as_bytes = torch.from_dlpack(buffer)[: entry.size]
            tensors[entry.name] = as_bytes.view(entry.dtype).reshape(entry.shape)
    assert arena.pause().kept_bytes >= sum(tensor.nbytes for tensor in tensors.values())
    arena.resume()
    return tensors


def load_on_any_device(path):
    tensors = vmm.torch.load_file(path, "w")
    vmm.torch.pause("w")
    vmm.torch.resume("w")
    return tensors


def load_on_gpu(path):
    tensors = vmm.torch.load_file(path, "w")
    assert vmm.torch.pause().saved_bytes < MIB
    vmm.torch.resume()
    return tensors


loaders = pytest.mark.parametrize(
    "load", [load_on_host, load_on_any_device, pytest.param(load_on_gpu, marks=pytest.mark.kernels)]
)


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(got[name]), raw(tensor)), name


def write_by_hand(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@loaders
def test_it_gives_the_tensors_that_safetensors_does(load, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.save_file(of_every_type(), path, metadata={"format": "pt"})
    assert_same(load(path), safetensors.load_file(path))

    header = {
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
        "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
    }
    write_by_hand(tmp_path / "odd", header, b"\7" + struct.pack("<2f", 1, 2))
    wanted = {"a": torch.tensor(7, dtype=torch.uint8), "b": torch.tensor([1.0, 2.0])}
    assert_same(load(tmp_path / "odd"), wanted)


@loaders
def test_a_sharded_checkpoint_is_loaded_by_its_index_or_its_directory(load, tmp_path):
    wanted = {name: torch.rand(100) for name in "abc"}
    safetensors.save_file({"a": wanted["a"], "b": torch.zeros(1)}, tmp_path / "1.safetensors")
    safetensors.save_file({name: wanted[name] for name in "bc"}, tmp_path / "2.safetensors")
    weight_map = {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}, indent=1), "utf-8-sig", newline="\r\n")
    (tmp_path / f"._{index.name}").write_bytes(b"\0")
    assert_same(load(index), wanted)
    assert_same(load(tmp_path), wanted)


def test_a_damaged_checkpoint_is_refused_before_any_memory_is_taken(tmp_path):
    def check_refused(path, kind, reason):
        with pytest.raises(kind, match=reason):
            vmm.torch.load_file(path)

    path = tmp_path / "a.safetensors"
    check_refused(path, vmm.InvalidArgument, "does not exist")
    check_refused(tmp_path, vmm.InvalidArgument, "has none")
    sound = safetensors.save({"a": torch.ones(100)})
    for damaged in (b"", sound[:20], sound[:-1], sound + b"\0", b"\xff" * 8 + sound[8:]):
        path.write_bytes(damaged)
        check_refused(path, vmm.Damaged, "a.safetensors' is no sound safetensors file")
    write_by_hand(path, {"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, b"123")
    check_refused(path, vmm.Unavailable, "PyTorch has no type for 'a'")

    path.write_bytes(sound)
    index = tmp_path / "a.safetensors.index.json"
    for text, kind, reason in [
        ("[]", vmm.Damaged, "no index with a weight_map"),
        ('{"weight_map": {"a": 1}}', vmm.Damaged, "no index with a weight_map"),
        ('{"weight_map": {"b": "a.safetensors"}}', vmm.Damaged, "puts 'b' in"),
        ('{"weight_map": {"a": "gone"}}', vmm.InvalidArgument, "gone' does not exist"),
    ]:
        index.write_text(text)
        check_refused(index, kind, reason)
    assert torch.cuda.memory_reserved() == 0


def test_a_release_gives_back_some_tensors_and_a_pause_can_discard_them():
    with vmm.torch.region("w"):
        tensors = [filled(20 * MIB, value) for value in range(1, 4)]
    assert vmm.torch.release("w", "10m").released_bytes == 20 * MIB
    assert vmm.torch.resume().loaded_bytes == 20 * MIB
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors, 1))
    assert vmm.torch.pause(contents="zero").saved_bytes == 0
    vmm.torch.resume()
    assert all(holds(tensor, 0) for tensor in tensors)


@pytest.mark.kernels
def test_saving_ahead_is_exact_under_kernels_that_write():
    with vmm.torch.region("w"):
        steady, counter = filled(64 * MIB, 1), torch.zeros(16 * MIB, device="cuda")
    for _ in range(2000):
        counter += 1
    vmm.torch.save_ahead()
    assert vmm.torch.pause().saved_bytes <= counter.nbytes
    vmm.torch.resume()
    assert holds(steady, 1)
    assert holds(counter, 2000)
