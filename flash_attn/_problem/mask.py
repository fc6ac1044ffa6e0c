"""`Mask`, and how to read its tensors. Internal: import it from `flash_attn.masks`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, EMPTY, FULL, WORD_BITS, count_cells

_PICTURE_SIDE = 16
# A larger mask is drawn from its cells.
_MOST_DRAWN_PAIRS = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which keys each query sees, for each batch entry and query head.

    The builders of `flash_attn.masks` make one. Its fields and its constructor are internal.
    """

    cells: Tensor
    bitmaps: Tensor | None
    intervals: Tensor | None
    queries: int
    keys: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, H, Sq, Sk). A B or H of 1 broadcasts."""
        return self.cells.shape[0], self.cells.shape[1], self.queries, self.keys

    @property
    def device(self) -> torch.device:
        return self.cells.device

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.cells, self.bitmaps, self.intervals) if x is not None)

    @property
    def density(self) -> float:
        """The share of all pairs that it keeps. It waits for the device."""
        batch, heads, queries, keys = self.shape
        total = sum(int(kept.count_nonzero()) for _, _, kept in self._strips())
        return total / max(batch * heads * queries * keys, 1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Mask:
        target = torch.device(device)  # which refuses a dtype
        moved: dict[str, Any] = {
            name: value.to(target, non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return dataclasses.replace(self, **moved)

    def to_dense(self) -> Tensor:
        """Bool (B, H, Sq, Sk), where True keeps. It waits for the device."""
        dense = torch.zeros(self.shape, dtype=torch.bool, device=self.device)
        for rows, columns, kept in self._strips():
            dense[:, :, rows, columns] = kept
        return dense

    def __repr__(self) -> str:
        title = f"Mask(shape={self.shape})"
        if type(self.cells) is not Tensor or self.cells.is_meta or 0 in self.shape:
            return title
        return "\n".join([title, *self._picture()])

    def _strips(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each row of cells, from its first that is not empty to its last."""
        for row, visited in enumerate((self.cells > EMPTY).flatten(0, 1).any(0).cpu()):
            if len(found := visited.nonzero()):
                rows = slice(row * CELL, min((row + 1) * CELL, self.queries))
                columns = slice(int(found[0]) * CELL, min((int(found[-1]) + 1) * CELL, self.keys))
                yield rows, columns, kept(self.cells, self.bitmaps, self.intervals, rows, columns)

    def _picture(self) -> list[str]:
        """Of the first batch entry and head: # keeps all, + some and . nothing."""
        cells = self.cells[:1, :1]
        if self.queries * self.keys <= _MOST_DRAWN_PAIRS:
            intervals = None if self.intervals is None else self.intervals[:1, :1]
            whole = slice(0, self.queries), slice(0, self.keys)
            some = every = kept(cells, self.bitmaps, intervals, *whole)
        else:
            some, every = cells > EMPTY, cells == FULL
        longest = max(*some.shape, _PICTURE_SIDE)
        size = [-(-side * _PICTURE_SIDE // longest) for side in some.shape[2:]]
        keeps, hides = (
            torch.nn.functional.adaptive_max_pool2d(x[0].float().cpu(), size)[0].long()
            for x in (some, ~every)
        )
        return [" ".join(".+#"[x] for x in row) for row in (keeps * (2 - hides)).tolist()]


torch.export.register_dataclass(Mask, serialized_type_name="flash_attn.masks.Mask")


def cells_of(positions: slice) -> slice:
    return slice(positions.start // CELL, count_cells(positions.stop))


def kept(
    cells: Tensor, bitmaps: Tensor | None, intervals: Tensor | None, rows: slice, columns: slice
) -> Tensor:
    """Bool (B, H, rows, columns). With bitmaps, an invalid cell keeps nothing."""
    queries = torch.arange(rows.start, rows.stop, device=cells.device)
    if intervals is not None:
        shape = (*cells.shape[:2], len(queries), columns.stop - columns.start)
        seen = torch.zeros(shape, dtype=torch.bool, device=cells.device)
        for interval in intervals[:, :, None, columns].unbind(4):
            seen |= (interval[..., 0] <= queries[:, None]) & (queries[:, None] < interval[..., 1])
        return seen
    assert bitmaps is not None
    codes = cells[..., cells_of(columns)][:, :, queries // CELL].clamp(EMPTY, len(bitmaps) - 1)
    bits = unpack(bitmaps[codes, 0, queries[:, None] % CELL]).flatten(-2)
    return bits[..., columns.start % CELL :][..., : columns.stop - columns.start]


def pack(bits: Tensor) -> Tensor:
    """Bool (..., 64) as int32 (..., 2)."""
    places = torch.arange(WORD_BITS, dtype=torch.int32, device=bits.device)
    return (bits.unflatten(-1, (-1, WORD_BITS)).int() << places).sum(-1, dtype=torch.int32)


def unpack(words: Tensor) -> Tensor:
    places = torch.arange(WORD_BITS, dtype=torch.int32, device=words.device)
    return (words[..., None] >> places & 1).bool().flatten(-2)
