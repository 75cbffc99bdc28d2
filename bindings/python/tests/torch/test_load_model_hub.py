"""load_model on published checkpoints, as they lie in the cache of the Hugging Face Hub.

They are downloaded, so only the models that VMM_HUB_MODELS names are tried.
"""

import os
from pathlib import Path

import pytest
from loaded_models import assert_same_model, load_and_sleep
from support import torch

pytestmark = [pytest.mark.gpu, pytest.mark.time_limit(900)]

NAMES = os.environ.get("VMM_HUB_MODELS", "").split()
FILES = ["config.json", "generation_config.json", "*model*.safetensors*"]


def of_transformers(folder, dtype):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    wanted, report = kind.from_pretrained(folder, dtype=dtype or "auto", output_loading_info=True)
    return lambda: kind(config), wanted, sorted(report["missing_keys"])


def of_diffusers(folder, dtype):
    wanted = pytest.importorskip("diffusers").AutoModel.from_pretrained(folder, torch_dtype=dtype)
    return lambda: wanted.from_config(wanted.load_config(folder)), wanted, []


def of_timm(folder, dtype):
    timm, name = pytest.importorskip("timm"), f"local-dir:{folder}"
    return lambda: timm.create_model(name), timm.create_model(name, pretrained=True).to(dtype), []


@pytest.mark.parametrize("name", NAMES)
def test_a_model_on_meta_becomes_that_of_its_library(name):
    hub = pytest.importorskip("huggingface_hub")
    snapshot = Path(hub.snapshot_download(name, allow_patterns=FILES))
    of_library = of_timm if name.startswith("timm/") else of_transformers
    if "_diffusers_version" in (snapshot / "config.json").read_text():
        of_library = of_diffusers
    for path, dtype in [(snapshot, None), (snapshot.parents[1], torch.float16)]:
        build, wanted, missing = of_library(str(snapshot), dtype)
        with torch.device("meta"):
            model = build()
        assert load_and_sleep(model, path, dtype=dtype, strict=not missing).missing_keys == missing
        assert_same_model(model, wanted, random=missing)
        assert vars(model).get("generation_config") == vars(wanted).get("generation_config")
