"""Works out on the device which steps a call needs, and runs them. Internal.

A block sees one range of keys. Its middle, where no row's band ends, is covered by the widest
windows that fit, without a mask. Narrow masked windows cover the two edges. A closing window saves
steps, by taking what is left of the middle together with the first masked keys after it:

    begin | edge | edge |        interior        | interior |  closing : edge | edge | end
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import loops, segments, sequences, tiles
from flash_attn.backends.neuron.kernels.options import Call
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values, look_up
from flash_attn.backends.neuron.tiling import PARTITIONS, ceil_div


class Block(NamedTuple):
    """Positions count from the start of their sequence, and tokens from that of their tensor."""

    sequence: Values
    first_token: Values
    first_position: Values
    queries: Values  # how many
    # Its sequence has an index out of range, and its results are NaN.
    spoiled: Values
    # The position of the key on its first query's diagonal.
    diagonal: Values
    # The token, or with pages the slot, of the key at position 0.
    key_origin: Values
    # Of the keys that it sees.
    end: Values
    # The edge windows before the interior, and the keys in interior and closing windows.
    leading: Values
    covered: Values


class Step(NamedTuple):
    block: Block
    lane: Values  # among those of both cores
    # Of the block and the lane together.
    number: Index
    # This core's window.
    start: Values
    width: int
    # Every row sees so many keys at its start.
    unmasked: int

    @property
    def masked(self) -> bool:
        return self.unmasked < self.width


class Plan:
    """A record in HBM for each block: its `Block`, then for each width its first key and step."""

    def __init__(self, call: Call) -> None:
        self.call, tiling = call, call.tiling
        self.corrupt = sequences.offsets_corrupt(call)
        self._widths = (*tiling.interior, *tiling.closing, tiling.edge)
        self._segments = segments.key_ranges(call) if call.settings.segmented else None

        # Partition p plans the blocks from p * depth on, and counts their steps as it goes.
        depth, tiers = ceil_div(tiling.blocks, PARTITIONS), len(self._widths)
        self._records = tiles.scratch((PARTITIONS, depth, len(Block._fields) + 2 * tiers))
        counted = [Values.of(0) for _ in self._widths]

        def plan(column: Values) -> None:
            block, begin = self._block(Values.counting(down=depth) + column)
            block, starts, counts = self._cover(block, begin)
            record = tiles.empty((PARTITIONS, self._records.shape[2]))
            for index, field in enumerate((*block, *starts, *counted)):
                nisa.tensor_copy(dst=record[:, index : index + 1], src=field.tile)
            nisa.dma_copy(dst=self._records[:, column.scalar(), :], src=record)
            for total, count in zip(counted, counts, strict=True):
                total.assign(total + count)

        loops.for_each(depth, plan)
        self._steps = [self._join_counts(tier, each) for tier, each in enumerate(counted)]

    def outside_blocks(self, value: float) -> Values:
        """The result of a row that no block writes."""
        return Values.of(value).replaced(self.corrupt, math.nan)

    def for_each_block(
        self, body: Callable[[Block, Values, Index], None], passes: Index = 1
    ) -> None:
        """In each lane, if `passes` is 1 and not 0. The body gets a `Step`'s first three fields."""
        lanes = self.call.tiling.lanes

        def visit(index: Values, lane: Values) -> None:
            number = index.scalar()
            block = Block(*self._record(number)[: len(Block._fields)])
            body(block, lane + self.call.first_lane, number * lanes + lane.scalar())

        loops.for_each_pair(self.call.tiling.blocks * passes, lanes, visit)

    def for_each_step(self, body: Callable[[Step], None], passes: Index = 1) -> None:
        for tier in range(len(self._widths)):
            self._run_tier(tier, body, passes)

    def _first_steps(self, tier: int) -> Tensor:
        return self._records[:, :, len(Block._fields) + len(self._widths) + tier]

    def _join_counts(self, tier: int, counted: Values) -> Values:
        """The partitions counted apart, so this adds the steps of those before. Returns the sum."""
        totals, stored = counted.transposed(), self._first_steps(tier)
        earlier = totals * (Values.counting((1, PARTITIONS), down=-1) < 0)
        nisa.dma_copy(dst=stored, src=(Values(tiles.load(stored)) + earlier.reduced(nl.add)).tile)
        return totals.reduced(nl.add)

    def _run_tier(self, tier: int, body: Callable[[Step], None], passes: Index) -> None:
        call, tiling, width = self.call, self.call.tiling, self._widths[tier]
        unmasked = width if tier < len(tiling.interior) else width - tiling.edge
        start_field = len(Block._fields) + tier
        step_field = start_field + len(self._widths)
        first_steps = tiles.load(self._first_steps(tier))

        def visit(step: Values, lane: Values) -> None:
            # A step belongs to the last block that starts no later.
            flags, counts, begun = map(tiles.empty, (first_steps.shape, (PARTITIONS, 1), (1, 1)))
            nisa.tensor_scalar_reduce(flags, first_steps, nl.less_equal, step.tile, nl.add, counts)
            nisa.tensor_partition_reduce(dst=begun, op=nl.add, data=counts)
            number = Values(begun).scalar() + -1
            record = self._record(number)
            block, nth = Block(*record[: len(Block._fields)]), step - record[step_field]
            start = nth.fused(nl.multiply, width * tiling.splits, nl.add, record[start_field])
            start = start + call.split * width
            if not unmasked:
                skipped = nth.fused(nl.greater_equal, block.leading, nl.multiply, block.covered)
                start = start.fused(nl.add, skipped, nl.minimum, block.end)
            number = number * tiling.lanes + lane.scalar()
            body(Step(block, lane + call.first_lane, number, start, width, unmasked))

        loops.for_each_pair(self._steps[tier].scalar() * passes, tiling.lanes, visit)

    def _record(self, number: Index) -> list[Values]:
        fields = self._records.shape[2]
        records, everywhere = tiles.as_rows(self._records, fields), [[0, PARTITIONS], [1, fields]]
        record = tiles.load(records.ap(everywhere, scalar_offset=number, indirect_dim=0))
        return [Values(record[:, index : index + 1]) for index in range(fields)]

    def _block(self, number: Values) -> tuple[Block, Values]:
        """A block that has no interior yet, and its first visible key."""
        call, settings, size = self.call, self.call.settings, self.call.tiling.tokens
        sequence, nth = sequences.sequence_of(call, number)
        queries, keys = sequences.queries_of(call, sequence), sequences.keys_of(call, sequence)
        # A spoiled sequence uses all its room, so that NaN reaches every result.
        spoiled = queries.wrong | keys.wrong
        q_length, k_length = (x.length.at_least(x.room * spoiled) for x in (queries, keys))

        position, zero = nth * size, Values.of(0)
        exists = (nth >= 0) & (number < call.tiling.blocks) & (1 - self.corrupt)
        count = (q_length - position).clip(0, size) * exists
        diagonal = position + (k_length - q_length) if settings.bottom_right else position
        begin = (diagonal + settings.lower).at_least(0)
        end = (diagonal + count + settings.upper).at_most(k_length) * (count > 0)
        if self._segments is not None:
            row = number.at_most(call.tiling.blocks - 1) * 2
            begin = begin.at_least(look_up(self._segments, (row, 1)))
            end = end.at_most(look_up(self._segments, (row + 1, 1)))
        rows = sequence, queries.start + position, position, count, spoiled
        return Block(*rows, diagonal, keys.start, end, leading=zero, covered=zero), begin

    def _cover(self, block: Block, begin: Values) -> tuple[Block, list[Values], list[Values]]:
        """With each width's first key, and its number of windows."""
        settings, tiling = self.call.settings, self.call.tiling
        edge = tiling.edge * tiling.splits
        last_row_begin = block.diagonal + block.queries + (settings.lower - 1)
        first_row_end = (block.diagonal + (settings.upper + 1)).at_most(block.end)
        leading = (last_row_begin - begin).at_least(0).ceil_div(edge)

        inside = reached = begin + leading * edge
        starts, counts = [], []
        # The masked part of a closing window starts within the interior, and has a key.
        closing_end = first_row_end.at_most(block.end - 1) + edge
        for tier, width in enumerate(self._widths[:-1]):
            end = first_row_end if tier < len(tiling.interior) else closing_end
            starts.append(reached)
            counts.append((end - reached).at_least(0) // (width * tiling.splits))
            reached = reached + counts[-1] * (width * tiling.splits)
        covered = reached - inside
        edges = (block.end - begin - covered).at_least(0).ceil_div(edge)
        return block._replace(leading=leading, covered=covered), [*starts, begin], [*counts, edges]
