"""How tensors reach a compiled module, and the layout that its kernels can address."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from flash_attn._core.kernel_table import CHUNK_BYTES
from flash_attn._problem import Problem, is_latent

HAS_EXCHANGE_API = type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is type(
    to_dlpack(torch.empty(0, device="cpu"))
)


def allocate(model: Tensor, size: int) -> Tensor:
    """Scratch for the module. Its functions end with this, and None for the current stream."""
    return model.new_empty(size, dtype=torch.uint8)


class ThroughCapsules:
    """A module's functions, for a torch without DLPack's C exchange API."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(family: str, q: Tensor, *others: object) -> None:
            stream = torch.cuda.current_stream(q.device).cuda_stream if q.is_cuda else 0
            arguments = map(_capsule, (q, *others[:-2]))
            function = getattr(self._module, name)
            function(family, *arguments, lambda _, size: _capsule(allocate(q, size)), stream)

        return call


def _capsule(value: object) -> object:
    if isinstance(value, Problem):
        return Problem._make(map(_capsule, value))  # type: ignore[arg-type]
    return to_dlpack(value.detach()) if isinstance(value, Tensor) else value


def readable(x: Tensor) -> Tensor:
    """`x` if the kernels can address it, else an aligned copy with zero-padded heads."""
    buffer = writable(x)
    if buffer is not x:
        _copy(buffer[..., : x.shape[-1]], x)
        if buffer.shape[-1] > x.shape[-1]:
            buffer[..., x.shape[-1] :] = 0
    return buffer


def readable_pair(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A V that is a view of K stays one, and is padded with more of K's channels."""
    keys = readable(k)
    if not is_latent(k, v):
        return keys, readable(v)
    return keys, keys[..., : v.shape[-1] + -v.shape[-1] % (CHUNK_BYTES // v.element_size())]


def writable(x: Tensor) -> Tensor:
    """`x` if the kernels can address it, else a buffer for `write_back`."""
    chunk = CHUNK_BYTES // x.element_size()
    *outer_strides, channel_stride = x.stride()
    aligned = x.data_ptr() % CHUNK_BYTES == 0 and all(step % chunk == 0 for step in outer_strides)
    if aligned and channel_stride == 1 and x.shape[-1] % chunk == 0:
        return x
    return x.new_empty(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % chunk)


def write_back(buffer: Tensor, x: Tensor) -> None:
    if buffer is not x:
        _copy(x, buffer[..., : x.shape[-1]])


def _copy(to: Tensor, source: Tensor) -> None:
    """In the widest words that both allow, since a strided copy's time goes by its elements."""
    if to.stride(-1) == source.stride(-1) == 1:
        places = (n for x in (to, source) for n in (x.storage_offset(), *x.stride()[:-1]))
        size = to.element_size()
        width = gcd(8, to.data_ptr(), source.data_ptr(), size * gcd(to.shape[-1], *places))
        if width > size:
            word = torch.int64 if width == 8 else torch.int32
            to, source = to.view(word), source.view(word)
    to.copy_(source)
