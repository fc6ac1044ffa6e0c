"""Describes a transformers attention mask by our options, instead of writing it out.

The conditions that `read_terms` finds become a window and segment IDs, or a range of a static
cache's slots. Any other mask becomes a `flash_attn.masks.Mask`. That takes values on the host, so
under a compiler transformers writes it out, as it does a single row, a small overlay, and any for
Neuron.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from flash_attn.integrations import _transformers_patterns as patterns
from flash_attn.integrations._transformers_closures import read_terms
from flash_attn.integrations._transformers_layer_mask import Mask, from_tensor, key_ranges
from flash_attn.integrations._transformers_packing import (
    DocumentFinder,
    PositionedOffset,
    can_read,
    find_documents,
    split_into_chunks,
)

# Storing a function takes longer than writing it out, and waits for the device. It saves memory.
_MOST_WRITTEN_PAIRS = 2**26


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | PositionedOffset = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **options: Any,
) -> Mask:
    """The function for `AttentionMaskInterface`. Query i is token `q_offset` + i, and so on."""
    if isinstance(attention_mask, Mask):  # `generate` prepares a static cache's in advance
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    positions, has_cache = None, True
    if isinstance(q_offset, PositionedOffset):
        positions, has_cache, q_offset = q_offset.positions, q_offset.has_cache, q_offset.q_offset
    # A static cache keeps its offsets on the device, where a step can leave them.
    if q_length > 1 and not is_tracing():
        q_offset, kv_offset = (
            int(x) if isinstance(x, Tensor) else x for x in (q_offset, kv_offset)
        )

    documents = finder = None
    cache_is_empty = q_offset == 0
    may_be_empty = isinstance(cache_is_empty, Tensor) or cache_is_empty
    if attention_mask is None and 1 < q_length <= kv_length and may_be_empty:
        chunk = None if isinstance(cache_is_empty, Tensor) else _chunk(options)
        if positions is None:
            if _attends_to_own_text(shape, options):
                finder = DocumentFinder(cache_is_empty)
        elif has_cache or chunk:  # or else they are in `mask_function` already
            documents = find_documents(positions, batch_size, q_length, cache_is_empty)
            if documents is not None and chunk:
                documents = split_into_chunks(documents, chunk)
                mask_function = masking_utils.causal_mask_function

    mask, terms, device = None, read_terms(mask_function), options.get("device", "cpu")
    if terms is not None and not isinstance(kv_offset, Tensor):
        describe = _describe_step if isinstance(q_offset, Tensor) else _describe
        mask = describe(terms, shape, q_offset, kv_offset, attention_mask, device)
    if mask is None and q_length > 1 and _takes_patterns(device):
        mask = _store(mask_function, terms, shape, q_offset, kv_offset, attention_mask, device)
    if mask is None:
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        written_out = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            **options,
        )  # fmt: skip
        mask = from_tensor(written_out, shape)
    if mask.blind is not None and can_read(mask.blind) and not mask.blind.any():
        mask = dataclasses.replace(mask, blind=None)
    layer_types = getattr(options.get("config"), "layer_types", None) or ()
    if any("compressed" in kind for kind in layer_types):  # as DeepSeek-V4's are
        mask = dataclasses.replace(mask, additive=options.get("dtype"))
    if mask.documents is not None or (documents is None and finder is None):
        return mask
    return dataclasses.replace(mask, documents=documents, finder=finder)


def _chunk(options: dict[str, Any]) -> int | None:
    """The size of a plain chunked mask's chunks. Unlike a closure, a compiler can read this."""
    config, size = options.get("config"), options.get("local_size")
    if options.get("use_vmap") or size == getattr(config, "sliding_window", None):
        return None
    return size if size == getattr(config, "attention_chunk_size", None) else None


def _attends_to_own_text(shape: tuple[int, int, int, int], options: dict[str, Any]) -> bool:
    """A layer's positions say nothing about another sequence's keys, or an image's patches."""
    if "allow_is_bidirectional_skip" not in options:  # only causal masks come without it
        return True
    config = options.get("config")
    is_crossed = any(
        getattr(config, name, None)
        for name in ("is_encoder_decoder", "add_cross_attention", "is_decoder")
    )
    return shape[2] == shape[3] and hasattr(config, "vocab_size") and not is_crossed


