"""The mask that a transformers model hands to its layers, in place of a tensor."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from flash_attn import masks
from flash_attn.integrations._transformers_packing import DocumentFinder

_NOT_A_TENSOR = (
    "this model computes with its attention mask outside transformers' attention interface, so it "
    "cannot use flash_attn.integrations.transformers; choose attn_implementation='sdpa' or 'eager'"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """No tensor, so that arithmetic on it cannot go unseen."""

    ndim: ClassVar[int] = 4  # which tells transformers that a mask is already prepared

    shape: tuple[int, int, int, int]
    # The keys from here on are a static cache's empty slots. The diagonal ends here.
    used_keys: int
    home: torch.device | str  # its device
    window: tuple[int, int] = (-1, -1)
    documents: Tensor | None = None  # (B, Sq) IDs, of the queries and of the first Sq keys
    real_keys: Tensor | None = None  # (B, used_keys), False for padding
    written_out: Tensor | None = None  # (B, 1, Sq, Sk), bool or additive
    pattern: masks.Mask | None = None  # with the padding in it
    blind: Tensor | None = None  # (B, 1, Sq), True for queries that see no key, like left padding
    finder: DocumentFinder | None = None  # if a layer's positions may still separate documents
    # One query on a static cache sees a range of slots, which only the device knows. int32 (B).
    slot_starts: Tensor | None = None
    slot_ends: Tensor | None = None
    # Of eager attention's mask, if the model is to join additive columns to this one.
    additive: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.additive is None:
            raise AttributeError
        return self.additive

    def to(self, device: Any, non_blocking: bool = False) -> Mask:
        """For models that are spread over several devices."""
        if isinstance(device, torch.dtype):
            raise TypeError(_NOT_A_TENSOR)
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, (Tensor, masks.Mask))
        }
        return dataclasses.replace(self, home=device, **moved)

    def write_out(self) -> Tensor:
        """The (B, 1, Sq, Sk) tensor that it stands for."""
        keys = torch.arange(self.shape[3], device=self.home)
        if self.written_out is not None:
            keep = self.written_out
        elif self.pattern is not None:
            keep = self.pattern.to_dense()
        elif self.slot_ends is not None:
            first = 0 if self.slot_starts is None else self.slot_starts.view(-1, 1, 1, 1)
            keep = (keys >= first) & (keys < self.slot_ends.view(-1, 1, 1, 1))
        else:
            first, end = key_ranges(self.shape[2], self.used_keys, self.window, self.home)
            keep = (keys >= first[:, None]) & (keys < end[:, None])
        if self.real_keys is not None:
            keep = keep & _padded(self.real_keys, self.shape[3])[:, None, None]
        if self.documents is not None:
            key_ids = _padded(self.documents, self.shape[3])
            keep = keep & (self.documents[:, None, :, None] == key_ids[:, None, None])
        return keep.expand(self.shape)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor | Mask:
        """T5Gemma2 joins its self- and cross-attention masks. Anything else is refused."""
        if function not in (torch.cat, torch.concat, torch.concatenate) or not args:
            raise TypeError(_NOT_A_TENSOR)
        parts = [x.write_out() if isinstance(x, Mask) else x for x in args[0]]
        additive = [x for x in parts if x.is_floating_point()]
        if additive:  # the caller's own, so it is meant as in eager attention
            zero, hidden = additive[0].new_zeros(()), torch.finfo(additive[0].dtype).min
            parts = [x if x.is_floating_point() else torch.where(x, zero, hidden) for x in parts]
        joined = function(parts, *args[1:], **(kwargs or {}))
        return joined if additive else from_tensor(joined, joined.shape)

    def __getitem__(self, index: Any) -> Mask:
        """Gemma 4 keeps only the last queries for its last layers. Anything else is refused."""
        whole = slice(None)
        if not isinstance(index, tuple) or index[:2] + index[3:] != (whole, whole, whole):
            self._refuse()
        rows = index[2]
        if not isinstance(rows, slice) or rows.stop is not None or rows.step is not None:
            self._refuse()
        if not rows.start:
            return self
        count = len(range(self.shape[2])[rows])
        shape = (*self.shape[:2], count, self.shape[3])
        if any(x is not None for x in (self.written_out, self.pattern, self.documents)):
            return from_tensor(self.write_out()[index], shape)
        blind = None if self.blind is None else self.blind[..., rows]
        return dataclasses.replace(self, shape=shape, blind=blind)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name!r}: {_NOT_A_TENSOR}")

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __invert__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = _refuse
    __sub__ = __neg__ = __truediv__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = _refuse

    def __eq__(self, other: object) -> bool:
        # False would pass for a mask that hides nothing.
        if isinstance(other, (int, float, Tensor)):
            self._refuse()
        return self is other

    __hash__ = object.__hash__


def from_tensor(mask: Tensor, shape: Any) -> Mask:
    """From a bool or additive mask that broadcasts to `shape`."""
    blind = None
    if shape[2] > 1 and mask.dtype is torch.bool:  # a decoded token sees itself
        blind = ~mask.any(-1)
    elif shape[2] > 1 and mask.dtype is torch.float16:
        # Its lowest value swallows the scores in eager attention's fp16, but not in our fp32.
        blind = (mask == torch.finfo(mask.dtype).min).all(-1)
    return Mask(tuple(shape), shape[3], mask.device, written_out=mask, blind=blind)


def key_ranges(
    queries: int, keys: int, window: tuple[int, int], device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Each query's first key within the window, and the key after its last."""
    diagonal = torch.arange(keys - queries, keys, device=device)
    left, right = (keys + queries if side < 0 else side for side in window)
    return (diagonal - left).clamp(0, keys), (diagonal + right + 1).clamp(0, keys)


def _padded(values: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, length - values.shape[1]))
