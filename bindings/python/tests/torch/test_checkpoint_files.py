"""Which files a path means. Each file's tensors hold a number by which a test knows the file."""

import json

import pytest
from support import torch

import vmm
import vmm.torch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.gpu

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
DIFFUSION = "diffusion_pytorch_model"


def write(path, value, names="ab"):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.save_file({name: torch.tensor(value) for name in names}, path)


def write_index(path, **weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_shards(folder, value, stem="model", index=INDEX):
    first, second = (f"{stem}-0000{number}-of-00002.safetensors" for number in (1, 2))
    write(folder / first, value, "a")
    write(folder / second, value, "b")
    write_index(folder / index, a=first, b=second)


def loaded(path, **options):
    tensors = vmm.torch.load_file(path, "w", **options)
    return {name: tensor.item() for name, tensor in tensors.items()}


def both(value):
    return {"a": value, "b": value}


def check_refused(path, reason, kind=vmm.InvalidArgument, **options):
    before = torch.cuda.memory_allocated()
    with pytest.raises(kind, match=reason):
        vmm.torch.load_file(path, "w", **options)
    assert torch.cuda.memory_allocated() == before


def test_a_whole_file_counts_beside_old_shards_or_a_stale_index_as_in_transformers(tmp_path):
    write_shards(tmp_path, 1)
    write(tmp_path / "model.safetensors", 2)
    assert loaded(tmp_path) == both(2)
    assert loaded(tmp_path / INDEX) == both(1)
    for shard in (FIRST, SECOND):
        (tmp_path / shard).unlink()
    assert loaded(tmp_path) == both(2)


def test_the_index_counts_beside_a_whole_file_as_in_diffusers_unless_it_is_stale(tmp_path):
    write_shards(tmp_path, 1, DIFFUSION, f"{DIFFUSION}.safetensors.index.json")
    write(tmp_path / f"{DIFFUSION}.safetensors", 2)
    assert loaded(tmp_path) == both(1)
    (tmp_path / f"{DIFFUSION}-00001-of-00002.safetensors").unlink()
    check_refused(tmp_path, "00001-of-00002.safetensors' does not exist")
    (tmp_path / f"{DIFFUSION}-00002-of-00002.safetensors").unlink()
    assert loaded(tmp_path) == both(2)
    write(tmp_path / "model.safetensors", 3)
    check_refused(tmp_path, "several checkpoints")


def test_a_part_of_a_sharded_checkpoint_is_loaded_only_if_it_is_named(tmp_path):
    write_shards(tmp_path, 1)
    write_index(tmp_path / INDEX, a=FIRST)
    check_refused(tmp_path, f"leaves out the shard '{SECOND}'", vmm.Damaged)
    write_index(tmp_path / INDEX)
    check_refused(tmp_path, "empty weight_map", vmm.Damaged)
    write_index(tmp_path / INDEX, a=FIRST, b=SECOND)
    (tmp_path / SECOND).unlink()
    check_refused(tmp_path, f"{SECOND}' does not exist")
    (tmp_path / INDEX).unlink()
    check_refused(tmp_path, "one shard of 2, and no index")
    assert loaded(tmp_path / FIRST) == {"a": 1}


def test_tensors_that_the_index_omits_are_loaded_and_it_must_agree_about_doubles(tmp_path):
    write(tmp_path / FIRST, 1, "abc")
    write(tmp_path / SECOND, 2, "bd")
    write_index(tmp_path / INDEX, a=FIRST, b=SECOND)
    assert loaded(tmp_path) == {"a": 1, "b": 2, "c": 1, "d": 2}
    write_index(tmp_path / INDEX, b=FIRST, d=SECOND)
    check_refused(tmp_path, "has 'b' twice", vmm.Damaged)


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    write(tmp_path / "model.safetensors", 1)
    monkeypatch.chdir(tmp_path)
    check_refused("", "is empty")
    check_refused("org/model", "snapshot_download")
    assert loaded(".") == both(1)


def test_a_variant_or_an_adapter_is_loaded_only_when_it_is_asked_for(tmp_path):
    for stem in ("model", DIFFUSION):
        folder = tmp_path / stem
        write(folder / f"{stem}.fp16.safetensors", 2)
        check_refused(folder, "no checkpoint without a variant.*variant='fp16'")
        write(folder / "adapter_model.safetensors", 3)
        check_refused(folder, "no checkpoint without a variant")
        write(folder / f"{stem}.safetensors", 1)
        assert loaded(folder) == both(1)
        assert loaded(folder, variant="fp16") == both(2)
        assert loaded(folder / "adapter_model.safetensors") == both(3)
        check_refused(folder, "no checkpoint of the variant 'bf16'", variant="bf16")
        check_refused(folder / f"{stem}.safetensors", "variant 'fp16'", variant="fp16")


def test_each_spelling_of_the_index_of_a_variant(tmp_path):
    for ending in ("safetensors.index.fp16", "safetensors.fp16.index", "fp16.safetensors.index"):
        for stem in ("model", DIFFUSION):
            folder, index = tmp_path / stem / ending, f"{stem}.{ending}.json"
            write_shards(folder, 2, f"{stem}.fp16", index)
            check_refused(folder, "variant='fp16'")
            write_shards(folder, 1, stem, f"{stem}.safetensors.index.json")
            assert loaded(folder) == both(1)
            assert loaded(folder, variant="fp16") == both(2)
            assert loaded(folder / index) == loaded(folder / index, variant="fp16") == both(2)


def test_other_names_and_upper_case(tmp_path):
    for name in ("MODEL.SAFETENSORS", "flux.1-dev.SafeTensors", "adapter_model.safetensors"):
        write(tmp_path / name / name, 1)
        assert loaded(tmp_path / name) == loaded(tmp_path / name / name) == both(1)
    write_shards(tmp_path / "upper", 1, index=INDEX.upper())
    assert loaded(tmp_path / "upper") == both(1)

    write_shards(tmp_path / "own", 1, "own", "own.safetensors.index.json")
    assert loaded(tmp_path / "own") == both(1)
    write(tmp_path / "own/other.safetensors", 2)
    check_refused(tmp_path / "own", "several checkpoints")
    write(tmp_path / "own/model.safetensors", 3)
    (tmp_path / "own/config.json").write_text('{"transformers_weights": "other.safetensors"}')
    assert loaded(tmp_path / "own") == both(2)


def test_other_formats_are_named_as_such(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    check_refused(tmp_path, "its weights in pytorch_model.bin, and only safetensors")
    write(tmp_path / "adapter_model.safetensors", 1)
    check_refused(tmp_path, "its weights in pytorch_model.bin")
    write(tmp_path / "model.safetensors", 2)
    assert loaded(tmp_path) == both(2)

    check_refused(tmp_path / "pytorch_model.bin", "torch.save")
    torch.save({}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    check_refused(tmp_path / "old.pt", "torch.save")
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    check_refused(tmp_path / "model.gguf", "is a GGUF file")


def test_a_git_lfs_pointer_is_named_as_such(tmp_path):
    for name in (SECOND, INDEX, "model.safetensors"):
        write_shards(tmp_path, 1)
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
        check_refused(tmp_path, f"{name}' is only a Git LFS pointer", vmm.Damaged)


def test_an_index_as_editors_save_it(tmp_path):
    write_shards(tmp_path, 1)
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=1)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
        assert loaded(tmp_path) == both(1)
    (tmp_path / INDEX).write_text(text[:-5])
    check_refused(tmp_path, "not valid JSON", vmm.Damaged)


def test_the_cache_of_a_hub(tmp_path):
    repository = tmp_path / "models--org--name"
    (repository / "blobs").mkdir(parents=True)
    for value, revision in enumerate(("new", "old")):
        snapshot = repository / "snapshots" / revision
        write_shards(snapshot, value)
        for file in list(snapshot.iterdir()):
            blob = file.rename(repository / "blobs" / f"{revision}{len(file.name)}{file.name[10]}")
            file.symlink_to(f"../../blobs/{blob.name}")
    check_refused(repository, "snapshots/, which has new, old")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    assert loaded(repository) == both(0)
    assert loaded(snapshot) == loaded(snapshot / INDEX) == both(1)

    (snapshot / "model.safetensors").symlink_to("../../blobs/gone")
    check_refused(snapshot, "is a link to '../../blobs/gone', which does not exist")


def test_the_folder_of_a_pipeline_names_its_models(tmp_path):
    write(tmp_path / "all_in_one.safetensors", 1)
    write(tmp_path / f"unet/{DIFFUSION}.safetensors", 2)
    for name in ("model_index.json", "unet/config.json"):
        (tmp_path / name).write_text("{}")
    check_refused(tmp_path, "is a pipeline. Give the folder of one model: unet")
    assert loaded(tmp_path / "unet") == both(2)
