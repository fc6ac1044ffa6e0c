"""The operations that FlashAttention-2's callers import."""
