"""The rows of sm90's forward for wide heads. Internal."""

from __future__ import annotations

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES

_FEATURES = BASIC | CACHES | {"indices", "tree_mask"}
# (variant, head size, the cache's type if not q's, features). A latent kernel comes first, since it
# reads half as much of a call that two take. qv would need a descale of its own.
_VARIANTS = (
    ("_latent", 576, None, _FEATURES | {"qv"}),
    ("_latent", 576, "e4m3", _FEATURES | {"descale"}),
    ("_wide", 512, None, _FEATURES | {"segment_ids"}),
)

KERNELS = tuple(
    Kernel("sm90", "wide", (element, cache or element, element), head_dim, 512, features, variant)
    for variant, head_dim, cache, features in _VARIANTS
    for element in ELEMENTS
)
