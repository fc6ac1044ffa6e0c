"""The flash kernel under PyTorch's `scaled_dot_product_attention` on a CPU, for one strip.

Tensors are (sequences, tokens, heads, channels), and an LSE is (sequences, rows, heads).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn.backends.aten.batches import allocation_budget
from flash_attn.backends.aten.strips import Strip

_FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
_BACKWARD = f"{_FORWARD}_backward"
# Up to this many rows for each key head, reading K and V outweighs the products.
_FEW_ROWS = 64
# Heads of up to this many channels are read in pairs, if K has the bytes to outgrow the caches.
_NARROW_HEAD, _LARGE_KEYS = 64, 1 << 24


def is_present() -> bool:
    return hasattr(torch.ops.aten, _FORWARD) and hasattr(torch.ops.aten, _BACKWARD)


def forward(q: Tensor, k: Tensor, v: Tensor, strip: Strip, scale: float) -> tuple[Tensor, Tensor]:
    count, rows, heads, _ = q.shape
    value_dim, width = v.shape[3], max(q.shape[3], v.shape[3])
    if min(q.stride()[:3]) < q.shape[3]:  # `out` would take an order of dimensions from these
        q = q.contiguous()
    q, k, v = (_operand(x, width) for x in (q, k, v))
    group, addend = heads // k.shape[1], strip.addend
    stacks = group > 1 and rows * group <= _FEW_ROWS and not strip.causal
    stacked = q.reshape(count, -1, group * rows, width) if stacks else q
    if stacks and addend is not None and addend.shape[1] * addend.shape[2] > 1:
        addend = addend.expand(-1, max(addend.shape[1], group), rows, -1)
        addend = addend.reshape(len(addend), -1, group * rows, addend.shape[3])

    run = partial(getattr(torch.ops.aten, _FORWARD).default, scale=scale)
    pairs = addend is None and not strip.causal and _gains_by_pairs(stacked, k, v)
    found = _in_pairs(run, stacked, k, v) if pairs else None
    out, lse = found or run(stacked, k, v, 0.0, strip.causal, attn_mask=addend)
    if stacks:
        out, lse = out.reshape(q.shape), lse.reshape(q.shape[:3])
    if not found and not lse.all():
        _settle_zeros(q, k, strip, scale, out, lse)
    out = out.transpose(1, 2)
    return out if value_dim == width else out[..., :value_dim], lse.transpose(1, 2)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    strip: Strip,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    head_dim, value_dim = q.shape[3], v.shape[3]
    if dlse is not None:
        # The kernel takes delta from dout and out. A channel in which V is 0 adds to it alone.
        dout, out = pad(dout, (0, 1), value=1.0), torch.cat([out, -dlse[..., None]], 3)
    width = max(head_dim, out.shape[3])
    tensors = (_operand(x, width) for x in (dout, q, k, v, out))
    # The kernel would make NaN of -inf - -inf.
    lse = lse.masked_fill(lse == -inf, inf).transpose(1, 2)
    run = getattr(torch.ops.aten, _BACKWARD).default
    gradients = run(*tensors, lse, 0.0, strip.causal, attn_mask=strip.addend, scale=scale)
    dq, dk, dv = (x.transpose(1, 2) for x in gradients)
    return dq[..., :head_dim], dk[..., :head_dim], dv[..., :value_dim]


def _operand(tensor: Tensor, width: int) -> Tensor:
    """With heads before tokens. The kernel has one head size, and assumes adjacent channels."""
    if tensor.shape[3] < width:
        tensor = pad(tensor, (0, width - tensor.shape[3]))
    if tensor.stride(3) != 1 or tensor.stride(1) < width:
        tensor = tensor.contiguous()
    return tensor.transpose(1, 2)


def _gains_by_pairs(q: Tensor, k: Tensor, v: Tensor) -> bool:
    count, heads, _, width = k.shape
    return (
        q.shape[1] == heads
        and q.shape[2] <= 2
        and k.nbytes >= _LARGE_KEYS
        and width <= _NARROW_HEAD
        and heads % 2 == 0
        and k.stride(1) == v.stride(1) == width
        and count * heads >= 2 * torch.get_num_threads()
    )


def _in_pairs(
    run: Callable[..., tuple[Tensor, Tensor]], q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Runs two neighbouring heads as one, each query with zeros in the other's channels.

    The kernel walks one head at a time, and memory is slow to give such short parts of each token.
    None if an LSE is 0 or NaN, for a key that is not finite spoils both heads.
    """
    count, heads, rows, width = q.shape
    wide = q.new_zeros(count, heads // 2, 2, rows, 2, width)
    wide.diagonal(0, 2, 4).copy_(q.unflatten(1, (-1, 2)).movedim(2, 4))
    k, v = (
        x.transpose(1, 2).view(count, -1, heads // 2, 2 * width).transpose(1, 2) for x in (k, v)
    )
    out, lse = run(wide.view(count, -1, 2 * rows, 2 * width), k, v)
    if not all(abs(x) > 0 for x in lse.flatten().tolist()):
        return None
    own = out.reshape(wide.shape).diagonal(0, 2, 4).movedim(4, 2)
    return own.reshape(q.shape), lse.reshape(count, heads, rows)


def _settle_zeros(
    q: Tensor, k: Tensor, strip: Strip, scale: float, out: Tensor, lse: Tensor
) -> None:
    """The kernel gives zeros and an LSE of 0 for a row without keys, and for a short row of NaN.

    So each row with that LSE, which may also be the true one, is scored again.
    """
    count, heads, all_rows, width = q.shape
    keys = k.to(lse.dtype).mT
    doubtful = (lse == 0).any(0).any(0).nonzero()[:, 0]
    with torch.autocast("cpu", enabled=False):
        for rows in doubtful.split(max(allocation_budget() // (count * heads * k.shape[2]), 1)):
            stacked = (q[:, :, rows].to(lse.dtype) * scale).reshape(count, k.shape[1], -1, width)
            scores = (stacked @ keys).view(count, heads, len(rows), -1)
            if strip.addend is not None:
                addend = strip.addend.expand(-1, -1, all_rows, -1)[:, :, rows]
                scores.add_(addend).masked_fill_(addend == -inf, -inf)
            if strip.causal:
                scores.masked_fill_(torch.arange(k.shape[2], device="cpu") > rows[:, None], -inf)
            largest, found = scores.amax(3), lse[:, :, rows]
            lse[:, :, rows] = torch.where(largest.isfinite(), found, largest)
    out.masked_fill_(lse.isnan()[..., None], nan)
