"""Exact, memory-linear attention for JAX. It does not import PyTorch; see docs/jax.md."""

from flash_attn.jax._interface import flash_attn_func, flash_attn_varlen_func
from flash_attn.jax._layout import arrange_sequence, restore_sequence
from flash_attn.jax._nn import dot_product_attention
from flash_attn.jax._ring import ring_attention

__all__ = [
    "arrange_sequence",
    "dot_product_attention",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "restore_sequence",
    "ring_attention",
]
