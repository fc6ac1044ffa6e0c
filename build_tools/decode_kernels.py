"""The rows of the decode kernels, which both NVIDIA families use. Internal."""

from __future__ import annotations

import itertools

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import CACHES, TRAINING

_MASKS = frozenset({"bias", "segment_ids", "tree_mask", "attention_chunk"})
_FEATURES = (TRAINING | CACHES) - _MASKS - {"dropout"}
# (head size, value size)
_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
_FP8_SIZES = ((64, 64), (128, 128), (256, 256))


def _kernel(sizes: tuple[int, int], element: str, masked: bool, fp8: bool) -> Kernel:
    features, variant = (_FEATURES | _MASKS, "_masked") if masked else (_FEATURES, "")
    types = (element, "e4m3" if fp8 else element, element)
    if fp8:
        features |= {"descale"}
    return Kernel("decode", "decode", types, *sizes, features, variant, unaligned=masked)


KERNELS = tuple(
    _kernel(*choices, fp8)
    for fp8, sizes in ((False, _SIZES), (True, _FP8_SIZES))
    for choices in itertools.product(sizes, ELEMENTS, (False, True))
)
