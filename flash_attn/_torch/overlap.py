"""Whether real tensors share memory. Views that interleave without touching do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torch import Tensor


def check_out(out: Tensor, inputs: Iterable[tuple[str, object]]) -> None:
    """Raises if writing `out` could change another of its elements, or a named input."""
    if out.numel() == 0 or out.is_xla:  # a lazy tensor has no memory
        return
    if not out.is_contiguous() and _folds_onto_itself(out):
        raise ValueError(
            f"out has strides {out.stride()}, but each of its elements needs memory of its own"
        )
    storage = out.untyped_storage()
    first = storage.data_ptr()
    end = first + storage.nbytes()
    for name, tensor in inputs:
        if isinstance(tensor, Tensor):
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
            if start < end and first < start + storage.nbytes() and share_memory(out, tensor):
                raise ValueError(f"out overlaps {name}; give it memory of its own")


def share_memory(one: Tensor, other: Tensor) -> bool:
    if one.numel() == 0 or other.numel() == 0:
        return False
    # A shared byte lies some steps after the first of `one`, and some before the last of `other`.
    last = other.data_ptr() + _span(_steps(other))
    steps = sorted((_steps(one) + _steps(other)).items(), reverse=True)
    return _add_up_to(last - one.data_ptr(), steps)


def _steps(tensor: Tensor) -> Counter[int]:
    """How often each stride, in bytes, can be taken from the first byte."""
    size = tensor.element_size()
    steps = Counter({1: size - 1})
    for stride, length in zip(tensor.stride(), tensor.shape, strict=True):
        if stride:
            steps[stride * size] += length - 1
    return steps


def _span(steps: Counter[int]) -> int:
    return sum(stride * count for stride, count in steps.items())


def _add_up_to(distance: int, steps: list[tuple[int, int]]) -> bool:
    """With the longest first, views of one tensor leave one or two choices for each stride."""
    if not steps:
        return distance == 0
    (stride, count), *shorter = steps
    reach = sum(length * times for length, times in shorter)
    fewest, most = max(-((reach - distance) // stride), 0), min(distance // stride, count)
    return any(_add_up_to(distance - n * stride, shorter) for n in range(fewest, most + 1))


def _folds_onto_itself(tensor: Tensor) -> bool:
    """Whether some stride fails to clear all the shorter ones, as after `expand` or `unfold`."""
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False
