"""The rotary kernel against the PyTorch operations that other devices run."""

import pytest
import torch

from flash_attn._problem import indices
from flash_attn.backends import triton
from flash_attn.layers import rotary
from flash_attn.ops.triton import _fused_rotary
from flash_attn.ops.triton.rotary import apply_rotary


@pytest.fixture
def compare(monkeypatch):
    """Runs a function of x and tables with the kernel and without. The bits must be equal."""
    launches, run = [], _fused_rotary._run
    monkeypatch.setattr(_fused_rotary, "_run", lambda *given: launches.append(1) or run(*given))
    monkeypatch.setattr(indices, "checks_enabled", lambda x: False)

    def check(function, x, pairs, table_dtype=None, passes=2):
        angles = torch.randn(50, pairs, device=x.device)
        tables = [table.to(table_dtype or x.dtype) for table in (angles.cos(), angles.sin())]
        results = []
        for fused in (False, True):
            monkeypatch.setattr(triton, "is_at_hand", lambda device, fused=fused: fused)
            leaf = x.clone().requires_grad_()
            out = function(leaf, *tables)
            seed = torch.arange(out.numel(), device=x.device).sin().view(out.shape).to(out.dtype)
            results.append((out, leaf, *torch.autograd.grad(out, leaf, seed)))
        assert len(launches) == passes
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)

    return check


def integers(values, device):
    return torch.tensor(values, device=device) if type(values) is list else values


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "pairs", "dtype", "table_dtype", "offsets"),
    [
        ((2, 13, 3, 128), 64, torch.float16, None, 7),
        ((2, 9, 2, 80), 16, torch.float16, torch.float32, [3, 41]),
        ((3, 5, 1, 11), 3, torch.float32, None, [-2, 47, 2**40]),
    ],
)
def test_dense(compare, device, shape, pairs, dtype, table_dtype, offsets, interleaved):
    options = {"seqlen_offsets": integers(offsets, device), "interleaved": interleaved}
    x = torch.randn(shape, dtype=dtype, device=device)
    compare(lambda *given: apply_rotary(*given, **options), x, pairs, table_dtype)


@pytest.mark.parametrize(
    ("starts", "offsets"),
    [
        ([0, 40, 40, 300], 2),
        ([3, 20, 21, 21, 70], [9, 0, 5, -1]),
        (list(range(300)), 1),
        ([5], 0),
        ([0, 30, 20, 300], 0),
        ([0, 301], 0),
        ([-1, 20], 0),
    ],
)
def test_packed(compare, device, starts, offsets):
    place = integers(offsets, device), integers(starts, device)
    x = torch.randn(300, 2, 16, dtype=torch.float16, device=device)
    compare(lambda *given: apply_rotary(*given, *place, conjugate=True), x, 8)


def beside_its_siblings(x, cos, sin):
    first, second = (x * 1).unbind(2)
    return apply_rotary(first, cos, sin, inplace=True) + second


def result_ignored(x, cos, sin):
    whole = x * 1
    apply_rotary(whole[:, :, 1], cos, sin, inplace=True)
    return whole


def offsets_advanced(x, cos, sin):
    offsets = torch.tensor([1, 5], dtype=torch.int32, device=x.device)
    out = apply_rotary(x[:, :, 0], cos, sin, offsets)
    offsets += 1
    return out


USES = {
    "leaf": lambda x, *tables: rotary.apply_rotary_emb_kv_(x, *tables),
    "view-of-leaf": lambda x, *tables: apply_rotary(x[:, :, 0], *tables, inplace=True),
    "unbound": beside_its_siblings,
    "result-ignored": result_ignored,
    "offsets-advanced": offsets_advanced,
    "heads-first": lambda x, *tables: apply_rotary(x[:, :, 0].transpose(1, 2), *tables),
    "strided-channels": lambda x, *tables: apply_rotary(x[0].mT.contiguous().mT, *tables),
    "grouped": lambda x, *t: rotary.apply_rotary_emb_qkv_(x.flatten(2, 3) * 1, *t, num_heads_q=4),
    "own-key-tables": lambda x, cos, sin: rotary.apply_rotary_emb_qkv_(
        x.transpose(2, 3).contiguous(), cos, sin, sin, cos, seqlen_offsets=3
    ),
}


@pytest.mark.parametrize("use", USES)
def test_layouts_and_writes_in_place(compare, device, use):
    compare(USES[use], torch.randn(2, 5, 2, 3, 24, dtype=torch.float16, device=device), 8)


def test_second_derivatives(compare, device):
    def gradient(x, cos, sin):
        out = apply_rotary(x, cos, sin)
        return torch.autograd.grad(out, x, x, create_graph=True)[0]

    compare(gradient, torch.randn(1, 5, 2, 16, device=device), 8, passes=3)


@pytest.mark.parametrize("way", ["compiled", "mapped", "trained-tables", "fp64"])
def test_what_the_kernel_leaves_to_pytorch(compare, device, way):
    torch.compiler.reset()
    function = {
        "compiled": torch.compile(apply_rotary, backend="aot_eager", fullgraph=True),
        "mapped": lambda x, *tables: torch.vmap(lambda y: apply_rotary(y, *tables))(x[None]),
        "trained-tables": lambda x, cos, sin: apply_rotary(x, cos.requires_grad_(), sin),
        "fp64": lambda x, *tables: apply_rotary(x.double(), *tables),
    }[way]
    compare(function, torch.randn(1, 5, 2, 16, device=device), 8, passes=0)


def test_autograd_notices_a_write_in_place(device, monkeypatch):
    monkeypatch.setattr(triton, "is_at_hand", lambda device: True)
    x, table = torch.randn(1, 5, 2, 16, device=device), torch.randn(5, 8, device=device)
    product = x * torch.ones_like(x, requires_grad=True)
    apply_rotary(x, table, table, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
