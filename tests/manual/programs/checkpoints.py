"""The program around the excerpts that load a model from the Hugging Face Hub."""

import huggingface_hub
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import vmm.torch

folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
vmm.torch.load_model(model, folder, "chat")
vmm.torch.pause("chat")
vmm.torch.resume("chat")
loaded = model.lm_head.weight.cpu()

path = folder
with vmm.torch.region("weights", all_threads=True):
    model = AutoModelForCausalLM.from_pretrained(path, device_map="cuda")
assert vmm.torch.pause("weights").released_bytes >= sum(p.nbytes for p in model.parameters())
vmm.torch.resume("weights")
assert torch.equal(model.lm_head.weight.cpu(), loaded)
