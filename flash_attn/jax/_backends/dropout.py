"""The dropout mask of csrc/core/dropout.h, in JAX. Internal."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from flash_attn._core.checks import dropout_threshold
from flash_attn._core.dropout import FIRST_MIXER, KEY_AXIS, POSITION_STEP, QUERY_AXIS, SECOND_MIXER
from flash_attn.jax._backends.problem import Problem


def _mix_bits(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(FIRST_MIXER)
    x = (x ^ (x >> 13)) * np.uint32(SECOND_MIXER)
    return x ^ (x >> 16)


def dropout_keys(
    problem: Problem, sequences: Array, heads: int, rows: Array, columns: Array
) -> tuple[Array, Array]:
    """uint32 (sequences, heads, rows) and (sequences, heads, columns), the origin included."""
    words, origin = problem.rng_state, problem.dropout_origin
    assert words is not None and origin is not None
    batch, head, rows, columns = (
        (coordinate + origin[axis]).astype(jnp.uint32)
        for axis, coordinate in enumerate((sequences, jnp.arange(heads), rows, columns))
    )
    # Both axes' streams at once: (2, sequences, heads). Partitioning takes no constant array.
    state = jnp.where(jnp.arange(2) == 0, np.uint32(QUERY_AXIS), np.uint32(KEY_AXIS))[:, None, None]
    for word in (*words, batch[:, None], head):
        state = _mix_bits(state ^ word)
    row_keys, column_keys = (
        _mix_bits(state[axis, :, :, None] + positions * np.uint32(POSITION_STEP)) | 1
        for axis, positions in enumerate((rows, columns))
    )
    return row_keys, column_keys


def keep_mask(problem: Problem, sequences: Array, heads: int, rows: Array, columns: Array) -> Array:
    """(sequences, heads, rows, columns), True where a probability survives."""
    row_keys, column_keys = dropout_keys(problem, sequences, heads, rows, columns)
    threshold = np.uint32(dropout_threshold(problem.dropout_p) << 16)
    return row_keys[..., :, None] * column_keys[..., None, :] >= threshold
