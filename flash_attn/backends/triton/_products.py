"""The two matrix products of attention.

gfx90a's matrix instructions read subnormal fp16 operands as zero, and weights near 1 / length and
small gradients lie there. So a variant that `lifts` multiplies each row of an operand by a power
of two, which is exact, and its products by the inverse: the row's unit. What is still lost is
below 2^-28 of the largest value that it shares a unit with.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def largest_exponent(rows: tl.tensor) -> tl.tensor:
    largest = tl.max(tl.abs(rows.to(tl.float32)), 1)
    return ((largest.to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def _lift(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of an input, and their units."""
    # Ten places make every subnormal normal, and 15 is the last finite exponent.
    places = tl.minimum(tl.maximum(15 - largest_exponent(rows), 0), 10)
    return rows * power_of_two(places).to(rows.dtype)[:, None], power_of_two(-places)


@triton.jit
def dot_rows(left: tl.tensor, right: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """The dot product of every row of `left` with every row of `right`."""
    if variant.lifts:
        left, left_units = _lift(left)
        right, right_units = _lift(right)
    products = tl.dot(left, tl.trans(right), input_precision=variant.precision)
    if variant.lifts:
        products = products * left_units[:, None] * right_units[None, :]
    return products


@triton.jit
def add_weighted(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    """`total + weights @ rows`, for fp32 weights."""
    if variant.lifts:
        rows, row_units = _lift(rows)
        weights *= row_units[None, :]
        # A row's largest weight comes to lie between 2^14 and 2^15. The bound keeps `total` finite.
        places = tl.minimum(14 - largest_exponent(weights), 64)
        factor = power_of_two(places)[:, None]
        weights *= factor
        total *= factor
    total = tl.dot(weights.to(rows.dtype), rows, total, input_precision=variant.precision)
    if variant.lifts:
        total *= power_of_two(-places)[:, None]
    return total
