"""The MFMA kernels for AMD's CDNA GPUs, and their check on first use. Internal."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from flash_attn._problem import Gradients, Problem
from flash_attn.backends import tiled
from flash_attn.backends.contract import Backend
from flash_attn.backends.native import NativeBackend, reads_cache

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SPAN = 64  # kernels pad heads to a multiple of this

# Of a result's largest magnitude. A few bf16 roundings fit, and a misplaced tile does not.
_TOLERANCE = 0.02


@functools.cache
def _gpu_architecture(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip is None:
        return None
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


def _tile_dim(q: Tensor, v: Tensor) -> int:
    size = max(q.shape[-1], v.shape[-1])
    return size + -size % _SPAN


class HipBackend(NativeBackend):
    def __init__(self) -> None:
        super().__init__("hip", "hip")
        self._verdicts: dict[tuple[torch.device, torch.dtype, int], str | None] = {}

    def architecture(self, device: torch.device) -> str | None:
        """None for a device that is no AMD GPU."""
        return _gpu_architecture(device)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @functools.cached_property
    def _kernels(self) -> frozenset[str]:
        return frozenset(name for _, name in self.module.built_kernels())

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
        architecture = self.architecture(q.device)
        if architecture is None:
            return f"it needs an AMD GPU under a ROCm build of PyTorch, which {q.device} is not"
        if architecture not in ARCHITECTURES:
            return f"its kernels are for {', '.join(ARCHITECTURES)}, not {architecture}"
        if problem.bias is not None:
            return "it takes no bias"
        if problem.segment_ids_q is not None:
            return "it takes no segment_ids; pack the sequences for flash_attn_varlen_func instead"
        if reads_cache(problem):
            return "it takes no num_splits, and no paged, indexed or left-padded caches"
        if reason := super().refusal(q, k, v, problem):
            return reason
        kernel = f"{architecture}/forward_{_TYPE_NAMES[q.dtype]}_d{_tile_dim(q, v)}"
        if kernel not in self._kernels:
            return (
                f"this installation lacks the kernel {kernel}; "
                f"reinstall with `PYTORCH_ROCM_ARCH={architecture} pip install .`"
            )
        return None

    def vetted(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
        """Why the kernels of a call that `refusal` lets through are not to be trusted, or None.

        They were developed without an AMD GPU, so each variant has to agree with `tiled` once.
        """
        variant = (q.device, q.dtype, _tile_dim(q, v))
        if variant not in self._verdicts:
            if self.capturing():
                return (
                    "its kernels check themselves on first use, which a graph cannot capture; "
                    "run the call once before capturing it"
                )
            self._verdicts[variant] = self._self_check(*variant)
        return self._verdicts[variant]

    def _self_check(self, device: torch.device, dtype: torch.dtype, dim: int) -> str | None:
        try:
            faults = (_disagreement(self, device, *call) for call in _trial_calls(dtype, dim))
            fault = next(filter(None, faults), None)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            fault = str(error)
        return fault and (
            f"its {_TYPE_NAMES[dtype]} kernels for head size {dim} failed their self-check on "
            f"{self.architecture(device)} ({fault}); please report this, with the output of "
            "`flash-attn info`"
        )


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
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    backend.backward(dout, None, q, k, v, out, lse, problem, Gradients(dq, dk, dv))
    return {
        "out": out,
        "lse": lse.masked_fill(lse == -torch.inf, -1.0),
        "dq": dq,
        "dk": dk,
        "dv": dv,
    }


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


_backend = HipBackend()
refusal, vetted = _backend.refusal, _backend.vetted
forward, backward = _backend.forward, _backend.backward
