"""examples/generate.py."""

import importlib.util
from pathlib import Path

import pytest
import torch

from flash_attn.backends import selection

PROMPTS = [[1, 2, 3], list(range(100, 140))]


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "generate.py"
    spec = importlib.util.spec_from_file_location("generate", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_real_model_matches_transformers(example, capsys):
    example.main(["--device", "cpu", "--tokens", "12", "--compare"])
    printed = capsys.readouterr().out
    assert "Paris" in printed and printed.count("tokens match transformers") == 2


@pytest.mark.parametrize("page_size", [1, 7])
def test_random_model_matches_transformers(example, page_size):
    model = example.random_model()
    expected = [example.transformers_tokens(model, prompt, 20) for prompt in PROMPTS]
    assert example.generate(model, PROMPTS, 20, page_size, use_graph=False) == expected


@pytest.mark.gpu
def test_bf16_runs_on_the_decode_kernel(example):
    model = example.random_model().to("cuda", torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        answers = example.generate(model, PROMPTS, 40, 16, use_graph=False)
    if {"sm80", "sm90"} & set(selection.order(model.device)):
        kernels = " ".join(event.name for event in profile.events())
        assert "decode::attention_kernel" in kernels and "append_kernel" in kernels
    assert example.generate(model, PROMPTS, 40, 16, use_graph=True) == answers
    # Rounding may settle a near tie either way, so each token need only be close to the likeliest.
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens = torch.tensor([prompt + answer], device="cuda")
        logits = model.float()(tokens).logits[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.3
