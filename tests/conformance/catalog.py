"""The conformance cases.

SMALL reaches every option in a few tiles, for emulated backends. STANDARD crosses tiles of 64, 128
and 192 raggedly. LARGE has more tiles than a GPU has multiprocessors. WIDE is fp32, fp64 and heads
above 256, which most native kernels refuse. SPLIT has so few tiles of queries that a GPU divides
their keys. PATTERNED has chunks and masks, which not every backend takes.
"""

import itertools

import torch

from flash_attn._verify.cases import Case

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPE_NAMES = {FP16: "fp16", BF16: "bf16", FP32: "fp32", FP64: "fp64", torch.bool: "bool"}

PACKED_OPTIONS = {
    "softcap": 4.0,
    "alibi": "bh",
    "sink": True,
    "dropout_p": 0.2,
    "lse_gradient": True,
}
DENSE_OPTIONS = dict(PACKED_OPTIONS, bias="1hqk", segments="sorted")
OFFSETS = (3, 5, 1000, 960)

SMALL = [
    Case("plain", 70, 83, batch=1),
    Case("causal-fp16", 135, batch=1, heads=1, causal=True, dtype=FP16),
    Case("causal-keyless-rows", 70, 20, batch=1, causal=True),
    Case("one-query", 1, 140, heads=4, kv_heads=2, causal=True),
    Case("window", 90, 140, batch=1, heads=1, window=(23, 5)),
    Case("gqa-d128", 40, 70, batch=1, heads=4, kv_heads=2, head_dim=128, causal=True),
    Case("d19-v40", 37, 45, batch=1, head_dim=19, value_dim=40),
    Case("negative-scale", 40, batch=1, causal=True, scale=-0.125),
    Case("packed", (33, 0, 70, 1, 4), (40, 5, 66, 9, 0), kv_heads=1, causal=True, spare_tokens=3),
    Case("softcap", 40, 70, batch=1, softcap=2.0),
    Case("alibi", 40, 70, alibi="bh"),
    Case("bias", 40, 70, bias="1hqk", bias_holes=True),
    Case("bias-keys-fp32", 40, 70, bias="b11k", bias_dtype=FP32, deterministic=True),
    Case("bias-bool", 40, 70, bias="b1qk", bias_dtype=torch.bool, bias_holes=True),
    Case("segments", 135, batch=1, heads=1, segments="sorted"),
    Case("interleaved-segments", 40, 70, heads=1, segments="interleaved"),
    Case("sink", 70, 40, heads=4, kv_heads=1, batch=1, causal=True, sink=True),
    Case("dropout", 40, 70, kv_heads=1, dropout_p=0.3),
    Case("lse-gradient", 40, 70, batch=1, lse_gradient=True),
    Case("all-options", 70, heads=4, kv_heads=2, causal=True, **DENSE_OPTIONS),
    Case("packed-all-options", (20, 70), heads=4, kv_heads=2, window=(30, 4), **PACKED_OPTIONS),
    Case("no-queries", 0, 5),
    Case("no-keys", 5, 0),
    Case("no-batch", 5, batch=0),
    Case("bounds-above", 40, 70, batch=1, bounds=(3, 20), bottom_right=False),
    Case("bounds-below", 70, batch=1, bounds=(None, -9)),
    Case("used", 40, 70, q_used=(40, 17), k_used=(33, 66), causal=True),
    Case("packed-used", (20, 50), (70, 30), q_used=(11, 50), k_used=(65, 0), causal=True),
    Case("offsets", 40, 70, alibi="h", dropout_p=0.3, offsets=OFFSETS),
]

_BASE = Case("", 333, 401, heads=2)
_PACKED = Case("", (193, 1, 0, 385, 64, 127, 9), (260, 130, 7, 385, 1, 129, 0), spare_tokens=5)
_HEAD_SIZES = [(d, d) for d in (8, 16, 32, 40, 59, 64, 80, 96, 111, 128, 160, 192, 224, 256)]
_HEAD_SIZES += [(192, 128), (64, 128), (128, 64), (256, 32), (1, 3)]
_KERNEL_SIZES = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]


