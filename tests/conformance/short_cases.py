"""Cases whose keys fit one tile of NVIDIA's kernels for short sequences.

Those take a call only if it has several sequences or heads for each multiprocessor. So the cases
suit a GPU of one, as they are, and `crowded` makes them suit a real one.
"""

import itertools

import torch

from conformance.catalog import OFFSETS, PACKED_OPTIONS
from flash_attn._verify.cases import Case

_GROUPED = {"heads": 6, "kv_heads": 2}
# Most fit the first tile, some the second, and two neither: one by its keys and one by its queries.
PACKED = Case(
    "",
    (3, 16, 0, 1, 9, 17, 2, 4, 1, 7, 5, 140, 2, 0, 1, 1),
    (3, 16, 5, 0, 2, 40, 135, 4, 1, 7, 9, 3, 1, 0, 2, 6),
    spare_tokens=3,
)


def _shapes():
    yield Case("one-token", 1, head_dim=8, batch=40)
    yield Case("temporal", 16, batch=5, heads=3)
    yield Case("causal-d40", 31, causal=True, head_dim=40, dtype=torch.float16)
    yield Case("d128-v64", 9, 64, head_dim=128, value_dim=64, causal=True)
    yield Case("d19-v72", 20, 13, head_dim=19, value_dim=72, causal=True)
    yield Case("window", 50, 60, window=(7, 2), head_dim=32)
    yield Case("many-queries", 150, 30, batch=1, head_dim=32, bias="1hqk")
    yield Case("gqa", 13, 16, batch=4, causal=True, sink=True, lse_gradient=True, **_GROUPED)
    yield Case("mqa", 2, 20, heads=23, kv_heads=1)
    yield Case("bounds", 20, 30, bounds=(3, 9), bottom_right=False)
    used = {"q_used": (20, 0, 7, 9), "k_used": (3, 30, 0, 30)}
    yield Case("used", 20, 30, batch=4, causal=True, bias="1hqk", **used)


def _medium():
    yield Case("vit", 197, batch=1, sink=True, lse_gradient=True)
    yield Case("cross", 530, 77, batch=1, head_dim=40)
    yield Case("causal-gqa", 70, 120, batch=1, causal=True, dtype=torch.float16, **_GROUPED)
    yield Case("window-d48", 140, 100, window=(30, 5), head_dim=48, value_dim=56)
    used = {"q_used": (90, 0, 33), "k_used": (129, 200, 0)}
    yield Case("medium-used", 90, 200, batch=3, heads=1, **used)
    lengths = ((70, 0, 131, 9, 40, 2, 1, 3, 1), (100, 3, 140, 0, 140, 1, 2, 70, 5))
    yield Case(
        "medium-packed", *lengths, kv_heads=1, k_used=(99, 3, 140, 0, 77, 1, 2, 9, 5), causal=True
    )


def _options():
    base = Case("", 10, 27, batch=3, **_GROUPED)
    yield base.but(
        name="all-options", causal=True, bias="bhqk", bias_dtype=torch.bool, **PACKED_OPTIONS
    )
    yield base.but(name="negative-scale", scale=-0.2, causal=True)
    yield base.but(name="offsets", alibi="h", dropout_p=0.3, offsets=OFFSETS)
    yield Case("dropout", 60, dropout_p=0.2, head_dim=32, dtype=torch.float16)
    yield base.but(name="key-mask", bias="b11k", bias_dtype=torch.bool)
    swin = Case("swin", 49, batch=7, heads=3, head_dim=32, bias="1hqk")
    yield swin
    yield swin.but(name="swin-deterministic", deterministic=True, bias_holes=True)
    for pattern, dtype in (("1hqk", torch.float32), ("11qk", torch.float16), ("bhqk", None)):
        biased = {"bias": pattern, "bias_dtype": dtype, "deterministic": True}
        yield base.but(name=f"bias-{pattern}-deterministic", **biased)
    yield base.but(name="bias-softcap", bias="1hqk", softcap=3.0)
    yield base.but(name="bias-keys", bias="1h1k", deterministic=True)
    yield base.but(name="bias-b1qk", bias="b1qk", bias_holes=True)
    yield base.but(name="bias-many-rows", q_length=20, bias="1hqk")


def _packed():
    yield PACKED.but(name="packed", heads=1, head_dim=32, causal=True)
    yield PACKED.but(name="packed-gqa", heads=3, kv_heads=1, window=(9, 2), **PACKED_OPTIONS)
    used = {"q_used": (3, 30, 0, 5), "k_used": (2, 8, 66, 0)}
    yield Case("packed-used", (3, 33, 2, 5), (2, 90, 70, 4), heads=1, **used)


CASES = [
    case.but(name=f"short-{case.name}")
    for case in itertools.chain(_shapes(), _options(), _packed())
]
# Only sm90 has kernels for these.
MEDIUM = list(_medium())


def crowded(case, slices=700):
    """The case's sequences, repeated until they have that many KV heads in all."""
    sequences = len(case.q_length) if case.packed else case.batch
    times = -(-slices // (sequences * (case.kv_heads or case.heads)))
    lists = {name: getattr(case, name) for name in ("q_length", "k_length", "q_used", "k_used")}
    repeated = {name: x * times for name, x in lists.items() if isinstance(x, tuple)}
    return case.but(batch=case.batch * times, **repeated)
