"""Attention for Flax models; see docs/jax.md."""

from flash_attn.jax.flax._attention_fn import attention_fn
from flash_attn.jax.flax._module import DotProductAttention, SequenceDescriptor

__all__ = ["DotProductAttention", "SequenceDescriptor", "attention_fn"]
