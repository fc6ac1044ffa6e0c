"""`flash_attn.fp8.attention`, whose error counts against the inputs that it was given."""

import pytest
import torch

from flash_attn import flash_attn_func, fp8
from flash_attn._problem import FP8, Problem
from flash_attn._torch import quantise
from flash_attn._verify import oracle


def inputs(device="cpu", dtype=torch.bfloat16, head_dim=128):
    torch.manual_seed(0)
    shapes = (2, 40, 4, head_dim), (2, 530, 2, head_dim), (2, 530, 2, head_dim)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("hazard", ["none", "mean", "sizes", "sink"])
def test_it_stays_at_the_error_of_the_format(target, hazard):
    """Which is 5.4% on normal inputs."""
    q, k, v = inputs(target.device, target.dtype)
    sink = torch.full((4,), 6.0, device=q.device) if hazard == "sink" else None
    if hazard == "mean":
        k += 30 * torch.randn(2, 128, device=q.device).to(k.dtype)
    if hazard == "sizes":
        q[0], k[0], v[1, :, 1] = q[0] * 900, k[0] / 900, v[1, :, 1] / 900
    out, lse = fp8.attention(q, k, v, causal=True, learnable_sink=sink, return_lse=True)
    exact = oracle.reference(q, k, v, Problem(128**-0.5, upper=0, sink=sink))
    assert out.dtype is q.dtype
    assert max(error(out[b, :, h], exact.out[b, :, h]) for b in (0, 1) for h in (0, 3)) < 0.065
    assert (lse - exact.lse).abs().max() < 0.05


def test_the_rotation_helps_with_outlying_channels():
    q, k, v = inputs()
    q[..., 5] *= 6
    k[..., 5] *= 6
    exact = oracle.reference(q, k, v, Problem(128**-0.5)).out
    plain = flash_attn_func(*(x.to(FP8) for x in (q, k, v)))
    assert error(fp8.attention(q, k, v), exact) < 0.8 * error(plain, exact)


@pytest.mark.parametrize("head_dim", [128, 72, 19])
def test_rotating_both_sides_keeps_the_scores(head_dim):
    q, k, v = inputs(dtype=torch.float32, head_dim=head_dim)
    with torch.autocast("cpu"):
        turned = fp8.rotate(q), fp8.rotate(k)
    torch.testing.assert_close(flash_attn_func(*turned, v), flash_attn_func(q, k, v))


def test_rotated_keys_lose_less_in_a_cache():
    q, k, v = inputs()
    q[..., 5] *= 6
    k[..., 5] *= 6
    v = v.to(FP8)
    exact = oracle.reference(q, k, v.to(q.dtype), Problem(128**-0.5)).out
    plain, turned = (flash_attn_func(f(q), f(k).to(FP8), v) for f in (torch.clone, fp8.rotate))
    assert error(turned, exact) < 0.8 * error(plain, exact)


def test_rotate_names_what_it_cannot_take():
    with pytest.raises(TypeError, match=r"not torch\.float8_e4m3fn"):
        fp8.rotate(torch.zeros(8).to(FP8))
    with pytest.raises(ValueError, match="must have channels"):
        fp8.rotate(torch.zeros(3, 0))


@pytest.mark.parametrize("head_dim", [128, 72, 19])
def test_the_kernels_round_as_pytorch_does(triton_target, head_dim):
    from flash_attn.backends.triton import _quantise

    _, k, _ = inputs(triton_target.device, triton_target.dtype, head_dim)
    sums, bounds = quantise.survey(k + 1)
    torch.testing.assert_close(_quantise.survey(k + 1), (sums, bounds), rtol=1e-4, atol=1e-3)
    for means, rotates in ((sums / 530, True), (None, False)):
        arguments = k + 1, means, bounds / 224, rotates
        found, expected = (x.rounded(*arguments).float() for x in (_quantise, quantise))
        # Sums in another order may land on the other side of a tie.
        torch.testing.assert_close(found, expected, rtol=0.125, atol=2**-9)
        assert (found != expected).float().mean() < 1e-3


def test_it_compiles_takes_empty_inputs_and_refuses_a_gradient():
    q, k, v = inputs()
    compiled = torch.compile(fp8.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v), fp8.attention(q, k, v))
    assert not fp8.attention(q, k[:, :0], v[:, :0]).any()
    assert not fp8.attention(q, k, v * 0).any()
    with pytest.raises(NotImplementedError, match=r"FP8.*has no backward"):
        fp8.attention(q, k, v.requires_grad_()).sum().backward()
