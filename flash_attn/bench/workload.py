"""The tensors of a cell. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flash_attn import masks
from flash_attn._problem import FP8
from flash_attn.bench.cell import Cell

# A row's maximum then grows by 8 in every 128 keys, so a softmax rescales in every block.
SCORE_SLOPE = 1 / 16


@dataclass(frozen=True)
class Workload:
    """Standard normal inputs: (B, S, H, D), packed (T, H, D), or keys in shuffled pages."""

    cell: Cell
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    bias: Tensor | None
    slopes: Tensor | None
    sink: Tensor | None
    cu_seqlens: Tensor | None
    segment_ids: Tensor | None
    block_table: Tensor | None
    cache_seqlens: Tensor | None

    def packing(self) -> dict[str, Any]:
        """The sequences of a packed cell, as every `flash_attn_varlen_func` names them."""
        longest = max(self.cell.lengths)
        return {
            "cu_seqlens_q": self.cu_seqlens,
            "cu_seqlens_k": self.cu_seqlens,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
        }

    def score_options(self) -> dict[str, Any]:
        """What changes the scores of a dense call, as `flash_attn_func` names it."""
        options: dict[str, Any] = {"bias": self.bias, "mask": self.mask}
        options |= {"alibi_slopes": self.slopes, "learnable_sink": self.sink}
        options = {name: tensor for name, tensor in options.items() if tensor is not None}
        return options | ({"softcap": self.cell.softcap} if self.cell.softcap else {})

    def leaves(self) -> tuple[Tensor, ...]:
        """The inputs whose gradients a backward computes."""
        trained = [self.bias] if self.bias is not None and self.bias.requires_grad else []
        return (self.q, self.k, self.v, *trained)

    def query_starts(self) -> Tensor:
        return _starts([queries for queries, _ in self.cell.sequences()], self.q.device)

    def key_starts(self) -> Tensor:
        return _starts([keys for _, keys in self.cell.sequences()], self.q.device)

    @cached_property
    def mask(self) -> masks.Mask | None:
        if (rule := self.cell.mask_rule) is None:
            return None
        lengths = self.cell.seqlen_q, self.cell.seqlen_k
        return masks.from_mask_mod(rule.mask_mod(), None, None, *lengths, self.q.device)

    @cached_property
    def chosen_keys(self) -> Tensor:
        """Each token's distinct keys, counted within its sequence: (B, Sq, n)."""
        cell = self.cell
        draws = torch.rand(cell.batch, cell.seqlen_q, cell.seqlen_k, device=self.q.device)
        return draws.topk(cell.chosen).indices

    def indices(self) -> Tensor:
        """`chosen_keys` as slots of the cache."""
        assert self.block_table is not None
        keys, size = self.chosen_keys.flatten(1), self.cell.page_size
        slots = self.block_table.gather(1, keys // size) * size + keys % size
        return slots.view_as(self.chosen_keys).int()

    @cached_property
    def dense_cache(self) -> tuple[Tensor, Tensor]:
        """K and V with each sequence's pages in a row: (B, slots, Hk, D)."""

        def gathered(pages: Tensor) -> Tensor:  # as bytes, since few of PyTorch's kernels take FP8
            return pages.view(torch.uint8)[self.block_table].flatten(1, 2).view(pages.dtype)

        k = gathered(self.k)
        return k, k[..., : self.cell.value_dim] if self.cell.latent else gathered(self.v)

    @cached_property
    def packed_cache(self) -> tuple[Tensor, Tensor]:
        """The used slots of `dense_cache`, end to end: (T, Hk, D)."""
        assert self.cache_seqlens is not None
        k, v = self.dense_cache
        used = torch.arange(k.shape[1], device=k.device) < self.cache_seqlens[:, None]
        return k[used], v[used]


def make_workload(cell: Cell, device: torch.device) -> Workload:
    torch.manual_seed(0)
    dtype, extras = getattr(torch, cell.dtype), cell.extras

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    q_rows: tuple[int, ...] = (cell.batch, cell.seqlen_q)
    k_rows: tuple[int, ...] = (cell.batch, cell.seqlen_k)
    cu_seqlens = segment_ids = block_table = cache_seqlens = slopes = None
    if cell.cache_lengths or "paged" in extras:
        lengths = [keys for _, keys in cell.sequences()]
        cache_seqlens = torch.tensor(lengths, dtype=torch.int32, device=device)
    if cell.lengths:
        q_rows = k_rows = (cell.seqlen_q,)
        cu_seqlens = _starts(cell.lengths, device)
        if "segments" in extras:
            segment_ids = torch.repeat_interleave(torch.tensor(cell.lengths))[None].to(device)
    elif "paged" in extras:
        block_table, pages = _shuffled_pages(cell, device)
        k_rows = (pages, cell.page_size)
        if cell.query_lengths:
            q_rows = (sum(cell.query_lengths),)
            cu_seqlens = _starts(cell.query_lengths, device)
    if "alibi" in extras:
        slopes = 2 ** -torch.linspace(0.25, 8, cell.heads, device=device)

    q = normal(*q_rows, cell.heads, cell.head_dim)
    k = normal(*k_rows, cell.kv_heads, cell.head_dim)
    v = k[..., : cell.value_dim] if cell.latent else normal(*k_rows, cell.kv_heads, cell.value_dim)
    if cell.fp8:
        q, k, v = q.to(FP8) if "q" in cell.fp8 else q, k.to(FP8), v.to(FP8)
    if extras & {"rising", "falling"}:
        _tilt_scores(q, k, SCORE_SLOPE if "rising" in extras else -SCORE_SLOPE)
    for leaf in (q, k, v):
        leaf.requires_grad_(cell.backward or cell.trains)
    return Workload(
        cell=cell,
        q=q,
        k=k,
        v=v,
        dout=normal(*q_rows, cell.heads, cell.value_dim) if cell.backward else None,
        bias=_bias(cell, cache_seqlens, device),
        slopes=slopes,
        sink=normal(cell.heads) if "sink" in extras else None,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
        block_table=block_table,
        cache_seqlens=cache_seqlens,
    )


def _starts(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _shuffled_pages(cell: Cell, device: torch.device) -> tuple[Tensor, int]:
    """A block table, and the number of pages in its pool."""
    counts = [-(-keys // cell.page_size) for _, keys in cell.sequences()]
    pool = torch.randperm(max(sum(counts), cell.pool_pages), dtype=torch.int32)
    rows = pool[: sum(counts)].split(counts)
    return pad_sequence(list(rows), batch_first=True).to(device), len(pool)


def _bias(cell: Cell, key_lengths: Tensor | None, device: torch.device) -> Tensor | None:
    if "padding" in cell.extras:
        assert key_lengths is not None
        return torch.arange(cell.seqlen_k, device=device) < key_lengths[:, None, None, None]
    if not cell.extras & {"bias", "bias-grad", "bias-fp32", "bias-bool"}:
        return None
    dtype = torch.float32 if "bias-fp32" in cell.extras else getattr(torch, cell.dtype)
    bias = torch.randn(1, cell.heads, cell.seqlen_q, cell.seqlen_k, dtype=dtype, device=device)
    if "bias-bool" in cell.extras:
        return bias > -1
    return bias.requires_grad_(cell.backward and "bias-grad" in cell.extras)


def _tilt_scores(q: Tensor, k: Tensor, slope: float) -> None:
    """Spends the first channel on making each key's score `slope` higher than the last one's."""
    keys, head_dim = k.shape[1], k.shape[-1]
    q[..., 0] = head_dim**0.5
    k[..., 0] = (slope * (torch.arange(keys, device=k.device) - keys / 2))[:, None]
