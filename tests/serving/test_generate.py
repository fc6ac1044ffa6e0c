"""examples/generate.py."""

import importlib.util
from pathlib import Path

import pytest
import torch

from flash_attn.backends import selection

PREFIX = list(range(20))
PROMPTS = [PREFIX + list(range(100 + n, 100 + 2 * n)) for n in (3, 40, 0, 21)]


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "generate.py"
    spec = importlib.util.spec_from_file_location("generate", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_real_model_matches_transformers(example, capsys):
    example.main(["--device", "cpu", "--tokens", "12", "--compare"])
    printed = capsys.readouterr().out
    assert "Paris" in printed and printed.count("tokens match transformers") == 2


@pytest.fixture
def steps(example, monkeypatch):
    """For each step, its sequences' (cached tokens, new tokens, pages)."""
    steps, load = [], example.Decoder.load

    def recording_load(decoder, step):
        steps.append([(request.cached, count, tuple(request.pages)) for request, count in step])
        return load(decoder, step)

    monkeypatch.setattr(example.Decoder, "load", recording_load)
    return steps


def test_steps_mix_requests_that_share_a_prefix(example, steps):
    model = example.random_model()
    expected = [example.transformers_tokens(model, prompt, 10) for prompt in PROMPTS]
    assert example.generate(model, PROMPTS, 10, 7, use_graph=False, batch=2) == expected
    (shared,), *rest = steps
    assert shared[:2] == (0, 14)
    assert all(cached >= 14 and pages[:2] == shared[2] for x in rest for cached, _, pages in x)
    assert [1, 15] in [[count for _, count, _ in step] for step in rest]
    assert max(map(len, rest)) == 2

    stopped = example.generate(model, PROMPTS[:1], 10, 1, use_graph=False, end=expected[0][3])
    assert stopped == [expected[0][: expected[0].index(expected[0][3]) + 1]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padded_steps_match_transformers(example, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(example, "captured", lambda step: step)
    model = example.random_model().to(device)
    expected = [example.transformers_tokens(model, prompt, 6) for prompt in PROMPTS]
    assert example.generate(model, PROMPTS, 6, 16, use_graph=True, batch=3) == expected


@pytest.mark.gpu
def test_one_graph_serves_every_step_in_bf16(example):
    model = example.random_model().to("cuda", torch.bfloat16)
    with selection.record() as runs:
        answers = example.generate(model, PROMPTS, 40, 16, use_graph=True, batch=3)
    # The first step and the capture, for each of two layers.
    assert runs == [("forward", selection.order(model.device)[0])] * 4
    # Rounding may settle a near tie either way, so each token need only be close to the likeliest.
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens = torch.tensor([prompt + answer], device="cuda")
        logits = model.float()(tokens).logits[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.3
