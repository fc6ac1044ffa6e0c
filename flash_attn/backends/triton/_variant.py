"""What a kernel is compiled for. `_tiles` chooses it."""

from __future__ import annotations

import dataclasses

# The smallest side of a matrix instruction.
SMALLEST_TILE = 16
# As much of K or V as a step loads one by one without spilling.
_UNALIGNED_ELEMENTS = 2048


@dataclasses.dataclass(frozen=True)
class Variant:
    """Everything that is fixed at compile time."""

    rows: int
    step: int = SMALLEST_TILE
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    dtype: str = ""
    width: int = 0
    precision: str = "ieee"
    # Whether operands are scaled out of fp16's subnormal range. See `_products`.
    lifts: bool = False
    # Softcap, ALiBi and segments, each behind a run-time branch.
    general: bool = False
    dropout: bool = False
    # The bias's dtype, or empty without one.
    bias: str = ""
    bias_aligned: bool = False
    paged: bool = False
    tree: bool = False
    chunked: bool = False
    # What describes a mask's partial cells: "bitmaps" or "intervals", or empty without a mask.
    cells: str = ""
    # Whether K and V are `UnalignedHeads`.
    unaligned: bool = False
    # Whether a program may have so many keys that it takes them in laps. See `_forward`.
    laps: bool = False
    # Whether dq loads Q and dO again after `refine`. RDNA3 spills without that, and Hopper with it.
    reloads: bool = False
    # The rest is the forward's. See `_panels` for the first two, and `_fp8` for the others.
    second_width: int = 0
    values_are_keys: bool = False
    # Whether each token has its own keys.
    chosen: bool = False
    # Whether an address needs no division for each key: a step lies within one page, or chosen keys
    # lie in a cache whose slots are evenly spaced.
    regular: bool = False
    # How e4m3 is widened: "instruction" or "bits", or empty without it.
    fp8: str = ""
    fp8_queries: bool = False
    fp8_products: bool = False
    in_sixteens: bool = False

    @property
    def transforms(self) -> bool:
        """Whether a score can be more than a positive multiple of the product."""
        return self.general or self.bias != ""

    def for_unaligned_keys(self) -> Variant:
        """Each of a step's elements then takes a register while it loads."""
        step = max(SMALLEST_TILE, min(self.step, _UNALIGNED_ELEMENTS // self.width))
        return dataclasses.replace(self, unaligned=True, step=step, registers=None)

    def leaner(self) -> Variant | None:
        """The same work in less shared memory and with the same grid, if there is such."""
        if self.stages > 1:
            return dataclasses.replace(self, stages=self.stages - 1)
        if self.step > SMALLEST_TILE:
            return dataclasses.replace(self, step=self.step // 2)
        return None
