"""A layer's cache in vLLM: (pages, Hk, page size, D + Dv) with any strides, and bytes if FP8."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm import _custom_ops
from vllm.forward_context import get_forward_context

from flash_attn._problem import FP8, Problem
from flash_attn.backends import portable_append

FP8_NAMES = "fp8", "fp8_e4m3"


def arguments(layer: Any, cache: Tensor) -> dict[str, Tensor]:
    """Those of `flash_attn_varlen_func` that describe the cache's contents."""
    if layer.kv_cache_dtype not in FP8_NAMES:
        k, v = _halves(layer, cache)
        return {"k": k, "v": v}
    k, v = _halves(layer, cache.view(FP8))
    # A shared cache has the scales of the layer that wrote it, whatever the reader's own are.
    while (target := layer.kv_sharing_target_layer_name) is not None:
        layer = get_forward_context().no_compile_layers[target]
    return {"k": k, "v": v, "k_descale": layer._k_scale, "v_descale": layer._v_scale}


def write(layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Token t goes to slot `slots[t]` of the whole cache. Those at -1, or without one, do not."""
    scales = layer._k_scale, layer._v_scale
    if key.is_cuda and key.shape == value.shape:  # all that vLLM's kernel takes
        halves = _halves(layer, cache)
        _custom_ops.reshape_and_cache_flash(
            key, value, *halves, slots, layer.kv_cache_dtype, *scales
        )
        return
    # Each token is a sequence, whose row is its page. An append drops those in row -1.
    count, page_size = len(slots), cache.shape[2]
    problem = Problem(1.0, seqused_k=(slots % page_size).int(), cache_batch_idx=slots // page_size)
    if layer.kv_cache_dtype in FP8_NAMES:
        cache = cache.view(FP8)
        of_k, of_v = (scale.expand(count, key.shape[1]) for scale in scales)
        problem = problem._replace(k_descale=of_k, v_descale=of_v)
    update = portable_append.Update(key[:count, None], value[:count, None], None, None, False)
    portable_append.append(update.k, *_halves(layer, cache), update, problem)


def _halves(layer: Any, cache: Tensor) -> tuple[Tensor, Tensor]:
    """K and V as (pages, page size, Hk, head size)."""
    k, v = cache.transpose(1, 2).split_with_sizes((layer.head_size, layer.head_size_v), -1)
    return k, v
