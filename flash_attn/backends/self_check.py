"""Holds kernels that were written without their GPU against `tiled`, on first use. Internal."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from flash_attn._problem import Gradients, Problem
from flash_attn.backends import tiled
from flash_attn.backends.contract import Backend

# Of a result's largest magnitude. A few bf16 roundings fit, and a misplaced tile does not.
_TOLERANCE = 0.02


class SelfCheck:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._faults: dict[tuple[torch.device, torch.dtype, int], str | None] = {}

    def fault(self, q: Tensor, dim: int) -> str | None:
        """Why the kernels for `q`'s device and dtype, at head size `dim`, are not to be trusted."""
        variant = (q.device, q.dtype, dim)
        if variant not in self._faults:
            if _is_capturing(q):
                return (
                    "its kernels check themselves on first use, which a graph cannot capture; "
                    "run the call once before capturing it"
                )
            self._faults[variant] = self._run(*variant)
        return self._faults[variant]

    def _run(self, device: torch.device, dtype: torch.dtype, dim: int) -> str | None:
        try:
            calls = _trial_calls(dtype, dim)
            fault = next(
                filter(None, (_disagreement(self._backend, device, *c) for c in calls)), None
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            fault = str(error)
        return fault and (
            f"its {dtype} kernels for head size {dim} failed their self-check on {device} "
            f"({fault}); please report this, with the output of `flash-attn info`"
        )


def _is_capturing(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.is_current_stream_capturing()


def _trial_calls(dtype: torch.dtype, dim: int) -> Iterator[tuple[list[Tensor], Problem]]:
    """[q, k, v, dout] on the CPU. Together the calls take both sides of every option's branch."""
    generator = torch.Generator().manual_seed(0)

    def tensors(*batch: int, queries: int, keys: int) -> list[Tensor]:
        shapes = [(*batch, rows, heads, dim) for rows, heads in ((queries, 2), (keys, 1))]
        return [
            torch.randn(shapes[i], generator=generator, dtype=dtype, device="cpu")
            for i in (0, 1, 1, 0)
        ]

    tensor = functools.partial(torch.tensor, device="cpu")
    yield tensors(1, queries=141, keys=167), Problem(dim**-0.5, upper=0)
    yield (
        tensors(queries=160, keys=160),
        Problem(
            dim**-0.5,
            lower=-70,
            upper=9,
            cu_seqlens_q=tensor([0, 19, 19, 157], dtype=torch.int32),
            cu_seqlens_k=tensor([0, 5, 11, 160], dtype=torch.int32),
            softcap=3.0,
            alibi_slopes=tensor([0.05, 0.2], dtype=torch.float32),
            sink=tensor([1.0, -1.0], dtype=torch.float32),
            dropout_p=0.25,
            rng_state=tensor([1, 2]),
        ),
    )


def _results(backend: Backend, tensors: list[Tensor], problem: Problem) -> dict[str, Tensor]:
    q, k, v, dout = tensors
    out, lse = backend.forward(q, k, v, problem)
    results = {"out": out, "lse": lse.masked_fill(lse == -torch.inf, -1.0)}
    for kind in ("", "deterministic "):
        dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
        problem = problem._replace(deterministic=bool(kind))
        backend.backward(dout, None, q, k, v, out, lse, problem, Gradients(dq, dk, dv))
        results |= {f"{kind}dq": dq, f"{kind}dk": dk, f"{kind}dv": dv}
    return results


def _disagreement(
    backend: Backend, device: torch.device, tensors: list[Tensor], problem: Problem
) -> str | None:
    expected = _results(tiled, [x.float() for x in tensors], problem)
    moved = Problem._make(x.to(device) if isinstance(x, Tensor) else x for x in problem)
    for name, found in _results(backend, [x.to(device) for x in tensors], moved).items():
        error = (found.cpu() - expected[name]).abs().max() / expected[name].abs().max()
        if not error <= _TOLERANCE:
            return f"{name} is off by {error:.0%} of its largest value"
    return None
