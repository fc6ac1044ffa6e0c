"""The parts of the backend contract that one call against the oracle does not show."""

import pytest
import torch
from stress.guards import guarded

from conformance import catalog
from conformance.checks import PROBLEM_CHECKS, check_usual_errors, load
from conformance.lacking import fitted
from flash_attn import flash_attn_func
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results

pytestmark = pytest.mark.sampled(4)


@pytest.mark.parametrize("length", [70, 391])
@pytest.mark.parametrize("check", PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(backend, device, check, length):
    check(backend, device, length)


def reversed_layout(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


LAYOUTS = {
    "heads-first": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),
    "reversed": reversed_layout,
    "every-other": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded-batch": lambda x: x[:1].expand_as(x),
    "expanded-heads": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, device, layout):
    case = fitted(Case("strides", 150, 200, heads=4, kv_heads=2, **catalog.DENSE_OPTIONS), backend)
    q, k, v, problem, dout, dlse = cases.build(case, device)
    change = LAYOUTS[layout]
    slopes = reversed_layout(problem.alibi_slopes)
    problem = problem._replace(bias=change(problem.bias), alibi_slopes=slopes)
    inputs = cases.Inputs(change(q), change(k), change(v), problem, change(dout), change(dlse))
    results, inputs = cases.run_public(case, inputs, backend)
    oracle.verify(results, *inputs)


@pytest.mark.parametrize(
    "case",
    [Case("prefill", 150), Case("decode", 1, 700), Case("padded", 70, head_dim=19)],
    ids=lambda case: case.name,
)
@pytest.mark.parametrize("layout", ["heads-first", "every-other"])
def test_out_is_the_same_without_the_lse(backend, device, case, layout):
    qkv = [LAYOUTS[layout](x) for x in cases.build(case, device)[:3]]
    expected, _ = flash_attn_func(*qkv, causal=True, return_lse=True, backend=backend)
    with guarded(backend):
        assert torch.equal(flash_attn_func(*qkv, causal=True, backend=backend), expected)


PROFILES = {
    "rising": lambda keys: keys / 8,
    "falling": lambda keys: -keys / 8,
    "creeping": lambda keys: -keys / 200,
    "spike": lambda keys: 40.0 * (keys == 300),
    "plateau": lambda keys: 3.0 * (keys < 400),
    "huge-spike": lambda keys: 3000.0 * (keys == 300),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("profile", PROFILES)
def test_maxima_that_move_along_a_row(backend, device, profile, head_dim):
    """Kernels keep an old pivot for as long as they can, and fp16 weights soon overflow."""
    case = Case("moving", 200, 900, batch=1, head_dim=head_dim, dtype=torch.float16, scale=0.125)
    q, k, v, problem, *_ = cases.build(case, device)
    q[..., 0] = 8.0 * (torch.arange(200, device=device) % 3 - 1)[:, None]
    k[..., 0] = PROFILES[profile](torch.arange(900, device=device))[:, None]
    for variant in (problem, problem._replace(alibi_slopes=q.new_zeros(case.heads).float())):
        oracle.verify(
            Results(*cases.run_forward(load(backend), q, k, v, variant)), q, k, v, variant
        )


def test_inputs_are_left_unchanged(backend, device):
    case = fitted(Case("unchanged", 150, **catalog.DENSE_OPTIONS), backend)
    inputs = cases.build(case, device)
    tensors = [x for x in (*inputs, *inputs.problem) if isinstance(x, torch.Tensor)]
    copies = [x.clone() for x in tensors]
    cases.run_backend(load(backend), inputs)
    assert all(map(torch.equal, tensors, copies))


@pytest.mark.needs("dropout")
@pytest.mark.parametrize("lengths", [200, (150, 0, 200)], ids=["dense", "packed"])
def test_dropout_mask_is_the_shared_one(backend, device, lengths):
    """With equal scores and the identity for v, `out` is the mask itself."""
    keys = 128 if lengths == 200 else (128,) * 3
    case = Case("mask", lengths, keys, heads=4, kv_heads=2, head_dim=128, scale=0.0, dropout_p=0.4)
    q, k, v, problem, *_ = cases.build(case.but(offsets=catalog.OFFSETS), device)
    identity = torch.eye(128, dtype=v.dtype, device=device)[:, None]
    v.view(-1, 128, 2, 128).copy_(identity)
    out, _ = cases.run_forward(load(backend), q, k, v, problem)
    assert torch.equal(out == 0, oracle.reference(q, k, v, problem).out == 0)
    assert (out == 0).float().mean().item() == pytest.approx(0.4, abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 96, 128, 192, 256])
def test_deterministic_gradients_repeat(backend, device, head_dim):
    case = Case("repeat", 1100, heads=4, kv_heads=2, head_dim=head_dim, deterministic=True)
    for variant in (case.but(bias="11qk", sink=True), case.but(bias="111k", causal=True)):
        inputs = cases.build(variant, device)
        first, *others = (cases.run_public(variant, inputs, backend)[0] for _ in range(6))
        for other in others:
            assert all(a is None or torch.equal(a, b) for a, b in zip(first, other, strict=True))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_never_waits_for_the_device(backend, device):
    dense = Case("dense", 200, **catalog.DENSE_OPTIONS)
    packed = Case("packed", (70, 200), (9, 150), causal=True, **catalog.PACKED_OPTIONS)
    for case in (dense, packed):
        inputs = cases.build(case, device)
        cases.run_public(case, inputs, backend)
        inputs.q.requires_grad_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            cases.call(case, inputs, backend)[0].backward(inputs.dout)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert inputs.q.grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.fused
def test_error_is_no_larger_than_other_libraries(backend, device):
    case = Case("accuracy", 4096, batch=1, heads=8, head_dim=128, causal=True)
    results, inputs = cases.run_public(case, cases.build(case, device), backend)
    check_usual_errors(results, inputs)
