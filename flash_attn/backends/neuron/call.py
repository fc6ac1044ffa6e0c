"""Hands a call to the kernels, for torch and JAX alike. Internal.

The kernels read the caller's layouts and work out lengths, masks and dropout themselves, since each
operation around them is a launch of its own in eager mode.
"""

from __future__ import annotations

from typing import Any, Protocol

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, for_each_type
from flash_attn.backends.neuron import tiling
from flash_attn.backends.neuron.settings import Array, Problem, Settings

MAX_HEAD_DIM = 256


class Framework(Protocol):
    def words(self, integers: Array) -> Array:
        """int32 with a last axis for each element's one or two words, the low one first."""

    def pad(self, x: Array, axis: int, count: int) -> Array:
        """With `count` zeros after the end of `axis`."""

    def bias(self, bias: Array) -> Array:
        """As uint8 if it is a mask, or as a float of at most 32 bits."""

    def place(self, problem: Problem) -> tuple[Array | None, Array | None]:
        """`origin` and `alibi_shift` of `kernels.options.Options`."""

    def launch(self, kernel: str, *arguments: Any) -> tuple[Array, ...]: ...


def capabilities() -> tuple[Capability, ...]:
    """In either framework. Any `num_splits` fixes the same tiling."""
    dtypes = ("float16", "bfloat16", "float32")
    return for_each_type(dtypes, features.TRAINING | features.CACHES, MAX_HEAD_DIM)


def length_refusal(q: Array, k: Array, v: Array, problem: Problem) -> str | None:
    if 0 in q.shape or 0 in k.shape:
        return None
    bias_shape = None if problem.bias is None else problem.bias.shape
    return tiling.refusal(Settings.of(q, k, MAX_HEAD_DIM, problem), bias_shape)


def forward(
    framework: Framework, q: Array, k: Array, v: Array, problem: Problem
) -> tuple[Array, Array]:
    """`out` and the LSE of a call with no empty dimension."""
    settings = Settings.of(q, k, v.shape[-1], problem)
    out, lse = framework.launch("forward", q, k, v, *_options(framework, problem), settings)
    return out, lse


def backward(
    framework: Framework,
    dout: Array,
    dlse: Array | None,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    problem: Problem,
    with_dbias: bool,
) -> tuple[Array, Array, Array, Array, Array | None]:
    """dq, dk, dv, delta and the bias gradient. `dout` has q's dtype."""
    settings = Settings.of(q, k, v.shape[-1], problem)
    arguments = dout, dlse, q, k, v, out, lse, *_options(framework, problem), settings, with_dbias
    dq, dk, dv, delta, *shares = framework.launch("backward", *arguments)
    shares = [share[..., : problem.bias.shape[3]] for share in shares]
    return dq, dk, dv, delta, sum(shares[1:], shares[0]) if shares else None


def _options(framework: Framework, problem: Problem) -> tuple[Array | None, ...]:
    """The fields of `kernels.options.Options`."""
    bias, q_ids, k_ids, seed = None, None, None, None
    if problem.bias is not None:
        bias = framework.bias(problem.bias)
        if (columns := bias.shape[3]) > 1:
            bias = framework.pad(bias, 3, tiling.overhang(columns))
    if problem.segment_ids_q is not None:
        q_ids, k_ids = map(framework.words, (problem.segment_ids_q, problem.segment_ids_k))
        k_ids = framework.pad(k_ids, 1, tiling.overhang(k_ids.shape[1]))
    if problem.rng_state is not None:
        seed = framework.words(problem.rng_state)
    return (
        problem.cu_seqlens_q,
        problem.cu_seqlens_k,
        problem.seqused_q,
        problem.seqused_k,
        problem.block_table,
        problem.cache_batch_idx,
        problem.leftpad_k,
        problem.alibi_slopes,
        bias,
        q_ids,
        k_ids,
        problem.sink,
        seed,
        *framework.place(problem),
    )
