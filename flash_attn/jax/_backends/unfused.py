"""Blockwise attention in plain JAX, for every platform, dtype and option. Internal.

The algorithm is FlashAttention-2's (Dao, 2023): an online softmax forward, and a backward that
recomputes each tile's probabilities from the LSE.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, for_each_type
from flash_attn._core.coarse_lse import AGREEMENT, COARSE
from flash_attn.jax._backends.problem import (
    Gradients,
    Problem,
    accumulator_dtype,
    lse_shape,
    nan_unless,
    sum_to_shape,
)
from flash_attn.jax._backends.tiles import (
    Block,
    Run,
    bias_window,
    fold_runs,
    head_products,
    sum_over_keys,
    sum_over_queries,
)

Softmax = tuple[Array, Array]  # row maximum, row sum


@dataclass(frozen=True)
class Unfused:
    tile: int = 256
    # How often each key head is repeated, so that more devices can each have a whole one.
    key_copies: int = 1

    def machine_refusal(self) -> str | None:
        return None

    def capabilities(self) -> tuple[Capability, ...]:
        dtypes = ("float16", "bfloat16", "float32", "float64")
        return for_each_type(dtypes, features.TRAINING - {"offsets"} | features.PATTERNS)

    def forward(self, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
        k, v = self._copied(k), self._copied(v)
        if problem.packed:
            q, k, v = q[None], k[None], v[None]
        out, lse = fold_runs(
            q,
            k,
            problem,
            self.tile,
            lambda run, state: run.fold_queries(
                lambda rows, state: _forward_rows(run, rows, q, k, v, *state), state
            ),
            (
                jnp.zeros_like(q, shape=(*q.shape[:3], v.shape[3])),
                jnp.full_like(q, -jnp.inf, accumulator_dtype(q), lse_shape(q)),
            ),
        )
        out, lse = (_poison(x, q, k, problem) for x in (out, lse))
        return (out[0], lse[0]) if problem.packed else (out, lse)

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
    ) -> Gradients:
        wide = lse.dtype
        k, v = self._copied(k), self._copied(v)
        delta = jnp.sum(dout.astype(wide) * out.astype(wide), -1).swapaxes(-1, -2)
        if dlse is not None:
            delta -= dlse
        if problem.packed:
            dout, q, k, v, lse, delta = (x[None] for x in (dout, q, k, v, lse, delta))
        dbias = None
        if needs_dbias and problem.bias is not None:
            dbias = jnp.zeros_like(problem.bias, wide)
        sums = fold_runs(
            q,
            k,
            problem,
            self.tile,
            lambda run, sums: run.fold_queries(
                lambda rows, sums: _backward_rows(run, rows, dout, q, k, v, lse, sums), sums
            ),
            Gradients(
                jnp.zeros_like(q), jnp.zeros_like(k, wide), jnp.zeros_like(v, wide), delta, dbias
            ),
        )
        totals = sums.dq, self._sum_copies(sums.dk), self._sum_copies(sums.dv)
        dq, dk, dv = (_poison(x.astype(q.dtype), q, k, problem) for x in totals)
        gradients = Gradients(dq, dk, dv, delta, sums.dbias)
        return jax.tree.map(lambda x: x[0], gradients) if problem.packed else gradients

    def _copied(self, x: Array) -> Array:
        return x if self.key_copies == 1 else jnp.repeat(x, self.key_copies, -2)

    def _sum_copies(self, x: Array) -> Array:
        if self.key_copies == 1:
            return x
        # One sum over all heads is an all-reduce, where a sum within each group would gather.
        owners = jnp.arange(x.shape[2]) // self.key_copies
        owned = owners[:, None] == jnp.arange(x.shape[2] // self.key_copies)
        return jnp.where(owned[:, :, None], x[:, :, :, None], 0).sum(2)


def finite_shift(maximum: Array) -> Array:
    """What to subtract before `exp`, so that a row without keys gives 0 and not NaN."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)


def row_factor(statistic: Array) -> Array:
    """(B, H, S) as a factor of (B, S, H, D)."""
    return statistic.swapaxes(-1, -2)[..., None]


def _empty_softmax(run: Run, lse_block: Array) -> Softmax:
    """It starts from the sink alone. The sum of 1 decays to 0 if that is -inf."""
    zeros, sink = jnp.zeros_like(lse_block), run.problem.sink
    return zeros + (-jnp.inf if sink is None else sink[None, :, None]), zeros + 1


def _add_scores(softmax: Softmax, scores: Array) -> tuple[Softmax, Array, Array]:
    """The new state, the weights of these scores, and the decay of the earlier ones."""
    old_max, row_sum = softmax
    row_max = jnp.maximum(old_max, scores.max(-1))
    shift = finite_shift(row_max)
    weights, decay = jnp.exp(scores - shift[..., None]), jnp.exp(old_max - shift)
    return (row_max, row_sum * decay + weights.sum(-1)), weights, decay


