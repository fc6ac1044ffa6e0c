"""The rows of the sm90 kernels. Internal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from build_tools import fp8_kernels, wide_kernels
from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES, PATTERNS, TRAINING

_TWO_PASSES = ("dkv", "dq")
_EVERY_PASS = ("forward", "split", "dqkv", *_TWO_PASSES)

# For each (head size, value size), the passes of its plain and of its general kernels. A call runs
# on the first entry that holds it and has the pass. Above 128, dQ does not fit in registers beside
# dK and dV, so there is no single pass. Above 256, no two gradients do.
_SIZES = {
    (32, 32): (("forward", "dqkv", *_TWO_PASSES), ()),
    (64, 64): (_EVERY_PASS, _EVERY_PASS),
    (80, 80): (("forward",), ()),
    (96, 96): (_EVERY_PASS, ("forward",)),
    (128, 128): (_EVERY_PASS, _EVERY_PASS),
    (160, 160): (("forward", *_TWO_PASSES), ()),
    (192, 128): (("forward", "split", *_TWO_PASSES), ("forward", *_TWO_PASSES)),
    (192, 192): (("forward", *_TWO_PASSES), ("forward",)),
    (256, 256): (("forward", "split", *_TWO_PASSES), ("forward", "split", *_TWO_PASSES)),
    (512, 512): (("dq", "dk", "dv"), ()),
}

# A call with just one of these gets the plain kernel's tiles and loops, at the usual sizes.
SOLE_OPTIONS = {
    "softcap": frozenset({"softcap"}),
    "alibi": frozenset({"alibi_slopes"}),
    "segments": frozenset({"segment_ids"}),
    "pattern": PATTERNS,
}
_SOLE_PASSES = {64: ("forward", "dqkv"), 128: ("forward", "dqkv"), 256: ("forward",)}


def _kernel(sizes: tuple[int, int], element: str, variant: str, computes: str) -> Kernel:
    features = TRAINING | PATTERNS if variant == "general" else BASIC
    features |= SOLE_OPTIONS.get(variant, frozenset())
    if variant == "plain" and _has_spare_registers(sizes[0], computes):
        features |= {"segment_ids"}
    if computes == "split":
        features |= CACHES | {"tree_mask"}
    unaligned = computes == "split" and variant == "general"
    return Kernel("sm90", computes, (element,) * 3, *sizes, features, f"_{variant}", unaligned)


def _has_spare_registers(head_dim: int, computes: str) -> bool:
    return head_dim > 256 or (computes in ("forward", "split") and 64 < head_dim <= 128)


def _variants(sizes: tuple[int, int]) -> Iterator[tuple[str, str]]:
    plain, general = _SIZES[sizes]
    yield from (("plain", computes) for computes in plain)
    for variant, computes in itertools.product(SOLE_OPTIONS, _SOLE_PASSES.get(sizes[0], ())):
        is_in_plain = variant == "segments" and _has_spare_registers(sizes[0], computes)
        # Its blocks of 128 queries leave no registers for an LSE that is not folded.
        spills = (variant, computes, sizes[0]) == ("softcap", "dqkv", 64)
        if not (is_in_plain or spills):
            yield variant, computes
    if sizes[0] in (64, 128):  # for a Mask's long rows
        yield "pattern", "split"
    yield from (("general", computes) for computes in general)


KERNELS = tuple(
    _kernel(sizes, element, variant, computes)
    for sizes, element in itertools.product(_SIZES, ELEMENTS)
    for variant, computes in _variants(sizes)
)
KERNELS += fp8_kernels.KERNELS + wide_kernels.KERNELS
