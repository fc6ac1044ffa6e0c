"""FlashAttention-3's functions, under the name that most of its clients import."""

from flash_attn_3.flash_attn_interface import *  # noqa: F403
from flash_attn_3.flash_attn_interface import __all__ as __all__

# Internal. It keeps `flash-attn bench` from timing this module as a peer.
_RUNS_ON_FLASH_ATTN = True
