"""How the unfused backend cuts a call into tiles, and the scores of one tile. Internal.

Arrays are (B, S, H, D) here. A dense call is one run of tiles over its whole batch. A packed call
has B = 1 and one run per sequence, so that no tile mixes two sequences.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from flash_attn.jax._backends import cells
from flash_attn.jax._backends.dropout import keep_mask
from flash_attn.jax._backends.fused import local_devices
from flash_attn.jax._backends.problem import Problem, accumulator_dtype, is_symbolic

State = TypeVar("State")


def _per_row(flags: Array) -> Array:
    return flags[:, :, None, None]


class Block(NamedTuple):
    """Consecutive rows of an array. Those it does not own read as zeros and are never changed."""

    start: Array
    positions: Array  # (size), counted from the start of the sequence
    owned: Array  # (B or 1, size)

    def slice(self, x: Array, axis: int) -> Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.positions.size, axis)

    def read(self, x: Array) -> Array:
        return jnp.where(_per_row(self.owned), self.slice(x, 1), 0)

    def write(self, x: Array, rows: Array) -> Array:
        merged = jnp.where(_per_row(self.owned), rows.astype(x.dtype), self.slice(x, 1))
        return lax.dynamic_update_slice_in_dim(x, merged, self.start, 1)

    def add(self, x: Array, rows: Array) -> Array:
        return self.write(x, self.slice(x, 1) + rows)

    def write_statistic(self, x: Array, values: Array) -> Array:
        merged = jnp.where(self.owned[:, None], values, self.slice(x, 2))
        return lax.dynamic_update_slice_in_dim(x, merged, self.start, 2)


class Span(NamedTuple):
    """The queries or the keys of one run."""

    array_rows: int
    block_size: int
    start: Array | int
    lengths: Array  # (B or 1)
    # Bounds on `lengths`. Those of a dense call are static, so that loops over a sharded batch
    # need no communication.
    shortest: Array | int
    longest: Array | int

    def block(self, first: Array) -> Block:
        # A block that would overhang the array slides back, which avoids a padded copy.
        start = jnp.minimum(self.start + first, self.array_rows - self.block_size)
        positions = start - self.start + jnp.arange(self.block_size, dtype=jnp.int32)
        return Block(start, positions, (positions >= first) & (positions < self.lengths[:, None]))

    def fold(
        self,
        begin: Array | int,
        end: Array | int,
        visit: Callable[[Block, State], State],
        state: State,
    ) -> State:
        """Visits blocks that cover the positions from `begin` up to `end`."""
        size = self.block_size
        return lax.fori_loop(
            jnp.int32(0),
            jnp.int32((end - begin + size - 1) // size),
            lambda index, state: visit(self.block(begin + index * size), state),
            state,
        )

    def fold_chosen(
        self,
        firsts: Array,
        chosen: Array,
        visit: Callable[[Block, State], State],
        state: State,
    ) -> State:
        """Visits the chosen ones of the blocks that begin at `firsts`."""
        listed = firsts[jnp.argsort(~chosen, stable=True)]
        return lax.fori_loop(
            jnp.int32(0),
            chosen.sum(dtype=jnp.int32),
            lambda index, state: visit(self.block(listed[index]), state),
            state,
        )


def _span(x: Array, starts: Array | None, used: Array | None, index: Array, tile: int) -> Span:
    rows = x.shape[1]
    size = jax.core.min_dim(tile, rows)
    if starts is None:
        if used is None:
            return Span(rows, size, 0, jnp.full(1, rows, jnp.int32), rows, rows)
        return Span(rows, size, 0, used, 0, rows)
    start = jnp.clip(starts[index], 0, rows)
    length = jnp.clip(starts[index + 1], start, rows) - start
    if used is not None:
        length = jnp.minimum(length, used[index])
    # Many short sequences would waste most of a full tile.
    if not is_symbolic(rows, starts.size):
        average = rows // (starts.size - 1)
        size = min(size, max(16, 1 << average.bit_length()))
    return Span(rows, size, start, length[None], length, length)


class Run(NamedTuple):
    """Sequences whose tiles are computed together."""

    problem: Problem
    sequences: Array  # (B)
    queries: Span
    keys: Span

    @staticmethod
    def at(index: Array, q: Array, k: Array, problem: Problem, tile: int) -> Run:
        return Run(
            problem,
            index + jnp.arange(q.shape[0], dtype=jnp.int32),
            _span(q, problem.cu_seqlens_q, problem.seqused_q, index, tile),
            _span(k, problem.cu_seqlens_k, problem.seqused_k, index, tile),
        )

    def fold_queries(self, visit: Callable[[Block, State], State], state: State) -> State:
        return self.queries.fold(0, self.queries.longest, visit, state)

    def fold_keys(self, rows: Block, visit: Callable[[Block, State], State], state: State) -> State:
        """Visits the key blocks that the bounds, the chunks and the mask let `rows` see."""
        problem, queries, keys = self.problem, self.queries, self.keys
        first, last = rows.positions[0], rows.positions[-1]
        if problem.bottom_right:
            first += keys.shortest - queries.longest
            last += keys.longest - queries.shortest
        begin: Array | int = 0
        end = keys.longest
        if problem.lower is not None:
            begin = jnp.maximum(first + problem.lower, 0)
        if problem.upper is not None:
            end = jnp.minimum(last + problem.upper + 1, end)
        if chunk := problem.attention_chunk:
            begin = jnp.maximum(first - first % chunk, begin)
            end = jnp.minimum(last - last % chunk + chunk, end)
        if problem.mask_cells is None:
            return keys.fold(begin, end, visit, state)
        firsts = begin + jnp.arange(0, keys.array_rows, keys.block_size, dtype=jnp.int32)
        visited = cells.visited(problem.mask_cells, rows.positions, firsts, keys.block_size)
        return keys.fold_chosen(firsts, visited & (firsts < end), visit, state)

    def scores(self, q: Array, k: Array, rows: Block, columns: Block) -> tuple[Array, Array | None]:
        """(B, H, rows, columns) scores, -inf where hidden, and the softcap's derivative."""
        problem = self.problem
        scores = head_products(q, k) * problem.scale
        derivative = None
        if problem.softcap:
            capped = jnp.tanh(scores / problem.softcap)
            scores, derivative = capped * problem.softcap, 1 - capped * capped

        distance = (columns.positions - rows.positions[:, None])[None, None]
        if problem.bottom_right:
            distance -= (self.keys.lengths - self.queries.lengths)[:, None, None, None]
        if (slopes := problem.alibi_slopes) is not None:
            if problem.packed and slopes.shape[0] != 1:
                slopes = slopes[self.sequences]
            scores -= slopes[:, :, None, None] * jnp.abs(distance).astype(scores.dtype)

        visible = rows.owned[:, None, :, None] & columns.owned[:, None, None, :]
        if problem.lower is not None:
            visible &= distance >= problem.lower
        if problem.upper is not None:
            visible &= distance <= problem.upper
        if chunk := problem.attention_chunk:
            key = columns.positions[None, None, None]
            visible &= key // chunk == (key - distance) // chunk
        if problem.segment_ids_q is not None and problem.segment_ids_k is not None:
            row_ids = rows.slice(problem.segment_ids_q, 1)[:, None, :, None]
            visible &= row_ids == columns.slice(problem.segment_ids_k, 1)[:, None, None, :]
        if problem.bias is not None:
            bias = lax.dynamic_slice(problem.bias, *bias_window(problem.bias, rows, columns))
            if bias.dtype == jnp.bool_:
                visible &= bias
            else:
                scores += bias.astype(scores.dtype)
        if problem.mask_cells is not None:
            scores = cells.hide(scores, problem, rows.positions, columns.positions)
        return jnp.where(visible, scores, -jnp.inf), derivative

    def drop(self, weights: Array, rows: Block, columns: Block) -> Array:
        if self.problem.rng_state is None:
            return weights
        keep = keep_mask(
            self.problem, self.sequences, weights.shape[1], rows.positions, columns.positions
        )
        return jnp.where(keep, weights / (1 - self.problem.dropout_p), 0)


