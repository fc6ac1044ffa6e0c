"""Checks JAX arguments and brings them into the form that `Problem` promises. Internal."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from flash_attn._core import checks
from flash_attn._core.environment import index_checks_requested
from flash_attn.jax._backends.problem import Problem, accumulator_dtype, is_symbolic

_FLOAT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def check_static(**options: Any) -> None:
    for name, value in options.items():
        if is_traced(value):
            raise TypeError(
                f"{name} is traced, but must be a Python value; close over it or make it static"
            )


def array(name: str, value: Any) -> Array:
    if not isinstance(value, (Array, np.ndarray)):
        raise TypeError(f"{name} must be a JAX or NumPy array, not {type(value).__name__}")
    return jnp.asarray(value)


def floats(name: str, value: Any) -> Array:
    x = array(name, value)
    if x.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")
    return x


def integers(name: str, value: Any) -> Array:
    x = array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer array, not {x.dtype}")
    if x.dtype != value.dtype and (value.astype(x.dtype) != value).any():
        raise ValueError(f"{name} holds values beyond {x.dtype}, which need jax_enable_x64")
    return x


def qkv(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    q, k, v = floats("q", q), floats("k", k), floats("v", v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if is_symbolic(*q.shape[-1:], *k.shape[-1:], *v.shape[-1:]):
        raise ValueError(
            f"head sizes cannot be symbolic, but q is {q.shape}, k {k.shape} and v {v.shape}; "
            "give jax.export a number for the last dimension"
        )
    return q, k, v


def scalar_options(
    q: Array,
    dropout_p: Any = 0.0,
    softmax_scale: Any = None,
    causal: Any = False,
    window_size: Any = (-1, -1),
    softcap: Any = 0.0,
    deterministic: Any = False,
    dropout_rng: Any = None,
    attention_chunk: Any = 0,
) -> Problem:
    """A problem with the options that every function has, in the public order."""
    check_static(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        dropout_p=dropout_p,
        attention_chunk=attention_chunk,
    )
    lower, upper = checks.diagonal_bounds(causal, window_size)
    rate = checks.dropout_rate(dropout_p)
    return Problem(
        scale=checks.softmax_scale(softmax_scale, q.shape[-1]),
        lower=lower,
        upper=upper,
        softcap=checks.softcap(softcap),
        deterministic=checks.flag("deterministic", deterministic),
        attention_chunk=checks.attention_chunk(attention_chunk),
        dropout_p=rate,
        rng_state=rng_state(dropout_rng) if rate else None,
        dropout_origin=jnp.zeros(4, jnp.int32) if rate else None,
    )


def rng_state(key: Any) -> Array:
    try:
        return jax.random.bits(key, (4,), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"dropout needs one JAX random key as dropout_rng, not {key!r}; "
            "pass a rate of 0 for evaluation"
        ) from error


def alibi_slopes(value: Any, q: Array, batch: int) -> Array | None:
    if value is None:
        return None
    slopes = floats("alibi_slopes", value)
    checks.check_alibi_shape(slopes.shape, batch, q.shape[-2])
    return lax.stop_gradient(jnp.atleast_2d(slopes).astype(jnp.float32))


def sink(value: Any, q: Array) -> Array | None:
    if value is None:
        return None
    logits = floats("learnable_sink", value)
    checks.check_shape("learnable_sink", logits.shape, (q.shape[-2],), "(heads,)")
    return logits.astype(accumulator_dtype(q))


def bias(value: Any, q: Array, k: Array, name: str = "bias") -> Array | None:
    if value is None:
        return None
    x = array(name, value)
    if x.dtype not in (jnp.bool_, *_FLOAT_DTYPES):
        raise TypeError(f"{name} must be float (added) or bool (True keeps), not {x.dtype}")
    batch, rows, heads, _ = q.shape
    try:
        return x.reshape(checks.bias_shape(x.shape, (batch, heads, rows, k.shape[1])))
    except ValueError as error:
        raise ValueError(str(error).replace("bias", name, 1)) from None


def segment_ids(value: Any, q: Array, k: Array) -> tuple[Array | None, Array | None]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)):
        value, names = (value, value), ("segment_ids", "segment_ids, or else a pair of them,")
    elif len(value) == 2:
        names = ("segment_ids[0]", "segment_ids[1]")
    else:
        raise TypeError(f"segment_ids must be an array or a pair, not {len(value)} items")
    q_ids, k_ids = map(integers, names, value)
    for name, ids, tokens in zip(names, (q_ids, k_ids), (q, k), strict=True):
        checks.check_shape(name, ids.shape, tokens.shape[:2], "(batch, length)")
    dtype = jnp.int64 if 8 in (q_ids.dtype.itemsize, k_ids.dtype.itemsize) else jnp.int32
    return q_ids.astype(dtype), k_ids.astype(dtype)


def offsets(name: str, value: Any, tokens: Array) -> Array:
    """`cu_seqlens` as int32. An entry that does not fit saturates, so it stays out of range."""
    starts = integers(name, value)
    if starts.ndim == 1:
        check = partial(_check_offsets, name)
        if not is_traced(value):
            on_host = isinstance(value, np.ndarray) or next(iter(value.devices())).platform == "cpu"
            if (on_host or index_checks_requested()) and not is_symbolic(tokens.shape[0]):
                check(tokens.shape[0], value)
        elif index_checks_requested():
            jax.debug.callback(check, jnp.asarray(tokens.shape[0]), starts)
    if starts.dtype.itemsize == 8:
        starts = jnp.where(starts < 0, -1, jnp.minimum(starts, checks.INT32_MAX))
    return starts.astype(jnp.int32)


def _check_offsets(name: str, tokens: Any, starts: Any) -> None:
    checks.check_offsets(name, starts.tolist(), int(tokens))
