"""Any attention mask, stored so that kernels skip what it hides. See docs/masks.md."""

import torch  # noqa: F401  # before our own modules, or it would not register the operators

from flash_attn._problem.mask import Mask
from flash_attn.masks._blocks import from_block_indices, from_block_mask
from flash_attn.masks._intervals import from_intervals
from flash_attn.masks._neighborhood import neighborhood
from flash_attn.masks._rules import from_dense, from_mask_mod

__all__ = [
    "Mask",
    "from_block_indices",
    "from_block_mask",
    "from_dense",
    "from_intervals",
    "from_mask_mod",
    "neighborhood",
]
