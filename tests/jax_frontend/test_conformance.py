"""The shared conformance cases, judged by the shared oracle."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from conformance.catalog import LARGE, SMALL, SMALL_PATTERNED, STANDARD, WIDE, WIDE_HEADS

from flash_attn._verify import cases, oracle
from flash_attn.backends import selection
from flash_attn.jax import flash_attn_func, flash_attn_varlen_func
from flash_attn.jax._api.arguments import rng_state
from flash_attn.jax._backends.operands import _PROBLEM_ARRAYS
from flash_attn.jax._backends.problem import Problem
from flash_attn.jax._transforms.autodiff import attend
from flash_attn.masks import Mask

from .support import normals, to_jax, to_torch, torch_rng_state, verify, with_gradients

pytestmark = pytest.mark.sampled(5)

# What SMALL leaves out of this front end's own paths.
_EXTRA_NAMES = {
    "packed-no-sequences",
    "packed-no-keys",
    "packed-many-short",
    "sink-no-keys",
    "bias-1hq1-fp32-deterministic-causal",
    "bias-1111-fp32-deterministic-causal",
}
EXTRA = [case for case in STANDARD if case.name in _EXTRA_NAMES]
assert len(EXTRA) == len(_EXTRA_NAMES)
EXTRA.append(cases.Case("row-bias-sink", 40, 20, causal=True, bias="b1q1", sink=True))


def each(*groups):
    return pytest.mark.parametrize(
        "case", [case for group in groups for case in group], ids=lambda case: case.name
    )


def jax_problem(case, problem, key):
    arrays = {
        name: getattr(problem, name)
        for name in _PROBLEM_ARRAYS
        if name not in ("rng_state", "dropout_origin")
    }
    if case.segments and not jax.config.jax_enable_x64:
        for name in ("segment_ids_q", "segment_ids_k"):
            arrays[name] = (arrays[name] % 1_000_003 - 500_000).int()
    if case.alibi:
        arrays["alibi_slopes"] = torch.atleast_2d(arrays["alibi_slopes"])
    return Problem(
        *problem[:4],
        softcap=case.softcap,
        dropout_p=case.dropout_p,
        deterministic=case.deterministic,
        attention_chunk=case.chunk,
        rng_state=rng_state(key) if case.dropout_p else None,
        dropout_origin=jnp.array(case.offsets, jnp.int32) if case.dropout_p else None,
        **{name: to_jax(x) for name, x in arrays.items()},
    )


def call(case, q, k, v, problem, key, backend):
    if not case.public:
        return attend(q, k, v, problem, backend)
    slopes = problem.alibi_slopes[0] if case.alibi == "h" else problem.alibi_slopes
    shared = (case.dropout_p, case.scale, case.causal, case.window, case.softcap, slopes)
    options = {"deterministic": case.deterministic, "learnable_sink": problem.sink}
    options |= {"return_lse": True, "backend": backend, "dropout_rng": key}
    options["attention_chunk"] = case.chunk
    if case.mask:
        stored = problem.mask_cells, problem.mask_bitmaps, problem.mask_intervals
        options["mask"] = Mask(*stored, q.shape[1], k.shape[1])
    if case.packed:
        starts = (problem.cu_seqlens_q, problem.cu_seqlens_k)
        return flash_attn_varlen_func(q, k, v, *starts, 1, 1, *shared, **options)
    ids = (problem.segment_ids_q, problem.segment_ids_k) if case.segments else None
    return flash_attn_func(q, k, v, *shared, bias=problem.bias, segment_ids=ids, **options)


def check(case, backend, device="cpu"):
    if any(case.offsets):  # in JAX they move the dropout mask alone
        case = case.but(alibi=None)
    inputs, key = cases.build(case, device), jax.random.key(len(case.name))
    if case.dropout_p:
        state = torch_rng_state(key).to(device)
        inputs = inputs._replace(problem=inputs.problem._replace(rng_state=state))

    @jax.jit
    def run(q, k, v, dout, dlse, problem):
        def attention(q, k, v, bias, sink):
            learned = replace(problem, bias=problem.bias if bias is None else bias, sink=sink)
            out, lse = call(case, q, k, v, learned, key, backend)
            return (out, None if dlse is None else lse), lse

        bias = None if case.bias_dtype is torch.bool else problem.bias
        (out, _), pullback, lse = jax.vjp(attention, q, k, v, bias, problem.sink, has_aux=True)
        return out, lse, *pullback((dout, dlse))

    with jax.enable_x64(case.dtype is torch.float64 or case.segments == "interleaved"):
        tensors = map(to_jax, (*inputs[:3], *inputs[4:]))
        arrays = run(*tensors, jax_problem(case, inputs.problem, key))
        results = oracle.Results(*(to_torch(x, device) for x in arrays))
    assert results.out.dtype == case.dtype
    oracle.verify(results, *inputs)
    return case, inputs, results


@each(SMALL, EXTRA)
def test_small(case, jax_backend):
    check(case, jax_backend)


@each([case for case in SMALL_PATTERNED if "blocks48" not in case.name])
@pytest.mark.parametrize("backend", ["unfused", "host"])
def test_patterned(case, backend, host_kernels):
    check(case, backend)


@each([case for case in WIDE if "combined" in case.name or case.name == "d320"])
def test_wide_calls_are_unfused_by_default(case):
    check(case, None)


@pytest.mark.gpu
@each(STANDARD, LARGE, SMALL_PATTERNED)
def test_fused_equals_pytorch(case):
    case, inputs, results = check(case, "fused", "cuda")
    name = selection.order(inputs.q.device)[0]
    if case.public and not case.dropout_p:  # PyTorch would draw its own dropout state
        out, lse = cases.call(case, inputs, name)
    else:
        out, lse = cases.run_forward(selection.load(name), *inputs[:4])
    assert torch.equal(results.out, out) and torch.equal(results.lse, lse)


@pytest.mark.gpu
@pytest.mark.sm90
@each(WIDE_HEADS)
def test_wide_heads_are_fused_on_hopper(case):
    check(case, "fused", "cuda")


@pytest.mark.gpu
@each(STANDARD, WIDE)
def test_unfused_on_the_gpu(case):
    check(case, "unfused", "cuda")


def test_huge_scores_give_the_value():
    x = jnp.full((1, 1, 1, 64), 133120.0, jnp.bfloat16)
    run = jax.jit(
        lambda x: flash_attn_func(x, x, x, softmax_scale=0.3, backend="unfused"),
        compiler_options={"xla_backend_optimization_level": 3},  # which fuses multiply and add
    )
    assert (run(x) == x).all()


def test_nan_in_one_sequence_stays_there():
    q, k, v, dout = normals(*[(30, 2, 8)] * 4, dtype=jnp.float32)
    starts = np.array([0, 9, 20, 30], np.int32)
    run = jax.jit(with_gradients(lambda *qkv: flash_attn_varlen_func(*qkv, starts, starts, 11, 11)))
    clean = run(dout, q, k, v)
    dirty = run(*(x.at[9:20].set(jnp.nan) for x in (dout, q, k, v)))
    for found, expected in zip(dirty, clean, strict=True):
        np.testing.assert_array_equal(*(np.delete(x, range(9, 20), 0) for x in (found, expected)))
    verify(
        {"out": clean[0]},
        q,
        k,
        v,
        None,
        cu_seqlens_q=torch.tensor(starts),
        cu_seqlens_k=torch.tensor(starts),
    )


def test_unfused_memory_is_linear():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        run = with_gradients(lambda *qkv: flash_attn_func(*qkv, causal=True, backend="unfused"))
        return jax.jit(run).lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes

    length = 1 << 15
    assert temporary_bytes(length) < 8 * length * 2 * 16 * 4
