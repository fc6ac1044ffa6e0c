"""The backend contract on top of a compiled module, which routes each call to its kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_attn._core import extension
from flash_attn._core.capabilities import Capability, Needs
from flash_attn._core.kernel_table import Family
from flash_attn._problem import Gradients, Problem
from flash_attn.backends import portable_append
from flash_attn.backends.native import binding
from flash_attn.backends.native.binding import (
    allocate,
    readable,
    readable_pair,
    writable,
    write_back,
)
from flash_attn.backends.portable_append import Update, queries_advance


class NativeBackend:
    """The family of kernels called `name` in the module of `vendor`."""

    def __init__(self, name: str, vendor: str) -> None:
        self.name = name
        self.vendor = vendor
        # NVIDIA's kernels write each element of dbias once, and AMD's add to it.
        self.rounds_dbias = vendor == "cuda"

    @functools.cached_property
    def module(self) -> Any:
        return extension.load(self.vendor)

    @functools.cached_property
    def functions(self) -> Any:
        """The module's functions on tensors."""
        return self.module if binding.HAS_EXCHANGE_API else binding.ThroughCapsules(self.module)

    @functools.cached_property
    def family(self) -> Family:
        return Family(self.name, self.module.kernel_table())

    def device_refusal(self, device: torch.device) -> str | None:
        """Why these kernels are not for this kind of device."""
        raise NotImplementedError

    def build_refusal(self, device: torch.device) -> str | None:
        """Why the loaded module has none for it."""
        return self.family.absence

    def machine_refusal(self, device: torch.device, needs: Needs | None = None) -> str | None:
        if reason := self.device_refusal(device):
            return reason
        return extension.absence(self.vendor) if self.module is None else self.build_refusal(device)

    def capabilities(self) -> tuple[Capability, ...]:
        return self.family.capabilities

    def backward_refusal(self, needs: Needs) -> str | None:
        size, widest = max(needs.head_dim, needs.value_dim), self.family.widest_backward
        return (
            f"its backward takes head sizes up to {widest}, not {size}" if size > widest else None
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
    ) -> None:
        # The module checks layouts far faster than Python can, so try the tensors as they are.
        try:
            self.functions.forward(self.name, q, k, v, problem, out, lse, allocate, None)
        except self.module.LayoutError:
            inputs, buffer = (readable(q), *readable_pair(k, v)), writable(out)
            if problem.qv is not None:
                problem = problem._replace(qv=readable(problem.qv))
            self.functions.forward(self.name, *inputs, problem, buffer, lse, allocate, None)
            write_back(buffer, out)

    def append_and_attend(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        update: Update,
        problem: Problem,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        try:
            self.functions.append_and_attend(
                self.name, q, k_cache, v_cache, problem, out, lse, *update,
                update.cos is not None and queries_advance(problem), allocate, None,
            )  # fmt: skip
        except self.module.LayoutError:
            portable_append.append_and_attend(
                self.forward, q, k_cache, v_cache, update, problem, out, lse
            )
        else:
            increment_version((k_cache, v_cache))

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
        dq, dk, dv, dbias = gradients
        bias_sums = dbias
        # Without queries no kernel runs.
        if dbias is not None and not (self.rounds_dbias and q.numel()):
            bias_sums = _bias_accumulator(dbias, q, problem.deterministic)
        rest = (delta, bias_sums, problem, allocate, None)
        try:
            self.functions.backward(self.name, q, k, v, out, dout, dq, dk, dv, lse, dlse, *rest)
        except self.module.LayoutError:
            inputs, buffers = map(readable, (q, k, v, out, dout)), [*map(writable, (dq, dk, dv))]
            statistics = lse.contiguous(), None if dlse is None else dlse.contiguous()
            self.functions.backward(self.name, *inputs, *buffers, *statistics, *rest)
            for buffer, gradient in zip(buffers, (dq, dk, dv), strict=True):
                write_back(buffer, gradient)
        if dbias is not None and bias_sums is not None and bias_sums is not dbias:
            dbias.copy_(bias_sums.sum_to_size(dbias.shape))


def _bias_accumulator(dbias: Tensor, q: Tensor, deterministic: bool) -> Tensor:
    """Zeros for the kernels to add into. Summing them to `dbias`'s shape gives the gradient."""
    queries, keys = dbias.shape[2:]
    if deterministic and 1 in (queries, keys):
        # A vector for each head has one writer for each element, and is still linear in size.
        rows = q.shape[1] if keys == 1 else 1
        return dbias.new_zeros(q.shape[0], q.shape[2], rows, keys)
    return dbias.zero_()
