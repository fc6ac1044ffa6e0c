"""Chunks and large overlays reach the kernels as one `Mask` for all layers, and never as a bias."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import masking_utils

from dropin.models import _DECODER, _SHARED, LAYERS, LENGTH, batch, build
from flash_attn.integrations import _transformers_mask
from flash_attn.integrations import transformers as integration

NAME = integration.register()


@pytest.fixture
def given(monkeypatch):
    """The `mask` of each call."""
    seen, attend = [], integration.flash_attn_func

    def spy(q, *arguments, **options):
        assert options["bias"] is None or q.shape[1] == 1
        seen.append(options["mask"])
        return attend(q, *arguments, **options)

    monkeypatch.setattr(integration, "flash_attn_func", spy)
    return seen


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(_transformers_mask, "_MOST_WRITTEN_PAIRS", 0)


def assert_as_eager(run):
    torch.testing.assert_close(run(NAME), run("eager"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["full", "left", "holes"])
def test_llama4_chunks_of_a_prompt_in_two_parts_and_a_token(given, layout):
    inputs = batch(layout)
    padding = inputs.get("attention_mask")

    def run(implementation):
        model, outs = build("llama4_text", implementation).eval(), []
        cache = transformers.DynamicCache(config=model.config)
        for start, end in ((0, 25), (25, LENGTH - 1), (LENGTH - 1, LENGTH)):
            seen = None if padding is None else padding[:, :end]
            outs.append(model(inputs["input_ids"][:, start:end], seen, past_key_values=cache)[0])
        return outs

    assert_as_eager(run)
    first, second = given[:LAYERS], given[LAYERS : 2 * LAYERS]
    for layers in (first, second):
        assert layers[0].intervals is not None and all(mask is layers[0] for mask in layers)


def test_gemma3_image_spans(given, all_are_large):
    kinds = ["sliding_attention", "full_attention"] * 2
    text = {**_DECODER, "num_hidden_layers": 4, "sliding_window": 7, "layer_types": kinds}
    vision = {**_SHARED, "num_hidden_layers": 0, "image_size": 8, "patch_size": 2}
    inputs = batch("left")
    inputs["input_ids"].clamp_(max=48)
    inputs["input_ids"][0, 14:30] = inputs["input_ids"][1, 3:19] = 49
    inputs.update(token_type_ids=(inputs["input_ids"] == 49).long())
    inputs.update(pixel_values=torch.randn(2, 3, 8, 8))

    def run(implementation):
        torch.manual_seed(0)
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=49
        )
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        model.multi_modal_projector.mm_input_projection_weight.data.normal_()
        return model.eval()(**inputs)[0]

    assert_as_eager(run)
    sliding, full, *others = given[-4:]
    assert others[0] is sliding and others[1] is full
    assert full.to_dense()[1, 0, 3, 18] and not full.to_dense()[1, 0, 3, 19]


def test_an_overlay_with_many_cells_and_blind_queries(all_are_large):
    padding = torch.arange(150) >= torch.tensor([[70], [0]])
    ours, theirs = (
        masking_utils.create_causal_mask(
            build("llama", name).config,
            torch.empty(2, 150, 0),
            padding,
            None,
            or_mask_function=lambda batch, head, query, key: (key < 100) & (query > 20),
        )
        for name in (NAME, "sdpa")
    )
    assert ours.written_out is None and torch.equal(ours.write_out(), theirs)
    assert torch.equal(ours.blind, ~theirs.any(3)) and ours.blind.sum() == 21
    assert ours.to("meta").pattern.device.type == "meta"


@pytest.mark.parametrize(
    ("kind", "hip", "is_stored"),
    [("cuda", None, True), ("cuda", "7.0", True), ("xla", None, False)],
)
def test_chunks_are_written_out_for_kernels_without_masks(monkeypatch, kind, hip, is_stored):
    chunks = masking_utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.int64))
    probe, empty = SimpleNamespace(is_cpu=False, is_cuda=kind == "cuda"), torch.empty
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: probe if a == (0,) else empty(*a, **k))
    monkeypatch.setattr(_transformers_mask, "can_read", lambda _: True)
    mask = _transformers_mask.build_mask(1, 9, 9, mask_function=chunks)
    assert (mask.pattern is not None, mask.written_out is None) == (is_stored, is_stored)


def test_a_small_overlay_is_written_out():
    mask = _transformers_mask.build_mask(2, 9, 9, mask_function=lambda b, h, i, j: j <= i + 2)
    assert mask.pattern is None
    assert torch.equal(mask.written_out, torch.ones(2, 1, 9, 9, dtype=torch.bool).tril(2))
