"""Runs a backend with guard regions round every buffer that it reads, writes or allocates.

Each argument moves to memory of its own, with its strides and alignment. All bytes before, after
and between its elements are 0xFF, which is NaN as a float and -1 as an index. So a stray read
spoils the result, and a stray write is found when the pass returns.
"""

import torch
from conformance.checks import load
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn._problem import is_latent
from flash_attn.backends import selection

GUARD_BYTES = 1 << 16
_ALIGNMENT = 256
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_aten = torch.ops.aten
_UNINITIALISED = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)
_INITIALISED = (_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.new_full)


class GuardError(AssertionError):
    """A backend wrote where it must not."""


def guarded(backend, failing_allocation=None):
    """A context in which the backend of this name runs between guards.

    With `failing_allocation` = n, memory runs out from its allocation number n on.
    """
    return selection.substitute(backend, _Guarded(load(backend), failing_allocation))


def bits(tensor):
    """A view under which NaN equals itself."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def _unexpanded(tensor):
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class _Buffer:
    def __init__(self, name, model, writable, initialised):
        self.name, self.model, self.writable = name, model, writable
        steps = zip(model.shape, model.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) if model.numel() else 0
        self._start = GUARD_BYTES + model.data_ptr() % _ALIGNMENT
        words = (self._start + span * model.element_size() + GUARD_BYTES) // 8
        self._memory = torch.full((words,), -1, dtype=torch.int64, device=model.device)
        self.tensor = self._laid_over(self._memory)
        if initialised:
            _unexpanded(self.tensor).copy_(_unexpanded(model.detach()))
        self._expected = self._memory.clone()

    def _laid_over(self, memory):
        model, offset = self.model, self._start // self.model.element_size()
        return model.new_empty(0).set_(
            memory.untyped_storage(), offset, model.shape, model.stride()
        )

    def damaged(self):
        if self.writable:
            bits(self._laid_over(self._expected)).copy_(bits(self.tensor))
        return (self._memory != self._expected).any()


class _Pass(TorchDispatchMode):
    """The buffers of one call into a backend. As a mode it sees the backend's allocations."""

    def __init__(self, before_allocation):
        super().__init__()
        self._before_allocation = before_allocation
        self._arguments, self._allocations = [], []

    def move(self, name, value, writable=False, initialised=True):
        if isinstance(value, tuple):
            fields = value._asdict().items()
            return value._make(self.move(*field, writable, initialised) for field in fields)
        if not torch.is_tensor(value):
            return value
        self._arguments.append(_Buffer(name, value, writable, initialised))
        return self._arguments[-1].tensor

    def move_results(self, **results):
        """The caller allocated these on the backend's behalf."""
        for name, result in results.items():
            self._before_allocation()
            yield self.move(name, result, writable=True, initialised=False)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        kind = operator.overloadpacket
        if kind not in _UNINITIALISED + _INITIALISED or result.numel() == 0 or result.is_meta:
            return result
        self._before_allocation()
        name = f"its own {kind.__name__}{tuple(result.shape)} of {result.dtype}"
        self._allocations.append(_Buffer(name, result, True, kind in _INITIALISED))
        return self._allocations[-1].tensor

    def run(self, function, *arguments):
        with self:
            function(*arguments)
        buffers = self._arguments + self._allocations
        device = buffers[0].tensor.device
        flags = torch.stack([buffer.damaged().to(device) for buffer in buffers]).tolist()
        if names := [buffer.name for buffer, flag in zip(buffers, flags, strict=True) if flag]:
            raise GuardError(f"the backend made a stray write in or near {', '.join(names)}")
        for buffer in self._arguments:
            if buffer.writable:
                buffer.model.copy_(buffer.tensor)


class _Guarded:
    attend = differentiate = None  # so that results lie between guards too

    def __init__(self, backend, failing_allocation):
        self._backend, self._failing_allocation = backend, failing_allocation
        self._allocations = 0
        if hasattr(backend, "append_and_attend"):
            self.append_and_attend = self._append_and_attend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def _count_allocation(self):
        self._allocations += 1
        if self._failing_allocation is not None and self._allocations > self._failing_allocation:
            raise torch.OutOfMemoryError("out of memory, as planned")

    def forward(self, *arguments):
        guards = _Pass(self._count_allocation)
        moved = [*map(guards.move, ("q", "k", "v", "problem"), arguments)]
        if is_latent(*arguments[1:3]):
            moved[2] = moved[1][..., : arguments[2].shape[-1]]
        results = guards.move_results(out=arguments[4], lse=arguments[5])
        guards.run(self._backend.forward, *moved, *results)

    def backward(self, *arguments):
        guards = _Pass(self._count_allocation)
        names = ("dout", "dlse", "q", "k", "v", "out", "lse", "problem")
        results = guards.move_results(delta=arguments[-2], gradients=arguments[-1])
        guards.run(self._backend.backward, *map(guards.move, names, arguments), *results)

    def _append_and_attend(self, q, k_cache, v_cache, update, problem, out, lse):
        guards = _Pass(self._count_allocation)
        keys = guards.move("k_cache", k_cache, writable=True)
        values = keys[..., : v_cache.shape[-1]]
        if not is_latent(k_cache, v_cache):
            values = guards.move("v_cache", v_cache, writable=True)
        guards.run(
            self._backend.append_and_attend,
            guards.move("q", q),
            keys,
            values,
            guards.move("update", update),
            guards.move("problem", problem),
            *guards.move_results(out=out, lse=lse),
        )
