"""What a JAX backend receives and returns. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from flash_attn._core.capabilities import Capability


def _static(default: Any) -> Any:
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`flash_attn._problem.Problem` as a pytree; that class defines layouts and mathematics."""

    scale: float = _static(1.0)
    lower: int | None = _static(None)
    upper: int | None = _static(None)
    bottom_right: bool = _static(True)
    softcap: float = _static(0.0)
    dropout_p: float = _static(0.0)
    deterministic: bool = _static(False)
    attention_chunk: int = _static(0)
    # What a `jax.checkpoint` policy calls `out` and `lse`. Backends have no use for it.
    checkpoint_name: str = _static("flash_attn")

    cu_seqlens_q: Array | None = None
    cu_seqlens_k: Array | None = None
    seqused_q: Array | None = None
    seqused_k: Array | None = None

    # fp32 (1, H) or (B, H).
    alibi_slopes: Array | None = None
    bias: Array | None = None
    # Both of one integer dtype, 32 or 64 bits wide.
    segment_ids_q: Array | None = None
    segment_ids_k: Array | None = None
    sink: Array | None = None
    mask_cells: Array | None = None
    mask_bitmaps: Array | None = None
    mask_intervals: Array | None = None

    # Both are None exactly when nothing is dropped. The state is uint32 (4): the seed and the
    # offset, low word first. The origin is int32 (batch, head, row, column), added to the dropout
    # coordinates: an array, because every shard runs the same program.
    rng_state: Array | None = None
    dropout_origin: Array | None = None

    # What only PyTorch's front end can ask for.
    block_table = cache_batch_idx = leftpad_k = tree_mask = None
    qv = indices = q_descale = k_descale = v_descale = None
    num_splits = batch_offset = head_offset = row_offset = col_offset = 0

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None


class Gradients(NamedTuple):
    """`dbias` and `delta` have the LSE's dtype; the others have their inputs'."""

    dq: Array
    dk: Array
    dv: Array
    delta: Array
    dbias: Array | None = None


class Backend(Protocol):
    """`flash_attn.backends.contract.Backend`, returning arrays instead of filling them.

    A backend is chosen for the whole call. The passes see one device's share of the batch and
    heads, never an empty array, and are neither differentiated nor vmapped. `needs_dbias` is never
    set for a bias that broadcasts over the keys. `distrust` takes no device.
    """

    def machine_refusal(self) -> str | None: ...

    def capabilities(self) -> Sequence[Capability]: ...

    def forward(self, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]: ...

    def backward(
        self,
        dout: Array,
        dlse: Array | None,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        lse: Array,
        problem: Problem,
        needs_dbias: bool,
    ) -> Gradients: ...


def accumulator_dtype(x: Array) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def is_symbolic(*sizes: Any) -> bool:
    """Whether `jax.export` has left any of these open."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def lse_shape(q: Array) -> tuple[int, ...]:
    *batch, rows, heads, _ = q.shape
    return (*batch, heads, rows)


def sum_to_shape(x: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of broadcasting an array of `shape`, whose rank is `x`'s."""
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def nan_unless(valid: Array, x: Array) -> Array:
    # `jax_debug_nans` would stop at a constant NaN, even one that is never selected.
    return x * jnp.sqrt(jnp.where(valid, 1, -1).astype(x.dtype))
