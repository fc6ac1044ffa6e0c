"""What a kernel is specialised on. Internal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from flash_attn._core.checks import dropout_threshold

Array = Any  # a torch tensor or a JAX array
Problem = Any  # the same framework's Problem

# With `num_splits`, a sequence's bits must not depend on its batch. So every such call is tiled as
# if its sequences had so many rows and keys.
FIXED_ROWS, FIXED_KEYS = 64, 8192
# More packed sequences are tiled as if there were so many. One of them may hold nearly all tokens,
# and in smaller blocks would take more steps than the kernels can count.
MOST_TYPICAL_SEQUENCES = 1 << 15


@dataclass(frozen=True)
class Side:
    """The sizes of the queries, or of the keys."""

    tokens: int  # of the whole tensor
    room: int  # the most that one sequence can have
    typical: int  # what the tiling suits: its room, or the mean if packed
    heads: int

    @staticmethod
    def of(x: Array, offsets: Array | None, sequences: int, pages: int = 1) -> Side:
        if offsets is not None:
            tokens, heads = x.shape[:2]
            among = min(max(sequences, 1), MOST_TYPICAL_SEQUENCES)
            return Side(tokens, tokens, max(-(-tokens // among), 1), heads)
        rows, slots, heads = x.shape[:3]
        return Side(rows * slots, pages * slots, max(pages * slots, 1), heads)


@dataclass(frozen=True)
class Settings:
    """Lengths, seeds and a call's place in a larger one are data, so they compile nothing."""

    sequences: int
    queries: Side
    keys: Side
    head_dim: int
    value_dim: int
    itemsize: int

    scale: float
    softcap: float
    # Clamped, so that all bounds that hide nothing share one compiled kernel.
    lower: int
    upper: int
    bottom_right: bool
    # An element is kept when its 16 random bits reach the threshold.
    drop_threshold: int
    keep_scale: float

    packed: bool
    # No two sequences then share a key, as they may in a cache.
    packed_keys: bool
    segmented: bool
    # Without a score option, segments or dropout.
    plain: bool
    # A bias and a dropout mask differ from head to head, so a tile cannot mix heads.
    heads_apart: bool

    @staticmethod
    def of(q: Array, k: Array, value_dim: int, problem: Problem) -> Settings:
        offsets, table = problem.cu_seqlens_q, problem.block_table
        sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
        queries = Side.of(q, offsets, sequences)
        keys = Side.of(k, problem.cu_seqlens_k, sequences, 1 if table is None else table.shape[1])
        reach = max(queries.room, keys.room)
        segmented = problem.segment_ids_q is not None
        heads_apart = problem.bias is not None or problem.rng_state is not None
        # A bias and segment IDs are padded only for their own windows. No function takes them too.
        if problem.num_splits and problem.bias is None and not segmented:
            tokens = max(FIXED_ROWS >> (queries.heads // keys.heads - 1).bit_length(), 1)
            queries, keys = replace(queries, typical=tokens), replace(keys, typical=FIXED_KEYS)
        return Settings(
            sequences,
            queries,
            keys,
            q.shape[-1],
            value_dim,
            q.dtype.itemsize,
            scale=float(problem.scale),
            softcap=float(problem.softcap),
            lower=-reach if problem.lower is None else min(max(int(problem.lower), -reach), reach),
            upper=reach if problem.upper is None else min(max(int(problem.upper), -reach), reach),
            bottom_right=problem.bottom_right,
            drop_threshold=dropout_threshold(problem.dropout_p),
            keep_scale=1 / (1 - float(problem.dropout_p)),
            packed=offsets is not None,
            packed_keys=problem.cu_seqlens_k is not None,
            segmented=segmented,
            plain=not (heads_apart or segmented or problem.softcap)
            and problem.alibi_slopes is None,
            heads_apart=heads_apart,
        )

    @property
    def group(self) -> int:
        return self.queries.heads // self.keys.heads

    @property
    def banded(self) -> bool:
        return self.upper - self.lower < 2 * max(self.queries.room, self.keys.room)
