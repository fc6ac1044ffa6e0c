"""The prefix LM has the mask that it describes, and learns as on PyTorch's attention."""

import runpy
from pathlib import Path

import pytest
import torch

from flash_attn.backends import selection

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "train_prefix_lm.py"))


def test_the_mask(example):
    mask, is_prompt = example["prefix_mask"](torch.tensor([[3, 3, 3, 3, 4, 4]]))
    rows = ["".join(".#"[x] for x in row) for row in mask.to_dense()[0, 0].tolist()]
    assert rows == ["##....", "##....", "###...", "####..", "....#.", "....##"]
    assert is_prompt.tolist() == [[True, True, False, False, True, False]]


@pytest.mark.needs("mask")
def test_loss_curve(example, backend, device, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", backend)
    options = example["parse"](f"--device {device} --steps 30 --width 64 --length 160".split())
    with selection.record() as runs:
        losses = example["train"](example["flash_attention"], options)
    assert set(runs) == {("forward", backend), ("backward", backend)}
    assert losses[-1] < 0.75 * losses[0]
    # A GPU trains in bfloat16.
    expected = example["train"](example["pytorch_attention"], options)
    assert losses == pytest.approx(expected, abs=1e-4 if device == "cpu" else 1e-2)
