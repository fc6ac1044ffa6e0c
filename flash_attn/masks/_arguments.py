"""Checks what the builders are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._torch import arguments

Item = TypeVar("Item")


def size(name: str, value: Any, least: int = 0) -> int:
    number = checks.integer(name, value)
    if not least <= number <= checks.MAX_ROWS:
        raise ValueError(f"{name} must be from {least} to {checks.MAX_ROWS}, not {number}")
    return number


def positive(name: str, value: Any) -> int:
    return size(name, value, least=1)


def per_axis(name: str, value: Any, axes: int, check: Callable[[str, Any], Item]) -> list[Item]:
    values = value if isinstance(value, (tuple, list)) else [value] * axes
    if len(values) != axes:
        raise ValueError(f"{name} must be one value or {axes}, one for each axis, not {value!r}")
    return [check(name, each) for each in values]


def tensor(name: str, value: Any) -> Tensor:
    """NumPy's and JAX's arrays become tensors on the CPU."""
    if not isinstance(value, Tensor) and hasattr(value, "__array__"):
        return torch.tensor(value.__array__(), device="cpu")
    arguments.check_is_tensor(name, value)
    return value  # type: ignore[no-any-return]


def indices(name: str, value: Any, layout: str) -> Tensor:
    """int32 of rank 4."""
    found = tensor(name, value)
    if found.dim() != 4:
        raise ValueError(f"{name} must have shape {layout}, not {tuple(found.shape)}")
    return arguments.indices(name, found, found)
