"""The rows of the sm90 kernels. Internal."""

from __future__ import annotations

import itertools

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES, TRAINING

# (head size, value size): passes. A call runs on the first entry that holds it and has the pass.
# Above 128, dQ does not fit in registers beside dK and dV, so there is no single pass.
_SIZES = {
    (64, 64): ("forward", "split", "dqkv", "dkv", "dq"),
    (96, 96): ("forward", "split"),
    (128, 128): ("forward", "split", "dqkv", "dkv", "dq"),
    (192, 128): ("forward", "split", "dkv", "dq"),
    (192, 192): ("forward",),
    (256, 256): ("forward", "split", "dkv", "dq"),
}
_GENERAL_SPLIT_SIZES = (64, 128, 256)


def _kernel(head_dim: int, value_dim: int, element: str, general: bool, computes: str) -> Kernel:
    features, splits = TRAINING if general else BASIC, computes == "split"
    # Segments cost only blocks that are masked anyway, so spare registers go to them.
    if computes in ("forward", "split") and 64 < head_dim <= 128:
        features |= {"segment_ids"}
    if splits:
        features |= CACHES | {"tree_mask"}
    variant, types = "_general" if general else "_plain", (element, element, element)
    unaligned = splits and general
    return Kernel("sm90", computes, types, head_dim, value_dim, features, variant, unaligned)


KERNELS = tuple(
    _kernel(head_dim, value_dim, element, general, computes)
    for (head_dim, value_dim), passes in _SIZES.items()
    for element, general, computes in itertools.product(ELEMENTS, (False, True), passes)
    if not (computes == "split" and general) or head_dim in _GENERAL_SPLIT_SIZES
)
