"""The backend on an NVIDIA GPU: dense calls, unmasked or causal, on cuDNN where it can.

Neither kernel gives -inf for a row without keys. So a call is first cut down to the rows that see a
key and the keys that are seen, which the host knows from the lengths.
"""

from __future__ import annotations

import functools
from math import inf, nan
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn._core.capabilities import Capability, Needs, for_each_type, needs_of, refusal
from flash_attn._problem import Gradients, Problem
from flash_attn.backends import tiled, triton
from flash_attn.backends.aten import cudnn_kernel, efficient_kernel
from flash_attn.backends.aten.band import Band
from flash_attn.backends.aten.efficient_kernel import MOST_ELEMENTS, padded_size

# Without dropout and ALiBi, offsets change nothing.
_FEATURES = frozenset({"causal", "top_left", "offsets", "deterministic"})
_WIDEST = 512
_MOST_SEQUENCES, _MOST_HEADS = 65535, 8192
# From this LSE on, its rounding alone would put a row's weights off by about 1%.
_USELESS_LSE = 2.0**16


class Cut(NamedTuple):
    """What a kernel gets of a call."""

    rows: slice
    keys: slice
    band: Band
    kernel: ModuleType
    dtype: torch.dtype

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Cut:
        whole = Band.of(problem, q.shape[1], k.shape[1])
        rows = whole.rows_with_keys()
        keys = whole.seen_by(rows)
        band, major = whole.part(rows, keys), nvidia_major(q.device)
        on_cudnn = cudnn_kernel.takes(q, v, band, problem.deterministic, major)
        dtype = torch.float32 if q.dtype is torch.bfloat16 and major < 8 else q.dtype
        return Cut(rows, keys, band, cudnn_kernel if on_cudnn else efficient_kernel, dtype)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        spans = (q, self.rows), (k, self.keys), (v, self.keys)
        return [_operand(_within(x, span), self.dtype) for x, span in spans]


def machine_refusal(device: torch.device, needs: Needs) -> str | None:
    reason = refusal(capabilities(), needs)
    return reason and f"on a GPU {reason}"


def capabilities() -> tuple[Capability, ...]:
    return for_each_type(("float16", "bfloat16", "float32"), _FEATURES, _WIDEST)


