"""The rows of the kernels for sequences whose keys fit one tile. Internal.

Both NVIDIA families use the short ones, and sm90 the medium ones too. A call gets the first that
fits, so they go by their keys.
"""

from __future__ import annotations

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, SCORE_OPTIONS

# (family, keys in a tile, general): the head sizes of the forward, and those of the backward, whose
# dK and dV must fit in registers. Under 64 keys the score options take too few registers to be
# worth a plain variant. Medium forwards with more keys or channels would be no faster than sm90's.
_HEAD_SIZES = {
    ("short", 16, True): ((32, 64, 128), (32, 64, 128)),
    ("short", 32, True): ((32, 64, 128), (32, 64, 128)),
    ("short", 64, False): ((32, 64, 128), (32, 64, 128)),
    ("short", 64, True): ((32, 64, 128), (32, 64)),
    ("medium", 96, False): ((64,), ()),
    ("medium", 128, False): ((64,), (64, 128)),
    ("medium", 160, False): ((64,), ()),
    ("medium", 208, False): ((64,), ()),
    ("medium", 256, False): ((), (64,)),
}


def _kernel(family: str, keys: int, general: bool, computes: str, dim: int, element: str) -> Kernel:
    features = BASIC | SCORE_OPTIONS if general else BASIC
    tile = f"{keys}_{'general' if general else 'plain'}"
    types = (element, element, element)
    return Kernel(
        family, computes, types, dim, dim, features, f"_{family}", arguments=f", {keys}", tile=tile
    )


KERNELS = tuple(
    _kernel(*tile, computes, dim, element)
    for tile, sizes in _HEAD_SIZES.items()
    for computes, dims in zip(("forward", "dqkv"), sizes, strict=True)
    for dim in dims
    for element in ELEMENTS
)
