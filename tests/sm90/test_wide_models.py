"""Models with wide heads stay on sm90, which would raise here if it had to fall back."""

# ruff: noqa: F811 (fixtures)

import pytest
import torch
from dropin import models
from dropin.support import assert_as_accurate
from serving.conftest import emulated_hopper, target  # noqa: F401

from flash_attn.integrations.transformers import register

from .test_wide_forward import everywhere


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("layout", ["full", "left", "packed"])
def test_gemma_4_trains_with_its_own_head_sizes(target, monkeypatch, layout):
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}
    monkeypatch.setitem(models._CONFIGS, "gemma4_text", models._CONFIGS["gemma4_text"] | sizes)
    inputs, apart = models.batch(layout, target.device), layout == "packed"

    def run(implementation, dtype, apart=False):
        model = models.build("gemma4_text", implementation, target.device, dtype)
        for layer in model.layers:  # the scale is 1, so a trained model's are small
            layer.self_attn.q_norm.weight.data /= 16
        return models.results(model, inputs, apart)

    found = run(register(), torch.bfloat16)
    assert_as_accurate(
        found, run("eager", torch.bfloat16, apart), run("eager", torch.float32, apart)
    )
