"""FlashAttention-3's functions without a cache, called by position as its clients do."""

import importlib
from functools import partial
from math import inf

import pytest
import torch

from dropin.support import DEVICES, our_kernels, randn
from flash_attn._problem import FP8, Problem
from flash_attn._verify import oracle

on_each_device = pytest.mark.parametrize("device", DEVICES)
B, SQ, SK, H, HK, D = 3, 20, 35, 4, 2, 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def tensors(device="cpu", grad=False):
    """q, k, v and dout."""
    shapes = (SQ, H), (SK, HK), (SK, HK), (SQ, H)
    return [randn(B, *shape, D, device=device, grad=grad) for shape in shapes]


def with_gradients(out, lse, leaves, dout):
    return oracle.Results(out, lse, *torch.autograd.grad(out, leaves, dout))


def test_both_names_give_the_same_functions(fa3):
    inner = importlib.import_module("flash_attn_3.flash_attn_interface")
    assert "_flash_attn_backward" in inner.__all__
    assert all(getattr(fa3, name) is getattr(inner, name) for name in inner.__all__)


@on_each_device
def test_dense_with_every_option(fa3, device):
    q, k, v, dout = tensors(device, grad=True)
    unread = torch.full((B, HK), 7.0, device=device)
    out, lse = fa3.flash_attn_func(
        q, k, v, 0.3, False, None, unread, unread, unread, (9, 4), 16, 5.0, 3, True, True, 8, True
    )  # fmt: skip
    problem = Problem(0.3, -9, 4, attention_chunk=16, softcap=5.0)
    oracle.verify(with_gradients(out, lse, (q, k, v), dout), q, k, v, problem, dout)


@on_each_device
def test_the_default_num_splits_keeps_the_fastest_backend_and_autocast_is_ignored(fa3, device):
    q, k, v, _ = tensors(device)
    with our_kernels(device, 1), torch.autocast(device, torch.float16):
        out = fa3.flash_attn_func(q, k, v, causal=True)
    assert out.dtype is q.dtype
    oracle.verify(oracle.Results(out), q, k, v, Problem(D**-0.5, None, 0))


@on_each_device
@pytest.mark.parametrize("fp8", ["qkv", "kv"])
def test_fp8_reads_the_descales_of_its_own_tensors(fa3, fp8, device):
    q, k, v, _ = tensors(device)
    q, k, v = q.to(FP8) if "q" in fp8 else q, k.to(FP8), v.to(FP8)
    descales = torch.rand(3, B, HK, device=device) + 0.5
    given = {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}
    read = {name: x for name, x in given.items() if name[0] in fp8}
    out = fa3.flash_attn_func(q, k, v, **given)
    oracle.verify(oracle.Results(out), q, k, v, Problem(D**-0.5, **read))


@on_each_device
def test_qv_counts_in_the_public_scale_only(fa3, device):
    q, k, v, qv = tensors(device)
    out = fa3.flash_attn_func(q, k, v, qv=qv)
    oracle.verify(oracle.Results(out), q, k, v, Problem((2 * D) ** -0.5, qv=qv))
    out = fa3._flash_attn_forward(q, k, v, None, None, qv)[0]
    oracle.verify(oracle.Results(out), q, k, v, Problem(D**-0.5, qv=qv))


@on_each_device
@pytest.mark.parametrize("heads", [(3, H), (H + 2 * HK,)])
def test_qkvpacked(fa3, heads, device):
    qkv = randn(B, SQ, *heads, D, device=device, grad=True)
    dout = randn(B, SQ, H, D, device=device)
    out = fa3.flash_attn_qkvpacked_func(
        qkv, 0.3, True, None, None, None, (9, -1), 0, 5.0, False, H, 0, False
    )  # fmt: skip

    def parts(x):
        return x.unbind(2) if x.dim() == 5 else x.split([H, HK, HK], 2)

    results = oracle.Results(out, None, *parts(*torch.autograd.grad(out, qkv, dout)))
    oracle.verify(results, *parts(qkv), Problem(0.3, -9, 0, softcap=5.0), dout)


@on_each_device
@pytest.mark.parametrize("packed", ["qk", "q", "k", ""])
def test_varlen_with_used_lengths_packs_either_side(fa3, packed, device):
    q, k, v, dout = tensors(device, grad=True)
    used = ints(20, 0, 7, device=device), ints(30, 35, 3, device=device)
    q_starts, k_starts = (ints(0, n, 2 * n, 3 * n, device=device) for n in (SQ, SK))
    queries = q.flatten(0, 1) if "q" in packed else q
    keys = [x.flatten(0, 1) if "k" in packed else x for x in (k, v)]
    starts = q_starts if "q" in packed else None, k_starts if "k" in packed else None
    out, lse = fa3.flash_attn_varlen_func(
        queries, *keys, *starts, SQ, SK, *used, 0.3, True, None, None, None, None, (9, -1), 0, 5.0,
        1, None, False, 0, True,
    )  # fmt: skip
    assert out.shape == queries.shape and lse.is_contiguous()
    lse = lse.view(H, B, SQ).transpose(0, 1) if "q" in packed else lse
    problem = Problem(0.3, -9, 0, seqused_q=used[0], seqused_k=used[1], softcap=5.0)
    oracle.verify(with_gradients(out.view_as(q), lse, (q, k, v), dout), q, k, v, problem, dout)


