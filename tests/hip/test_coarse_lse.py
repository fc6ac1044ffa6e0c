"""Rows whose LSE cannot hold the logarithm of their number of keys, on each GPU's kernels."""

import pytest
import torch
from conformance import test_large_scores as large_scores

from flash_attn import flash_attn_func, flash_attn_varlen_func

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_near(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        assert (ours - wanted).abs().max() <= 0.02 * wanted.abs().max()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("architecture", "dtype", "dim", "factor"),
    [
        ("gfx942", BF16, 64, 3000),
        ("gfx942", BF16, 256, -3000),
        ("gfx90a", FP16, 192, 3000),
        ("gfx950", BF16, 128, 30),
        ("gfx1100", BF16, 128, 3000),
        ("gfx1201", FP16, 64, -3000),
    ],
    ids=str,
)
def test_large_equal_scores_share_the_gradient(
    emulate, architecture, dtype, dim, factor, deterministic
):
    """The products are inexact, so a score must be summed in one order by every kernel."""
    emulate(architecture)
    x = torch.randn(dim).expand(1, 50, 1, dim)
    q, k = (x * factor).to(dtype), (x * abs(factor)).to(dtype)
    v, dout = torch.randn(2, *x.shape).to(dtype)
    out = flash_attn_func(q, k, v.requires_grad_(), deterministic=deterministic, backend="hip")
    assert_near(torch.autograd.grad(out, v, dout), [dout.float().mean(1, keepdim=True)])


def test_each_packed_sequence_counts_its_own_keys(emulated):
    x = (torch.randn(64) * 3000).to(BF16).expand(170, 2, 64)
    v, dout = torch.randn(2, *x.shape).to(BF16)
    starts = torch.tensor([0, 140, 140, 170])
    out = flash_attn_varlen_func(x, x, v.requires_grad_(), starts, starts, 0, 0, backend="hip")
    (dv,) = torch.autograd.grad(out, v, dout)
    assert_near(dv.split([140, 30]), [part.float().mean(0) for part in dout.split([140, 30])])


@pytest.mark.parametrize(
    ("lowest", "sink"), [(-1e9, None), (-1e9, -1e9), (-1e30, None), (torch.finfo().min, None)]
)
def test_rows_hidden_by_a_finite_bias_have_eager_gradients(emulated, lowest, sink):
    # Only the last wave of the first tile has such rows.
    q, k, v, dout = torch.randn(4, 1, 140, 1, 16).to(BF16)
    keeps = torch.ones(140, 140, dtype=torch.bool).tril()
    keeps[120:125] = False
    bias = torch.where(keeps, 0.0, lowest)
    bias[120:125, 9:] = -torch.inf
    sinks = None if sink is None else torch.tensor([sink])

    def eager(q, k, v, bias):
        scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) / 4 + bias
        weights = torch.nn.functional.pad(scores, (0, 1), value=sink or -torch.inf).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights[..., :-1], v.float()).to(BF16)

    def ours(q, k, v, bias):
        return flash_attn_func(q, k, v, bias=bias, learnable_sink=sinks, backend="hip")

    leaves = [x.requires_grad_() for x in (q, k, v, bias)]
    assert_near(*(torch.autograd.grad(attend(*leaves), leaves, dout) for attend in (ours, eager)))


def test_a_coarse_lse_of_more_keys_is_still_trusted(emulated):
    large_scores.test_a_large_lse_of_more_keys_is_trusted("hip", "cpu")
