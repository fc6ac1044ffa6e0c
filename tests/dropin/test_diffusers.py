"""`enable()` on the models whose processors call PyTorch's attention themselves."""

import copy

import diffusers
import pytest
import torch
from diffusers.models import attention_processor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dropin.support import DEVICES, assert_as_accurate, our_kernels, working_dtype
from flash_attn.integrations.diffusers import enable

TEXT = (2, 7, 12)


def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        caption_projection_dim=32,
        pooled_projection_dim=4,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "pooled_projections": torch.randn(2, 4)}
    return model, inputs, 3


def unet():
    """Self-attention, and cross-attention to a padded prompt."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=12,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    real = torch.arange(TEXT[1]) < torch.tensor([[3], [7]])
    return model, {"sample": torch.randn(2, 4, 8, 8), "encoder_attention_mask": real}, 2


def flux():
    """Its processors take a backend."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=4,
        axes_dims_rope=(4, 6, 6),
    )
    inputs = {"hidden_states": torch.randn(2, 9, 4), "pooled_projections": torch.randn(2, 4)}
    return model, inputs | {"img_ids": torch.randn(9, 3), "txt_ids": torch.zeros(TEXT[1], 3)}, 2


def build(kind, device="cpu", dtype=torch.float32):
    """The model, its inputs and its calls of attention. All values are exact in bf16."""
    torch.manual_seed(0)
    model, inputs, calls = kind()
    inputs.update(encoder_hidden_states=torch.randn(TEXT), timestep=torch.tensor([1.0, 2.0]))
    inputs = {name: x.bfloat16().to(device, dtype) for name, x in inputs.items()}
    return model.bfloat16().to(device).type(dtype), inputs, calls


def results(model, inputs):
    out = model(**inputs).sample
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(
        out, list(model.parameters()), weights.to(out), materialize_grads=True
    )
    # As one tensor, since a norm cancels some of them but for rounding.
    return {"out": out.detach(), "gradients": torch.cat([x.flatten() for x in gradients])}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [sd3, unet])
def test_outputs_and_gradients_match_pytorch(kind, device):
    model, inputs, calls = build(kind, device, working_dtype(device))
    bystander = copy.deepcopy(model)
    enable(model)
    with our_kernels(device, calls, calls):
        found = results(copy.deepcopy(model), inputs)
        with sdpa_kernel(SDPBackend.MATH):
            peer, exact = results(bystander, inputs), results(*build(kind, device)[:2])
        model.reset_attention_backend()
        model(**inputs)
    assert_as_accurate(found, peer, exact)


def test_fused_and_checkpointed():
    model, inputs, calls = build(sd3)
    model.fuse_qkv_projections()
    model.set_attn_processor(attention_processor.FusedJointAttnProcessor2_0())
    model.transformer_blocks[0].attn2.set_processor(attention_processor.FusedAttnProcessor2_0())
    expected = results(model, inputs)
    enable(model)
    model.enable_gradient_checkpointing()
    with our_kernels("cpu", 2 * calls, calls):
        assert_as_accurate(results(model, inputs), expected, expected)


def test_a_block_compiles_to_one_graph():
    model, inputs, calls = build(unet)
    expected = results(model, inputs)
    enable(model)
    model.mid_block.attentions[0].transformer_blocks[0].compile(fullgraph=True, backend="eager")
    with our_kernels("cpu", calls, calls):
        assert_as_accurate(results(model, inputs), expected, expected)


class OwnProcessor:
    def __call__(self, *tensors, **options):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "options"),
    [
        ((5, 4, 5, 8), (1, 2, 9, 8), {"attn_mask": torch.randn(5, 9), "enable_gqa": True}),
        ((3, 5, 8), (3, 9, 8), {"is_causal": True, "scale": 0.7}),
    ],
)
def test_any_processor_keeps_the_meaning_of_its_call(q_shape, k_shape, options):
    model, q, (k, v) = diffusers.ModelMixin(), torch.randn(q_shape), torch.randn(2, *k_shape)
    model.processor = OwnProcessor()
    expected = model.processor(q, k, v, **options)
    enable(model)
    with our_kernels("cpu", 1):
        torch.testing.assert_close(model.processor(q, k, v, **options), expected)


def test_what_cannot_be_served_is_named():
    model, _, _ = build(unet)
    with pytest.raises(ValueError, match=r"AttnProcessor2_0.* without context_parallel"):
        enable(model, diffusers.ContextParallelConfig(ring_degree=2))
    enable(model)
    model.set_default_attn_processor()  # which knows the processors by their classes
    with pytest.raises(ValueError, match=r"it has AttnProcessor\)"):
        enable(model)


@pytest.mark.parametrize("kind", [sd3, unet, flux])
@torch.no_grad()
def test_fp8_is_a_switch(kind):
    model, inputs, calls = build(kind)
    exact = model(**inputs).sample
    enable(model, fp8=True)
    with our_kernels("cpu", calls):
        error = (model(**inputs).sample - exact).norm() / exact.norm()
    assert 1e-4 < error < 0.05
    enable(model)
    torch.testing.assert_close(model(**inputs).sample, exact, atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match="fp8 cannot be combined"):
        enable(model, diffusers.ContextParallelConfig(ring_degree=2), fp8=True)
