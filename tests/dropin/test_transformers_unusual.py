"""Models that bend transformers' attention interface get eager's results, or a named refusal."""

import pytest
import torch
import transformers
from transformers import masking_utils

from dropin.models import LAYERS, LENGTH, batch, build, check_against_eager, results
from dropin.support import DEVICES, assert_as_accurate, our_kernels, working_dtype
from flash_attn.integrations.transformers import register

NAME = register()


def assert_as_eager(run):
    torch.testing.assert_close(run(NAME), run("eager"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["full", "right"])
def test_joined_masks(layout, device):
    check_against_eager("t5gemma2", NAME, layout, device)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_joined_masks(cache):
    def run(implementation):
        model = build("t5gemma2", implementation, auto=transformers.AutoModelForSeq2SeqLM).eval()
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        options.update(max_new_tokens=10, cache_implementation=cache)
        return model.generate(**batch("right"), **options).logits

    assert_as_eager(run)


def test_joined_with_the_callers_own_mask():
    inputs = batch("right")
    own = torch.randn(2, 1, LENGTH, LENGTH)
    inputs.update(decoder_input_ids=inputs["input_ids"], decoder_attention_mask=own)
    assert_as_eager(lambda name: build("t5gemma2", name).eval()(**inputs)[0])


@pytest.mark.parametrize("layout", ["left", "right"])
@pytest.mark.parametrize("kind", ["recurrent_gemma", "gemma2", "gpt_oss", "llama4_text"])
def test_padded_rows_match_eager_too(kind, layout):
    assert_as_eager(lambda name: build(kind, name).eval()(**batch(layout))[0])


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_through_padding_match_eager(device):
    check_against_eager("recurrent_gemma", NAME, "left", device)


def test_a_causal_layer_without_a_mask_stays_causal():
    """In transformers 5.17 Moshi makes none unless it is given one, and eager sees the future."""
    ids = batch("full")["input_ids"]
    masks = {NAME: None, "eager": torch.ones_like(ids)}
    assert_as_eager(lambda name: build("moshi", name).eval()(ids, masks[name])[0])


@pytest.mark.parametrize(
    ("layout", "kept"), [("full", 0), ("left", 1), ("left", 35), ("packed", 30)]
)
def test_a_mask_cut_to_the_last_queries(layout, kept):
    def run(implementation):
        model = build("gemma4_text", implementation, auto=transformers.AutoModelForCausalLM)
        return model.eval()(**batch(layout), logits_to_keep=kept, use_cache=False).logits

    assert_as_eager(run)


def hidden_rows(implementation, lowest, device="cpu", dtype=torch.float32):
    """The results of every token, under a 4-D mask in which the first five see no key."""
    keeps = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & (torch.arange(LENGTH) >= 5)
    mask = torch.where(keeps, 0.0, lowest).expand(2, 1, -1, -1).to(device, dtype)
    model = build("llama", implementation, device, dtype)
    return results(model, batch("full", device), attention_mask=mask)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lowest", [-1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_rows_hidden_by_a_finite_mask_have_eager_gradients(lowest, device):
    dtype = working_dtype(device)
    with our_kernels(device, LAYERS, LAYERS):
        found = hidden_rows(NAME, lowest, device, dtype)
    peer, exact = (hidden_rows("eager", lowest, device, x) for x in (dtype, torch.float32))
    assert_as_accurate(found, peer, exact)


def test_rows_hidden_in_fp16_give_the_mean_as_in_eager():
    lowest = torch.finfo(torch.float16).min
    found, eager = (hidden_rows(name, lowest, dtype=torch.float16) for name in (NAME, "eager"))
    torch.testing.assert_close(found["out"], eager["out"], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "compute",
    [
        lambda mask: mask == 0,
        lambda mask: mask < 0,
        lambda mask: mask[:, :, :5, :],
        lambda mask: mask[:, :, :, :5],
        lambda mask: torch.where(mask, 0, 1),
        lambda mask: torch.zeros(1).masked_fill(mask, 0),
        lambda mask: torch.zeros(1) + mask,
        lambda mask: torch.ones(1, dtype=torch.bool) & mask,
    ],
)
def test_other_arithmetic_on_a_mask_is_refused(compute):
    config = build("llama", NAME).config
    mask = masking_utils.create_causal_mask(config, torch.empty(2, LENGTH, 0), None, None)
    with pytest.raises(TypeError, match="outside transformers' attention interface"):
        compute(mask)


@pytest.mark.parametrize("kind", ["sam", "sam_hq", "git", "data2vec-vision"])
def test_a_table_of_attention_classes_is_refused(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(NotImplementedError, match="ATTENTION_CLASSES, out"):
        transformers.AutoModel.from_config(config, attn_implementation=NAME)


def test_the_other_parts_of_such_a_model_run():
    def run(implementation):
        torch.manual_seed(0)
        vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.SamConfig(vision_config={**vision, "mlp_dim": 16, "image_size": 64})
        config.prompt_encoder_config.image_embedding_size = 4
        parts = {"": implementation, "vision_config": "eager"}
        model = transformers.AutoModel.from_config(config, attn_implementation=parts).eval()
        masks = model(torch.randn(1, 3, 64, 64), torch.rand(1, 1, 2, 2)).pred_masks
        return masks / masks.abs().max()

    with our_kernels("cpu", forward=3 * LAYERS + 1):
        assert_as_eager(run)
