"""The rows of the sm90 kernels for keys and values in e4m3. Internal."""

from __future__ import annotations

from build_tools.kernel_table import Kernel
from flash_attn._core.features import BASIC, CACHES

_FEATURES = {"forward": BASIC | {"descale"}, "split": BASIC | CACHES | {"descale", "tree_mask"}}


def _kernel(computes: str, types: tuple[str, str, str], head_dim: int) -> Kernel:
    unaligned = computes == "split"  # or such a cache would be copied
    features = _FEATURES[computes]
    return Kernel("sm90", computes, types, head_dim, head_dim, features, "_plain", unaligned)


KERNELS = tuple(
    _kernel(computes, ("e4m3", "e4m3", "bf16"), head_dim)
    for head_dim in (64, 128, 256)
    for computes in _FEATURES
)
