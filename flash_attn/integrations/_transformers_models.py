"""Prepares the modelling code that decides by an implementation's name. Others see no change."""

from __future__ import annotations

import functools
import inspect
import sys
from types import CodeType
from typing import Any, NoReturn

from transformers.utils.generic import is_flash_attention_requested

_QUESTION, _OUR_QUESTION = "is_flash_attention_requested", "_takes_packed_sequences"


def prepare(model_class: type, implementation: str) -> None:
    """Goes through the modules that define `model_class` and its bases."""
    for module in {sys.modules.get(base.__module__) for base in model_class.__mro__}:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if name.endswith("ATTENTION_CLASSES") and isinstance(value, dict):
                # Models like SAM look their attention class up, and would raise a KeyError.
                value.setdefault(implementation, functools.partial(_refuse, name, implementation))
            elif isinstance(value, type) and "forward" in vars(value):
                _open_packed_route(inspect.unwrap(vars(value)["forward"]), implementation)


def masks_indices(layer: object) -> bool:
    """Whether its model writes the `indices` that it passes into the mask too, as DeepSeek-V3.2.

    An indexer is no sign of that: in transformers 5.17 such layers do it only for eager and sdpa.
    """
    homes = [sys.modules.get(base.__module__) for base in type(layer).__mro__]
    return any(hasattr(home, "build_attention_mask_from_topk") for home in homes)


def _refuse(table: str, implementation: str, /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        f"this model takes its attention from {table}, outside transformers' attention interface, "
        f"so it cannot use {implementation}; choose attn_implementation='sdpa' or 'eager', for the "
        "whole model or for that part's config"
    )


def _open_packed_route(forward: Any, implementation: str) -> None:
    """Vision and audio towers pass offsets to FlashAttention, and call others once for each window.

    Only such a `forward` gets another answer, since other code in its module may ask the same
    question in order to drop a mask.
    """
    code = getattr(forward, "__code__", None)
    if code is None or _QUESTION not in code.co_names or not _passes_offsets(code):
        return

    def takes_packed_sequences(config: Any) -> bool:
        return config._attn_implementation == implementation or is_flash_attention_requested(config)

    forward.__globals__[_OUR_QUESTION] = takes_packed_sequences
    names = tuple(_OUR_QUESTION if name == _QUESTION else name for name in code.co_names)
    forward.__code__ = code.replace(co_names=names)


def _passes_offsets(code: CodeType) -> bool:
    """A call's keywords are among the constants, singly or as a tuple."""
    return any("cu_seq_lens_q" in (x if isinstance(x, tuple) else (x,)) for x in code.co_consts)
