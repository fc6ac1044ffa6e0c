"""`merge_attention`, in plain PyTorch, through its operator, and on a GPU in its kernel."""

from math import inf, log, nan

import pytest
import torch
from torch import float16, float32, float64

from flash_attn import flash_attn_func, merge_attention
from flash_attn._problem import Problem
from flash_attn._torch import merge
from flash_attn._verify import oracle

pytestmark = pytest.mark.sampled(4)

# The dtypes of the parts' `out`, that of their LSEs, and a part's shape.
PARTS = {
    "dense": ([float16] * 2, float32, (2, 19, 3, 64)),
    "packed": ([torch.bfloat16] * 3, float32, (37, 2, 72)),
    "one": ([float32], float16, (5, 2, 8)),
    "mixed and wide": ([float32, float16], float32, (1, 5, 2, 300)),
    "double": ([float64] * 2, float64, (5, 2, 3)),
    "no rows": ([float16] * 2, float32, (2, 0, 3, 64)),
}


@pytest.fixture(params=["plain", "operator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "operator":
        monkeypatch.setattr(merge, "_is_on_gpu", lambda tensor: True)
    return "cuda" if request.param == "gpu" else "cpu"


def draw(dtypes, lse_dtype, shape, device):
    """Row 0 is empty in all parts and row 1 in the first, and `out` holds garbage there."""
    torch.manual_seed(0)
    outs = [torch.randn(shape).to(device, dtype) for dtype in dtypes]
    lses = [(3 * torch.randn(shape[:-1])).to(device, lse_dtype).mT.contiguous() for _ in dtypes]
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        rows = slice(1 if index else 2)
        out[..., rows, :, :], lse[..., rows] = (inf, -inf) if index % 2 else (nan, inf)
    return outs, lses


def check(outs, lses, function=merge_attention):
    out, lse = function(outs, lses)
    sums = torch.stack([x.double().exp().nan_to_num(posinf=0.0) for x in lses])
    values = torch.stack([x.double().nan_to_num(posinf=0.0) for x in outs])
    expected = ((sums / sums.sum(0)).nan_to_num().mT[..., None] * values).sum(0)
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(out, expected.to(torch.stack(list(outs)).dtype))
    wide = float64 if out.dtype is float64 else float32
    torch.testing.assert_close(lse, sums.sum(0).log().to(wide))


@pytest.mark.parametrize("name", PARTS)
def test_lists(device, name):
    check(*draw(*PARTS[name], device))


def test_stacks_and_strides(device):
    outs, lses = draw([float16] * 5, float32, (2, 7, 3, 16), device)
    check(torch.stack(outs), torch.stack(lses))
    check(torch.stack(outs, -1).movedim(-1, 0), torch.stack(lses, -1).movedim(-1, 0))
    check((outs[0].mT.contiguous().mT, outs[1][:1].expand(2, -1, -1, -1)), torch.stack(lses[:2]))


def test_more_parts_than_one_launch_takes(device, monkeypatch):
    monkeypatch.setattr("flash_attn.backends.triton._merge._MOST_STACKS", 2)
    check(*draw([float16] * 6, float32, (2, 7, 3, 64), device))


def test_large_lses_and_nan(device):
    outs, lses = draw(*PARTS["dense"], device)
    lses[0][..., 2:5] = lses[1][..., 2:5] = torch.tensor([1e9, -1e30, 100.0])
    lses[0][..., 5] = nan
    out, lse = merge_attention(outs, lses)
    torch.testing.assert_close(out[:, 2:5], ((outs[0].float() + outs[1]) / 2).half()[:, 2:5])
    assert lse[0, 0, 2:5].tolist() == pytest.approx([1e9, -1e30, 100 + log(2)])
    assert out[:, 5].isnan().all() and lse[..., 5].isnan().all() and out[:, 6:].isfinite().all()


def test_parts_of_attention_give_the_whole_with_its_gradients(device):
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 2, 19, 3, 64).to(device, float16)
    dlse = torch.randn(2, 3, 19).to(device)
    leaves = [x.requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
    prefix = flash_attn_func(leaves[0], leaves[1][:, :7], leaves[2][:, :7], return_lse=True)
    rest = leaves[0], leaves[1][:, 7:], leaves[2][:, 7:]
    suffix = flash_attn_func(*rest, causal=True, return_lse=True)  # 7 rows see none of it
    results = merge_attention(*zip(prefix, suffix, strict=True))
    gradients = torch.autograd.grad(results, leaves, (dout, dlse))
    keeps = torch.ones(1, 1, 19, 19, dtype=torch.bool, device=device).tril()
    keeps[..., :7] = True
    whole = Problem(0.125, bias=keeps)
    oracle.verify(oracle.Results(*results, *gradients), q, k, v, whole, dout, dlse)


@pytest.mark.parametrize("stacked", [False, True])
def test_derivatives_beside_empty_rows(device, stacked):
    outs, lses = draw([float64] * 2, float64, (3, 1, 2), device)

    def merged(*parts):
        group = torch.stack if stacked else list
        out, lse = merge_attention(group(parts[:2]), group(parts[2:]))
        return out, lse[:, 1:]

    leaves = [x.requires_grad_() for x in outs + lses]
    assert torch.autograd.gradcheck(merged, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(merged, leaves, fast_mode=True)


def test_one_graph_with_gradients(device):
    torch.compiler.reset()
    compiled = torch.compile(merge_attention, backend="aot_eager", fullgraph=True)
    outs, lses = draw(*PARTS["dense"], device)
    leaves = [x.requires_grad_() for x in outs + lses]
    results = [function(outs, lses) for function in (compiled, merge_attention)]
    seeds = [torch.randn_like(x) for x in results[0]]
    torch.testing.assert_close(*((x, torch.autograd.grad(x, leaves, seeds)) for x in results))


def test_one_graph_for_any_length(device):
    torch.compiler.reset()
    compiled = torch.compile(merge_attention, backend="eager", fullgraph=True, dynamic=True)
    for length, stance in ((19, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(*draw([float16] * 2, float32, (length, 3, 64), device), compiled)


def test_vmap(device):
    torch.compiler.reset()
    parts, mapped = draw(*PARTS["dense"], device), torch.vmap(merge_attention)
    check(*parts, mapped)
    check(*parts, torch.compile(mapped, backend="eager", fullgraph=True))


@pytest.mark.gpu
def test_a_captured_graph_is_one_kernel_that_reads_the_parts_in_place():
    outs, lses = draw(*PARTS["dense"], "cuda")
    merge_attention(outs, lses)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        merge_attention(outs, lses)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert names.count("merge_kernel") == 1 and "at::native" not in names and "Memcpy" not in names
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = merge_attention(outs, lses)
    outs[1].mul_(2)
    lses[0].add_(1)
    graph.replay()
    check(outs, lses, lambda *_: results)


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (None, [LSE], TypeError, "outs must be a list, a tuple or a stacked tensor, not NoneType"),
        ([], [], ValueError, "outs must hold at least one part"),
        ([OUT], torch.zeros(()), ValueError, "lses must hold at least one part"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts, but lses has 1"),
        ([OUT, OUT], [LSE, None], TypeError, r"lses\[1\] must be a"),
        ([OUT.int()], [LSE], TypeError, r"outs\[0\] must be float16.*not torch.int32"),
        ([OUT[0, 0]], [LSE], ValueError, r"each of outs must have shape .* not \(3, 8\)"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] must have shape of outs\[0\]"),
        ([OUT], [LSE.mT], ValueError, r"\(batch, heads, length\) = \(2, 3, 5\), not \(2, 5, 3\)"),
        (OUT, LSE.mT, ValueError, r"lses\[0\] must have shape \(heads, tokens\) = \(3, 5\)"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] is on meta, but outs\[0\] on cpu"),
    ],
)
def test_wrong_arguments(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outs, lses)