def _describe(
    terms: list[tuple[str, Any]],
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    _, _, q_length, kv_length = shape
    if any(kind == "chunks" for kind, _ in terms):
        return None
    left = [value for kind, value in terms if kind == "left"]
    right = [value for kind, value in terms if kind == "right"]
    documents = [value for kind, value in terms if kind == "documents"]
    window = (min(left) if left else -1, min(right) if right else -1)
    used_keys = q_offset + q_length - kv_offset if left or right else kv_length
    if used_keys != kv_length and not (window[1] == 0 and 0 <= used_keys < kv_length):
        return None
    if any(side < 0 for side in left + right) or len(documents) > 1:
        return None
    if documents and not (q_offset == kv_offset == 0 and q_length == kv_length):
        return None
    # Within a document positions advance by one, so they give the distances that indices give.
    if not documents and any(kind == "by position" for kind, _ in terms):
        return None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        padding = padding[:, kv_offset : kv_offset + used_keys].bool()
        if not is_tracing(padding) and padding.all():
            padding = None
    blind = None
    if padding is not None and q_length > 1:
        first, end = key_ranges(q_length, used_keys, window, padding.device)
        real_before = torch.nn.functional.pad(padding.cumsum(1), (1, 0))
        blind = (real_before[:, first] == real_before[:, end])[:, None]
    ids = documents[0] if documents else None
    return Mask(shape, used_keys, device, window, ids, padding, blind=blind)


def _describe_step(
    terms: list[tuple[str, Any]],
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    """For one causal query whose offset is on the device, if all its padding lies to the left."""
    batch, _, q_length, kv_length = shape
    left = [value for kind, value in terms if kind == "left"]
    others = [(kind, value) for kind, value in terms if kind != "left"]
    if q_length != 1 or [kind for kind, _ in others] != ["right"] or others[0][1] != 0:
        return None
    if any(side < 0 for side in left) or not (padding is None or can_read(padding)):
        return None
    ends = (q_offset + (1 - kv_offset)).int().expand(batch).contiguous()
    starts = (ends - (min(left) + 1)).clamp(min=0) if left else None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        slots = torch.arange(kv_length, device=device)
        is_used = slots < ends[:, None]
        is_pad = is_used & ~padding[:, kv_offset : kv_offset + kv_length].bool()
        pads = is_pad.sum(1, dtype=torch.int32)
        has_gaps = (is_pad != (slots < pads[:, None])).any() | (pads == ends).any()
        has_gaps, has_pads = torch.stack((has_gaps, pads.any())).tolist()  # in one wait
        if has_gaps:
            return None
        if has_pads:
            starts = pads if starts is None else torch.maximum(starts, pads)
    return Mask(shape, kv_length, device, slot_starts=starts, slot_ends=ends)


def _takes_patterns(device: torch.device | str) -> bool:
    """Neuron's kernels take no `masks.Mask`."""
    probe = torch.empty(0, device=device)
    return (probe.is_cpu or probe.is_cuda) and can_read(probe)


def _store(
    function: Callable[..., Any],
    terms: list[tuple[str, Any]] | None,
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    """None if it is better written out."""
    terms = terms or []
    is_chunked = [kind for kind, _ in terms] == ["chunks", "right"] and terms[1][1] == 0
    if not is_chunked and math.prod(shape) <= _MOST_WRITTEN_PAIRS:
        return None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, shape[3], kv_offset)
        padding = padding[:, kv_offset : kv_offset + shape[3]].bool()
    call = shape, q_offset, kv_offset, padding
    if is_chunked:
        size, left_padding = terms[0][1]
        pattern = patterns.of_causal_chunks(size, left_padding.to(device), *call)
    else:
        pattern = patterns.of_function(function, device, *call)
    return Mask(shape, shape[3], device, pattern=pattern, blind=patterns.blind_queries(pattern))
