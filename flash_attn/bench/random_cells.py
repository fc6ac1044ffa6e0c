"""Shapes drawn at random, on which no kernel was tuned. Internal, and free of torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from random import Random

from flash_attn.bench import pairs
from flash_attn.bench.cell import RANDOM_SERVE, Cell

MOST_CACHED_TOKENS = 500_000
# Few queries on many keys would otherwise draw a K of hundreds of gigabytes.
MOST_KEY_ELEMENTS = 1 << 30


def draw(kind: str, count: int, seed: int) -> list[Cell]:
    """The first shapes of a kind are the same for any `count`."""
    draws = Random(f"{kind} {seed}")
    return [cell for n in range(count) for cell in KINDS[kind](f"{kind}-{n:02}", draws)]


def log_uniform(draws: Random, low: float, high: float) -> int:
    return int(low * (high / low) ** draws.random())


def _training(name: str, draws: Random) -> list[Cell]:
    head_dim = draws.choice((32, 48, 64, 64, 64, 80, 96, 128, 128, 128, 128, 160, 256))
    group = draws.choice((1, 1, 1, 2, 4, 5, 7, 8, 16))
    kv_heads = max(log_uniform(draws, 4, 48) // group, 1)
    queries, tokens = log_uniform(draws, 32, 24_000), log_uniform(draws, 4096, 40_000)
    crosses = draws.random() < 0.2
    keys = log_uniform(draws, 64, 8192) if crosses else queries
    causal = not crosses and draws.random() < 0.5
    batch = max(min(tokens // queries, MOST_KEY_ELEMENTS // (keys * kv_heads * head_dim)), 1)
    cell = Cell(name, False, batch, queries, keys, kv_heads * group, kv_heads, head_dim, causal)
    cell = _described(cell, "-causal" if causal else "")
    return [replace(cell, family="random-fwd"), replace(cell, family="random-bwd", backward=True)]


def _serving(name: str, draws: Random) -> list[Cell]:
    sequences = _running_sequences(draws, draws.choice((1, 1, 1, 2, 3, 6, 12, 40, 300)))
    cell = _paged_call(name, draws).with_sequences(sequences)
    return [replace(_described(cell, f"-p{cell.page_size}"), family=RANDOM_SERVE)]


def _mixed(name: str, draws: Random) -> list[Cell]:
    decodes = _running_sequences(draws, draws.choice((1, 1, 1, 1, 2, 3, 6)))
    chunks = []
    for _ in range(draws.choice((1, 1, 2, 3, 4))):
        queries = log_uniform(draws, 64, 4096)
        prefix = log_uniform(draws, 256, 32_768) if draws.random() < 2 / 3 else 0
        chunks.append((queries, prefix + queries))
    sequences = chunks + decodes
    draws.shuffle(sequences)
    call = _paged_call(name, draws)
    cell = _described(call.with_sequences(sequences), f"-p{call.page_size}")
    return [pairs.beside_its_parts(replace(cell, family="mixed"), chunks, decodes)]


def _running_sequences(draws: Random, queries: int) -> list[tuple[int, int]]:
    batch = log_uniform(draws, 1, 160)
    longest = min(log_uniform(draws, 1000, 60_000), MOST_CACHED_TOKENS // batch)
    lengths = [longest, *(log_uniform(draws, longest / 6, longest) for _ in range(batch - 1))]
    draws.shuffle(lengths)
    return [(queries, max(keys, queries)) for keys in lengths]


def _paged_call(name: str, draws: Random) -> Cell:
    """Its heads and pages, as yet without sequences."""
    kv_heads, group = draws.choice((1, 2, 4, 8)), draws.choice((2, 4, 6, 8, 16))
    head_dim, page_size = draws.choice((64, 128, 128, 128, 256)), draws.choice((16, 64, 256))
    heads = (kv_heads * group, kv_heads, head_dim)
    return Cell(name, False, 0, 0, 0, *heads, causal=True, extra="paged", page_size=page_size)


def _described(cell: Cell, suffix: str) -> Cell:
    lengths = f"b{cell.batch}-q{cell.seqlen_q}-k{cell.seqlen_k}"
    heads = f"h{cell.heads}/{cell.kv_heads}-d{cell.head_dim}"
    return replace(cell, name=f"{cell.name}-{lengths}-{heads}{suffix}")


KINDS: dict[str, Callable[[str, Random], list[Cell]]] = {
    "training": _training,
    "serving": _serving,
    "mixed": _mixed,
}
