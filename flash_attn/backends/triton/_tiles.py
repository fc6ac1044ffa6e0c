"""Chooses the variant that serves a call, from a table of tiles for each kind of GPU."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from flash_attn.backends.triton._variant import SMALLEST_TILE, Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem
    from flash_attn.backends.triton._device import Gpu

WIDTHS = (64, 128, 256, 512)
# Of q and k in the forward: the widest, and a second panel for the rotary channels of MLA.
LATENT_WIDTH = WIDTHS[-1] + WIDTHS[0]
# Plain variants scale after masking, which needs a scale that stays positive in fp32.
_SMALLEST_PLAIN_SCALE = 1e-30


class Tile(NamedTuple):
    """A program owns `rows` positions and walks the other side `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int
    # A cap that lets more programs share a processor.
    registers: int | None = None


def _by_width(*tiles: tuple[int, ...]) -> dict[int, Tile]:
    return {width: Tile(*tile) for width, tile in zip(WIDTHS, tiles, strict=True)}


_SIXTEEN_BIT_TILES = {
    "hopper": {
        "forward": _by_width((64, 64, 4, 3, 128), (64, 64, 4, 3), (128, 64, 8, 2), (32, 32, 8, 2)),
        "decode": _by_width((16, 128, 4, 2), (16, 128, 4, 2), (16, 64, 4, 2), (16, 32, 4, 2)),
        "dq": _by_width((64, 64, 4, 3, 168), (128, 64, 8, 3), (128, 32, 8, 3), (16, 32, 8, 2)),
        "dkdv": _by_width((64, 32, 4, 3, 168), (64, 32, 4, 3), (64, 32, 8, 3), (16, 16, 8, 2)),
    },
    "ampere": {
        "forward": _by_width((128, 32, 4, 3), (128, 32, 8, 3), (64, 32, 4, 2), (16, 16, 4, 2)),
        "decode": _by_width((16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2)),
        "dq": _by_width((64, 64, 4, 2), (64, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 1)),
        "dkdv": _by_width((64, 32, 4, 2), (64, 16, 4, 2), (32, 16, 8, 2), (16, 16, 8, 1)),
    },
    "blackwell": {
        "forward": _by_width((128, 32, 4, 3), (128, 32, 8, 3), (64, 32, 8, 2), (16, 16, 4, 2)),
        "decode": _by_width((16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2)),
        "dq": _by_width((64, 64, 4, 2), (64, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 1)),
        "dkdv": _by_width((64, 32, 4, 2), (64, 16, 4, 2), (32, 16, 8, 2), (16, 16, 8, 1)),
    },
    "cdna": {
        "forward": _by_width((128, 32, 4, 1, 168), (128, 32, 4, 1), (64, 32, 4, 1), (16, 16, 4, 1)),
        "decode": _by_width((16, 64, 4, 1), (16, 64, 4, 1), (16, 32, 4, 1), (16, 16, 4, 1)),
        "dq": _by_width((128, 32, 4, 1, 168), (64, 32, 4, 1), (64, 16, 4, 1), (16, 16, 4, 1)),
        "dkdv": _by_width((128, 32, 4, 1), (64, 32, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)),
    },
    # Its matrix instructions hold each operand twice, once in each half of a wave.
    "rdna3": {
        "forward": _by_width((64, 32, 4, 1), (64, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "decode": _by_width((16, 32, 4, 1), (16, 32, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "dq": _by_width((64, 16, 4, 1), (16, 16, 2, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "dkdv": _by_width((64, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
    },
    "rdna": {
        "forward": _by_width((64, 32, 4, 1), (64, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "decode": _by_width((16, 32, 4, 1), (16, 32, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "dq": _by_width((64, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
        "dkdv": _by_width((64, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
    },
}
# These take the place of tiles that would spill with score options, dropout or lifting.
_CROWDED_TILES = {
    ("blackwell", "dkdv", 128): Tile(64, 16, 8, 2),
    ("cdna", "forward", 128): Tile(64, 32, 4, 1),
    ("cdna", "forward", 256): Tile(64, 16, 4, 1),
    ("cdna", "dkdv", 64): Tile(64, 32, 4, 1),
    ("cdna", "dkdv", 128): Tile(64, 16, 4, 1),
    ("cdna", "dkdv", 256): Tile(16, 16, 4, 1),
    ("rdna3", "dq", 128): Tile(16, 16, 4, 1),
}
# On Hopper, for keys that double as the values. The first fills a processor, and eight warps share
# its accumulator.
_LATENT_TILE, _LATENT_DECODE_TILE = Tile(64, 64, 8, 2), Tile(16, 64, 4, 2)
# Half of a CDNA SIMD's, so that one wave multiplies while another waits for its loads.
_TWO_WAVE_REGISTERS = 256
# Exact fp32 products are unrolled scalar code on most GPUs, so every kernel keeps them small.
_FP32_TILES = _by_width((32, 32, 4, 1), (32, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1))


def choose_variant(
    kernel: str, gpu: Gpu, q: torch.Tensor, v: torch.Tensor, problem: Problem, channels: int = 0
) -> Variant:
    """The variant of "forward", "decode", "dq", "dkdv" or "dbias" for a call.

    `channels` asks for the tile of wider heads than q's and v's.
    """
    bias = problem.bias
    general = (
        problem.softcap > 0
        or problem.alibi_slopes is not None
        or problem.segment_ids_q is not None
        or problem.scale < _SMALLEST_PLAIN_SCALE
    )
    tf32 = (
        q.dtype == torch.float32
        and gpu.target.backend == "cuda"
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    cells = ""
    if problem.mask_cells is not None:
        cells = "bitmaps" if problem.mask_intervals is None else "intervals"
    return _variant(
        kernel,
        gpu.family,
        q.dtype,
        max(q.shape[-1], v.shape[-1], min(channels, WIDTHS[-1])),
        tf32,
        (q.dtype == torch.float16 or v.dtype == torch.uint8) and gpu.flushes_subnormals,
        general,
        problem.rng_state is not None,
        None if bias is None else bias.dtype,
        bias is not None and bias_is_aligned(bias),
        problem.block_table is not None,
        problem.tree_mask is not None,
        problem.attention_chunk > 0,
        cells,
    )


def for_hopper_caches(variant: Variant, kernel: str, page_size: int | None) -> Variant:
    """The tile for a latent or FP8 cache. `page_size` is None if steps may straddle any pages."""
    tile = None
    is_narrow = variant.dtype != str(torch.float32) and variant.second_width <= WIDTHS[0]
    if variant.values_are_keys and variant.width == WIDTHS[-1] and is_narrow and not variant.cells:
        whole = page_size is not None and page_size % _LATENT_TILE.step == 0
        if kernel == "forward":
            # Looking up each key takes a stage of its own.
            gathers = variant.chosen or (variant.paged and not whole)
            tile = _LATENT_TILE._replace(stages=2 + gathers)
        elif variant.paged and whole and not variant.fp8:
            tile = _LATENT_DECODE_TILE
    elif variant.fp8 and kernel == "decode" and variant.width == 128 and not variant.second_width:
        # Bytes leave room for the table's whole step, even with pages.
        crowded = variant.transforms or variant.dropout or variant.tree or variant.cells
        tile = None if crowded else _SIXTEEN_BIT_TILES["hopper"]["decode"][128]
    return dataclasses.replace(variant, **tile._asdict()) if tile else variant


def bias_is_aligned(bias: torch.Tensor) -> bool:
    """Whether eight keys of the bias can always be read at once."""
    return bias.shape[-1] % 8 == 0 and rows_are_aligned(bias)


def rows_are_aligned(tensor: torch.Tensor) -> bool:
    """Whether the last dimension is contiguous, and starts at a multiple of eight elements."""
    *strides, last = tensor.stride()
    sizes = tensor.shape[:-1]
    return (
        last == 1
        and tensor.data_ptr() % 16 == 0
        and all(step % 8 == 0 or size == 1 for step, size in zip(strides, sizes, strict=True))
    )


def _fp32_tile(kernel: str, family: str, width: int) -> Tile:
    tile = _FP32_TILES[width]
    if family == "cdna":
        # Eight waves would share SIMDs, and so have half the registers.
        return tile._replace(warps=4)
    if (family, kernel) == ("blackwell", "dq"):
        # With one stage, the compiler holds whole rows of Q and dO in registers.
        return tile._replace(stages=2)
    return tile


@functools.cache
def _variant(
    kernel: str,
    family: str,
    dtype: torch.dtype,
    head_size: int,
    tf32: bool,
    lifts: bool,
    general: bool,
    dropout: bool,
    bias: torch.dtype | None,
    bias_aligned: bool,
    paged: bool,
    tree: bool,
    chunked: bool,
    cells: str,
) -> Variant:
    width = next(width for width in WIDTHS if head_size <= width)
    crowded = general or dropout or lifts or bias is not None
    if dtype == torch.float32:
        tile = _fp32_tile(kernel, family, width)
    elif kernel == "dbias":
        tile = _SIXTEEN_BIT_TILES[family]["dkdv"][width]._replace(stages=1)
    elif crowded and (family, kernel, width) in _CROWDED_TILES:
        tile = _CROWDED_TILES[family, kernel, width]
    else:
        tile = _SIXTEEN_BIT_TILES[family][kernel][width]
    # Each option takes registers, and softcap's derivative takes a whole tile of them. A step must
    # also lie within one cell.
    if crowded or paged or tree or chunked or cells:
        tile = tile._replace(step=min(tile.step, 64), registers=None)
    if cells and width > WIDTHS[1]:
        tile = tile._replace(step=min(tile.step, 32))
    if tree and family == "blackwell":
        tile = tile._replace(step=SMALLEST_TILE)
    if general and kernel in ("dq", "dkdv"):
        shortest = kernel == "dkdv" and width > WIDTHS[0]
        tile = tile._replace(step=min(tile.step, SMALLEST_TILE if shortest else 32))
    if family in ("blackwell", "cdna") and kernel != "decode":
        # An unaligned bias takes an address for each score.
        if bias is not None and not bias_aligned:
            tile = tile._replace(step=SMALLEST_TILE)
        # The widest backward would spill under this cap.
        if family == "cdna" and dtype != torch.float32 and width < WIDTHS[-1]:
            tile = tile._replace(registers=tile.registers or _TWO_WAVE_REGISTERS)
    return Variant(
        *tile,
        dtype=str(dtype),
        width=width,
        precision="tf32" if tf32 else "ieee",
        lifts=lifts,
        general=general,
        dropout=dropout,
        bias="" if bias is None else str(bias),
        bias_aligned=bias_aligned,
        paged=paged,
        tree=tree,
        chunked=chunked,
        cells=cells,
        reloads=(family, kernel) == ("rdna3", "dq"),
    )
