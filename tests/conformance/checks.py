"""What conformance asserts, as plain functions that emulated backends can call too.

A backend is given by name. `selection.substitute` puts an emulated one under its name.
"""

import torch

from conformance.lacking import fitted
from flash_attn._problem import Gradients, lse_dtype, result_dtype
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection


def poison_free_memory(device):
    """Leaves NaN in the blocks that the allocator hands out next, so unwritten results show."""
    sizes = [1 << 10, 1 << 14, 1 << 17] * 4
    if torch.device(device).type != "cpu":
        sizes += [1 << 18] * 16 + [1 << 25]
    blocks = [torch.full((size,), -1, dtype=torch.int32, device=device) for size in sizes]
    del blocks


def load(name):
    backend = selection.load(name)
    assert not isinstance(backend, str), backend
    return backend


def check_case(case, backend, device="cpu", backward=True):
    """Runs a case through the public functions if they can express it, else on the backend."""
    inputs = cases.build(case, device)
    torch.manual_seed(0)  # or the dropout mask would depend on which tests ran before
    poison_free_memory(device)
    if case.public_in_torch:
        with selection.record() as runs:
            results, inputs = cases.run_public(case, inputs, backend, backward)
        assert runs == [("forward", backend), ("backward", backend)][: 1 + backward]
    else:
        results = cases.run_backend(load(backend), inputs, backward)
    assert results.out.dtype == result_dtype(inputs.q.dtype) and results.out.is_contiguous()
    assert results.lse.dtype == lse_dtype(case.dtype) and results.lse.is_contiguous()
    oracle.verify(results, *inputs[: 6 if backward else 4])
    keyless = (results.lse == -torch.inf).mT
    assert not results.out[keyless].any()
    assert not backward or not results.dq[keyless].any()
    return results


