"""What a backend is. Internal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from flash_attn._problem import Gradients, Problem

    Forward = Callable[[Tensor, Tensor, Tensor, Problem], tuple[Tensor, Tensor]]


class Backend(Protocol):
    """Three functions that know nothing of autograd or of other backends.

    They take any strides, alignment and empty sizes, and never wait for an accelerator. An index
    on the device that is out of range causes no access out of bounds; rows that depend on it come
    out NaN.

    A backend may also have any of these:

    - `vetted(q, k, v, problem)`, a second refusal that forcing the backend overrides. It may test
      the kernels on first use, and wait for that.
    - `specialise(q, v, with_lse)`, which makes a `forward` for every problem of no tensor on this
      device, dtype and head sizes. It may give None for an LSE that is not asked for. Such calls
      are not offered to any backend again, so only a device's first choice may have it.
    - `append`, in place of `portable_append.append`.
    """

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
        """Why this backend cannot take the call, with the remedy, or None if it can."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        """New contiguous `out` and natural-log LSE (fp32, or fp64 for fp64 inputs)."""

    def backward(
        self,
        dout: Tensor,
        dlse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        problem: Problem,
        gradients: Gradients,
    ) -> Tensor:
        """Fills `gradients` and returns delta = sum(dout * out, -1) - dlse, laid out as the LSE.

        `out` and `lse` are trusted, so they may be merged over more keys than `k` holds. The
        sink is already in the LSE, and the caller derives its gradient from delta, which is
        unspecified in rows whose LSE is -inf.
        """
