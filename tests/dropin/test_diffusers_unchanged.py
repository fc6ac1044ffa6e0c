"""diffusers' own `flash` and `flash_varlen` backends, which look for this package's metadata."""

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch

from dropin.support import DEVICES, assert_as_accurate, our_kernels, randn, working_dtype

pytestmark = pytest.mark.parametrize("device", DEVICES)


def flux_results(name, device, dtype):
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=4,
        axes_dims_rope=(8, 8, 16),
    )
    model = model.bfloat16().to(device).to(dtype)
    inputs = {
        "hidden_states": torch.randn(2, 144, 8),
        "encoder_hidden_states": torch.randn(2, 11, 12),
        "pooled_projections": torch.randn(2, 4),
        "timestep": torch.tensor([0.125, 0.25]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, 12, 12))),
        "txt_ids": torch.zeros(11, 3),
    }
    with diffusers.attention_backend(name):
        out = model(**{key: x.bfloat16().to(device, dtype) for key, x in inputs.items()}).sample
    names, parameters = zip(*model.named_parameters(), strict=True)
    weights = torch.randn(out.shape).bfloat16().to(out)
    gradients = torch.autograd.grad(out, parameters, weights, materialize_grads=True)
    return {"out": out.detach(), **dict(zip(names, gradients, strict=True))}


@pytest.mark.parametrize("name", ["flash", "flash_varlen"])
def test_flux_matches_native(name, device):
    dtype = working_dtype(device)
    with our_kernels(device, 2, 2):
        found = flux_results(name, device, dtype)
    peer, exact = (flux_results("_native_math", device, x) for x in (dtype, torch.float32))
    assert_as_accurate(found, peer, exact)


def test_varlen_obeys_a_padding_mask(device):
    q, k, v = randn(3, 2, 50, 2, 32, device=device)
    mask = torch.arange(50, device=device) < torch.tensor([[20], [50]], device=device)

    def run(name, dtype):
        tensors = (x.to(dtype) for x in (q, k, v))
        with diffusers.attention_backend(name):
            return {"out": attention_dispatch.dispatch_attention_fn(*tensors, mask[:, None, None])}

    with our_kernels(device, 1):
        found = run("flash_varlen", q.dtype)
    assert_as_accurate(found, run("_native_math", q.dtype), run("_native_math", torch.float32))


def test_context_parallel_operators_match_autograd(device):
    """These are diffusers' callers of the `_wrapped` functions."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            return attention_dispatch._flash_attention_forward_op(ctx, q, k, v, is_causal=True)

        backward = staticmethod(attention_dispatch._flash_attention_backward_op)

    def native(*tensors):
        with diffusers.attention_backend("_native_math"):
            return attention_dispatch.dispatch_attention_fn(*tensors, is_causal=True)

    *tensors, dout = randn(4, 2, 50, 2, 32, device=device)

    def run(function, dtype):
        leaves = [x.to(dtype).clone().requires_grad_() for x in tensors]
        out = function(*leaves)
        gradients = torch.autograd.grad(out, leaves, dout.to(dtype))
        return {"out": out.detach(), **dict(zip("qkv", gradients, strict=True))}

    with our_kernels(device, 1, 1):
        found = run(Attention.apply, dout.dtype)
    assert_as_accurate(found, run(native, dout.dtype), run(native, torch.float32))
