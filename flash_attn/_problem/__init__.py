"""A PyTorch call as backends see it, and the rules that they all share. Internal."""

from flash_attn._problem.problem import (
    Gradients,
    Problem,
    batched,
    compact,
    lse_dtype,
    tensor_fields,
)

__all__ = ["Gradients", "Problem", "batched", "compact", "lse_dtype", "tensor_fields"]
