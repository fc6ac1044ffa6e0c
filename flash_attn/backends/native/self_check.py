"""Holds kernels that were written without their GPU against `tiled`, on first use."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from flash_attn._core import capabilities, trials
from flash_attn._core.capabilities import Needs
from flash_attn._core.kernel_table import Dims
from flash_attn._core.trials import Trial
from flash_attn._problem import FP8, Gradients, Problem
from flash_attn.backends import portable_append, tiled
from flash_attn.backends.native.backend import NativeBackend


class SelfCheck:
    def __init__(self, backend: NativeBackend, own_trials: tuple[Trial, ...] = ()) -> None:
        self._backend = backend
        self._trials = trials.COMMON + trials.TORCH_ONLY + own_trials
        self._faults: dict[tuple[torch.device, torch.dtype, Dims], str | None] = {}

    def fault(self, device: torch.device, needs: Needs) -> str | None:
        """Why the kernels for this device, dtype and head size are not to be trusted, or None."""
        dtype, dims = getattr(torch, needs.types.q), self._backend.family.padded_dims(needs)
        variant = (device, dtype, dims)
        if variant in self._faults:
            fault = self._faults[variant]
        elif _is_capturing(device):
            return (
                "its kernels check themselves on first use, which a graph cannot capture; "
                "run the call once before capturing it"
            )
        else:
            found = (self._disagreement(each, *variant) for each in self._trials)
            try:
                fault = self._faults[variant] = next(filter(None, found), None)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:  # which may pass, so it is not kept
                fault = str(error)
        return fault and (
            f"its {dtype} kernels for head sizes {dims} failed their self-check on {device} "
            f"({fault}); please report this, with the output of `flash-attn info`"
        )

    def _disagreement(
        self, trial: Trial, device: torch.device, dtype: torch.dtype, dims: Dims
    ) -> str | None:
        inputs, problem = _inputs(trial, dtype, dims), _problem(trial, dims[0], device)
        needs = capabilities.needs_of(inputs["q"], inputs["k"], inputs["v"], problem)
        if capabilities.refusal(self._backend.capabilities(), needs):
            return None
        wide = {name: x.clone() if x.dtype is FP8 else x.float() for name, x in inputs.items()}
        expected = _results(tiled, trial, wide, _problem(trial, dims[0], torch.device("cpu")))
        moved = {name: x.to(device) for name, x in inputs.items()}
        for name, found in _results(self._backend, trial, moved, problem).items():
            error = (found.cpu() - expected[name]).abs().max() / expected[name].abs().max()
            if not error <= trials.TOLERANCE:
                return f"{name} is off by {error:.0%} of its largest value in a {trial.name} call"
        return None


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _inputs(trial: Trial, dtype: torch.dtype, dims: Dims) -> dict[str, Tensor]:
    """On the CPU."""
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=dtype, device="cpu")
    inputs = {name: normal(shape) for name, shape in trial.shapes(*dims).items()}
    inputs["dout"] *= torch.tensor(trial.dout_scales, dtype=dtype, device="cpu")[:, None]
    if trial.fp8:
        inputs |= {name: inputs[name].to(FP8) for name in "kv"}
    if trial.appended:
        new = (*trial.q_shape[:-2], trial.appended, trial.kv_shape[-1])
        angles = normal(trial.kv_shape[0] * trial.kv_shape[1], dims[0] // 4)
        inputs |= {"new_k": normal(*new, dims[0]), "new_v": normal(*new, dims[1])}
        inputs |= {"cos": angles.cos(), "sin": angles.sin()}
    return inputs


def _problem(trial: Trial, dim: int, device: torch.device) -> Problem:
    tensors: dict[str, Any] = {
        name: torch.tensor(values, dtype=getattr(torch, dtype), device=device)
        for name, (dtype, values) in trial.arrays.items()
    }
    return Problem(**trial.options(dim), **tensors)


def _results(
    backend: Any, trial: Trial, inputs: dict[str, Tensor], problem: Problem
) -> dict[str, Tensor]:
    q, k, v, dout, *new = inputs.values()
    out = torch.full_like(dout, torch.nan)
    lse = torch.full_like(q[..., 0].mT, torch.nan, dtype=torch.float32).contiguous()
    results = {"out": out}
    if new:
        positions = q.new_tensor(trial.positions, dtype=torch.int32) if trial.positions else None
        update = portable_append.Update(new[0], new[1], new[2], new[3], False, positions)
        portable_append.of(backend)(q, k, v, update, problem, out, lse)
        results |= {"k_cache": k.float(), "v_cache": v.float()}
    else:
        backend.forward(q, k, v, problem, out, lse)
    results["lse"] = lse.masked_fill(lse == -torch.inf, -1.0)
    for kind in ("", "deterministic ") if trial.has_backward else ():
        dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
        problem = problem._replace(deterministic=bool(kind))
        dbias = None if problem.bias is None else lse.new_full(problem.bias.shape, torch.nan)
        gradients = Gradients(dq, dk, dv, dbias)
        backend.backward(dout, None, q, k, v, out, lse, problem, torch.empty_like(lse), gradients)
        results |= {kind + name: x for name, x in gradients._asdict().items() if x is not None}
    return results
