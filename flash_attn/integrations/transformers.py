"""An attention implementation for transformers that works on every device."""

from __future__ import annotations

import functools
import warnings
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from flash_attn._core import checks
from flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from flash_attn.integrations import _transformers_batching as batching
from flash_attn.integrations import _transformers_models as models
from flash_attn.integrations._transformers_layer_mask import Mask, from_tensor
from flash_attn.integrations._transformers_mask import build_mask
from flash_attn.integrations._transformers_packing import (
    DocumentFinder,
    check_separable,
    passing_positions,
)

__all__ = ["register"]

# transformers takes any name that contains "flash" for a kernel on its hub.
_NAME = "portable_attention"
# Models pass on many arguments that are not about attention. These ones are.
_UNSUPPORTED = ("block_indices", "block_table", "head_mask", "indices", "sinks")


def register() -> str:
    """Registers the implementation, and returns the name to give as `attn_implementation`."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, build_mask)
    _wrap_transformers()
    return _NAME


@functools.cache
def _wrap_transformers() -> None:
    """For what its interfaces do not tell us. Other implementations pass through unchanged."""
    masking_utils._preprocess_mask_arguments = passing_positions(
        masking_utils._preprocess_mask_arguments, _NAME
    )
    batching.admit(_NAME)
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_mark(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = choose(model, *arguments, **keywords)
        if chosen == _NAME:
            models.prepare(type(model), _NAME)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_mark  # type: ignore[method-assign]


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, S, D) and returns (B, Sq, H, Dv). As in eager attention, a mask has the say."""
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "learnable_sink": s_aux,
    }
    if "write_index" in others:
        _check_paged(attention_mask, dropout, position_bias, others)
        others.update(cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        return batching.attend(module, query, key, value, others, sliding_window, options), None
    if "indices" in others and isinstance(attention_mask, Tensor) and models.masks_indices(module):
        del others["indices"]
    _check_others(others)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    if query.shape[0] == 1:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        finder = DocumentFinder() if causal and 1 < shape[2] == shape[3] else None
        mask = Mask(shape, shape[3], query.device, _window(causal, sliding_window), finder=finder)
    else:
        mask = _checked_mask(attention_mask, shape)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if mask.slot_ends is not None:
        if not dropout and position_bias is cu_seq_lens_q is None and _is_inference(q, k, v, s_aux):
            slots = {"cache_seqlens": mask.slot_ends, "cache_leftpad": mask.slot_starts}
            options.update({name: x.expand(len(q)) for name, x in slots.items() if x is not None})
            return flash_attn_with_kvcache(q, k, v, **options), None
        mask = from_tensor(mask.write_out(), shape)
    if mask.used_keys != shape[3]:
        k, v = k[:, : mask.used_keys], v[:, : mask.used_keys]
        position_bias = None if position_bias is None else position_bias[..., : mask.used_keys]
    bias = _bias(mask.written_out, position_bias)
    options.update(dropout_p=dropout, window_size=mask.window)
    documents: tuple[Tensor, Tensor] | None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        starts = cu_seq_lens_q.to(q.device), cu_seq_lens_k.to(q.device)
        if bias is mask.real_keys is mask.pattern is None:
            tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            out = flash_attn_varlen_func(*tokens, *starts, None, None, **options)
            return out.unflatten(0, q.shape[:2]), None
        documents = _document_ids(starts[0], q), _document_ids(starts[1], k)
    else:
        documents = _packed_documents(mask, module, position_ids, q)
    segment_ids = _segment_ids(documents, mask.real_keys, q)
    out = flash_attn_func(q, k, v, bias=bias, segment_ids=segment_ids, mask=mask.pattern, **options)
    if mask.blind is not None and s_aux is None:  # a sink takes all of such a row's weight
        out = _fill_blind_rows(out, mask.blind, _blind_result(module, query, key, value, scaling))
    return out, None


def _check_others(others: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(
                f"this model passes {name!r} to its attention, which {_NAME} does not implement; "
                "choose attn_implementation='eager'"
            )
    if others.get("output_attentions"):
        message = f"{_NAME} never forms the attention weights; output_attentions needs 'eager'"
        warnings.warn(message, stacklevel=3)


def _check_paged(
    mask: Mask | Tensor | None, dropout: float, bias: Tensor | None, others: dict[str, Any]
) -> None:
    """Before 5.24 a model makes a `Mask` here too, which knows nothing of the cache."""
    _check_others({**others, "block_table": None})
    given = {
        "a mask of its own": isinstance(mask, Tensor),
        "dropout": bool(dropout),
        "position_bias": bias is not None,
    }
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(
                f"this model passes {name} to its attention, which {_NAME} does not implement on "
                "the paged cache; call `generate` instead"
            )


def _is_inference(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None) -> bool:
    """The cache function has no backward, and does not mend the dtypes that autocast mixes."""
    is_tracked = any(x is not None and x.requires_grad for x in (q, k, v, sink))
    return q.dtype == k.dtype == v.dtype and not (is_tracked and torch.is_grad_enabled())


def _window(causal: bool, sliding_window: int | tuple[int, int] | None) -> tuple[int, int]:
    if isinstance(sliding_window, (tuple, list)):
        left, right = sliding_window
    else:  # a width counts the query's own position
        left = right = -1 if sliding_window is None else sliding_window - 1
    return left, 0 if causal else right


def _checked_mask(mask: Mask | Tensor, shape: tuple[int, int, int, int]) -> Mask:
    if isinstance(mask, Mask):
        if mask.shape[2:] != shape[2:]:
            raise ValueError(
                f"the mask was made for (queries, keys) = {mask.shape[2:]}, but this layer has "
                f"{shape[2:]}; choose attn_implementation='sdpa' or 'eager' for this model"
            )
        return mask
    if not isinstance(mask, Tensor) or mask.dim() < 3:
        raise TypeError(
            "a mask that reaches a layer must be a tensor that broadcasts to (batch, heads, "
            f"queries, keys), not {type(mask).__name__} of shape {getattr(mask, 'shape', None)}"
        )
    return from_tensor(mask, shape)


def _fill_blind_rows(out: Tensor, blind: Tensor, result: Tensor) -> Tensor:
    rows = blind if blind.dim() == 3 else blind[None]
    return torch.where(rows.mT[..., None], result.transpose(1, 2).to(out.dtype), out)


def _blind_result(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """What eager attention gives a query that sees no key: the mean of all values.

    Its mask swallows such a query's scores, but its backward does not know, and differentiates
    them at equal weights. Real tokens' gradients show that only where other layers mix padding into
    them, as RecurrentGemma's do, so no other model pays for it.
    """
    group = query.shape[1] // key.shape[1]
    mean = value.mean(2, keepdim=True)
    result = mean.repeat_interleave(group, 1)
    blocks = getattr(getattr(layer, "config", None), "block_types", None) or ()
    if "recurrent" not in blocks or not torch.is_grad_enabled():
        return result
    with torch.autocast(query.device.type, enabled=False):  # lest fp16 overflow
        covariance = key.float().mT @ (value - mean).detach().float() / key.shape[2]
        change = query.float() @ covariance.repeat_interleave(group, 1)
    return result + (change - change.detach()) * checks.softmax_scale(scale, query.shape[3])


def _bias(mask: Tensor | None, position_bias: Tensor | None) -> Tensor | None:
    if mask is None or position_bias is None:
        return position_bias if mask is None else mask
    if mask.dtype is torch.bool:
        return torch.where(mask, position_bias, -inf)
    return position_bias + mask


def _packed_documents(
    mask: Mask, layer: torch.nn.Module, positions: Tensor | None, q: Tensor
) -> tuple[Tensor, Tensor] | None:
    ids = mask.documents
    if mask.finder is not None and isinstance(positions, Tensor):
        ids = mask.finder.find(layer, positions, q.shape[0], q.shape[1])
    if ids is None:
        return None
    check_separable(getattr(layer, "config", None), ids)
    ids = ids.to(q.device)
    # Further keys belong to a static cache: it is empty and they are hidden, or all IDs are 0.
    further = mask.used_keys - q.shape[1]
    return ids, torch.nn.functional.pad(ids, (0, further)) if further else ids


def _document_ids(starts: Tensor, tokens: Tensor) -> Tensor:
    numbers = torch.arange(tokens.shape[0] * tokens.shape[1], device=tokens.device)
    return torch.searchsorted(starts, numbers.view(tokens.shape[:2]), right=True)


def _segment_ids(
    documents: tuple[Tensor, Tensor] | None, real_keys: Tensor | None, q: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Padded keys get an ID that no query has. Padded queries still attend, as in eager."""
    if real_keys is None:
        return documents
    queries, keys = documents or (q.new_zeros(q.shape[:2], dtype=torch.int64), 0)
    return queries, torch.where(real_keys, keys, -1).expand(q.shape[0], -1)
