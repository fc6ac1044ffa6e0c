"""The forward's operands, where a score is the sum of two products.

Multi-head latent attention (DeepSeek-AI, 2024) has keys of 512 + 64 channels, and the first 512 are
the values too. Its queries and keys are cut into two panels there, and one load serves the first
panel and the values. `qv` is such a first panel, whose keys are the values by definition.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from flash_attn._problem import FP8, is_latent
from flash_attn.backends.triton._fp8 import Descale, as_bytes, conversion, make_descale
from flash_attn.backends.triton._heads import Heads, in_sixteens, readable, readable_cache
from flash_attn.backends.triton._launch import Int, Int32s, Stride
from flash_attn.backends.triton._tiles import WIDTHS, choose_variant, for_hopper_caches
from flash_attn.backends.triton._variant import SMALLEST_TILE, Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem
    from flash_attn.backends.triton._device import Gpu


_WGMMA_ROWS = 64


class Chosen(NamedTuple):
    """`Problem.indices`."""

    slots: Int32s = None
    batch_stride: Stride = 0
    count: Stride = 0
    page_size: Int = 1
    room: Int = 0


class Extras(NamedTuple):
    second_q: Heads
    second_k: Any  # typed like the first panel's
    q_descale: Descale
    k_descale: Descale
    second_descale: Descale
    v_descale: Descale
    chosen: Chosen


class Operands(NamedTuple):
    q: Heads
    k: Any  # Heads, UnalignedHeads or ByteHeads
    v: Any
    extras: Extras
    # What they add to a `Variant`.
    traits: dict[str, Any]

    def variant(self, kernel: str, gpu: Gpu, problem: Problem) -> Variant:
        q, v = self.q.data, self.v.data
        variant = choose_variant(kernel, gpu, q, v, problem)
        traits: dict[str, Any] = self.traits | {"width": variant.width}
        if second := traits.get("second_width"):  # the tile must hold both panels
            variant = choose_variant(kernel, gpu, q, v, problem, variant.width + second)
        variant = dataclasses.replace(variant, **traits)
        if variant.fp8_queries and gpu.family == "hopper" and not variant.values_are_keys:
            variant = dataclasses.replace(variant, fp8_products=variant.rows >= _WGMMA_ROWS)
        page_size = v.shape[1] if variant.paged and problem.leftpad_k is None else None
        if gpu.family == "hopper":
            variant = for_hopper_caches(variant, kernel, page_size)
        if page_size is not None and page_size % variant.step == 0:
            variant = dataclasses.replace(variant, regular=True)
        return variant


def needs_extras(k: torch.Tensor, v: torch.Tensor, problem: Problem) -> bool:
    if k.dtype is FP8 or problem.qv is not None or problem.indices is not None:
        return True
    return k.shape[-1] > WIDTHS[-1] or _is_read_once(k, v)


def make_operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, problem: Problem, gpu: Gpu, in_place: bool
) -> Operands:
    """`in_place`: K and V are a cache, which is not to be copied."""
    traits: dict[str, Any] = {"chosen": problem.indices is not None}
    if k.dtype is FP8:
        traits["fp8"] = conversion(gpu)
        traits["fp8_queries"] = q.dtype is FP8
    q, k, v = map(as_bytes, (q, k, v))
    first_descale, shares = problem.k_descale, problem.qv is not None or _is_read_once(k, v)
    cut = v.shape[-1] if shares else WIDTHS[-1]
    if problem.qv is not None:
        queries, keys, first_descale = [as_bytes(problem.qv), q], [v, k], problem.v_descale
    elif k.shape[-1] > cut:
        queries, keys = ([x[..., :cut], x[..., cut:]] for x in (q, k))
    else:
        queries, keys = [q], [k]
    if len(keys) > 1:
        # FP8's matrix instructions are twice as deep.
        least = 2 * SMALLEST_TILE if "fp8" in traits else SMALLEST_TILE
        traits["second_width"] = max(1 << (keys[1].shape[-1] - 1).bit_length(), least)
    traits["values_are_keys"] = shares

    caches = keys if shares else [*keys, v]
    stored: list[Any] = readable_cache(*caches) if in_place else [*map(readable, caches)]
    if "fp8" in traits and (wide := in_sixteens(stored)):
        stored, traits["in_sixteens"] = wide, True
    chosen = Chosen()
    if (slots := problem.indices) is not None:
        stride = slots.shape[1] * slots.shape[2] if slots.dim() == 3 else 0
        traits["regular"] = all(
            len(k) == 1 or x.batch_stride == k.shape[1] * x.position_stride for x in stored
        )
        room = k.shape[0] * k.shape[1]
        chosen = Chosen(slots, stride, slots.shape[-1], max(k.shape[1], 1), room)
    descales = problem.q_descale, first_descale, problem.k_descale, problem.v_descale
    panels = [*map(readable, queries)]
    own, first, second, of_values = map(make_descale, descales)
    extras = Extras(panels[-1], stored[len(keys) - 1], own, first, second, of_values, chosen)
    return Operands(panels[0], stored[0], stored[0 if shares else -1], extras, traits)


def _is_read_once(k: torch.Tensor, v: torch.Tensor) -> bool:
    """Narrower views get no kernel of their own."""
    return v.shape[-1] > WIDTHS[-2] and v.shape[-1] % 16 == 0 and is_latent(k, v)
