"""The public cache function. docs/serving.md is its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import Problem, plain
from flash_attn._torch import arguments, calls, in_place
from flash_attn._torch.kvcache import arguments as cache_arguments
from flash_attn._torch.kvcache.operator import attend
from flash_attn.backends import selection


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    rotary_positions: Tensor | None = None,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    indices: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Appends `k` and `v` to a cache in place, and attends to it. There is no backward.

    Args:
        q: (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`.
        k_cache: (rows, slots, Hk, D), or (pages, page size, Hk, D) with `block_table`.
        v_cache: Like k_cache, with head size Dv. Unused slots of both may hold anything. It may be
            `k_cache[..., :Dv]`, which is then read once. Both may be float8_e4m3fn.
        k: (B, Sn, Hk, D) new keys, written to the slots from `cache_seqlens` on.
            For an FP8 cache they have q's dtype, and are divided by `k_descale` and saturated.
        v: (B, Sn, Hk, Dv) new values. It may be None if v_cache is a view of k_cache.
            An append to such a cache in FP8 needs equal `k_descale` and `v_descale`.
        rotary_cos: (positions, R / 2). Rotates the first R channels of q and k. New key t is at
            position cache_seqlens + t. So is query t if the call is causal or has a window,
            chunks or `indices`; otherwise every query is at cache_seqlens.
        rotary_sin: Like rotary_cos.
        cache_seqlens: An integer or (B): the slots in use before the append. It is not advanced.
            None means all of them.
        cache_batch_idx: (B): each sequence's row of the cache. Defaults to 0, 1, ...
        cache_leftpad: (B): each sequence's first slot. It counts within `cache_seqlens`.
        block_table: (B, pages per sequence). Slot t of sequence b is slot t % page size of page
            block_table[b, t // page size].
        rotary_interleaved: Pairs neighbouring channels if True, else channels c and c + R / 2.
        num_splits: The most pieces into which a sequence's keys are cut. 0 balances the batch.
            Any other makes a sequence's result bitwise independent of the others.
        return_softmax_lse: Returns (out, lse), with the log-sum-exp of shape (B, H, Sq).
        cu_seqlens_q: (B + 1). q, k, v and `out` are packed, and the LSE is (H, T). Sequence b owns
            the rows from entry b up to entry b + 1. Rows that no sequence owns give zeros.
        rotary_positions: (B, Sn), or (T) if packed: the position of each new key and of its query.
        tree_mask: Bool (Sq, Sq) or (B, Sq, Sq), for Sq up to 64. Of the last Sq keys, a query sees
            only those that its row keeps. Not with `cu_seqlens_q`.
        out: Is overwritten with the result and returned. Not with gradients.
        indices: (B, Sq, n), or (T, n) if packed: each token's own keys, as slots of the whole cache
            (row or page * slots + slot). -1 is none. `cache_seqlens` and the tables then concern
            only the append. Not with other masks or ALiBi.

    The other arguments are those of `flash_attn_func`.

    Returns:
        `out` of shape (B, Sq, H, Dv) or (T, H, Dv), alone or with the LSE.
    """
    sizes = cache_arguments.sizes_of(q, k_cache, v_cache, cu_seqlens_q)
    batch, rows, _, _, head_dim, value_dim, _, _, dtype = sizes
    if q.dtype is not dtype:
        q = cache_arguments.query(q, dtype)
    # A decode step's time is the host's, so an option at its default costs no function call.
    fields: dict[str, Any] = {}
    if not (cache_batch_idx is cache_leftpad is block_table is None and rows >= batch):
        needs_rows = indices is None or k is not None
        fields = cache_arguments.layout(
            q, sizes, cache_batch_idx, cache_leftpad, block_table, needs_rows
        )
    update = None
    if not (k is v is rotary_cos is rotary_sin is rotary_positions is None):
        update = cache_arguments.update(
            q,
            k_cache,
            v_cache,
            sizes,
            block_table,
            k,
            v,
            rotary_cos,
            rotary_sin,
            rotary_interleaved,
            rotary_positions,
        )
    if cu_seqlens_q is not None:
        fields["cu_seqlens_q"] = arguments.indices("cu_seqlens_q", cu_seqlens_q, q)
    if tree_mask is not None:
        fields["tree_mask"] = cache_arguments.tree(tree_mask, q)
    if alibi_slopes is not None:
        fields["alibi_slopes"] = arguments.alibi_slopes(alibi_slopes, q, batch)
    floats: tuple[Tensor | None, ...] = ()
    if not (learnable_sink is qv is q_descale is k_descale is v_descale is None):
        floats = learnable_sink, qv, q_descale, k_descale, v_descale
        fields.update(calls.inference_fields(q, k_cache, v_cache, batch, *floats[1:]))
        if learnable_sink is not None:
            fields["sink"] = arguments.sink(learnable_sink, q)
        if qv is not None:
            head_dim += value_dim
    if type(softcap) is not float or softcap != 0.0:
        fields["softcap"] = checks.softcap(softcap)
    if type(num_splits) is not int or num_splits != 0:
        fields["num_splits"] = checks.num_splits(num_splits)
    if type(attention_chunk) is not int or attention_chunk:
        fields["attention_chunk"] = checks.attention_chunk(attention_chunk)
    if out is not None:
        inputs = k_cache, v_cache, k, v, rotary_cos, rotary_sin, *floats
        in_place.check(out, q, value_dim, inputs)
    if backend is not None:
        selection.check_name(backend)
    with_lse = return_softmax_lse is not False and checks.flag(
        "return_softmax_lse", return_softmax_lse
    )
    scale = checks.softmax_scale(softmax_scale, head_dim)
    lower, upper = checks.diagonal_bounds(causal, window_size, rotary_cos is not None)
    ends = cache_arguments.ends(cache_seqlens, q, sizes, k_cache, block_table, update)
    if indices is not None:
        fields["indices"] = cache_arguments.chosen_keys(indices, q, fields, lower, upper)
        if update is None:
            ends = None
            fields.pop("block_table", None)
            fields.pop("cache_batch_idx", None)
    given: tuple[object, ...]
    if fields:
        problem = Problem(scale, lower, upper, seqused_k=ends, **fields)
        given = (ends, *fields.values())
    else:
        problem, given = plain(scale, lower, upper, None, None, ends), (ends,)
    if rows > batch and block_table is cache_batch_idx is indices is None:
        if type(k_cache) is not Tensor and update is not None:
            arguments.check_rows_unsharded(k_cache, v_cache)
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    out, lse = attend(q, k_cache, v_cache, update, problem, backend, with_lse, given, out, floats)
    return (out, lse) if with_lse else out