def length_refusal(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    batch, rows, heads, head_dim = q.shape
    if batch > _MOST_SEQUENCES or heads > _MOST_HEADS:
        return f"on a GPU it takes up to {_MOST_SEQUENCES} sequences and {_MOST_HEADS} heads"
    if max(rows, k.shape[1]) * heads * padded_size(max(head_dim, v.shape[3])) > MOST_ELEMENTS:
        return "on a GPU it takes sequences of fewer than 2**31 elements"
    return None


def runs_on_cudnn(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> bool:
    """Whether it would, if it takes the call."""
    return q.dim() == 4 and Cut.of(q, k, v, problem).kernel is cudnn_kernel


def attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    batch, rows, heads, _ = q.shape
    shape, cut = (batch, rows, heads, v.shape[3]), Cut.of(q, k, v, problem)
    if q.numel() == 0 or cut.band.keys == 0:
        keyless = q.new_full((batch, heads, rows), -inf, dtype=torch.float32)
        return q.new_zeros(shape), keyless if with_lse else None
    out, lse = cut.kernel.forward(*cut.operands(q, k, v), cut.band, problem.scale, with_lse)
    if lse is not None:
        if cut.band.rows < rows:
            lse = pad(lse, (cut.rows.start, rows - cut.rows.stop), value=-inf)
        lse = lse.contiguous().detach()
    return _result(out, cut.rows, shape, q.dtype), lse


def differentiate(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    delta: Tensor | None,
) -> Gradients:
    cut, has_triton = Cut.of(q, k, v, problem), _triton_takes(q, k, v, problem)
    if delta is not None and has_triton:
        dense_dout, dense_out = (_operand(x, x.dtype, dense=True) for x in (dout, out))
        triton.fill_delta(dense_dout, dense_out, delta)
    elif delta is not None:
        delta.copy_((dout.float() * out).sum(3).mT)
    if q.numel() == 0 or cut.band.keys == 0:
        return Gradients(*(x.new_zeros(x.shape) for x in (q, k, v)))

    dout, out = (_operand(_within(x, cut.rows), cut.dtype, dense=True) for x in (dout, out))
    lse = _within(lse, cut.rows, 2)
    if not has_triton:  # then nothing mends a coarse LSE, and NaN is better than a wrong number
        lse = lse.where(lse.abs() < _USELESS_LSE, nan)
    if lse.data_ptr() % 16 or not _is_dense(lse):
        lse = lse.new_empty(lse.shape).copy_(lse)
    inputs = dout, *cut.operands(q, k, v), out, lse
    found = cut.kernel.backward(*inputs, cut.band, problem.scale, problem.deterministic)
    found = [x.contiguous() for x in found]
    if has_triton:
        upper = None if cut.band.is_full else cut.band.upper
        own = Problem(problem.scale, upper=upper, bottom_right=False)
        triton.redo_if_coarse(inputs, own, Gradients(*found))
    spans = zip(found, (cut.rows, cut.keys, cut.keys), (q, k, v), strict=True)
    return Gradients(*(_result(gradient, span, x.shape, x.dtype) for gradient, span, x in spans))


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
) -> None:
    found, found_lse = attend(q, k, v, problem, lse is not None)
    out.copy_(found)
    if lse is not None and found_lse is not None:
        lse.copy_(found_lse)


def backward(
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
    if dlse is not None:  # both kernels take delta from dout and out alone
        other = triton if _triton_takes(q, k, v, problem) else tiled
        other.backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)
        return
    found = differentiate(dout, q, k, v, out, lse, problem, delta)
    for gradient, values in zip(gradients[:3], found[:3], strict=True):
        gradient.copy_(values)


@functools.cache
def nvidia_major(device: torch.device) -> int:
    """The major compute capability, or 0 for a device that is no NVIDIA GPU."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else 0


def _triton_takes(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> bool:
    device = q.device
    return triton.is_at_hand(device) and not triton.machine_refusal(
        device, needs_of(q, k, v, problem)
    )


def _within(x: Tensor, span: slice, dim: int = 1) -> Tensor:
    length = span.stop - span.start
    return x if length == x.shape[dim] else x.narrow(dim, span.start, length)


def _is_dense(x: Tensor) -> bool:
    """Contiguous, even in the strides of dimensions of size 1, which the kernels check."""
    expected = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if stride != expected:
            return False
        expected *= size
    return True


def _operand(x: Tensor, dtype: torch.dtype, dense: bool = False) -> Tensor:
    """`x` itself if its heads lie on 16 bytes, and else a copy that is padded with zeros."""
    batch, tokens, heads, channels = x.shape
    *outer, inner = x.stride()
    if (
        x.dtype is dtype
        and inner == 1
        and all(size > 0 and size % 8 == 0 for size in (*outer, channels))
        and x.data_ptr() % 16 == 0
        and max(tokens * outer[1], heads * outer[2]) <= MOST_ELEMENTS
        and (not dense or _is_dense(x))
    ):
        return x
    allocate = x.new_zeros if channels % 8 else x.new_empty
    copy = allocate((batch, tokens, heads, padded_size(channels)), dtype=dtype)
    copy[..., :channels] = x
    return copy


def _result(x: Tensor, span: slice, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A kernel's result for the tokens in `span`, as a new contiguous tensor for all tokens."""
    x = x.detach()
    if x.shape == shape and x.dtype is dtype:
        return x.contiguous()
    whole = x.new_zeros(shape, dtype=dtype)
    whole[:, span] = x[..., : shape[3]]
    return whole
