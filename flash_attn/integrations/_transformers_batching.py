"""Continuous batching: `generate_batch`, on transformers' paged cache.

Its manager admits only implementations that it knows by name, and gives a block table only to
FlashAttention on a GPU. A step without that table gathers each sequence's keys from the cache.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from flash_attn.flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache

_FULL, _SLIDING = "full_attention", "sliding_attention"
# From transformers 5.19 on, the cache writes a layer's own arguments among the step's.
_CACHE_FILLS_ARGUMENTS = (
    "kwargs" in inspect.signature(continuous_batching.PagedAttentionCache.update).parameters
)


def admit(implementation: str) -> None:
    """Lets the manager keep `implementation`, and plan for it as for FlashAttention."""

    def is_ours(config: Any) -> bool:
        return config._attn_implementation == implementation

    def switch(original: Any, manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if not is_ours(model.config):
            original(manager, model, *arguments, **keywords)

    def needs_no_mask(original: Any, config: Any = None, **particulars: Any) -> bool:
        return (not particulars and is_ours(config)) or original(config, **particulars)

    def check_block_table(original: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        if not (is_ours(config) and _has_plain_pages(config)):
            original(config, *arguments, **keywords)

    # 5.17 clears its inputs on one stream and fills them on another. On a busy GPU the fill wins.
    def reset_and_wait(original: Any, buffers: Any) -> None:
        original(buffers)
        torch.accelerator.synchronize(buffers.compute_stream.device)

    _wrap(continuous_batching.input_outputs.ContinuousBatchingAsyncIOs, "reset", reset_and_wait)
    _wrap(continuous_batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn", switch)
    for module in (continuous_batching.initialization, continuous_batching.cache):
        _wrap(module, "is_flash_attention_requested", needs_no_mask)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _wrap(continuous_batching.initialization, name, check_block_table)


def attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: dict[str, Any],
    sliding_window: Any,
    options: dict[str, Any],
) -> Tensor:
    """Takes (1, H, T, D), in which all requests lie end to end, and returns (1, T, H, Dv)."""
    kind = _layer_types(layer.config)[layer.layer_idx]
    if sliding_window is None and kind == _SLIDING:  # some models leave it to their mask
        sliding_window = layer.config.sliding_window
    left = -1 if sliding_window is None else sliding_window - 1
    if step.get("cache") is not None:  # from transformers 5.24 on, the model updates it
        key, value = _update(step["cache"], key, value, layer.layer_idx, step)
    k_starts = step["cu_seq_lens_k"]
    if isinstance(k_starts, dict):
        k_starts = k_starts[kind]
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    options = {**options, "causal": True, "window_size": (left, 0)}
    if step.get("block_table") is None:
        starts = step["cu_seq_lens_q"], k_starts
        return flash_attn_varlen_func(q, k, v, *starts, None, None, **options)[None]
    return _decode(q, k, v, k_starts, step, options)[None]


# The pages of K and of V are overlapping views. A compiler would write each back over the other.
@torch.compiler.disable
def _decode(
    q: Tensor, k: Tensor, v: Tensor, k_starts: Tensor, step: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """One token for each request. A row that only pads the batch gets -1, and appends nothing."""
    lengths = k_starts[: len(q) + 1].diff() - 1
    return flash_attn_with_kvcache(
        q[:, None], step["k_cache"], step["v_cache"], k[:, None], v[:, None],
        cache_seqlens=lengths, block_table=step["block_table"], **options,
    )[:, 0]  # fmt: skip


def _update(
    cache: Any, key: Tensor, value: Tensor, index: int, step: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Gives all keys and values, or puts the layer's pages and block table into `step`."""
    if _CACHE_FILLS_ARGUMENTS:
        return cache.update(key, value, index, step)
    if step.get("block_table") is None:
        k, v = cache.update(key, value, index, step["read_index"], step["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):  # 5.18
        group, *pages = cache.get_cache_for_block_table(index)
    else:
        group, place = cache.layer_index_to_group_indices[index]
        slots = cache.key_cache[place], cache.value_cache[place]
        pages = [torch.unflatten(x, 0, (-1, cache.block_size)) for x in slots]
    step.update(k_cache=pages[0], v_cache=pages[1], block_table=step["block_table"][group])
    return key, value


def _layer_types(config: Any) -> list[str]:
    """As the cache reads them."""
    default = _FULL if getattr(config, "sliding_window", None) is None else _SLIDING
    return getattr(config, "layer_types", None) or [default] * config.num_hidden_layers


def _has_plain_pages(config: Any) -> bool:
    """A sliding layer's cache is a ring, and MLA's holds latents."""
    return set(_layer_types(config)) == {_FULL} and getattr(config, "kv_lora_rank", None) is None


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original first. No release of transformers has all of these names."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, wrapped)
