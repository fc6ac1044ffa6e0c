"""Rotary embedding (Su et al., 2021) under FlashAttention-2's names, on any device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn._problem.rotary import rotate
from flash_attn.ops.triton._fused_rotary import Span, is_watched
from flash_attn.ops.triton.rotary import _rotate_stacked, apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair (a, b) of channels into (-b, a)."""
    pair_dim = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack((-b, a), pair_dim).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates x (B, S, H, D) by tables of (S, R / 2) or (B, S, R / 2), promoting the dtypes."""
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"cos has {cos.shape[-1]} pairs, too many for head size {x.shape[-1]}")
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in (B, S, 3, H, D) or, with `num_heads_q`, (B, S, H + 2 Hk, D).

    Keys use `cos_k` and `sin_k` if given.
    """
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        num_heads_q = kv_heads = qkv.shape[3]
    elif qkv.dim() == 4 and num_heads_q and num_heads_q in range(qkv.shape[2] - 2, 0, -2):
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
    else:
        raise ValueError(
            "qkv must have shape (batch, length, 3, heads, head size), or (batch, length, "
            f"num_heads_q + 2 * key heads, head size), not {tuple(qkv.shape)} with "
            f"num_heads_q = {num_heads_q}"
        )
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    spans = Span(num_heads_q, cos, sin), Span(kv_heads, cos_k, sin_k)
    return _rotate_stacked(qkv, spans, seqlen_offsets, interleaved)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of `kv` (B, S, 2, H, D) in place."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(
            f"kv must have shape (batch, length, 2, heads, head size), not {tuple(kv.shape)}"
        )
    return _rotate_stacked(kv, (Span(kv.shape[3], cos, sin),), seqlen_offsets, interleaved)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for the first `dim` channels. `scale_base` selects xPos (Sun et al., 2022).

    The private names are FlashAttention-2's, because models subclass this and read its tables.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _tables_are_stale = False
    _continues_sequence = False
    _centre = 0  # the position that xPos does not scale
    _captured_tables: tuple[Tensor | None, ...] = ()

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if dim <= 0 or dim % 2:
            raise ValueError(f"dim must be positive and even, not {dim}")
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else self._decay(device)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` in place, or with `kv` the queries `qkv` and the keys of `kv`.

        With a tensor as `seqlen_offset`, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        if self.scale_base is not None:
            self._continues_sequence = isinstance(seqlen_offset, Tensor) or seqlen_offset > 0
        self._update_cos_sin_cache(max_seqlen or 0, qkv.device, qkv.dtype)
        if max_seqlen is None and self._seq_len_cached == 0:
            raise ValueError("seqlen_offset is a tensor, so max_seqlen must size the tables")
        cos, sin = self._cos_cached, self._sin_cached
        assert cos is not None and sin is not None
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def reset_parameters(self) -> None:
        """Computes the buffers from `base` again. FSDP calls this after `to_empty`."""
        self.inv_freq = self._compute_inv_freq(self.inv_freq.device)
        if self.scale_base is not None:
            self.scale = self._decay(self.inv_freq.device)

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name, None) if name in ("inv_freq", "scale", "base") else None
        # Loaders, such as transformers', replace a meta buffer with uninitialised memory.
        if isinstance(old, Tensor) and old.is_meta and type(value) is Tensor and not value.is_meta:
            if name == "scale":
                value = self._decay(value.device)
            elif name == "inv_freq" and not _are_frequencies(value):
                value = self._compute_inv_freq(value.device)
        super().__setattr__(name, value)
        if name in ("inv_freq", "scale_base"):
            self._tables_are_stale = True
        elif name == "base" and old is not None and old != value:
            self.reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> RotaryEmbedding:
        """The buffers only move: no state dict mends them after a cast or `to_empty`."""
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, compute in (("inv_freq", self._compute_inv_freq), ("scale", self._decay)):
            old, new = before.get(name), self._buffers.get(name)
            if old is not None and new is not None:
                self._buffers[name] = compute(new.device) if old.is_meta else old.to(new.device)
        return self

    def _channel_shares(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -self._channel_shares(device)

    def _decay(self, device: torch.device | str | None) -> Tensor:
        return (self._channel_shares(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = None if self._tables_are_stale else self._cos_cached
        fits = seqlen <= self._seq_len_cached
        # Keys that were cached earlier have the old centre, and later queries must share it.
        keeps_centre = fits or (self._continues_sequence and self._seq_len_cached > 0)
        if self.scale_base is not None and not keeps_centre:
            self._centre = max(seqlen, self._seq_len_cached) // 2
        is_compiling = torch.compiler.is_compiling()
        is_capturing = not is_compiling and _is_capturing(device)
        if old is None or not fits or (old.device, old.dtype) != (device, dtype):
            self._seq_len_cached = max(seqlen, self._seq_len_cached)
            # What a trace makes may be fake, unwritten, or overwritten by the next replay.
            is_traced = is_compiling or is_capturing or is_watched()
            if is_traced or self.inv_freq.requires_grad:
                self._compute_tables(device, dtype)
                self._tables_are_stale = True
            else:
                with torch.inference_mode(False):  # a later backward may need them
                    self._compute_tables(device, dtype)
                self._tables_are_stale = False
        elif is_capturing and not any(old is table for table in self._captured_tables):
            # The graph goes on reading these after longer ones have replaced them.
            self._captured_tables += (old, self._sin_cached, self._cos_k_cached, self._sin_k_cached)

    def _compute_tables(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        # FSDP rounds buffers behind our back, and the error would grow with the position.
        is_exact = self.inv_freq.dtype is torch.float32 and not self.inv_freq.is_meta
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(self._seq_len_cached, device=frequencies.device).float()[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        self._cos_k_cached = self._sin_k_cached = None
        if self.scale_base is not None:
            decay = self._decay(cos.device) ** ((positions - self._centre) / self.scale_base)
            self._cos_k_cached = (cos / decay).to(dtype=dtype)
            self._sin_k_cached = (sin / decay).to(dtype=dtype)
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype=dtype), sin.to(dtype=dtype)


def _are_frequencies(values: Tensor) -> bool:
    """Whether they fall from at most 1 and stay positive, as every scaled variant's do."""
    return bool(values[0] <= 1 and values[-1] > 1e-20 and (values.diff() < 0).all())


def _is_capturing(device: torch.device | str | None) -> bool:
    is_gpu = device is not None and torch.device(device).type == "cuda"
    return is_gpu and torch.cuda.is_current_stream_capturing()
