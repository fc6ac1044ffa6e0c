"""Named for FlashAttention-2's import path. Nothing here needs Triton."""
