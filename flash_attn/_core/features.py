"""What a call needs of a backend beyond unmasked attention on dense tensors.

A backend lists the features that it has, and is refused every other by name. So a new one starts
out refused everywhere. csrc/core/features.h has the same names.
"""

from __future__ import annotations

from typing import Any

Features = tuple[str, ...]

MASKS = frozenset({"causal", "window", "top_left"})
LENGTHS = frozenset({"packed_queries", "packed_keys", "seqused_q", "seqused_k"})
SCORE_OPTIONS = frozenset({"nonpositive_scale", "softcap", "alibi_slopes", "bias", "dropout"})
TABLES = frozenset({"block_table", "cache_batch_idx"})
CACHES = TABLES | {"cache_leftpad", "num_splits"}
SERVING = CACHES | {"tree_mask"}
_INDICES = LENGTHS | TABLES | {"cache_leftpad", "indices"}
# What even a plain kernel has.
BASIC = MASKS | LENGTHS | {"offsets", "deterministic", "learnable_sink"}
TRAINING = BASIC | SCORE_OPTIONS | {"segment_ids"}
# Masks that are no band of diagonals.
PATTERNS = frozenset({"attention_chunk", "mask"})
# For latent, sparse and FP8 caches. They have no backward.
INFERENCE = frozenset({"qv", "indices", "descale"})


def has_indices(problem: Any) -> bool:
    """Whether it has indices on the device, which may be out of range."""
    return not _INDICES.isdisjoint(features_of(problem))


def features_of(problem: Any) -> Features:
    """Of either framework's `Problem`. It runs on every call, hence the bare chain of tests."""
    found: Features = ()
    upper = problem.upper
    if upper == 0:
        found += ("causal",)
    if upper or problem.lower is not None:
        found += ("window",)
    if not problem.bottom_right:
        found += ("top_left",)
    if problem.batch_offset or problem.head_offset or problem.row_offset or problem.col_offset:
        found += ("offsets",)
    if not problem.scale > 0:
        found += ("nonpositive_scale",)
    if problem.deterministic:
        found += ("deterministic",)
    if problem.cu_seqlens_q is not None:
        found += ("packed_queries",)
    if problem.cu_seqlens_k is not None:
        found += ("packed_keys",)
    if problem.seqused_q is not None:
        found += ("seqused_q",)
    if problem.seqused_k is not None:
        found += ("seqused_k",)
    if problem.softcap:
        found += ("softcap",)
    if problem.alibi_slopes is not None:
        found += ("alibi_slopes",)
    if problem.bias is not None:
        found += ("bias",)
    if problem.segment_ids_q is not None:
        found += ("segment_ids",)
    if problem.sink is not None:
        found += ("learnable_sink",)
    if problem.rng_state is not None:
        found += ("dropout",)
    if problem.block_table is not None:
        found += ("block_table",)
    if problem.cache_batch_idx is not None:
        found += ("cache_batch_idx",)
    if problem.leftpad_k is not None:
        found += ("cache_leftpad",)
    if problem.num_splits:
        found += ("num_splits",)
    if problem.tree_mask is not None:
        found += ("tree_mask",)
    if problem.attention_chunk:
        found += ("attention_chunk",)
    if problem.mask_cells is not None:
        found += ("mask",)
    if problem.qv is not None:
        found += ("qv",)
    if problem.indices is not None:
        found += ("indices",)
    if not (problem.q_descale is problem.k_descale is problem.v_descale is None):
        found += ("descale",)
    return found
