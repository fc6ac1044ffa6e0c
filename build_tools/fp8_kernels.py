"""The rows of the sm90 kernels for keys and values in e4m3. Internal."""

from __future__ import annotations

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES

_FEATURES = {"forward": BASIC | {"descale"}, "split": BASIC | CACHES | {"descale", "tree_mask"}}


def _kernel(computes: str, types: tuple[str, str, str], head_dim: int) -> Kernel:
    unaligned = computes == "split"  # or such a cache would be copied
    features = _FEATURES[computes]
    return Kernel("sm90", computes, types, head_dim, head_dim, features, "_plain", unaligned)


def source_of(kernel: Kernel) -> tuple[tuple[str, ...], str]:
    """The headers that hold it, and what its functions' names begin with."""
    if kernel.types[0] == "e4m3":
        return ("fp8/kernel.cuh",), "fp8_"
    return ("fp8/widening.cuh",), "widening_"


_HEAD_SIZES = (64, 128, 256)
KERNELS = (
    *(_kernel(each, ("e4m3", "e4m3", "bf16"), size) for size in _HEAD_SIZES for each in _FEATURES),
    *(_kernel("split", (each, "e4m3", each), size) for size in _HEAD_SIZES for each in ELEMENTS),
)