def _head_sizes():
    for i, (d, dv) in enumerate(_HEAD_SIZES):
        sized = _BASE.but(batch=1, head_dim=d, value_dim=dv)
        for causal in (False, True):
            dtype = (FP16, BF16)[(i + causal) % 2]
            name = f"d{d}-v{dv}-{DTYPE_NAMES[dtype]}{'-causal' * causal}"
            yield sized.but(name=name, dtype=dtype, causal=causal)
    for (d, dv), dtype in itertools.product(_KERNEL_SIZES, (FP16, BF16)):
        name = f"d{d}-v{dv}-{DTYPE_NAMES[dtype]}"
        shared = {
            "head_dim": d,
            "value_dim": dv,
            "dtype": dtype,
            "kv_heads": 1,
            "causal": dtype is BF16,
        }
        yield _BASE.but(name=f"all-options-{name}", **shared, **DENSE_OPTIONS)
        yield _PACKED.but(name=f"packed-{name}", deterministic=dtype is FP16, **shared)


def _shapes_and_masks():
    lengths = [(1, 1), (1, 517), (517, 1), (64, 64), (128, 128), (192, 384), (129, 127), (577, 193)]
    for (sq, sk), causal in itertools.product(lengths, (False, True)):
        yield Case(f"{sq}x{sk}{'-causal' * causal}", sq, sk, causal=causal, head_dim=128)
    for left, right in [(0, 0), (1, 0), (63, 0), (128, 128), (200, -1), (-1, 70), (5000, 5000)]:
        yield _BASE.but(name=f"window-{left}-{right}", window=(left, right))
    yield Case("window-more-queries", 520, 200, window=(30, 10))
    yield _BASE.but(name="window-causal-overrides-right", window=(100, 50), causal=True)
    yield _PACKED.but(name="packed-window", window=(70, 3))
    yield Case("packed-no-sequences", (), spare_tokens=4)
    yield Case("packed-all-empty", (0, 0))
    yield Case("packed-no-keys", (3, 140), (0, 0))
    yield Case("packed-many-short", tuple(i % 7 for i in range(70)), causal=True)
    for heads, kv_heads in [(6, 2), (7, 1), (16, 2)]:
        grouped = Case(f"gqa-{heads}-{kv_heads}", 150, 210, 1, heads, kv_heads, causal=True)
        yield grouped
        yield grouped.but(name=f"{grouped.name}-deterministic", deterministic=True)
    yield Case("gqa-few-queries", 3, 700, heads=8, kv_heads=2, head_dim=128, causal=True)
    for scale in (0.0, 1.0, -0.3):
        yield _BASE.but(name=f"scale-{scale}", scale=scale, causal=True)


def _options():
    alone = {
        "softcap": {"softcap": 3.0},
        "softcap-50": {"softcap": 50.0, "scale": 1.0},
        "alibi-h": {"alibi": "h"},
        "alibi-bh": {"alibi": "bh"},
        "sink": {"sink": True, "heads": 6, "kv_heads": 2},
        "dropout": {"dropout_p": 0.17},
        "dropout-heavy": {"dropout_p": 0.9},
        "lse-gradient": {"lse_gradient": True},
        "deterministic": {"deterministic": True},
    }
    for name, option in alone.items():
        yield _BASE.but(name=f"{name}-dense", **option)
        yield _PACKED.but(name=f"{name}-packed-causal", causal=True, head_dim=128, **option)
    yield _PACKED.but(name="packed-combined", window=(150, 20), kv_heads=1, **PACKED_OPTIONS)
    yield _BASE.but(name="combined-deterministic", deterministic=True, **DENSE_OPTIONS)
    yield _BASE.but(name="combined-negative-scale", scale=-0.1, causal=True, **DENSE_OPTIONS)
    yield Case("sink-no-keys", 70, 0, heads=4, sink=True, lse_gradient=True)
    for order, causal in itertools.product(("sorted", "interleaved"), (False, True)):
        name = f"segments-{order}{'-causal' * causal}"
        yield Case(name, 777, segments=order, causal=causal, heads=1, head_dim=128)
        yield _BASE.but(name=f"{name}-pair", segments=order, causal=causal)
    yield Case("segments-unmatched", 200, 3, segments="sorted")
    yield Case("segments-deterministic", 777, segments="sorted", kv_heads=1, deterministic=True)


