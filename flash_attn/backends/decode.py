"""The decode and append kernels of csrc/cuda/decode, for NVIDIA GPUs from Ampere on. Internal."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_attn import _extension
from flash_attn._kvcache import append as portable
from flash_attn._problem import Problem
from flash_attn.backends.native import NativeBackend, call, empty_results, page_table, reads_cache

_TILE_ROWS = 64  # `kTileRows` of csrc/cuda/decode/plan.h
_ROTARY_MULTIPLE = 16


def is_wanted(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """Whether a call needs the decode kernel, or is faster on it than on a training kernel."""
    if reads_cache(problem):
        return True
    if problem.cu_seqlens_q is not None:
        return False
    fits_one_tile = q.shape[1] * q.shape[2] <= _TILE_ROWS * k.shape[2]
    return fits_one_tile and _missing_feature(problem) is None


def _missing_feature(problem: Problem) -> str | None:
    if problem.rng_state is not None:
        return "dropout"
    if problem.bias is not None or problem.segment_ids_q is not None:
        return "bias or segment_ids"
    if problem.cu_seqlens_k is not None or problem.seqused_q is not None:
        return "packed keys or used query lengths"
    return None


class DecodeBackend(NativeBackend):
    """Forward only. Besides the contract it has `append`, which replaces the portable one."""

    def __init__(self) -> None:
        super().__init__("sm80", "cuda")
        self._runs_on: dict[int, bool] = {}

    @property
    def _build_refusal(self) -> str | None:  # type: ignore[override]
        return _extension.absence(self.vendor) if self.module is None else None

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
        if feature := _missing_feature(problem):
            return f"its decode kernel takes no {feature}"
        if problem.seqused_k is None and not is_wanted(q, k, problem):
            return "it has only a decode kernel, for KV caches and for few queries"
        return super().refusal(q, k, v, problem) or self.device_refusal(q)

    def device_refusal(self, q: Tensor) -> str | None:
        if not q.is_cuda or torch.version.hip:
            return f"it needs an NVIDIA GPU, which {q.device} is not"
        device = q.get_device()
        if device not in self._runs_on:
            self._runs_on[device] = self.module.can_decode(device)
        if not self._runs_on[device]:
            return f"this installation has no decode kernel for {q.device}; reinstall on it"
        return None

    def vetted(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
        if problem.seqused_k is None and not reads_cache(problem):
            return "it has no backward, so it takes only calls on a KV cache unless forced"
        return None

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(q, v)
        layout = page_table(problem), problem.leftpad_k
        call(self.module.decode, q, k, v, out, lse, problem, *layout, problem.num_splits)
        return out, lse

    def backward(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the sm80 backend has no backward; use the 'triton' backend")

    def append(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, update: portable.Update, problem: Problem
    ) -> tuple[Tensor, Tensor]:
        if update.cos is not None and 2 * update.cos.shape[1] % _ROTARY_MULTIPLE:
            return portable.append(q, k_cache, v_cache, update, problem)
        try:
            return self._append(q, k_cache, v_cache, update, problem)
        except self.module.LayoutError:
            return portable.append(q, k_cache, v_cache, update, problem)

    def _append(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, update: portable.Update, problem: Problem
    ) -> tuple[Tensor, Tensor]:
        k, v, cos, sin, interleaved = update
        rotated_q = q if cos is None else q.new_empty(q.shape)
        ends = q.new_empty(q.shape[0], dtype=torch.int32)
        layout = page_table(problem), problem.leftpad_k, problem.seqused_k, ends
        rotary = q, rotated_q, cos, sin, interleaved, portable.queries_advance(problem)
        call(self.module.append, k, v, k_cache, v_cache, *layout, *rotary)
        torch.autograd.graph.increment_version((k_cache, v_cache))
        return rotated_q, ends


sm80 = DecodeBackend()
