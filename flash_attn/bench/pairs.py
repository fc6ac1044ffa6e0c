"""Calls that should cost what a neighbour does, for the work in each. Internal, free of torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flash_attn.bench.cell import Cell

Sequences = Sequence[tuple[int, int]]


def beside_its_parts(cell: Cell, *parts: Sequences) -> Cell:
    """A mixed batch, compared with one call for each part."""
    return replace(cell, neighbours=tuple(cell.with_sequences(part) for part in parts))


def serving_pairs() -> list[Cell]:
    def call(queries: int, keys: int, extra: str = "decode", **changes: Any) -> Cell:
        cell = Cell("", False, 1, queries, keys, 32, 8, 128, causal=queries > 1, extra=extra)
        return replace(cell, **changes)

    def mixed(chunk: tuple[int, int], decodes: int, keys: int) -> Cell:
        singles = [(1, keys)] * decodes
        cell = call(*chunk, "paged").with_sequences([chunk, *singles])
        return beside_its_parts(cell, [chunk], singles)

    pairs = {
        "group-71": _pair(call(1, 8192, batch=16, heads=71, kv_heads=1, head_dim=64), heads=64),
        "queries-17": _pair(call(17, 65536), seqlen_q=16),
        "queries-65": _pair(call(65, 100_000, heads=1, kv_heads=1, head_dim=64), seqlen_q=64),
        "queries-128": _pair(call(128, 65536, "paged"), seqlen_q=127),
        "keys-255": _pair(call(1, 255, batch=256), seqlen_k=256),
        "key-mask": _pair(
            call(1, 32768, "padding", cache_lengths=(32700,)), extra="", cache_lengths=()
        ),
        "segment-ids": _pair(call(1, 32768, "one-segment"), extra=""),
        "varlen": _pair(call(1, 32768, "varlen"), extra=""),
        **{
            f"page-{size}": _pair(call(2048, 8192, "paged", page_size=size), extra="decode")
            for size in (256, 16, 1)
        },
        "2k-with-63": mixed((2048, 8192), 63, 4096),
        "4k-with-128": mixed((4096, 8192), 128, 8192),
        "512-with-128k": mixed((512, 1024), 1, 131072),
        "pool-d100": _pair(call(1, 64, "paged", head_dim=100, pool_pages=20_000), head_dim=104),
    }
    return [_named(cell, "serving", name) for name, cell in pairs.items()]


def training_pairs() -> list[Cell]:
    def call(batch: int, length: int, heads: int, head_dim: int, **changes: Any) -> Cell:
        return replace(Cell("", False, batch, length, length, heads, heads, head_dim), **changes)

    packed = call(1, 400_000, 32, 128, kv_heads=8, extra="packed", lengths=(4,) * 100_000)
    as_batch = call(100_000, 4, 32, 128, kv_heads=8, called_by="sdpa")
    forward = {
        "short-gqa": _pair(call(41, 136, 32, 128, kv_heads=2), called_by="fa3"),
        "packed-4": replace(packed, neighbours=(as_batch,)),
        "bias-2047": _pair(call(4, 2047, 16, 64, extra="bias"), seqlen_q=2048, seqlen_k=2048),
        "bias-fp32": _pair(call(4, 2048, 16, 64, extra="bias-fp32"), extra="bias"),
        "bias-bool": _pair(call(4, 2048, 16, 64, extra="bias-bool"), extra="bias"),
        "rising": _pair(call(2, 8192, 16, 128, extra="rising"), extra=""),
        "falling": _pair(call(2, 8192, 16, 128, extra="falling"), extra=""),
    }
    swin = call(512, 49, 3, 32, extra="bias-grad+deterministic")
    backward = {
        "one-kv-head": _pair(call(4, 6377, 16, 64, kv_heads=1, causal=True), called_by="fa4"),
        "two-kv-heads": _pair(call(1, 16147, 16, 96, kv_heads=2, causal=True), called_by="fa4"),
        "bias-grad": _pair(call(4, 2048, 16, 64, extra="bias-grad"), extra="bias"),
        "bias-grad-deterministic": _pair(swin, extra="bias-grad", called_by="sdpa"),
    }
    both = {
        "d16": _pair(call(8, 4096, 8, 16), head_dim=32),
        "d100": _pair(call(4, 4096, 8, 100), head_dim=104),
        "softcap": _pair(call(2, 8192, 16, 128, extra="softcap"), extra=""),
        "alibi": _pair(call(2, 8192, 16, 64, extra="alibi"), extra=""),
        "segment-ids": _pair(call(2, 8192, 16, 64, causal=True, extra="one-segment"), extra=""),
        "causal-mask": _pair(call(2, 8192, 16, 128, extra="mask-causal"), extra="", causal=True),
    }
    passes = [*(forward | both).items(), *((n, _backward(c)) for n, c in (backward | both).items())]
    return [_named(cell, "training", name) for name, cell in passes]


def _pair(cell: Cell, **changes: Any) -> Cell:
    return replace(cell, neighbours=(replace(cell, **changes),))


def _backward(cell: Cell) -> Cell:
    return replace(cell, backward=True, neighbours=tuple(map(_backward, cell.neighbours)))


def _named(cell: Cell, kind: str, name: str) -> Cell:
    return replace(cell, name=f"{kind}-pair-{name}", family=f"{kind}-pairs")
