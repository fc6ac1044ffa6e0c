"""A bias's gradient on wgmma, and in the bias's own dtype: emulated, and on a GPU."""

from unittest import mock

import pytest
import torch
from conformance.checks import check_case, load
from cuda_emulator import emulated_sm90

from flash_attn import flash_attn_func
from flash_attn._problem import Gradients
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case

ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sm90])
SHARED = Case("", 256, 264, batch=2, heads=1, bias="1hqk")
TALL = SHARED.but(q_length=520)
CASES = [
    # So few terms that their keys stay for a strip.
    TALL.but(name="one-term", batch=1),
    TALL.but(name="three-terms", batch=3, dtype=torch.float16),
    TALL.but(name="four-terms", heads=2, kv_heads=1, bias="11qk", head_dim=32),
    TALL.but(name="hidden-first", causal=True),
    TALL.but(name="hidden-last", window=(40, 0), bottom_right=False),
    TALL.but(name="large-heads", head_dim=128, value_dim=72),
    TALL.but(name="used", q_used=(100, 520), k_used=(264, 130)),
    TALL.but(name="gathered", bias_dtype=torch.float32),
    # More.
    SHARED.but(name="five-terms", batch=5),
    SHARED.but(name="large-streamed", batch=3, head_dim=96),
    SHARED.but(name="own-batches", heads=3, bias="b1qk"),
    SHARED.but(name="parts", q_length=100, batch=13),
    SHARED.but(name="vector", heads=2, bias="1h1k", deterministic=True),
    SHARED.but(name="holes", bias_holes=True),
    SHARED.but(name="chunks", chunk=100),
    SHARED.but(name="odd", k_length=259, batch=5, head_dim=128),
    SHARED.but(name="other-16-bits", bias_dtype=torch.float16),
    SHARED.but(name="options", softcap=3.0, alibi="bh", dropout_p=0.2, causal=True),
    SHARED.but(name="masks", segments="sorted", mask="b1"),
]


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    if request.param == "cuda":
        yield "cuda"
        return
    with emulated_sm90() as gpu:
        gpu.multiprocessors = 2
        yield "cpu"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_patches(device, case):
    check_case(case, "sm90", device)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_several_strips_for_each_multiprocessor(case):
    heads = 12 if case.bias == "1hqk" and case.batch <= 5 else case.heads
    case = case.but(q_length=case.q_length + 768, k_length=case.k_length + 1280, heads=heads)
    first, second = (check_case(case, "sm90", "cuda").dbias for _ in range(2))
    assert torch.equal(first, second)


def test_an_extreme_lse_in_one_warp(device):
    inputs = cases.build(SHARED, device)
    inputs.problem.bias[:, :, 90] = -1e9
    found = cases.run_backend(load("sm90"), inputs)
    exact = oracle.reference(*inputs).dbias
    others = torch.arange(256, device=device) != 90
    assert (found.dbias - exact)[:, :, others].norm() < 0.01 * exact[:, :, others].norm()
    # The bias swallows that row's scores, so its weights are equal.
    dp = torch.einsum("bd,bkd->bk", inputs.dout[:, 90, 0].float(), inputs.v[:, :, 0].float())
    expected = (dp - dp.mean(1, keepdim=True)).sum(0) / 264
    assert (found.dbias[0, 0, 90] - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    "case",
    [
        SHARED,
        SHARED.but(k_length=259),
        SHARED.but(bias="111k"),
        SHARED.but(q_length=49, k_length=49),
    ],
    ids=["chunks", "elements", "parts", "short"],
)
def test_it_is_rounded_once(device, case):
    q, k, v, problem, dout, _ = inputs = cases.build(case.but(head_dim=32), device)
    found = cases.run_backend(load("sm90"), inputs)
    rounded = Gradients(*(torch.full_like(x, torch.nan) for x in (q, k, v, problem.bias)))
    delta = torch.empty_like(found.lse)
    load("sm90").backward(dout, None, q, k, v, found.out, found.lse, problem, delta, rounded)
    assert torch.equal(rounded.dbias, found.dbias.to(q.dtype))


def test_the_kernels_write_autograds_own_tensor(device):
    q, k, v, problem, dout, _ = cases.build(SHARED, device)
    bias = problem.bias.requires_grad_()
    out = flash_attn_func(q, k, v, bias=bias, backend="sm90")
    backend = load("sm90")
    with mock.patch.object(backend, "backward", wraps=backend.backward) as backward:
        (dbias,) = torch.autograd.grad(out, bias, dout)
    assert backward.call_args.args[-1].dbias.data_ptr() == dbias.data_ptr()


@pytest.mark.parametrize("shape", [(0, 70), (2, 0)], ids=["no-batch", "no-queries"])
def test_without_terms_it_is_zero(device, shape):
    q = torch.ones(*shape, 1, 64, dtype=torch.bfloat16, device=device)
    k = q.new_ones(shape[0], 72, 1, 64)
    bias = q.new_ones(1, 1, 1, 72).requires_grad_()
    flash_attn_func(q, k, k, bias=bias, backend="sm90").sum().backward()
    assert not bias.grad.any()
