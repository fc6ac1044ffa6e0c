"""A `flash_attn.masks.Mask` in JAX, without importing it or the PyTorch that built it. Internal."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flash_attn._core import checks, imports

_MODULE = "flash_attn.masks"
_ARRAYS = ("cells", "bitmaps", "intervals")


def fields(mask: Any, q: Array, k: Array) -> dict[str, Any]:
    """Those of `Problem`."""
    if mask is None:
        return {}
    if _MODULE not in sys.modules or not isinstance(mask, sys.modules[_MODULE].Mask):
        raise checks.mask_type_error(mask)
    checks.check_mask_shape(mask.shape, q.shape, k.shape[1])
    arrays = jax.tree.map(jnp.asarray, _flatten(mask)[0])
    return {f"mask_{name}": x for name, x in zip(_ARRAYS, arrays, strict=True)}


def _flatten(mask: Any) -> tuple[list[Any], tuple[int, int]]:
    stored = (getattr(mask, name) for name in _ARRAYS)
    leaves = [x.numpy(force=True) if hasattr(x, "numpy") else x for x in stored]
    return leaves, (mask.queries, mask.keys)


def _register_pytree() -> None:
    """So that a mask can be an argument of a compiled function."""
    kind = sys.modules[_MODULE].Mask
    jax.tree_util.register_pytree_node(kind, _flatten, lambda sizes, leaves: kind(*leaves, *sizes))


imports.after_import(_MODULE, _register_pytree)
