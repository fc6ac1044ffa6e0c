"""The calls with which kernels check themselves on first use, as data for either framework."""

from __future__ import annotations

from collections.abc import Mapping
from math import sin
from typing import Any, NamedTuple

# Of a result's largest magnitude. A few bf16 roundings fit, and a misplaced tile does not.
TOLERANCE = 0.02


class Trial(NamedTuple):
    """Normal q, k and v, whose shapes leave out the head size, and fields of a `Problem`."""

    name: str
    q_shape: tuple[int, ...]
    kv_shape: tuple[int, ...]
    numbers: Mapping[str, Any] = {}
    # Each as its dtype's name and a nested list.
    arrays: Mapping[str, tuple[str, list[Any]]] = {}
    # Keys that each sequence appends, or all together if packed, with rotary embedding.
    appended: int = 0
    # Of the new keys, in place of their slots.
    positions: tuple[int, ...] = ()
    has_backward: bool = True
    # Of the output's gradient, for each head.
    dout_scales: tuple[float, ...] = (1.0,)
    scale_sign: int = 1
    # Whether k and v are rounded to e4m3.
    fp8: bool = False

    def shapes(self, head_dim: int, value_dim: int) -> dict[str, tuple[int, ...]]:
        return {
            "q": (*self.q_shape, head_dim),
            "k": (*self.kv_shape, head_dim),
            "v": (*self.kv_shape, value_dim),
            "dout": (*self.q_shape, value_dim),
        }

    def options(self, head_dim: int) -> dict[str, Any]:
        return {"scale": self.scale_sign * head_dim**-0.5, **self.numbers}


