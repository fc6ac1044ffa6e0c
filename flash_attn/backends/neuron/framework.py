"""What the shared host code needs from torch or JAX. Internal."""

from __future__ import annotations

from typing import Any, Protocol

Array = Any  # a torch tensor or a JAX array
Problem = Any  # the same framework's Problem


class Framework(Protocol):
    xp: Any  # torch or jax.numpy, for the functions that both spell alike

    def cast(self, x: Array, dtype: Any) -> Array: ...

    def arange(self, count: int) -> Array:
        """int32, on the call's device."""

    def dropout_keys(
        self, problem: Problem, of_queries: bool, sequence: Array, position: Array, heads: int
    ) -> Array:
        """The 32-bit keys (B, H, S) of tokens whose coordinates are (B, S)."""

    def launch(self, direction: str, *arguments: Any) -> tuple[Array, ...]: ...