def fold_runs(
    q: Array,
    k: Array,
    problem: Problem,
    tile: int,
    visit: Callable[[Run, State], State],
    state: State,
) -> State:
    def visit_index(index: Array, state: State) -> State:
        return visit(Run.at(index, q, k, problem, tile), state)

    if problem.cu_seqlens_q is None:
        return visit_index(jnp.int32(0), state)
    count = problem.cu_seqlens_q.size - 1
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), visit_index, state)


def bias_window(bias: Array, rows: Block, columns: Block) -> tuple[list[Array], list[int]]:
    """The start and the shape of the part of `bias` that a tile uses."""
    starts, shape = [jnp.int32(0)] * 4, list(bias.shape)
    for axis, block in ((2, rows), (3, columns)):
        if bias.shape[axis] != 1:
            starts[axis], shape[axis] = block.start, block.positions.size
    return starts, shape


def _product(subscripts: str, a: Array, b: Array) -> Array:
    if b.dtype == jnp.float16 and local_devices("rocm"):
        b = b.astype(jnp.float32)  # gfx90a would read small fp16 weights as 0
    # JAX's own default would round fp32 operands to TF32 or bf16 on an accelerator.
    exact = b.dtype.itemsize >= 4 and jax.default_matmul_precision.value is None
    return jnp.einsum(
        subscripts,
        a.astype(b.dtype),
        b,
        precision=lax.Precision.HIGHEST if exact else None,
        preferred_element_type=accumulator_dtype(b),
    )


def _split_heads(x: Array, axis: int, kv_heads: int) -> Array:
    return x.reshape(*x.shape[:axis], kv_heads, x.shape[axis] // kv_heads, *x.shape[axis + 1 :])


def head_products(queries: Array, keys: Array) -> Array:
    """(B, Q, H, D) and (B, K, Hk, D) give (B, H, Q, K)."""
    grouped = _product("bqhgd,bkhd->bhgqk", _split_heads(queries, 2, keys.shape[2]), keys)
    return lax.collapse(grouped, 1, 3)


def sum_over_keys(weights: Array, keys: Array) -> Array:
    """(B, H, Q, K) and (B, K, Hk, D) give (B, Q, H, D)."""
    grouped = _product("bhgqk,bkhd->bqhgd", _split_heads(weights, 1, keys.shape[2]), keys)
    return lax.collapse(grouped, 2, 4)


def sum_over_queries(weights: Array, queries: Array, kv_heads: int) -> Array:
    """(B, H, Q, K) and (B, Q, H, D) give (B, K, Hk, D)."""
    return _product(
        "bhgqk,bqhgd->bkhd", _split_heads(weights, 1, kv_heads), _split_heads(queries, 2, kv_heads)
    )
