"""The layers that FlashAttention-2's callers import."""
