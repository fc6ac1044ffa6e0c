"""The description of one attention call that every backend receives. Internal."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

FP8 = torch.float8_e4m3fn


class Problem(NamedTuple):
    """Everything about a call except q, k and v. Already checked when a backend sees it.

    Dense tensors are (B, S, H, D) with an LSE of (B, H, Sq). With `cu_seqlens_*` they are
    (T, H, D) with an LSE of (H, Tq). Query i and key j count from the start of their sequence,
    whose used lengths are Lq and Lk. Their signed distance from the diagonal is

        d = j - i - (Lk - Lq if bottom_right else 0)

    and their score is softcap(scale * (q.k + qv.v)) - slope * |d + col_offset - row_offset| + bias.

    A row without visible keys gives zeros and an LSE of -inf (or its sink). Rows that belong to
    no sequence, or lie past a used length, give zeros and -inf, get zero gradients and may hold
    NaN. A tuple rather than a dataclass because one is built on every call.

    The fields are the operators' arguments too, so a new one goes last and has a default.
    """

    scale: float

    # A key is visible when lower <= d <= upper. Either sign is valid; None is unbounded.
    lower: int | None = None
    upper: int | None = None
    bottom_right: bool = True

    # Contiguous int32 on the device: starts (B + 1) and used lengths (B). Keys are packed only if
    # the queries are.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None

    softcap: float = 0.0
    # fp32 (H) or (B, H), with any strides.
    alibi_slopes: Tensor | None = None
    # Rank 4, each size 1 or that of (B, H, Sq, Sk), any strides. Float adds, bool keeps.
    # It is fp64 only if the inputs are.
    bias: Tensor | None = None
    # Contiguous (B, Sq) and (B, Sk), both or neither: int64, or on Neuron int32 too. Like `bias`,
    # for dense calls only.
    segment_ids_q: Tensor | None = None
    segment_ids_k: Tensor | None = None
    # Contiguous (H) logits in the LSE's dtype: fp32, or fp64 for fp64 inputs.
    sink: Tensor | None = None

    # csrc/core/dropout.h defines the mask. `rng_state` is int64 (seed, offset) on the device,
    # and is None exactly when nothing is dropped; `dropout_p` is then 0.
    dropout_p: float = 0.0
    rng_state: Tensor | None = None

    # Where this call lies in a larger one. They are added to the dropout coordinates, and the
    # last two shift ALiBi. They index no tensor and do not move the mask.
    batch_offset: int = 0
    head_offset: int = 0
    row_offset: int = 0
    col_offset: int = 0

    deterministic: bool = False

    # K and V as a cache, forward only, with contiguous int32 indices. Sequence b owns the slots
    # from `leftpad_k[b]` up to `seqused_k[b]`, in row `cache_batch_idx[b]` of a dense cache or
    # through row b of `block_table` (B, pages) in a cache of (pages, page size, Hk, D). Queries
    # may be packed while keys lie in a cache: `cu_seqlens_k` is then None, and without either
    # table sequence b has row b.
    block_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    leftpad_k: Tensor | None = None

    # Unless 0, a sequence's `out` and LSE depend on no other sequence, bit for bit, and its keys
    # are cut into at most max(1, min(num_splits, 256 // Lq)) pieces. A backward ignores it.
    num_splits: int = 0

    # Contiguous bool (B or 1, Sq, Sq), Sq <= 64, forward only and for dense queries. Query i sees
    # key Lk - Sq + j only if [i, j] is true. It does not concern earlier keys.
    tree_mask: Tensor | None = None

    # Unless 0, key j is visible only if j // C == (j - d) // C, rounding down. At most 2^29.
    attention_chunk: int = 0

    # A `Mask` of (Sq, Sk), for dense calls only: the cells, and exactly one of the other two. All
    # are contiguous int32, laid out as docs/masks.md says. It counts i and j from 0, whatever the
    # diagonal. Scores in a cell whose bitmap does not exist are NaN.
    mask_cells: Tensor | None = None
    mask_bitmaps: Tensor | None = None
    mask_intervals: Tensor | None = None

    # The rest is forward only. `qv` is laid out and typed like q, with V's head size.
    qv: Tensor | None = None

    # Contiguous int32, laid out like q's tokens with n entries each: that token's keys, as slots of
    # the whole cache (row or page * slots + slot). -1 is none, and any other that does not exist
    # makes the token NaN. There is then no mask or ALiBi, and the fields that describe the cache
    # are set only until an append has used them.
    indices: Tensor | None = None

    # fp32 (B, Hk) with any strides, for e4m3 tensors only: the true value is the stored one times
    # this. `qv` shares q's.
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


class Gradients(NamedTuple):
    """The buffers that a backward overwrites, every element of them.

    `dq`, `dk` and `dv` are shaped and typed like their inputs and may be strided, but overlap
    neither an input nor each other. `dbias` is contiguous, shaped like `Problem.bias` and typed
    like the LSE, or like the bias for a backend that `rounds_dbias`.
    """

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None


_AFTER_LENGTHS = Problem(1.0)[Problem._fields.index("seqused_k") + 1 :]


def plain(
    scale: float,
    lower: int | None,
    upper: int | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Problem:
    """One without options, in less host time than its constructor takes to fill in the defaults."""
    first = scale, lower, upper, True, cu_seqlens_q, cu_seqlens_k, None, seqused_k
    if is_dynamo_compiling():
        return Problem(*first)
    return tuple.__new__(Problem, first + _AFTER_LENGTHS)


def tensor_fields(problem: Problem) -> tuple[int, ...]:
    """The positions of its tensors. They follow from its features."""
    return tuple(index for index, value in enumerate(problem) if isinstance(value, Tensor))


def compact(bias: Tensor) -> Tensor:
    """Size 1 where the stride is 0, lest a copy or arithmetic write it out."""
    return bias[tuple(slice(None if stride else 1) for stride in bias.stride())]


def batched(tensor: Tensor) -> Tensor:
    """Packed tokens as a batch of one."""
    return tensor[None] if tensor.dim() == 3 else tensor


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of `out`, given q's."""
    return torch.bfloat16 if dtype is FP8 else dtype


def is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether V is a view of K's first channels, as in a latent cache. For real tensors."""
    return (
        v.data_ptr() == k.data_ptr() != 0
        and v.shape[-1] <= k.shape[-1]
        and all(a == b or n == 1 for a, b, n in zip(k.stride(), v.stride(), v.shape, strict=True))
    )
