"""Exact attention in memory that is linear in the sequence length."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from flash_attn._core import imports as _imports
from flash_attn._core.warnings import FallbackWarning as FallbackWarning

if TYPE_CHECKING:
    from flash_attn._torch.merge import merge_attention
    from flash_attn.flash_attn_interface import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )

# The FlashAttention-2 API level, which clients compare. The distribution's version adds our own.
__version__ = "2.8.3"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge_attention",
]


def __getattr__(name: str) -> Any:
    # Deferred so that `flash_attn.jax` works without torch.
    if name in ("masks", "fp8"):
        return importlib.import_module(f"flash_attn.{name}")
    if name not in __all__ and name != "flash_attn_interface":
        raise AttributeError(f"module 'flash_attn' has no attribute {name!r}")
    _load_functions()
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load_functions() -> None:
    for module in ("flash_attn.flash_attn_interface", "flash_attn._torch.merge"):
        found = vars(importlib.import_module(module))
        globals().update({public: found[public] for public in __all__ if public in found})
    importlib.import_module("flash_attn._torch.quantise")  # for its operator


def _register_operators() -> None:
    # If one of these layers is importing torch, the operators would find it half made.
    if not _imports.is_importing(
        ("flash_attn._problem", "flash_attn.backends", "flash_attn._torch")
    ):
        _load_functions()


# Saved programs and checkpoint policies name `torch.ops.flash_attn` before any function.
_imports.after_import("torch", _register_operators)
