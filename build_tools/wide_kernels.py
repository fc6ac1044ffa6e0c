"""The rows of sm90's forward for wide heads. Internal."""

from __future__ import annotations

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES

_FEATURES = BASIC | CACHES | {"indices", "tree_mask"}
# The latent kernel comes first, since it reads half as much of a call that both take.
_VARIANTS = (("_latent", 576, _FEATURES | {"qv"}), ("_wide", 512, _FEATURES | {"segment_ids"}))

KERNELS = tuple(
    Kernel("sm90", "wide", (element,) * 3, head_dim, 512, features, variant)
    for variant, head_dim, features in _VARIANTS
    for element in ELEMENTS
)