def _forward_rows(
    run: Run, rows: Block, q: Array, k: Array, v: Array, out: Array, lse: Array
) -> tuple[Array, Array]:
    q_block = rows.read(q)

    def add_keys(columns: Block, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        softmax, weighted = state
        scores, _ = run.scores(q_block, columns.read(k), rows, columns)
        softmax, weights, decay = _add_scores(softmax, scores)
        values = sum_over_keys(run.drop(weights, rows, columns), columns.read(v))
        return softmax, weighted * row_factor(decay) + values

    start = _empty_softmax(run, rows.slice(lse, 2)), jnp.zeros_like(rows.slice(out, 1), lse.dtype)
    (row_max, row_sum), weighted = run.fold_keys(rows, add_keys, start)
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    return (
        rows.write(out, weighted / row_factor(row_sum)),
        rows.write_statistic(lse, row_max + jnp.log(row_sum)),
    )


def _lse_terms(run: Run, rows: Block, q_block: Array, k: Array, lse: Array) -> tuple[Array, Array]:
    """A finite `lse` as a sum of two terms, which keeps what rounding took from a coarse one."""
    is_coarse = jnp.abs(lse) > COARSE

    def add_keys(columns: Block, softmax: Softmax) -> Softmax:
        return _add_scores(softmax, run.scores(q_block, columns.read(k), rows, columns)[0])[0]

    def refined() -> tuple[Array, Array]:
        row_max, row_sum = run.fold_keys(rows, add_keys, _empty_softmax(run, lse))
        log_sum = jnp.log(jnp.where(row_sum == 0, 1, row_sum))
        slack = AGREEMENT * jnp.finfo(lse.dtype).eps * jnp.abs(lse)
        own = is_coarse & (lse - (row_max + log_sum) <= slack)
        return jnp.where(own, row_max, lse), jnp.where(own, log_sum, 0)

    if jax.device_count() > 1:  # where a branch would make the shards of a batch confer
        return refined()
    terms: tuple[Array, Array]
    terms = lax.cond(is_coarse.any(), refined, lambda: (lse, jnp.zeros_like(lse)))
    return terms


def _backward_rows(
    run: Run, rows: Block, dout: Array, q: Array, k: Array, v: Array, lse: Array, sums: Gradients
) -> Gradients:
    q_block, dout_block = rows.read(q), rows.read(dout)
    lse_block = rows.slice(lse, 2)
    attends = rows.owned[:, None] & (lse_block != -jnp.inf)
    shift, rest = _lse_terms(run, rows, q_block, k, jnp.where(attends, lse_block, 0))
    delta = jnp.where(attends, rows.slice(sums.delta, 2), 0)[..., None]
    kv_heads = k.shape[2]

    def add_keys(columns: Block, block: Gradients) -> Gradients:
        k_block = columns.read(k)
        scores, softcap_derivative = run.scores(q_block, k_block, rows, columns)
        weights = jnp.exp(scores - shift[..., None] - rest[..., None])
        dweights = run.drop(head_products(dout_block, columns.read(v)), rows, columns)
        dscores = weights * (dweights - delta)
        dbias = None if block.dbias is None else _add_dbias(block.dbias, dscores, rows, columns)
        if softcap_derivative is not None:
            dscores *= softcap_derivative
        dk = sum_over_queries(dscores, q_block, kv_heads) * run.problem.scale
        dv = sum_over_queries(run.drop(weights, rows, columns), dout_block, kv_heads)
        return block._replace(
            dq=block.dq + sum_over_keys(dscores, k_block),
            dk=columns.add(block.dk, dk),
            dv=columns.add(block.dv, dv),
            dbias=dbias,
        )

    block = run.fold_keys(rows, add_keys, sums._replace(dq=jnp.zeros_like(q_block, lse.dtype)))
    return block._replace(dq=rows.write(sums.dq, block.dq * run.problem.scale))


def _add_dbias(dbias: Array, dscores: Array, rows: Block, columns: Block) -> Array:
    starts, shape = bias_window(dbias, rows, columns)
    total = lax.dynamic_slice(dbias, starts, shape) + sum_to_shape(dscores, dbias.shape)
    return lax.dynamic_update_slice(dbias, total, starts)


def _poison(x: Array, q: Array, k: Array, problem: Problem) -> Array:
    """`x` with NaN in the batch entries that depend on an index out of range."""
    for rows, starts, used in (
        (q.shape[1], problem.cu_seqlens_q, problem.seqused_q),
        (k.shape[1], problem.cu_seqlens_k, problem.seqused_k),
    ):
        if starts is not None:
            lengths = jnp.diff(starts)
            valid = (starts[:-1] >= 0) & (lengths >= 0) & (starts[1:] <= rows)
            if used is not None:
                valid &= (used >= 0) & (used <= lengths)
            x = nan_unless(valid.all(), x)
        elif used is not None:
            valid = (used >= 0) & (used <= rows)
            x = nan_unless(jnp.expand_dims(valid, range(1, x.ndim)), x)
    return x
