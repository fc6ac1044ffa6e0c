"""FlashAttention-3's API on the operators of `flash_attn`."""

# The API level, which clients compare. The distribution's version adds our own.
__version__ = "3.0.0"