@on_each_device
@pytest.mark.parametrize("route", ["functions", "operators"])
@pytest.mark.parametrize("packed", [False, True])
def test_private_passes(fa3, packed, route, device):
    q, k, v, dout = (x.flatten(0, 1) if packed else x for x in tensors(device))
    starts = [ints(0, n, 2 * n, 3 * n, device=device) if packed else None for n in (SQ, SK)]
    used = ints(20, 0, 7, device=device), ints(30, 35, 3, device=device)
    given, *gradients = (torch.full_like(x, torch.nan) for x in (q, q, k, v))
    operators = torch.ops.flash_attn_3
    forward = fa3._flash_attn_forward if route == "functions" else operators.fwd
    out, lse, *accumulators = forward(
        q, k, v, None, None, None, given, *starts, None, *used, SQ, SK, *[None] * 9,
        0.3, False, 9, 4, 0, 5.0,
    )  # fmt: skip
    assert out is given and [x.numel() for x in accumulators] == [0, 0]
    saved, lengths = (dout, q, k, v, out, lse), (*starts, *used, SQ, SK)
    options = 0.3, False, 9, 4, 5.0, True, 0
    if route == "functions":
        delta = fa3._flash_attn_backward(*saved, *lengths, *gradients, *options)
    else:
        delta, _, _, _, _ = operators.bwd(*saved, *gradients, *lengths, *options)
    problem = Problem(0.3, -9, 4, True, *starts, *used, softcap=5.0)
    oracle.verify(oracle.Results(out, lse, *gradients), q, k, v, problem, dout)
    expected = (dout.float() * out.float()).sum(-1).mT
    torch.testing.assert_close(delta, expected, atol=1e-3, rtol=1e-3)


@on_each_device
def test_private_forward_with_padded_packed_keys(fa3, device):
    q, k, v, _ = tensors(device)
    starts, padding = ints(0, SK, 2 * SK, 3 * SK, device=device), ints(0, 9, 35, device=device)
    keys = k.flatten(0, 1), v.flatten(0, 1)
    out, lse, _, _ = fa3._flash_attn_forward(q, *keys, cu_seqlens_k=starts, leftpad_k=padding)
    oracle.verify(oracle.Results(out, lse), q, k, v, Problem(D**-0.5, leftpad_k=padding))


@on_each_device
def test_combine(fa3, device):
    parts, lses = (
        torch.randn(3, B, SQ, H, D, device=device),
        torch.randn(3, B, SQ, H, device=device),
    )
    lses[1, 0] = -inf
    expected = (lses.softmax(0)[..., None] * parts).sum(0)
    torch.testing.assert_close(fa3.flash_attn_combine(parts, lses), (expected, lses.logsumexp(0)))
    given = torch.empty_like(expected, dtype=torch.bfloat16)
    assert fa3.flash_attn_combine(parts, lses, given, torch.bfloat16)[0] is given
    torch.testing.assert_close(given, expected.bfloat16())


@on_each_device
def test_training_compiles_to_one_graph(fa3, device):
    q, k, v, dout = tensors(device, grad=True)
    starts, used = ints(0, SK, 2 * SK, 3 * SK, device=device), ints(30, 35, 3, device=device)

    def layer(q, k, v):
        packed = k.flatten(0, 1), v.flatten(0, 1), None, starts, SQ, SK, None, used
        results = (
            fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True),
            fa3.flash_attn_varlen_func(q, *packed, return_attn_probs=True),
        )
        outs, lses = map(torch.stack, zip(*results, strict=True))
        merged = fa3.flash_attn_combine(outs, lses.mT)[0]
        stacked = torch.cat((q, k[:, :SQ], v[:, :SQ]), 2)
        twins = torch.stack((q, q, q), 2)
        merged = merged + fa3.flash_attn_qkvpacked_func(stacked, num_heads_q=H)
        return merged + fa3.flash_attn_qkvpacked_func(twins)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    found, expected = (with_gradients(f(q, k, v), None, (q, k, v), dout) for f in (compiled, layer))
    tolerance = 1e-4 if device == "cpu" else 0.1
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_bad_arguments_are_named(fa3):
    q, k, v, _ = tensors()
    starts, used, table = ints(0, SK, 2 * SK, 3 * SK), ints(1, 1, 1), ints([0], [1], [2])
    lse, forward, combine = torch.zeros(B, H, SQ), fa3._flash_attn_forward, fa3.flash_attn_combine
    stacked, paged = randn(B, SQ, 3, H, D), partial(forward, q, k, v, page_table=table)
    calls = {
        "causal must be": lambda: fa3.flash_attn_func(q, k, v, 0.0, 0.3),
        "num_heads_q = None": lambda: fa3.flash_attn_qkvpacked_func(q),
        "num_heads_q = 1": lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=1),
        "num_heads_q = 3": lambda: fa3.flash_attn_qkvpacked_func(stacked, num_heads_q=3),
        "without cu_seqlens_q": lambda: forward(q[0], k[0], v[0], cu_seqlens_k=starts),
        "cu_seqlens_k must have": lambda: forward(q, k[0], v[0], cu_seqlens_k=starts[:3]),
        "seqused_q is not available": lambda: paged(seqused_q=used),
        "cu_seqlens_k and page_table": lambda: paged(cu_seqlens_k=starts),
        "or neither": lambda: fa3._flash_attn_backward(q, q, k, v, q, lse, None, starts),
        "lse_partial must have": lambda: combine(q[None], lse[None]),
        "out_dtype must": lambda: combine(q[None], lse.mT[None], None, torch.int32),
        "out must be torch.float32": lambda: combine(q[None], lse.mT[None], q.half()),
    }  # fmt: skip
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
