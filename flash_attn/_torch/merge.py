"""`merge_attention`. Below its arguments' checks, parts come in stacks along a first dimension."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from flash_attn._problem import lse_dtype
from flash_attn._torch import arguments, dispatch, operators, private
from flash_attn.backends import triton


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Merges the attention of the same queries to disjoint sets of keys. It is differentiable.

    Args:
        outs: The parts' results, each (B, S, H, D) or packed (T, H, D): a list, a tuple, or one
            tensor that stacks them along its first dimension.
        lses: Their log-sum-exps likewise, each (B, H, S) or (H, T). Where one is -inf or +inf the
            row has no keys in that part, and its `out` may hold anything. A sink counts as a key,
            so give it to one part only.

    Returns:
        `out` in the dtype that the parts promote to, and the LSE in fp32, or in fp64 if any input
        is. A row without keys in any part gives zeros and -inf.
    """
    outs, lses = _checked(outs, lses)
    tensors = (*outs, *lses)
    if not _suits_the_operator(tensors):
        return _plain(outs, lses)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if needs_gradient or dispatch.choose(tensors) != dispatch.DIRECT:
        return _operator(outs, lses)  # type: ignore[no-any-return]
    return _kernel(outs, lses)


def _checked(outs: Any, lses: Any) -> tuple[list[Tensor], list[Tensor]]:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (Tensor, list, tuple)):
            kind = type(parts).__name__
            raise TypeError(f"{name} must be a list, a tuple or a stacked tensor, not {kind}")
        if (isinstance(parts, Tensor) and parts.dim() == 0) or len(parts) == 0:
            raise ValueError(f"{name} must hold at least one part")
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts, but lses has {len(lses)}")
    stacked = isinstance(outs, Tensor) and isinstance(lses, Tensor)
    outs, lses = _stacks("outs", outs, stacked), _stacks("lses", lses, stacked)

    shape, device = outs[0].shape[1:], outs[0].device
    if len(shape) not in (3, 4):
        raise ValueError(
            "each of outs must have shape (batch, length, heads, head size) or (tokens, heads, "
            f"head size), not {tuple(shape)}"
        )
    layout = "(batch, heads, length)" if len(shape) == 4 else "(heads, tokens)"
    for name, stacks, needed, meaning in (
        ("outs", outs, tuple(shape), "of outs[0]"),
        ("lses", lses, (*shape[:-3], shape[-2], shape[-3]), layout),
    ):
        for index, stack in enumerate(stacks):
            if stack.shape[1:] != needed:
                raise ValueError(
                    f"{name}[{index}] must have shape {meaning} = {needed}, "
                    f"not {tuple(stack.shape[1:])}"
                )
            if stack.device != device:
                raise ValueError(f"{name}[{index}] is on {stack.device}, but outs[0] on {device}")
    return outs, lses


def _stacks(name: str, parts: Any, stacked: bool) -> list[Tensor]:
    tensors = [parts] if stacked else list(parts)
    for index, tensor in enumerate(tensors):
        arguments.check_is_tensor(f"{name}[{index}]", tensor)
        if tensor.dtype not in arguments.FLOAT_DTYPES:
            raise TypeError(
                f"{name}[{index}] must be float16, bfloat16, float32 or float64, not {tensor.dtype}"
            )
    return tensors if stacked else [tensor[None] for tensor in tensors]


def _suits_the_operator(tensors: Sequence[Tensor]) -> bool:
    """Subclasses, transforms and tangents know what to do with PyTorch's own operations."""
    return (
        _is_on_gpu(tensors[0])
        and all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        and not (private.transforms_active() or private.may_have_tangents(tensors))
    )


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _dtypes(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[torch.dtype, torch.dtype]:
    """Of the results. The LSE's is that of the arithmetic too."""
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in outs])
    return dtype, lse_dtype(functools.reduce(torch.promote_types, [x.dtype for x in lses], dtype))


def _shares(lses: Sequence[Tensor], wide: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each part's share of a row and whether it is empty there, in one stack, and the LSE."""
    parts = torch.cat([x.to(wide) for x in lses])
    empty = parts.isinf()
    keyless = empty.all(0)
    parts = parts.masked_fill(empty, -inf).masked_fill(keyless, 0.0)
    # Shares come from the maximum, since a large LSE cannot hold the logarithm of their sum.
    top = parts.detach().amax(0)
    weights = (parts - top).exp()
    total = weights.sum(0)
    lse = (top + total.log()).masked_fill(keyless, -inf)
    return (weights / total).masked_fill(empty, 0.0), empty, lse


def _like_out(statistic: Tensor) -> Tensor:
    return statistic.mT[..., None]


def _plain(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    dtype, wide = _dtypes(outs, lses)
    shares, empty, lse = _shares(lses, wide)
    parts = [part for stack in outs for part in stack.unbind()]
    out = lse.new_zeros(())
    for part, share, unused in zip(parts, _like_out(shares), _like_out(empty), strict=True):
        out = out + share * part.masked_fill(unused, 0.0)
    return out.to(dtype).contiguous(), lse.contiguous()


def _empty_results(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    dtype, wide = _dtypes(outs, lses)
    out, lse = outs[0], lses[0]
    return out.new_empty(out.shape[1:], dtype=dtype), lse.new_empty(lse.shape[1:], dtype=wide)


def _kernel(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if not triton.can_merge(outs[0].device, lses[0].shape[1:].numel()):
        return _plain(outs, lses)
    out, lse = _empty_results(outs, lses)
    triton.merge(outs, lses, out, lse)
    return out, lse


def _setup_context(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], saved[len(saved) // 2 :]
    depths, wide = [stack.shape[0] for stack in outs], _dtypes(outs, lses)[1]
    shares, empty, _ = _shares(lses, wide)
    dout, douts, dshares = dout.to(wide), [], []
    per_stack = _like_out(shares).split(depths), _like_out(empty).split(depths)
    for stack, share, unused in zip(outs, *per_stack, strict=True):
        douts.append((share * dout).masked_fill(unused, 0.0).to(stack.dtype))
        dshares.append((stack.masked_fill(unused, 0.0) * dout).sum(-1).mT)
    dshare = torch.cat(dshares)
    dparts = (shares * (dshare - (shares * dshare).sum(0) + dlse)).masked_fill(empty, 0.0)
    return douts, [x.to(stack.dtype) for x, stack in zip(dparts.split(depths), lses, strict=True)]


# Not `define`, whose rule for vmap takes no lists of tensors.
_operator = operators.define_mutating(
    "merge_attention(Tensor[] outs, Tensor[] lses) -> (Tensor out, Tensor lse)",
    _kernel,
    _empty_results,
)
torch.library.register_autograd(_operator, _differentiate, setup_context=_setup_context)
