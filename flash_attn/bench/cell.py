"""What is timed: a shape and a pass, and the work that it holds. Internal, and free of torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from flash_attn.bench.mask_rules import RULES, Rule

GROUPS = ("fwd", "bwd", "decode")
SERVE, RANDOM_SERVE = "serve", "random-serve"
# Wide heads, and FP8.
WIDE = ("wide-mla", "wide-d512", "wide-sparse", "kv8", "fp8")
# Scored against the peers, and plotted, each apart from the others.
SCORE_GROUPS = (
    *GROUPS,
    *("awkward-fwd", "awkward-bwd", SERVE, "model", "model-fp32", "mask"),
    *WIDE,
    *("random-fwd", "random-bwd", RANDOM_SERVE),
)
DROPOUT_P = 0.1
SOFTCAP = 50.0
PAGE_SIZE = 16
BYTES_PER_ELEMENT = {"bfloat16": 2, "float16": 2, "float32": 4}
# The highest rates seen on an H100 80GB HBM3.
PEAK_FLOPS_PER_US = 835e6
PEAK_BYTES_PER_US = 3.2e6


@dataclass(frozen=True)
class Cell:
    """One shape and one pass."""

    name: str
    backward: bool
    batch: int
    seqlen_q: int
    seqlen_k: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False
    window_left: int = -1
    # The kinds of docs/benchmarking.md, joined by "+".
    extra: str = ""
    dtype: str = "bfloat16"
    # V's head size, if that is not `head_dim`.
    head_dim_v: int | None = None
    # The sequences of a packed or segmented cell, which sum to `seqlen_q`.
    lengths: tuple[int, ...] = ()
    # The used keys of a cache or a padded batch, if they are not all `seqlen_k`.
    cache_lengths: tuple[int, ...] = ()
    # The packed queries of a paged cell, if they are not all `seqlen_q`.
    query_lengths: tuple[int, ...] = ()
    page_size: int = PAGE_SIZE
    # The pool has at least so many pages, used or not.
    pool_pages: int = 0
    # The tensors in e4m3: "kv" or "qkv".
    fp8: str = ""
    # Whether V is a view of K.
    latent: bool = False
    # If not 0, each token attends to so many of its sequence's keys, given as `indices`.
    chosen: int = 0
    # The group that it is summed up in, if that is not its pass.
    family: str = ""
    # A forward whose inputs require gradients, so that autograd prepares a backward.
    trains: bool = False
    # A backward that is timed together with its forward.
    whole_step: bool = False
    # If there are any, it is compared with these calls, made in a row, in place of the peers.
    neighbours: tuple[Cell, ...] = ()
    # The peer that makes a neighbour's call, if we do not.
    called_by: str = ""
    # Each peer's time on an H100 80GB HBM3, for the cells of h100_peers.csv.
    recorded_us: dict[str, float] = field(default_factory=dict, compare=False)
    # The best peer's time on that card, for the cells of h100_survey.csv.
    surveyed_us: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def extras(self) -> set[str]:
        return set(self.extra.split("+")) - {""}

    @property
    def decodes(self) -> bool:
        return self.extra in ("decode", "paged", "append")

    @property
    def serves(self) -> bool:
        """Whether it is an engine's paged call, for which peers may read a dense cache."""
        return self.family in (SERVE, RANDOM_SERVE) or (self.decodes and self.family in WIDE)

    @property
    def group(self) -> str:
        return "decode" if self.decodes else "bwd" if self.backward else "fwd"

    @property
    def score_group(self) -> str:
        return self.family or self.group

    @property
    def value_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def dropout_p(self) -> float:
        return DROPOUT_P if "dropout" in self.extras else 0.0

    @property
    def softcap(self) -> float:
        return SOFTCAP if "softcap" in self.extras else 0.0

    @property
    def mask_rule(self) -> Rule | None:
        return RULES.get(self.extra)

    @property
    def unit(self) -> str:
        return "GB/s" if self.decodes and not self.serves else "TFLOP/s"

    def sequences(self) -> list[tuple[int, int]]:
        """Each sequence's number of queries and of keys."""
        if self.lengths:
            return [(length, length) for length in self.lengths]
        queries = self.query_lengths or [self.seqlen_q] * self.batch
        return list(zip(queries, self.cache_lengths or [self.seqlen_k] * self.batch, strict=True))

    def with_sequences(self, sequences: Sequence[tuple[int, int]]) -> Cell:
        """The same paged call on other sequences."""
        queries, keys = zip(*sequences, strict=True)
        return replace(
            self,
            batch=len(sequences),
            seqlen_q=max(queries),
            seqlen_k=max(keys),
            query_lengths=queries if len(set(queries)) > 1 else (),
            cache_lengths=keys if len(set(keys)) > 1 else (),
        )

    def in_dtype(self, dtype: str) -> Cell:
        if dtype == self.dtype or "fp32" in self.extras:
            return self
        neighbours = tuple(cell.in_dtype(dtype) for cell in self.neighbours)
        return replace(self, dtype=dtype, neighbours=neighbours, recorded_us={}, surveyed_us={})

    def flops(self) -> float:
        pairs = sum(n * self._visible_pairs(*size) for size, n in Counter(self.sequences()).items())
        channels = self.head_dim + self.value_dim
        return (5.0 if self.backward else 2.0) * pairs * self.heads * channels

    def kv_bytes(self) -> int:
        reach = self.window_left + self.seqlen_q if self.window_left >= 0 else self.seqlen_k
        keys = sum(min(length, reach) for _, length in self.sequences())
        if self.chosen:
            keys = sum(min(rows * self.chosen, length) for rows, length in self.sequences())
        channels = self.head_dim + (0 if self.latent else self.value_dim)
        return keys * self.kv_heads * channels * (1 if self.fp8 else BYTES_PER_ELEMENT[self.dtype])

    def moved_bytes(self) -> int:
        """Of q, k, v and out, and in a backward of their gradients and a bias's too."""
        queries = sum(length for length, _ in self.sequences())
        forward = self.kv_bytes() + queries * self.heads * self._bytes_of_two_rows()
        if not self.backward:
            return forward
        dbias = self.heads * self.seqlen_q * self.seqlen_k if "bias-grad" in self.extras else 0
        return 2 * forward + dbias * BYTES_PER_ELEMENT[self.dtype]

    def rate(self, microseconds: float) -> float:
        """The speed, in `unit`, of a call that takes this long."""
        work = self.kv_bytes() / 1e3 if self.unit == "GB/s" else self.flops() / 1e6
        return work / microseconds

    def _bytes_of_two_rows(self) -> int:
        return (self.head_dim + self.value_dim) * BYTES_PER_ELEMENT[self.dtype]

    def _visible_pairs(self, queries: int, keys: int) -> int:
        if self.chosen:
            return queries * self.chosen
        if rule := self.mask_rule:
            return sum(rule.seen(query, keys) for query in range(queries))
        pairs = 0
        for diagonal in range(keys - queries, keys):
            first = max(diagonal - self.window_left, 0) if self.window_left >= 0 else 0
            end = diagonal + 1 if self.causal else keys
            pairs += max(end - first, 0)
        return pairs


def floor_us(*cells: Cell) -> float:
    """The least time for their work on an H100: its FLOPs or its bytes, whichever takes longer."""
    flops = sum(cell.flops() / (2 if cell.fp8 == "qkv" else 1) for cell in cells)
    moved = sum(map(Cell.moved_bytes, cells))
    return max(flops / PEAK_FLOPS_PER_US, moved / PEAK_BYTES_PER_US)
