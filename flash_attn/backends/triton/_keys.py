"""Where the forward finds a step's keys and values: in a row, on pages, or by a token's indices."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton._heads import Heads, load_panel, load_panel_tile, offset_of
from flash_attn.backends.triton._launch import Int, Int32s
from flash_attn.backends.triton._panels import Chosen
from flash_attn.backends.triton._schedule import Work


class Pages(NamedTuple):
    table: Int32s = None
    per_sequence: Int = 0
    total: Int = 0
    size: Int = 0


@triton.jit
def _look_up(pages: Pages, work: Work, key: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each key's page, its slot there, and whether it can be read."""
    position = (work.key_start + key).to(tl.uint32)
    entry = position // pages.size.to(tl.uint32)
    slot = position - entry * pages.size.to(tl.uint32)
    table = pages.table + work.sequence.to(tl.int64) * pages.per_sequence
    page = tl.load(table + entry.to(tl.int32), mask=key < work.key_length, other=0)
    return page, slot, (key < work.key_length) & (page >= 0) & (page < pages.total)


@triton.jit
def _choose(chosen: Chosen, work: Work, key: tl.tensor) -> tl.tensor:
    """The slots of the tile's token."""
    row = work.sequence * chosen.batch_stride + (work.query_start + work.first) * chosen.count
    return tl.load(chosen.slots + row + key, mask=key < work.key_length, other=-1)


@triton.jit
def load_keys(
    tensor: Heads,
    call: tl.tuple,
    work: Work,
    start: tl.tensor,
    head: tl.tensor,
    width: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """`width` channels of the keys or values from `start` on. `call` is the forward's."""
    key = start + tl.arange(0, variant.step)
    if variant.chosen:
        chosen = call.extras.chosen
        slot = _choose(chosen, work, key)
        found, page = (slot >= 0) & (slot < chosen.room), 0
        if not variant.regular:
            page = slot // chosen.page_size
            slot -= page * chosen.page_size
        rows = load_panel(tensor, offset_of(tensor, page, slot, head), found, width)
    elif variant.paged and not variant.regular:
        page, slot, found = _look_up(call.pages, work, key)
        rows = load_panel(tensor, offset_of(tensor, page, slot, head), found, width)
    else:
        page, slot, count = work.key_batch, work.key_start + start, work.key_length - start
        if variant.paged:
            page, slot, found = _look_up(call.pages, work, start)
            count = tl.where(found, count, 0)
        offset = offset_of(tensor, page, slot, head)
        rows = load_panel_tile(tensor, offset, count, variant.step, width)
    return rows


@triton.jit
def mark_missing(
    scores: tl.tensor,
    call: tl.tuple,
    work: Work,
    start: tl.tensor,
    key: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """NaN for a bad page or index. Masking follows, so it spoils only the rows that see it."""
    if variant.paged and variant.regular:
        scores += tl.where(_look_up(call.pages, work, start)[2], 0.0, float("nan"))
    elif variant.paged:
        found = _look_up(call.pages, work, key)[2]
        scores = tl.where(found[None, :], scores, float("nan"))
    if variant.chosen:
        index = _choose(call.extras.chosen, work, key)[None, :]
        absent = tl.where(index == -1, float("-inf"), float("nan"))
        scores = tl.where((index >= 0) & (index < call.extras.chosen.room), scores, absent)
    return scores
