"""A call that the benchmark can verify and time. Internal."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Attention:
    """A forward call with its arguments bound, so that timing it adds no work of ours."""

    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    as_workload: Callable[[Tensor], Tensor] = lambda out: out
    # q, k, v and dout as the call lays them out, if that is not as the workload does.
    own_layout: tuple[Tensor | None, ...] | None = None
    # Tells apart the ways in which one peer can make the same call.
    form: str = ""
    # Whether it rounds 16-bit queries to e4m3, and so the weights too.
    rounds_queries: bool = False

    def output(self) -> Tensor:
        """Calls it, and returns `out` laid out as the workload's q."""
        result = self.call()
        return self.as_workload(result[0] if isinstance(result, tuple) else result)
