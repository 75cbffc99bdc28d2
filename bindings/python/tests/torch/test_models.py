"""Real models, with PyTorch's compiler and the loaders of transformers."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import torch
from tensors import Product, tag_of

import vmm.torch

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]


@pytest.fixture
def small_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=2, vocab_size=4000
    )
    return lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def generate(model):
    prompt = torch.arange(10, 26, device="cuda")[None]
    return model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()


def test_from_pretrained_loads_into_a_region_for_all_threads(small_llama, tmp_path):
    saved = small_llama()
    saved.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="all_threads=True"), vmm.torch.region("own"):
        escaped = saved.from_pretrained(tmp_path, device_map="cuda")
    with vmm.torch.region("all", all_threads=True):
        model = saved.from_pretrained(tmp_path, device_map="cuda")
    assert {tag_of(each) for each in (*model.parameters(), *model.buffers())} == {"all"}
    vmm.torch.pause("all")
    vmm.torch.resume("all")
    assert generate(model) == generate(escaped)


def test_one_model_generates_while_another_trains_sleeps_and_wakes(small_llama):
    def train(between_steps):
        torch.manual_seed(0)
        with vmm.torch.region("train", all_threads=True):
            model = small_llama().cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            with vmm.torch.region("train", all_threads=True):
                tokens = torch.arange(64, device="cuda")[None]
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
            between_steps()
        return model.lm_head.weight.cpu()

    with vmm.torch.region("serve"):
        served = small_llama().cuda()
    answers, done = [generate(served)], threading.Event()
    expected = train(lambda: None)

    def serve():
        while not done.is_set():
            with vmm.torch.region("serve", all_threads=False):
                answers.append(generate(served))

    thread = threading.Thread(target=serve)
    thread.start()
    trained = train(lambda: (vmm.torch.pause("train"), vmm.torch.resume("train")))
    done.set()
    thread.join()
    torch.testing.assert_close(trained, expected)
    assert len(answers) > 1
    assert answers == answers[:1] * len(answers)


def test_graphs_and_compiled_functions_run_while_another_graph_is_paused():
    product, graphs = Product(), {tag: torch.cuda.CUDAGraph() for tag in "ab"}
    product()
    for tag, graph in graphs.items():
        with vmm.torch.graph(graph, tag):
            results = product()
    compiled = torch.compile(lambda x: x @ x.T + 1, mode="reduce-overhead")
    for _ in range(3):
        compiled(product.factor)
    vmm.torch.pause("a")
    graphs["b"].replay()
    assert [each[0, 0].item() for each in (*results, compiled(product.factor))] == [65536] * 3


def test_the_colocated_example_gives_the_tokens_and_losses_of_a_run_without_vmm():
    pytest.importorskip("transformers")
    example = Path(__file__).parents[2] / "examples/colocated_rl.py"
    subprocess.run([sys.executable, example, "--hidden=512", "--layers=2", "--steps=3"], check=True)