def _biases():
    biased = Case("", 150, 267, heads=4, kv_heads=2, lse_gradient=True)
    for letters in itertools.product("b1", "h1", "q1", "k1"):
        pattern = "".join(letters)
        yield biased.but(name=f"bias-{pattern}", bias=pattern)
        yield biased.but(
            name=f"bias-{pattern}-fp32-deterministic-causal",
            bias=pattern,
            bias_dtype=FP32,
            deterministic=True,
            causal=True,
        )
        yield biased.but(name=f"bias-{pattern}-bool", bias=pattern, bias_dtype=torch.bool)
    for dtype, bias_dtype in itertools.product((FP16, BF16), (FP16, BF16, FP32, torch.bool)):
        name = f"bias-holes-{DTYPE_NAMES[bias_dtype]}-on-{DTYPE_NAMES[dtype]}"
        holes = {"bias": "1hqk", "bias_holes": True, "dtype": dtype, "bias_dtype": bias_dtype}
        yield Case(name, 260, 384 if dtype is BF16 else 391, head_dim=128, **holes)


def _problems():
    bounds = [(5, 150), (-300, -130), (130, None), (None, -1), (7, 3), (900, None), (None, -900)]
    for (lower, upper), bottom_right in itertools.product(bounds, (True, False)):
        name = f"bounds-{lower}-{upper}{'' if bottom_right else '-top-left'}"
        yield _BASE.but(name=name, bounds=(lower, upper), bottom_right=bottom_right, batch=1)
    yield _PACKED.but(name="packed-top-left", causal=True, bottom_right=False, alibi="h")
    used = {"batch": 3, "q_used": (333, 130, 0), "k_used": (129, 0, 401)}
    yield _BASE.but(name="used-both", causal=True, **used)
    yield _BASE.but(name="used-keys", k_used=(1, 258), head_dim=128)
    yield _BASE.but(name="used-queries", q_used=(200, 64), window=(90, 9))
    yield _BASE.but(name="used-combined", **used, **DENSE_OPTIONS)
    used = {"q_used": (100, 0, 0, 385, 3, 127, 9), "k_used": (131, 130, 2, 200, 0, 128, 0)}
    yield _PACKED.but(name="packed-used-combined", causal=True, **used, **PACKED_OPTIONS)
    for i, axis in enumerate(("batch", "head", "row", "column")):
        offsets = tuple(37 * (i == j) for j in range(4))
        yield Case(f"offset-{axis}", 150, 200, alibi="h", dropout_p=0.25, offsets=offsets)
    yield _PACKED.but(name="packed-offsets", offsets=OFFSETS, **PACKED_OPTIONS)


def _large():
    many = Case("", 1100, 1237, batch=3, heads=8)
    for i, (d, dv) in enumerate(_KERNEL_SIZES):
        sized = many.but(head_dim=d, value_dim=dv, dtype=(BF16, FP16)[i % 2])
        yield sized.but(name=f"large-d{d}-v{dv}")
        yield sized.but(name=f"large-d{d}-v{dv}-gqa-causal", kv_heads=2, causal=True)
        yield sized.but(name=f"large-d{d}-v{dv}-deterministic", causal=True, deterministic=True)
    for d in (32, 80, 160):
        yield many.but(name=f"large-d{d}-gqa-causal", head_dim=d, kv_heads=2, causal=True)
    many = many.but(head_dim=128)
    yield many.but(name="large-gqa-many-tiles", batch=4, heads=16, kv_heads=8, causal=True)
    yield many.but(name="large-mqa-deterministic", kv_heads=1, deterministic=True)
    yield many.but(name="large-window", window=(300, 40), deterministic=True)
    yield many.but(name="large-combined", kv_heads=4, causal=True, **DENSE_OPTIONS)
    yield many.but(name="large-bias-deterministic", bias="11qk", deterministic=True)
    yield many.but(name="large-segments", k_length=None, segments="sorted", causal=True)
    yield Case("large-long", 4200, batch=1, heads=2, head_dim=128, causal=True)
    lengths = (700, 1, 1300, 0, 64, 257, 900, 31, 128, 513)
    packed = Case("large-packed", lengths, heads=8, kv_heads=4, head_dim=128, causal=True)
    yield packed
    yield packed.but(name="large-packed-cross", k_length=lengths[::-1], deterministic=True)
    yield packed.but(name="large-packed-combined", head_dim=64, **PACKED_OPTIONS)


