"""For each public argument, the values that its documentation rules out."""

import math

import numpy
import torch
from hypothesis import strategies as st

from flash_attn import masks
from flash_attn.backends.selection import NAMES

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INDICES = {torch.int32, torch.int64}
_INTEGERS = _INDICES | {torch.uint8, torch.int8, torch.int16}
_DTYPES = sorted(
    _FLOATS | _INTEGERS | {torch.bool, torch.complex64, torch.float8_e4m3fn, torch.uint32}, key=str
)
_ALLOWED_DTYPES = {
    "bias": _FLOATS | {torch.bool},
    "alibi_slopes": _FLOATS,
    "learnable_sink": _FLOATS,
    "segment_ids": _INTEGERS,
    "qkv": _FLOATS,
}
_REQUIRED = ("q", "k_cache", "v_cache", "kv", "qkv", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
# Axes whose size no other argument fixes.
_FREE_AXES = {"block_table": (1,), "v": (-1,), "q": (-3,), "kv": (-4,), "qkv": (-4, -1)}

# Wrong for every argument.
_JUNK = st.one_of(
    st.text(max_size=3),
    st.sampled_from(
        [
            "0.5", "False", b"\x01\x00", object(), Ellipsis, 1j, 1 + 0j, print, {0: 1, 1: 0},
            {3, 0}, [], [[0, 1], [1, 0]], (1, 2, 3), numpy.zeros((2, 3)), numpy.array("1"),
            numpy.complex64(1j), torch.ones((), device="meta"), torch.tensor(0.5j),
            torch.ones(2, dtype=torch.int64, device="meta"), torch.zeros((1,) * 6 + (0,)),
        ]
    ),
)  # fmt: skip
_NOT_FINITE = st.sampled_from([math.nan, math.inf, -math.inf, 10**400, torch.tensor(math.nan)])
_TINY_OR_HUGE = st.floats(0, 9e-16, exclude_min=True) | st.floats(min_value=2e15)
_NEGATIVE = st.floats(max_value=0, exclude_max=True).filter(bool)
# What a positional argument in the wrong place looks like.
_MISPLACED = st.sampled_from([True, numpy.True_, torch.tensor(True), (-1, -1), torch.ones(4)])
_NOT_A_FLAG = st.sampled_from([0.125, -1, 2, math.nan, (-1, -1), [True], torch.ones(4)])
_NOT_AN_INTEGER = st.sampled_from([0.5, 2.0, math.inf, "1", (1,), True, torch.tensor(1.0)])
_WRONG_MASKS = [
    masks.from_dense(torch.ones(shape, dtype=torch.bool))
    for shape in ((3, 4, 6, 6), (2, 2, 6, 6), (1, 6), (6, 7))
]
_WRONG_MASKS.append(masks.from_dense(torch.ones(6, 6, dtype=torch.bool)).to("meta"))

_OPTIONS = {
    "dropout_p": _NOT_FINITE | _NEGATIVE | st.floats(min_value=1) | _MISPLACED,
    "softmax_scale": _NOT_FINITE | _TINY_OR_HUGE | _MISPLACED | st.just(False),
    "softcap": _NOT_FINITE | _TINY_OR_HUGE | _NEGATIVE | _MISPLACED,
    "window_size": st.one_of(
        st.integers(),
        st.tuples(_NOT_AN_INTEGER, st.integers()),
        st.tuples(st.integers(), _NOT_AN_INTEGER),
        st.sampled_from([None, (1,), torch.ones(2), torch.tensor(3), torch.tensor([1, 2, 3])]),
    ),
    "num_splits": st.integers(max_value=-1) | st.integers(min_value=129) | _NOT_AN_INTEGER,
    "attention_chunk": st.integers(max_value=-1) | _NOT_AN_INTEGER,
    "mask": st.sampled_from([torch.ones(2, 4, 6, 6).bool(), False, *_WRONG_MASKS]),
    "backend": st.sampled_from([0, False, NAMES, "TILED", "cuda"]),
    **dict.fromkeys(("causal", "deterministic", "rotary_interleaved"), _NOT_A_FLAG),
    **dict.fromkeys(("return_lse", "return_attn_probs", "return_softmax_lse"), _NOT_A_FLAG),
}


def wrong_values(name, good):
    """For the argument `name` of a call in which `good` is right."""
    if name == "backend":
        return _JUNK.filter(lambda junk: not isinstance(junk, numpy.ndarray)) | _OPTIONS[name]
    if name in _OPTIONS:
        return _JUNK | _OPTIONS[name]
    allowed = _INDICES if good.dtype in _INDICES else {good.dtype}
    allowed = _ALLOWED_DTYPES.get(name, allowed)
    others = [good.to("meta"), good.to_sparse(), good.numpy(), good.tolist(), 0.5, True]
    others.append(torch.nested.as_nested_tensor([good, good], layout=torch.jagged))
    kinds = [
        _JUNK,
        st.sampled_from(others + [None] * (name in _REQUIRED)),
        st.sampled_from([dtype for dtype in _DTYPES if dtype not in allowed]).map(good.to),
        _reshaped(name, good),
    ]
    if good.dtype in _INDICES and name != "segment_ids":
        kinds.append(_out_of_range(good))
    return st.one_of(kinds)


def _reshaped(name, good):
    """With another rank, or with one size that fits nothing."""
    free = [axis % good.dim() for axis in _FREE_AXES.get(name, ())]
    shapes = [(*good.shape, 11), (*good.shape, 1, 1)]
    if name != "bias":  # which broadcasts
        shapes += [(), (1, 1, *good.shape)]
    for axis in sorted(set(range(good.dim())) - set(free)):
        shapes += [(*good.shape[:axis], size, *good.shape[axis + 1 :]) for size in (0, 11)]
    return st.sampled_from(shapes).map(good.new_zeros)


@st.composite
def _out_of_range(draw, good):
    wrong = good.long()
    value = st.integers(-(2**63), -1) | st.integers(100, 2**63 - 1) | st.just(2**32 + 1)
    # Paged keys use only the differences of their offsets, so the first may be negative.
    wrong.view(-1)[draw(st.integers(1, good.numel() - 1))] = draw(value)
    return wrong