_SLOPES_AND_SINK = {"alibi_slopes": ("float32", [0.05, 0.2]), "sink": ("float32", [1.0, -1.0])}
_IDS = ("int64", [[token // 33 for token in range(70)]])
_DOCUMENTS = ("int64", [[token // 64 for token in range(170)]])
_BIAS = [[[[sin(h + i * j) for j in range(70)] for i in range(70)] for h in range(2)]]
_TREE = [[j in path for j in range(5)] for path in ([0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4])]
# Of 70 queries and 130 keys. The bitmap keeps key j of query i if j <= i.
_CELLS = ("int32", [[[[2, 0, 1], [1, 2, 0]]]])
_WORDS = [
    [[(x + 2**31) % 2**32 - 2**31 for x in (row, row >> 32)] for row in rows]
    for rows in ([(2 << i) - 1 for i in range(64)], [-(1 << j) for j in range(64)])
]
_BITMAPS = ("int32", [[[[0, 0]] * 64] * 2, [[[-1, -1]] * 64] * 2, _WORDS])
_SPARSE_CELLS = ("int32", [[[[2, 0, 1], [0, 0, 1], [1, 1, 0]], [[1, 0, 0], [0, 0, 0], [1, 0, 2]]]])
_DESCALES = {
    "k_descale": ("float32", [[0.5, 1.5], [1.0, 0.7]]),
    "v_descale": ("float32", [[2.0, 0.6], [1.3, 1.0]]),
}
_INTERVALS = ("int32", [[[[[j // 2, j // 2 + 9], [65, j]] for j in range(130)]]])

# Between them, these have every option. A backend gets those that it takes.
COMMON = (
    Trial("causal", (1, 141, 2), (1, 167, 2), {"upper": 0}),
    Trial(
        "packed",
        (160, 2),
        (160, 1),
        {"lower": -70, "upper": 9, "softcap": 3.0, "dropout_p": 0.25},
        {
            "cu_seqlens_q": ("int32", [0, 19, 19, 157]),
            "cu_seqlens_k": ("int32", [0, 5, 11, 160]),
            "rng_state": ("int64", [1, 2]),
            **_SLOPES_AND_SINK,
        },
    ),
    Trial(
        "bias",
        (1, 70, 2),
        (1, 70, 1),
        arrays={"bias": ("float32", _BIAS), "segment_ids_q": _IDS, "segment_ids_k": _IDS},
    ),
    Trial(
        "bitmap",
        (1, 70, 2),
        (1, 130, 1),
        {"attention_chunk": 100},
        {"mask_cells": _CELLS, "mask_bitmaps": _BITMAPS},
    ),
    Trial(
        "interval",
        (1, 70, 2),
        (1, 130, 1),
        arrays={"mask_cells": ("int32", [[[[2] * 3] * 2]]), "mask_intervals": _INTERVALS},
    ),
    # Some matrix instructions read fp16's subnormals as zero. One head's sink makes its weights as
    # small as a very long sequence would, and the other's dout is as small: their gradients match.
    Trial(
        "subnormal",
        (1, 16, 2),
        (1, 16, 2),
        arrays={"sink": ("float32", [12.5, 0.0])},
        dout_scales=(1.0, 2**-14),
    ),
    Trial(
        "decode",
        (2, 3, 2),
        (2, 600, 1),
        {"upper": 0, "softcap": 3.0},
        {"seqused_k": ("int32", [590, 77]), **_SLOPES_AND_SINK},
        has_backward=False,
    ),
)
# Only PyTorch's front end has these fields.
TORCH_ONLY = (
    Trial(
        "paged append",
        (2, 2, 2),
        (6, 48, 1),
        {"upper": 0, "num_splits": 2},
        {"seqused_k": ("int32", [95, 7]), "block_table": ("int32", [[4, 0, 3], [1, 5, 2]])},
        appended=2,
        has_backward=False,
    ),
    Trial(
        "packed append",
        (77, 2),
        (8, 24, 1),
        {"upper": 0},
        {
            "cu_seqlens_q": ("int32", [0, 1, 1, 72, 75]),
            "seqused_k": ("int32", [50, 3, 0, 22]),
            "block_table": ("int32", [[4, 0, 3], [3, 3, 3], [1, 5, 2], [7, 6, 6]]),
        },
        appended=77,
        positions=tuple(token * 37 % 101 for token in range(77)),
        has_backward=False,
    ),
    Trial(
        "indexed",
        (2, 1, 2),
        (3, 90, 1),
        arrays={"cache_batch_idx": ("int32", [2, 0]), "leftpad_k": ("int32", [7, 70])},
        has_backward=False,
    ),
    Trial(
        "shard",
        (1, 70, 2),
        (1, 50, 1),
        {"upper": 3, "bottom_right": False, "row_offset": 20, "col_offset": 5},
        {"seqused_q": ("int32", [61]), **_SLOPES_AND_SINK},
        scale_sign=-1,
    ),
    Trial(
        "draft tree",
        (2, 5, 2),
        (2, 70, 1),
        arrays={"seqused_k": ("int32", [66, 4]), "tree_mask": ("bool", [_TREE])},
        has_backward=False,
    ),
    Trial(
        "FP8 append",
        (2, 2, 4),
        (6, 48, 2),
        {"upper": 0, "attention_chunk": 80, "num_splits": 2},
        {
            "seqused_k": ("int32", [140, 70]),
            "block_table": ("int32", [[4, 0, 3], [1, 5, 2]]),
            **_DESCALES,
        },
        appended=2,
        has_backward=False,
        fp8=True,
    ),
    Trial(
        "paged prefill",
        (1, 128, 32),
        (3, 16, 1),
        arrays={"seqused_k": ("int32", [41]), "block_table": ("int32", [[2, 0, 1]])},
        has_backward=False,
    ),
)
# So many sequences that NVIDIA's router gives them the kernels for short ones.
SM80_ONLY = (Trial("short", (16, 9, 2), (16, 13, 2), {"upper": 0}),)
# Its prompt reaches the forward, and its single token the decode kernel without masks.
SM80_IN_TORCH = (
    Trial(
        "FP8 mixed batch",
        (129, 32),
        (4, 16, 2),
        arrays={
            "cu_seqlens_q": ("int32", [0, 128, 129]),
            "seqused_k": ("int32", [41, 20]),
            "block_table": ("int32", [[2, 0, 1], [3, 1, 1]]),
            **_DESCALES,
        },
        has_backward=False,
        fp8=True,
    ),
)
# Paths that only the HIP kernels have.
HIP_ONLY = (
    # Scores so far apart that a later tile makes the plain forward rescale.
    Trial("sharp", (1, 70, 2), (1, 200, 2), {"scale": 1.0}, has_backward=False),
    # Both passes leap over an empty cell, each head over its own.
    Trial(
        "sparse",
        (1, 130, 2),
        (1, 130, 1),
        arrays={"mask_cells": _SPARSE_CELLS, "mask_bitmaps": _BITMAPS},
    ),
    # Its gradient is summed in registers, and the documents hide whole tiles.
    Trial(
        "key bias",
        (1, 170, 2),
        (1, 170, 1),
        arrays={
            "bias": ("bfloat16", [[[[sin(j) for j in range(170)]]]]),
            **dict.fromkeys(("segment_ids_q", "segment_ids_k"), _DOCUMENTS),
        },
    ),
)
