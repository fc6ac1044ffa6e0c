"""Inputs that have broken other attention libraries, each from a public bug report."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._functorch import config as partitioner_config
from torch.utils.checkpoint import checkpoint

from conformance.checks import check_case, poison_free_memory
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn._problem import Problem
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(4)


@pytest.fixture(autouse=True)
def only_this_backend(backend, device, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", backend)
    torch.manual_seed(0)
    poison_free_memory(device)
    with selection.record() as runs:
        yield
    assert {run.backend for run in runs} == {backend}


def normals(count, shape, device, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]


def offsets(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def train(attend, q, k, v, dout):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return Results(out.detach(), None, *torch.autograd.grad(out, leaves, dout))


def packed(starts, hint=0, **options):
    return lambda q, k, v: flash_attn_varlen_func(q, k, v, starts, starts, hint, hint, **options)


def packed_problem(starts, head_dim, **fields):
    return Problem(head_dim**-0.5, cu_seqlens_q=starts, cu_seqlens_k=starts, **fields)


@pytest.mark.gpu
@pytest.mark.large
def test_row_stride_beyond_32_bits(backend, device):
    q, k, v, dout = normals(4, (2176, 2, 64), device)
    starts = offsets([0, 2048, 2176], device)
    storage = q.new_empty(2176, 2**14, 64)
    views = [storage[:, 2 * i : 2 * i + 2].copy_(x) for i, x in enumerate((q, k, v, dout))]
    oracle.verify(train(packed(starts), *views), q, k, v, packed_problem(starts, 64), dout)


@pytest.mark.parametrize(
    ("shape", "as_packed"),
    [
        pytest.param((12288, 4, 16, 128), True, id="workspace", marks=pytest.mark.fused),
        pytest.param((80000, 16, 1, 32), True, id="packed-grid", marks=pytest.mark.fused),
        pytest.param((65536, 2, 1, 32), False, id="dense-grid"),
    ],
)
def test_very_many_sequences(backend, device, shape, as_packed):
    batch, length, _, head_dim = shape
    q, k, v, dout = normals(4, shape, device)
    starts = torch.arange(batch + 1, device=device) * length

    def attend(*qkv):
        return packed(starts)(*(x.flatten(0, 1) for x in qkv)).view(shape)

    results = train(attend if as_packed else flash_attn_func, q, k, v, dout)
    for part in torch.arange(batch, device=device).chunk(8):
        some = Results(*(None if x is None else x[part] for x in results))
        oracle.verify(some, q[part], k[part], v[part], Problem(head_dim**-0.5), dout[part])


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.fused
def test_a_million_tokens(backend, device):
    length = 1 << 20
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q, k, v = normals(3, (1, length, 2, 128), device)
    edges = torch.tensor([0, 127, 128, length // 2, length - 129, length - 1])
    rows = torch.cat([edges, torch.randint(length, (26,))]).unique().to(device)
    # With `dout` zero in the other rows, the oracle gives all of dk and dv from the sampled ones.
    dout = torch.zeros_like(q)
    dout[:, rows] = normals(1, (1, len(rows), 2, 128), device)[0]
    results = train(lambda *qkv: flash_attn_func(*qkv, causal=True), q, k, v, dout)
    assert torch.cuda.max_memory_allocated() - before < 2 * 8 * q.nbytes
    assert results.out.isfinite().all() and results.dq.isfinite().all()
    # Late rows are a thousand times smaller than early ones, and must be judged on their own.
    problem = Problem(128**-0.5, upper=0)
    late = Results(results.out, dq=results.dq)
    oracle.verify(late, q, k, v, problem, dout, rows=rows[rows >= length // 2])
    oracle.verify(results, q, k, v, problem, dout, rows=rows)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("keys", "keyless"), [(2, 3), (0, 5)])
def test_rows_without_keys(backend, device, keys, keyless):
    results = check_case(Case("keyless", 5, keys, causal=True), backend, device)
    assert (results.lse[..., :keyless] == -torch.inf).all()
    assert not results.out[:, :keyless].any() and not results.dq[:, :keyless].any()


def test_tokens_past_the_last_offset(backend, device):
    results = check_case(Case("spare", (144, 288, 512), heads=16, spare_tokens=2), backend, device)
    assert not any(x[944:].any() for x in (results.out, results.dq, results.dk, results.dv))


def test_tokens_before_the_first_offset(backend, device):
    q, k, v, dout = normals(4, (200, 2, 64), device)
    starts = offsets([7, 150, 200], device)
    for x in (q, k, v, dout):
        x[:7] = torch.nan
    oracle.verify(train(packed(starts), q, k, v, dout), q, k, v, packed_problem(starts, 64), dout)


@pytest.mark.parametrize("hint", [128, 4096, 0, None])
def test_wrong_max_seqlen(backend, device, hint):
    q, k, v, dout = normals(4, (310, 2, 64), device)
    starts = offsets([0, 300, 310], device)
    results = train(packed(starts, hint), q, k, v, dout)
    oracle.verify(results, q, k, v, packed_problem(starts, 64), dout)


@pytest.mark.parametrize("length", [1, 256])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_huge_inputs(backend, device, length, sign, head_dim):
    x = torch.full((1, length, 1, head_dim), 133120.0, dtype=torch.bfloat16, device=device)
    assert torch.equal(flash_attn_func(x * sign, x, x), x)


def test_huge_inputs_have_finite_gradients(backend, device):
    x = torch.full((1, 1, 1, 64), 133120.0, dtype=torch.bfloat16, device=device)
    results = train(flash_attn_func, x, x, x, torch.ones_like(x))
    assert all(g.isfinite().all() for g in (results.dq, results.dk, results.dv))


@pytest.mark.needs("nonpositive_scale")
def test_scale_of_zero_or_below(backend, device):
    q, k, v = normals(3, (1, 70, 2, 64), device)
    running_mean = v.double().cumsum(1) / torch.arange(1, 71, device=device)[:, None, None]
    out = flash_attn_func(q, k, v, softmax_scale=0.0, causal=True)
    torch.testing.assert_close(out, running_mean.to(out.dtype))
    out = flash_attn_func(q, k, v, softmax_scale=-0.125, causal=True)
    oracle.verify(Results(out), -q, k, v, Problem(0.125, upper=0))


@pytest.mark.parametrize("kind", ["transposed", "sliced", "expanded"])
def test_strided_output_gradient(backend, device, kind):
    case = Case("dout", 32, heads=4, kv_heads=1, head_dim=128, dtype=torch.float16)
    q, k, v, problem, dout, _ = cases.build(case, device)
    dout = {
        "transposed": dout.transpose(1, 3).contiguous().transpose(1, 3),
        "sliced": torch.cat([dout, dout[..., :5]], dim=-1)[..., :128],
        "expanded": dout.new_ones(()).expand_as(dout),
    }[kind]
    oracle.verify(train(flash_attn_func, q, k, v, dout), q, k, v, problem, dout)


@pytest.mark.parametrize("kind", ["offset", "narrowed"])
def test_misaligned_views(backend, device, kind):
    shape = torch.Size((6, 64, 4, 64))
    if kind == "offset":
        flat = normals(4, (shape.numel() + 4,), device)
        views = [x[i : i + shape.numel()].view(shape) for i, x in enumerate(flat, 1)]
    else:
        views = [x[..., :64] for x in normals(4, (6, 64, 4, 65), device)]
    results = train(flash_attn_func, *views)
    assert torch.equal(results.out, flash_attn_func(*(x.clone() for x in views[:3])))
    oracle.verify(results, *views[:3], Problem(0.125), views[3])


@pytest.mark.gpu
@pytest.mark.multi_gpu
def test_tensors_on_another_device(backend, device):
    case = Case("elsewhere", 1, 2048, heads=32, head_dim=128, dtype=torch.float16)
    with torch.cuda.device(0):
        results = check_case(case, backend, "cuda:1")
        assert results.out.device.index == 1 and torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_threads_first_call_leaves_it_in_its_green_context(backend, device):
    q, k, v = normals(3, (1, 300, 2, 64), device)
    expected, driver = flash_attn_func(q, k, v), ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()

    def current_context():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def call():
        torch.cuda.synchronize()  # which gives the thread a context to come back to
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)
        green.set_context()
        before = current_context()
        out = flash_attn_func(q, k, v)
        assert current_context() == before
        green.pop_context()
        torch.cuda.synchronize()
        return out

    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(call).result(), expected)


@pytest.mark.gpu
def test_side_stream(backend, device):
    new_q, k, v, dout = normals(4, (2, 256, 4, 64), device)
    q = torch.zeros_like(new_q)
    train(flash_attn_func, q, k, v, dout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        results = train(flash_attn_func, q.copy_(new_q), k, v, dout)
    torch.cuda.synchronize()
    oracle.verify(results, new_q, k, v, Problem(0.125), dout)


@pytest.mark.gpu
def test_graph_replays_draw_fresh_masks(backend, device):
    q, k, v = (x.requires_grad_() for x in normals(3, (4096, 12, 64), device, torch.float16))
    attend = packed(offsets([0, 2048, 4096], device), dropout_p=0.1)

    def step():
        out = attend(q, k, v)
        return out.detach(), torch.autograd.grad(out, (q, k, v), out.detach())[2]

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dv = step()
    outs = []
    for _ in range(3):
        graph.replay()
        outs.append(out.clone())
        # `out` is linear in v, so these agree under one mask. Under two they differ by 7%.
        ratio = (v.detach().double() * dv).sum() / out.double().square().sum()
        assert ratio.item() == pytest.approx(1, abs=2e-3)
    assert not torch.equal(outs[0], outs[1]) and not torch.equal(outs[1], outs[2])


def test_tensor_max_seqlen_does_not_recompile(backend, device):
    torch.compiler.reset()
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(flash_attn_varlen_func, backend=count, fullgraph=True)
    q, k, v = normals(3, (64, 2, 64), device)
    for step in range(20):
        starts = offsets([0, 1 + step, 64], device)
        longest = starts.diff().max()
        out = compiled(q, k, v, starts, starts, longest, longest)
        assert torch.equal(out, packed(starts)(q, k, v))
    assert len(graphs) == 1


@pytest.mark.needs("dropout")
@pytest.mark.parametrize(
    ("mode", "budget"),  # with a budget, the call is compiled
    [
        ("reentrant", None),
        ("non-reentrant", None),
        ("non-reentrant", 1.0),
        ("non-reentrant", 0.0),
        ("plain", 0.0),
        ("plain", 0.3),
    ],
)
def test_recomputation_keeps_the_mask(backend, device, mode, budget):
    q, dout = normals(2, (2, 128, 4, 64), device)
    k = normals(1, (2, 64, 4, 64), device)[0]
    v = torch.eye(64, dtype=q.dtype, device=device)[:, None].repeat(2, 1, 4, 1)

    def attend(*qkv):
        return flash_attn_func(*qkv, dropout_p=0.3)

    def checkpointed(*qkv):
        return checkpoint(attend, *qkv, use_reentrant=mode == "reentrant")

    run = attend if mode == "plain" else checkpointed
    if budget is not None:
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    with partitioner_config.patch(activation_memory_budget=budget or 0.0):
        out = run(*leaves)
        torch.rand(5, device=device)
        out.backward(dout)

    # With the identity for v, `out` holds the weights, and its zeros are the mask.
    exact = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    weights = (exact[0] @ exact[1].mT / 8).softmax(-1) * (out != 0).transpose(1, 2) / 0.7
    (weights @ exact[2]).backward(dout.double().transpose(1, 2))
    assert (out == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    for found, expected in zip(leaves, exact, strict=True):
        assert (found.grad.transpose(1, 2) - expected.grad).norm() < 0.01 * expected.grad.norm()


@pytest.mark.parametrize("causal", [False, True])
def test_deterministic_is_bitwise_repeatable(backend, device, causal):
    length, repeats = (200, 3) if device == "cpu" else (2048, 50)
    q, dout = normals(2, (2, length, 16, 128), device)
    k, v = normals(2, (2, length, 2, 128), device)

    def attend(*qkv):
        return flash_attn_func(*qkv, causal=causal, deterministic=True)

    first = train(attend, q, k, v, dout)[2:5]
    for _ in range(repeats):
        assert all(map(torch.equal, first, train(attend, q, k, v, dout)[2:5]))
