"""What a backend is. Internal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor

    from flash_attn._core.capabilities import Capability, Needs
    from flash_attn._problem import Gradients, Problem


class Backend(Protocol):
    """A declaration and two passes, which know nothing of autograd or of other backends.

    The passes fill the caller's buffers. They take any strides, alignment and empty sizes, and
    never wait for an accelerator. An index on the device that is out of range causes no access out
    of bounds; rows that depend on it come out NaN.

    A backend may also have any of these:

    - `length_refusal(q, k, v, problem)`, if it takes less than docs/limits.md allows. It is the one
      refusal that is asked on every call.
    - `distrust(device, needs)`, a refusal that forcing the backend overrides. It may test the
      kernels on first use, and wait for that.
    - `backward_refusal(needs)`, if its backward takes less than its forward, for `tiled` to run.
    - `rounds_dbias`, true if `dbias` may also have the bias's own dtype, which spares a cast.
    - `append_and_attend`, in place of `portable_append.append_and_attend`.
    - `attend(q, k, v, problem, with_lse)`, which returns `out` and the LSE, and
      `differentiate(dout, q, k, v, out, lse, problem, delta)`, which returns `Gradients` and fills
      `delta` unless that is None. They spare a copy where kernels allocate their own results, so
      they are tried first if the caller has no buffers, no dlse and no use for dbias. Results are
      contiguous and no views. Either may return None instead, and the pass then runs.
    """

    def machine_refusal(self, device: torch.device, needs: Needs) -> str | None:
        """What the device or this installation lacks, with the remedy, or None."""

    def capabilities(self) -> Sequence[Capability]:
        """All that it takes on a machine that lacks nothing. The rest is refused by name."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
    ) -> None:
        """Overwrites `out`, which overlaps no input, and the contiguous LSE if there is one."""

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
        delta: Tensor,
        gradients: Gradients,
    ) -> None:
        """Fills `gradients`, and the contiguous `delta` with sum(dout * out, -1) - dlse.

        `out` and `lse` are trusted, so they may be merged over more keys than `k` holds. The
        sink is already in the LSE, and the caller derives its gradient from delta, which is
        unspecified in rows whose LSE is -inf.
        """
