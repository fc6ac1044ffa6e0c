"""A PyTorch call as backends see it, and the rules that they all share. Internal."""

from flash_attn._problem.problem import (
    FP8,
    Gradients,
    Problem,
    batched,
    compact,
    is_latent,
    lse_dtype,
    plain,
    result_dtype,
    tensor_fields,
)

__all__ = [
    "FP8",
    "Gradients",
    "Problem",
    "batched",
    "compact",
    "is_latent",
    "lse_dtype",
    "plain",
    "result_dtype",
    "tensor_fields",
]
