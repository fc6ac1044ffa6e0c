"""The shared small cases, and more for the edges of these kernels' own tiles."""

import torch
from conformance.catalog import DENSE_OPTIONS, OFFSETS, PACKED_OPTIONS, SMALL

from flash_attn._verify.cases import Case

# Tiles are 128 rows by 512 keys. Two cores split the keys if the query heads are odd in number.
_CROSSING = Case("", 530, 650, batch=1, heads=1, head_dim=32)
LONG = Case("2048", 2048, batch=1, heads=1, head_dim=128, causal=True)
FP32 = _CROSSING.but(name="fp32-all-options", dtype=torch.float32, causal=True, **DENSE_OPTIONS)
PACKED_ACROSS_TILES = _CROSSING.but(
    name="packed-across-tiles", q_length=(140, 400), k_length=(500, 90), **PACKED_OPTIONS
)

BOTH_FRONT_ENDS = [*SMALL, LONG, FP32]
TILE_EDGES = [
    _CROSSING.but(name="three-units", heads=3, bias="11qk", dtype=torch.float16),
    _CROSSING.but(name="one-spare-row-and-key", q_length=513, k_length=513, bias="11qk"),
    _CROSSING.but(name="window-skips-tiles", q_length=1100, k_length=1100, window=(130, 0)),
    _CROSSING.but(name="whole-tiles-hidden", k_length=1100, bias="11qk", bias_holes=True),
    _CROSSING.but(
        name="used-top-left", k_used=(513,), q_used=(129,), bottom_right=False, causal=True
    ),
    _CROSSING.but(name="used-moves-diagonal", q_used=(20,), window=(40, 0), sink=True),
    PACKED_ACROSS_TILES.but(name="packed-group-across-tiles", heads=4, kv_heads=1),
    Case("head-size-1", 130, batch=1, head_dim=1, value_dim=3),
    Case("packed-no-sequences", (), spare_tokens=4, sink=True),
    Case("packed-no-keys-sink", (3, 9), (0, 0), sink=True, lse_gradient=True),
    Case("no-keys-sink", 9, 0, q_used=(9, 4), sink=True, lse_gradient=True),
    *(
        _CROSSING.but(name=f"bounds-{lower}-{upper}", bounds=(lower, upper), bottom_right=False)
        for lower, upper in [(7, 3), (None, -128), (None, 385), (0, None), (-126, 510), (900, None)]
    ),
    *(
        Case(
            f"bias-{axes}", 130, 515, heads=4, kv_heads=2, head_dim=8, bias=axes, lse_gradient=True
        )
        for axes in ("bhqk", "b1q1", "1h1k", "1111")
    ),
    Case("bias-bool-rows", 130, bias="1hq1", bias_dtype=torch.bool),
    Case("every-window", 20, 16_000, batch=1, heads=2, head_dim=8, causal=True),
    *(
        Case(f"closing-{keys}", 20, keys, batch=1, heads=2, head_dim=8, causal=causal)
        for keys, causal in [(1024, False), (1025, False), (1540, True), (2047, True)]
    ),
    Case("cores-share-the-middle-kv-head", 70, 90, 1, 6, 3, 8, causal=True, alibi="h", sink=True),
    Case("interior-after-edges", 200, 4000, 1, 4, 2, 8, window=(3000, 10)),
    Case("interior-options", 130, 2700, 1, 2, 1, 8, causal=True, offsets=OFFSETS, **DENSE_OPTIONS),
    Case("several-units", 30, 1700, 1, 8, 8, 8, alibi="h", segments="sorted", sink=True),
    Case("group-of-7", 150, 170, 1, 7, 1, 8, causal=True, sink=True),
    Case("head-size-256", 40, 1100, 1, 2, 2, 256, causal=True),
    Case("head-sizes-192-130", 140, 70, 1, 1, 1, 192, value_dim=130, dtype=torch.float32),
    Case("more-blocks-than-partitions", tuple(i % 3 for i in range(70)), heads=1, head_dim=8),
]