_D512 = Case("", 200, 270, batch=1, heads=4, kv_heads=2, head_dim=512)
WIDE_HEADS = [
    _D512.but(name="d512-gqa-causal-sink", causal=True, sink=True, lse_gradient=True),
    _D512.but(name="d512-window-deterministic", window=(70, 9), deterministic=True),
    _D512.but(name="d512-packed-causal", q_length=(130, 0, 1, 70), k_length=None, causal=True),
    _D512.but(name="d512-segments", k_length=None, segments="sorted", causal=True),
    _D512.but(name="d512-used", batch=2, q_used=(66, 200), k_used=(129, 0)),
]


def _wide():
    for dtype in (FP32, FP64):
        name = DTYPE_NAMES[dtype]
        yield _BASE.but(name=f"{name}-causal", dtype=dtype, causal=True)
        yield _BASE.but(name=f"{name}-combined", dtype=dtype, kv_heads=1, **DENSE_OPTIONS)
        yield _PACKED.but(name=f"{name}-packed-combined", dtype=dtype, **PACKED_OPTIONS)
    yield _BASE.but(name="mask-fp32", mask="1h", dtype=FP32, window=(200, 30))
    yield Case("d320", 150, 170, head_dim=320, causal=True)
    yield Case("d512", 150, 170, head_dim=512, dtype=FP16)
    yield from WIDE_HEADS


def _split():
    options = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (2500, 3)},
        "sink": {"sink": True, "causal": True, "lse_gradient": True},
        "softcap": {"softcap": 3.0},
        "alibi": {"alibi": "bh"},
        "dropout": {"dropout_p": 0.2},
    }
    dense_options = {
        "key-mask": {"bias": "b11k", "bias_dtype": torch.bool, "bias_holes": True},
        "bias-bool": {"bias": "bhqk", "bias_dtype": torch.bool, "bias_holes": True},
        "bias-bf16": {"bias": "1hqk", "bias_holes": True},
        "bias-fp16-keys": {"bias": "bh1k", "bias_dtype": FP16},
        "bias-fp32": {"bias": "11qk", "bias_dtype": FP32, "causal": True},
        "bias-rows": {"bias": "bhq1", "bias_dtype": FP32, "sink": True},
        "segments-sorted": {"segments": "sorted"},
        "segments-interleaved": {"segments": "interleaved", "causal": True},
        "combined": DENSE_OPTIONS | {"window": (3000, 9)},
    }
    # Each option meets every count of queries, while the heads go round.
    heads = itertools.cycle(
        {"heads": heads, "kv_heads": kv_heads, "head_dim": d, "value_dim": dv}
        for (heads, kv_heads), (d, dv) in zip(
            ((8, 2), (4, 4), (7, 1), (6, 2), (16, 1), (4, 1)), _KERNEL_SIZES, strict=True
        )
    )
    for (name, option), queries in itertools.product(
        (options | dense_options).items(), (1, 17, 65, 130, 300)
    ):
        keys = 4096 if queries == 17 else 3001 + queries
        yield Case(f"split-{name}-q{queries}", queries, keys, **next(heads), **option)

    packed = Case("", (1, 17, 0, 65, 130, 300, 2), (4100, 3001, 50, 2500, 3333, 2048, 0))
    options["combined"] = PACKED_OPTIONS | {"causal": True}
    options["used"] = {
        "q_used": (1, 3, 0, 64, 0, 257, 2),
        "k_used": (3000, 3001, 9, 1, 3333, 2000, 0),
        "causal": True,
    }
    for (name, option), splits in zip(options.items(), itertools.cycle((1, 3, 128))):
        yield packed.but(name=f"split-packed-{name}", spare_tokens=3, **next(heads), **option)
        yield packed.but(
            name=f"split-packed-{name}-{splits}", num_splits=splits, **next(heads), **option
        )
    yield Case("split-packed-one-query", (1,), (9000,), heads=8, kv_heads=2, head_dim=128)


