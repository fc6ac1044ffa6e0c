"""The constants of a stored mask. docs/masks.md describes the format."""

# A cell is this many queries by this many keys.
CELL = 64
# A row of a bitmap is two words.
WORD_BITS = 32

# A cell's code. From PARTIAL on it is the number of a bitmap, and with intervals PARTIAL alone.
INVALID, EMPTY, FULL, PARTIAL = -1, 0, 1, 2


def count_cells(length: int) -> int:
    return (length + CELL - 1) // CELL