def check_merged_backward(backend, device="cpu", length=70):
    """Ring attention: each key shard's backward gets the `out` and LSE of all shards."""
    case = Case("merged", length, causal=True, kv_heads=1, alibi="h", dropout_p=0.2)
    case = fitted(case, backend)
    q, k, v, whole, dout, dlse = inputs = cases.build(case.but(lse_gradient=True), device)
    shards = []
    for keys in (slice(0, length // 2 + 3), slice(length // 2 + 3, length)):
        problem = whole._replace(bottom_right=False, upper=-keys.start, col_offset=keys.start)
        shards.append((q, k[:, keys], v[:, keys], problem))
    outs, lses = zip(*(cases.run_forward(load(backend), *shard) for shard in shards), strict=True)
    lse = torch.logaddexp(*lses)
    weights = [(part - lse).exp().mT[..., None] for part in lses]
    out = (outs[0] * weights[0] + outs[1] * weights[1]).to(q.dtype)

    parts = []
    for *qkv, problem in shards:
        parts.append(Gradients(*(torch.full_like(x, torch.nan) for x in qkv)))
        delta = torch.full_like(lse, torch.nan)
        load(backend).backward(dout, dlse, *qkv, out, lse, problem, delta, parts[-1])
        expected = (dout.double() * out.double()).sum(-1).mT - dlse
        torch.testing.assert_close(delta, expected.float(), atol=1e-4, rtol=1e-4)
    dq = parts[0].dq.float() + parts[1].dq
    dk, dv = (torch.cat([part[i] for part in parts], dim=1) for i in (1, 2))
    oracle.verify(Results(out, lse, dq, dk, dv), *inputs)


def check_strided_buffers(backend, device="cpu", length=70):
    """Gradients land in views of a larger tensor, aligned or not, and nowhere else."""
    q, k, v, problem, dout, _ = inputs = cases.build(Case("buffers", length, causal=True), device)
    out, lse = cases.run_forward(load(backend), q, k, v, problem)
    for first_channel in (8, 3):
        storage = q.new_full((2, length + 2, 3, 2, 80), 77.0)
        inside = storage[:, 1:-1, :, :, first_channel : first_channel + 64]
        gradients = Gradients(*inside.unbind(2))
        load(backend).backward(
            dout, None, q, k, v, out, lse, problem, torch.empty_like(lse), gradients
        )
        oracle.verify(Results(out, lse, *gradients), *inputs)
        inside.fill_(77.0)
        assert (storage == 77.0).all()


def check_given_out(backend, device="cpu", length=70):
    """`out` lands in a view of a larger tensor, aligned or not, with or without an LSE."""
    for case in (Case("prefill", length, causal=True), Case("decode", 2, 10 * length, kv_heads=1)):
        q, k, v, problem, *_ = cases.build(case, device)
        for first_channel, lse in ((8, None), (3, q.new_empty(2, 2, q.shape[1]).float())):
            storage = q.new_full((2, q.shape[1] + 2, 3, 80), 77.0)
            out = storage[:, 1:-1, 1:, first_channel : first_channel + 64]
            load(backend).forward(q, k, v, problem, out, lse)
            oracle.verify(Results(out, lse), q, k, v, problem)
            out.fill_(77.0)
            assert (storage == 77.0).all()


def check_nan_neighbours(backend, device="cpu", length=70):
    """A packed sequence full of NaN or infinity leaves those around it untouched."""
    case = Case("neighbours", (length, 21, length + 5), kv_heads=1, lse_gradient=True)
    inputs = cases.build(case, device)
    total = len(inputs.q)
    healthy = torch.cat([torch.arange(length), torch.arange(length + 21, total)]).to(device)
    starts = torch.tensor([0, length, total - 21], dtype=torch.int32, device=device)
    q, k, v, dout = (x[healthy] for x in (*inputs[:3], inputs.dout))
    problem = inputs.problem._replace(cu_seqlens_q=starts, cu_seqlens_k=starts)
    for poison in (torch.nan, torch.inf):
        for tensor in (*inputs[:3], inputs.dout, inputs.dlse.T):
            tensor[length : length + 21] = poison
        out, lse, *gradients = cases.run_backend(load(backend), inputs)[:5]
        assert not out[length : length + 21].isfinite().any()
        kept = Results(out[healthy], lse[:, healthy], *(x[healthy] for x in gradients))
        oracle.verify(kept, q, k, v, problem, dout, inputs.dlse[:, healthy])


def check_invalid_offsets(backend, device="cpu", length=70):
    """The sequence with a corrupt end is NaN. The one before is right, or NaN as well."""
    inputs = cases.build(Case("offsets", (length, 30, 40)), device)
    good = cases.run_backend(load(backend), inputs, backward=False).out[:length]
    for field in ("cu_seqlens_q", "cu_seqlens_k"):
        for value in (-5, length - 1, length + 71, 2**31 - 1, -(2**31)):
            starts = inputs.problem.cu_seqlens_q.clone()
            starts[2] = value
            corrupt = inputs._replace(problem=inputs.problem._replace(**{field: starts}))
            poison_free_memory(device)
            results = cases.run_backend(load(backend), corrupt)
            assert results.out[length : length + 30].isnan().all(), (field, value)
            assert results.dq[length : length + 30].isnan().all(), (field, value)
            assert (results.out[:length].isnan() | (results.out[:length] == good)).all()


def check_invalid_lengths(backend, device="cpu", length=70):
    """A used length out of range makes its own sequence NaN, and only that one."""
    used = (length, length)
    inputs = cases.build(Case("lengths", length, q_used=used, k_used=used), device)
    good = cases.run_backend(load(backend), inputs, backward=False).out
    for field in ("seqused_q", "seqused_k"):
        for value in (-1, length + 1, 2**31 - 1):
            lengths = torch.tensor([length, value], dtype=torch.int32, device=device)
            corrupt = inputs._replace(problem=inputs.problem._replace(**{field: lengths}))
            results = cases.run_backend(load(backend), corrupt)
            assert results.out[1].isnan().all() and results.dq[1].isnan().all(), (field, value)
            assert torch.equal(results.out[0], good[0]), (field, value)


PROBLEM_CHECKS = [
    check_merged_backward,
    check_strided_buffers,
    check_given_out,
    check_nan_neighbours,
    check_invalid_offsets,
    check_invalid_lengths,
]


def check_usual_errors(found, inputs):
    """cuDNN and FlashAttention-2 to 4 agree on these relative errors, in bf16, to within 1%."""
    exact = oracle.reference(*inputs)
    for name, usual in {"out": 2.05e-3, "dq": 2.45e-3, "dk": 2.43e-3, "dv": 2.31e-3}.items():
        expected = getattr(exact, name)
        assert (getattr(found, name) - expected).norm() / expected.norm() <= 1.05 * usual, name


def run_automatically(case):
    """The backends that ran a correct forward and backward."""
    with selection.record() as runs:
        results, inputs = cases.run_public(case, cases.build(case))
    oracle.verify(results, *inputs)
    return {run.backend for run in runs}
