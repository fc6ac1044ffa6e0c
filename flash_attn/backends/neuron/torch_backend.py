"""The backend contract for PyTorch. Internal."""

from __future__ import annotations

import math
import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_attn._core.capabilities import Needs
from flash_attn._problem import Gradients, Problem, compact, dropout
from flash_attn.backends import portable_append
from flash_attn.backends.neuron import call, sdk, tiling
from flash_attn.backends.neuron.settings import Settings
from flash_attn.backends.portable_append import Update

capabilities, length_refusal = call.capabilities, call.length_refusal


def machine_refusal(device: torch.device, needs: Needs) -> str | None:
    if absence := sdk.absence():
        return absence
    if not _runs_nki(device):
        return f"q is on {device}: move the tensors to a Neuron device, with torch-neuronx"
    return None


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
) -> None:
    keyless = _has_no_keys(k, problem)
    if _has_no_queries(q, problem) or (keyless and problem.sink is None):
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
        return
    if keyless:
        k, v, problem = _with_one_hidden_key(q, v, problem)
    values, statistics = call.forward(_Torch(), q, k, v, _with_compact_bias(problem))
    out.copy_(values)
    if lse is not None:
        lse.copy_(statistics)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    delta: Tensor,
    gradients: Gradients,
) -> None:
    if _has_no_queries(q, problem) or _has_no_keys(k, problem):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        sums = (dout.float() * out.float()).sum(-1).mT
        delta.copy_(sums if dlse is None else sums - dlse)
        return
    with_dbias = gradients.dbias is not None
    problem = problem if with_dbias else _with_compact_bias(problem)
    tensors = dout.to(q.dtype), dlse, q, k, v, out, lse
    dq, dk, dv, sums, dbias = call.backward(_Torch(), *tensors, problem, with_dbias)
    for gradient, values in zip(gradients, (dq, dk, dv, dbias), strict=True):
        if gradient is not None and values is not None:
            gradient.copy_(values)
    delta.copy_(sums)


def append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: Update,
    problem: Problem,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    # A kernel takes no empty tensor, and could write only to a contiguous copy of a view.
    is_empty = q.numel() == 0 or update.k.numel() == 0
    is_view = not (k_cache.is_contiguous() and v_cache.is_contiguous())
    # This one appends equally many tokens to each sequence, and rotates them by their slots.
    is_uniform = problem.cu_seqlens_q is None and update.positions is None
    if is_empty or is_view or not is_uniform or len(q) * update.k.shape[1] > tiling.MAX_POSITIONS:
        portable_append.append_and_attend(forward, q, k_cache, v_cache, update, problem, out, lse)
        return
    _, _, ends, *rotated = _Torch().launch(
        "append",
        *(q, k_cache, v_cache, update.k, update.v, update.cos, update.sin),
        *(problem.seqused_k, problem.block_table, problem.cache_batch_idx, problem.leftpad_k),
        Settings.of(q, k_cache, v_cache.shape[-1], problem),
        update.interleaved,
        portable_append.queries_advance(problem),
    )
    increment_version((k_cache, v_cache))
    q = rotated[0] if rotated else q
    forward(q, k_cache, v_cache, problem._replace(seqused_k=ends), out, lse)


class _Torch:
    def words(self, integers: Tensor) -> Tensor:
        # A lazy tensor has no memory to view as another dtype.
        if integers.dtype is torch.int64 and integers.device.type == "xla":
            return torch.stack([integers, integers >> 32], -1).int()
        return integers[..., None].contiguous().view(torch.int32)

    def pad(self, x: Tensor, axis: int, count: int) -> Tensor:
        return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, count))

    def bias(self, bias: Tensor) -> Tensor:
        return bias.to(torch.uint8) if bias.dtype is torch.bool else bias

    def place(self, problem: Problem) -> tuple[Tensor | None, Tensor | None]:
        user = problem.alibi_slopes if problem.rng_state is None else problem.rng_state
        origin = problem.batch_offset, problem.head_offset, problem.row_offset, problem.col_offset
        if user is None or not any(origin):
            return None, None
        numbers = [dropout.signed(int(x)) for x in (*origin, origin[3] - origin[2])]
        both = torch.tensor(numbers, dtype=torch.int32, device=user.device)
        return both[:4], both[4:5]

    def launch(self, kernel: str, *arguments: Any) -> tuple[Tensor, ...]:
        # Autograd lies above the backend, so the kernel needs no operator of its own.
        plain = (_plain(x) if isinstance(x, Tensor) else x for x in arguments)
        return sdk.kernel(kernel)(*plain)


def _plain(x: Tensor) -> Tensor:
    return (x.detach() if x.requires_grad else x).contiguous()


def _runs_nki(device: torch.device) -> bool:
    if device.type == "cpu":
        return os.environ.get("NKI_SIMULATOR") == "1"
    if device.type == "xla":  # also a TPU's device type
        return find_spec("torch_neuronx") is not None
    return device.type == "neuron"


def _with_compact_bias(problem: Problem) -> Problem:
    return problem if problem.bias is None else problem._replace(bias=compact(problem.bias))


def _has_no_queries(q: Tensor, problem: Problem) -> bool:
    return q.numel() == 0 or (problem.cu_seqlens_q is not None and len(problem.cu_seqlens_q) == 1)


def _has_no_keys(k: Tensor, problem: Problem) -> bool:
    return k.numel() == 0 or (problem.block_table is not None and problem.block_table.numel() == 0)


def _with_one_hidden_key(q: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor, Problem]:
    """NKI has no empty tensors. The kernel works out which rows get the sink as their LSE."""
    starts = problem.cu_seqlens_q
    sequences = len(q) if starts is None else len(starts) - 1
    k, v = (x.new_zeros(sequences, 1, 1, x.shape[-1]) for x in (q, v))
    kept = {name: getattr(problem, name) for name in ("cu_seqlens_q", "seqused_q", "sink")}
    return k, v, Problem(problem.scale, lower=1, upper=0, **kept)