def _patterned():
    """Those that begin with "mask-small" or "chunk-small" suit an emulated backend."""
    small = Case("", 150, 200, batch=1, heads=1, mask="11")
    grouped = small.but(q_length=100, k_length=135, batch=2, heads=4, kv_heads=2, mask="bh")
    for kind in ("dense", "intervals", "blocks48"):
        yield small.but(name=f"mask-small-{kind}", mask_kind=kind, q_length=200, k_length=270)
        yield grouped.but(name=f"mask-small-{kind}-gqa-causal", mask_kind=kind, causal=True)
    yield small.but(name="mask-small-all-options", mask="1h", heads=2, chunk=170, **DENSE_OPTIONS)
    yield small.but(name="mask-small-window", window=(40, 70), mask_kind="blocks64", k_length=300)
    yield small.but(name="mask-small-few-queries", q_length=3, k_length=1100, heads=2, kv_heads=1)
    yield small.but(name="mask-small-used", batch=2, mask="b1", q_used=(70, 0), k_used=(131, 9))
    yield small.but(name="mask-small-no-keys", k_length=0)
    yield small.but(name="mask-small-no-queries", q_length=0, mask_kind="intervals")
    small = small.but(mask=None, chunk=48)
    yield small.but(name="chunk-small")
    yield small.but(name="chunk-small-keyless-rows", k_length=70, heads=3, kv_heads=1, causal=True)
    yield small.but(name="chunk-small-top-left", bottom_right=False, window=(20, 30))
    packed = small.but(q_length=(33, 0, 140, 1, 4), k_length=(100, 5, 140, 99, 0), spare_tokens=3)
    yield packed.but(name="chunk-small-packed", causal=True, **PACKED_OPTIONS)

    for i, kind in enumerate(("dense", "intervals", "blocks64", "blocks128", "blocks20")):
        masked = Case("", 700, 833, heads=4, kv_heads=2, mask_kind=kind, head_dim=128)
        for dims, causal in (("11", False), ("bh", True), (("b1", "1h")[i % 2], False)):
            yield masked.but(
                name=f"mask-{kind}-{dims}{'-causal' * causal}", mask=dims, causal=causal
            )
    for kind in ("dense", "intervals"):
        masked = _BASE.but(mask="bh", mask_kind=kind, kv_heads=1)
        yield masked.but(name=f"mask-{kind}-combined", deterministic=True, **DENSE_OPTIONS)
        yield masked.but(name=f"mask-{kind}-d256-fp16", head_dim=256, dtype=FP16)
        yield masked.but(name=f"mask-{kind}-long", q_length=70, k_length=17000, batch=1)
    for chunk in (1, 64, 100, 256, 2**29):
        yield _BASE.but(name=f"chunk-{chunk}", chunk=chunk, q_length=450, head_dim=128)
        yield _PACKED.but(name=f"chunk-{chunk}-packed-causal", chunk=chunk, causal=True, kv_heads=1)
    used = {"batch": 3, "q_used": (333, 130, 0), "k_used": (129, 0, 401)}
    yield _BASE.but(name="chunk-used-combined", chunk=90, **used, **DENSE_OPTIONS)
    yield _PACKED.but(name="chunk-fixed-splits", chunk=300, num_splits=3)


def _inference():
    """Forward only."""
    mla = Case("", 9, 150, heads=8, kv_heads=1, head_dim=576, value_dim=512, causal=True)
    yield mla.but(name="latent", latent=True, sink=True)
    yield mla.but(name="latent-apart", q_length=(1, 0, 7), k_length=(70, 3, 7))
    yield mla.but(name="qv", head_dim=64, qv=True, q_length=(1, 12), k_length=(99, 12))
    grouped = Case("", 70, 200, heads=4, kv_heads=2, head_dim=128, causal=True)
    packed = grouped.but(q_length=(33, 0, 70, 1), k_length=(100, 5, 70, 0), spare_tokens=3)
    for fp8 in ("kv", "qkv"):
        yield grouped.but(name=f"fp8-{fp8}", fp8=fp8, window=(90, 0), sink=True)
        yield packed.but(name=f"fp8-{fp8}-packed", fp8=fp8)
    yield grouped.but(name="fp8-combined", fp8="qkv", head_dim=40, qv=True, **DENSE_OPTIONS)


INFERENCE = list(_inference())
STANDARD = [*_head_sizes(), *_shapes_and_masks(), *_options(), *_biases(), *_problems()]
LARGE = list(_large())
WIDE = list(_wide())
SPLIT = list(_split())
PATTERNED = list(_patterned())
SMALL_PATTERNED = [case for case in PATTERNED if "-small" in case.name]
