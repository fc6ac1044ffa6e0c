"""Attention over a sequence that is split across processes. See docs/context-parallelism.md."""

from flash_attn.distributed._attention import context_parallel_attention
from flash_attn.distributed._sharding import gather_sequence, shard_sequence

__all__ = ["context_parallel_attention", "gather_sequence", "shard_sequence"]
