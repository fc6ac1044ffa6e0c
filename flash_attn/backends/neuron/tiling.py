"""How a call is cut into steps, and which calls are too large for that. Internal.

`kernels` explains blocks, lanes, units and windows.
"""

from __future__ import annotations

from dataclasses import dataclass

from flash_attn.backends.neuron.settings import Settings

PARTITIONS = 128
# The fp32 elements of one PSUM bank, which is the widest result of a matrix product.
BANK = 512
# The row tiles of a step, which share its bookkeeping and each load of its keys. Twice as many fit
# without options, at up to 128 16-bit channels.
STEP_TILES = 8
# The widest window's keys take this much of each partition: 8,192 of them at 128 16-bit channels.
WINDOW_BYTES = 16 * 1024
# Of a window that takes the rest of a block's interior together with the edge after it.
CLOSING_WIDTHS = (4 * BANK, 3 * BANK, 2 * BANK)
# The host cannot see segments, and guesses their length.
TYPICAL_SEGMENT = 2048

# Positions and counts are fp32, and addresses are int32 with room to point out of bounds.
MAX_POSITIONS = (1 << 24) - 1
MAX_ADDRESSES = (1 << 30) - 1
# Each step searches a table of the blocks, which must stay small in SBUF.
MAX_BLOCKS = (1 << 18) - 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def overhang(keys: int) -> int:
    """How far a window can reach past the last key."""
    return min(round_up(keys, PARTITIONS), BANK)


@dataclass(frozen=True)
class Tiling:
    blocks: int
    tokens: int  # in a block
    members: int  # query heads in a unit
    units: int  # in a lane
    lanes: int  # of one core
    tiles: int  # of one unit
    height: int  # of a tile
    # The cores that share each step by its keys. At 1, they have different heads instead.
    splits: int
    # The cores that may work on one KV head, by its keys or by its query heads.
    sharers: int
    # One core's windows, widest first: with no mask, with one on the last bank, and all masked.
    interior: tuple[int, ...]
    closing: tuple[int, ...]
    edge: int

    @staticmethod
    def of(settings: Settings, cores: int) -> Tiling:
        queries, keys = settings.queries, settings.keys
        # Decoding is bound by memory, and reads longer runs of it if a core has all heads.
        decodes = queries.typical * settings.group <= PARTITIONS and keys.typical > BANK
        splits = cores if queries.heads % cores or decodes else 1
        sharers = cores if keys.heads % cores or decodes else 1
        heads = queries.heads * splits // cores
        mixes_heads = not settings.heads_apart and settings.group <= STEP_TILES * PARTITIONS
        members = settings.group * splits // sharers if mixes_heads else 1
        channels = round_up(max(settings.head_dim, settings.value_dim), PARTITIONS)
        is_light = settings.plain and channels * settings.itemsize <= 2 * PARTITIONS
        step_tiles = 2 * STEP_TILES if is_light and not decodes else STEP_TILES
        tokens = _block_tokens(settings, members, step_tiles)
        tiles = ceil_div(tokens * members, PARTITIONS)

        # A step with few rows takes several KV heads, which lie side by side in memory.
        head_keys = WINDOW_BYTES * PARTITIONS // (channels * settings.itemsize)
        has_group = mixes_heads and members == settings.group
        most_units = min(step_tiles // tiles, head_keys // BANK) if has_group else 1
        units = max(count for count in range(1, most_units + 1) if heads % (count * members) == 0)

        widest = _power_of_two(head_keys // units) // (1 if settings.plain else 4)
        visible = min(keys.room, settings.upper - settings.lower + 1)
        edge = overhang(ceil_div(keys.typical, splits))
        interior = [widest >> halvings for halvings in range(4)]
        closing = CLOSING_WIDTHS if splits == 1 and edge == BANK else ()
        narrowest = min(widest, max(closing, default=BANK))
        if settings.packed:  # any sequence may end within a block
            blocks = queries.tokens // tokens + settings.sequences
        else:
            blocks = settings.sequences * ceil_div(queries.room, tokens)
        return Tiling(
            blocks,
            tokens,
            members,
            units,
            lanes=heads // (units * members),
            tiles=tiles,
            height=round_up(ceil_div(tokens * members, tiles), 16),
            splits=splits,
            sharers=sharers,
            interior=tuple(x for x in interior if max(narrowest, BANK) <= x <= visible // splits),
            closing=tuple(x for x in closing if x <= widest and x - BANK < visible),
            edge=edge,
        )


def refusal(settings: Settings, bias_shape: tuple[int, ...] | None) -> str | None:
    """What is beyond the kernels' 32-bit arithmetic or their memory, on one core or on two."""
    queries, keys, tiling = settings.queries, settings.keys, Tiling.of(settings, 1)
    steps = _most_steps(settings, tiling)
    sizes = [
        ("tokens in q", queries.tokens, MAX_POSITIONS),
        ("tokens in k", max(keys.tokens, keys.room), MAX_POSITIONS),
        ("heads of tokens", max(x.tokens * x.heads for x in (queries, keys)), MAX_ADDRESSES),
        (f"blocks of {tiling.tokens} queries", tiling.blocks, MAX_BLOCKS),
        ("steps for one head", steps, MAX_POSITIONS),
        ("steps for all heads", steps * tiling.lanes, MAX_ADDRESSES),
    ]
    if bias_shape is not None:
        batch, heads, rows, columns = bias_shape
        padded = batch * heads * rows * (columns + overhang(columns))
        sizes.append(("elements in the padded bias", padded, MAX_ADDRESSES))
    for what, size, limit in sizes:
        if size > limit:
            return f"{size} {what} are over its limit of {limit}: divide the batch or the sequence"
    return None


def _most_steps(settings: Settings, tiling: Tiling) -> int:
    """Of the widest windows in one lane, whatever the lengths on the device are."""
    keys, width = settings.keys, max(tiling.interior, default=tiling.edge)
    seen = min(keys.room, max(settings.upper - settings.lower, 0) + tiling.tokens)
    steps = tiling.blocks * ceil_div(seen, width)
    if not settings.packed_keys:
        return steps
    # A key meets only its own sequence's blocks, and each block has at most one partial window.
    longest = ceil_div(settings.queries.room, tiling.tokens)
    return min(steps, longest * ceil_div(keys.tokens, width) + tiling.blocks)


def _block_tokens(settings: Settings, members: int, step_tiles: int) -> int:
    """As many as a step holds, unless a block would then span much that is hidden from it."""
    typical = settings.queries.typical
    most = _power_of_two(step_tiles * PARTITIONS // members)
    if settings.banded or settings.packed or settings.segmented:
        span = min(settings.keys.typical, settings.upper - settings.lower + 1)
        span = min(span, TYPICAL_SEGMENT) if settings.segmented else span
        # Beyond the width of an edge window, each further query adds hidden keys to all rows.
        fitting = min(span // 4, max(span // 8, BANK))
        most = min(most, _power_of_two(max(fitting, PARTITIONS // members, 1)))
    return min(most, typical) if settings.packed else ceil_div(typical, ceil_div(typical, most))


def _power_of_two(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
