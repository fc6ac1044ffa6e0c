"""What a kernel is specialised on, besides shapes and dtypes. Internal."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    scale: float
    softcap: float

    # No key outside lower <= column - row <= upper is visible, so tiles out there are skipped.
    lower: int
    upper: int
    # Lengths on the device hide more than that band does.
    ragged: bool

    # An element is kept when its 16 random bits reach the threshold.
    drop_threshold: int
    keep_scale: float

    def sees_any(self, rows: slice, columns: slice) -> bool:
        least, most = _distances(rows, columns)
        return max(least, self.lower) <= min(most, self.upper)

    def sees_all(self, rows: slice, columns: slice) -> bool:
        least, most = _distances(rows, columns)
        return not self.ragged and self.lower <= least and most <= self.upper


def _distances(rows: slice, columns: slice) -> tuple[int, int]:
    return columns.start - (rows.stop - 1), (columns.stop - 1) - rows.start
