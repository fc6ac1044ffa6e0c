"""The dropout mask of csrc/core/dropout.h in PyTorch.

Words are int32 and wrap, because Neuron's compiler rejects a constant that is any wider.
"""

from __future__ import annotations

from torch import Tensor

from flash_attn._core.checks import dropout_threshold
from flash_attn._core.dropout import FIRST_MIXER, POSITION_STEP, SECOND_MIXER


def signed(word: int) -> int:
    """The int32 with the same low 32 bits."""
    return (word + 2**31) % 2**32 - 2**31


def axis_keys(
    axis: int, rng_state: Tensor, batch: Tensor, head: Tensor, position: Tensor
) -> Tensor:
    """The int32 keys of rows or columns. The integer coordinates broadcast against each other."""
    seed, offset = rng_state[0], rng_state[1]
    state = _mix_bits(seed.int() ^ axis)
    for word in (seed >> 32, offset, offset >> 32, batch, head):
        state = _mix_bits(state ^ word.int())
    return _mix_bits(state + position.int() * signed(POSITION_STEP)) | 1


def dropped(row_keys: Tensor, column_keys: Tensor, rate: float) -> Tensor:
    """The mask (..., rows, columns) from keys (..., rows) and (..., columns)."""
    # Keys are odd, so flipping one key's sign bit flips the product's, and that turns the
    # header's unsigned comparison into a signed one.
    products = (row_keys ^ -(2**31))[..., :, None] * column_keys[..., None, :]
    return products < (dropout_threshold(rate) << 16) - 2**31


def _mix_bits(x: Tensor) -> Tensor:
    x = _fold(x, 16) * signed(FIRST_MIXER)
    x = _fold(x, 13) * signed(SECOND_MIXER)
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^ (x >> shift), for x without a sign."""
    return x ^ ((x >> shift) & ((1 << 32 - shift) - 1))
