"""transformers' own `flash_attention_2` route, which looks for this package's metadata."""

import pytest
import torch
import transformers
from transformers.utils import import_utils

from dropin.models import LAYERS, LENGTH, batch, build, check_against_eager
from dropin.support import DEVICES, assert_as_accurate, our_kernels, working_dtype

NAME = "flash_attention_2"

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def allow_the_cpu(device, monkeypatch):
    """transformers refuses this route without a GPU. Its checks of the package stay in force."""
    check = import_utils.is_flash_attn_2_available
    if device == "cpu":
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    check.cache_clear()
    assert check(), "transformers does not find the flash-attn distribution; install the project"
    yield
    check.cache_clear()


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, layout) for kind in ("llama", "gemma2") for layout in ("full", "left", "packed")),
        ("bert", "right"),
    ],
)
def test_outputs_and_gradients_match_eager(kind, layout, device):
    check_against_eager(kind, NAME, layout, device)


@torch.no_grad()
def test_decoding_matches_eager(device):
    inputs = batch("left", device)

    def last_step(implementation, dtype):
        model = build("llama", implementation, device, dtype).eval()
        cache = transformers.DynamicCache(config=model.config)
        for tokens in (slice(LENGTH - 1), slice(LENGTH - 1, LENGTH)):
            mask = inputs["attention_mask"][:, : tokens.stop]
            out = model(inputs["input_ids"][:, tokens], mask, past_key_values=cache)
        return {"out": out.last_hidden_state}

    dtype = working_dtype(device)
    with our_kernels(device, forward=2 * LAYERS):
        found = last_step(NAME, dtype)
    assert_as_accurate(found, last_step("eager", dtype), last_step("eager", torch.float32))
