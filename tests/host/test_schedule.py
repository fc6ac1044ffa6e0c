"""The orders of tiles and of pieces, and the blocks that a tile visits."""

import pytest
from cuda_emulator.build import build_program

from .programs import HERE, build, output


def test_every_tile_is_taken_once(tmp_path):
    assert output(build("schedule_sweep", tmp_path)) == "2880 plans"


@pytest.mark.slow
def test_pieces_cover_their_tiles_and_balance_the_load():
    summary = output(build_program(HERE / "pieces_sweep.cpp"))
    assert "wrong" not in summary
    calls = [line.split() for line in summary.splitlines()]
    assert min(sum(kind == name for kind, *_ in calls) for name in ("teams", "list")) >= 30
    assert min(sum(kind == name for kind, *_ in calls) for name in ("in-order", "last-wave")) >= 3
    # In steps. A call of a few is over before balance could matter.
    losses = [int(busiest) / (float(even) + 4) for _, busiest, even in calls if float(even) > 4]
    assert max(losses) <= 1.25
    assert sum(losses) / len(losses) <= 1


def test_blocks_match_a_mask_built_element_by_element(tmp_path):
    summary = output(build("blocks_sweep", tmp_path))
    assert summary.startswith("right:"), summary
    hidden, masked, full = (int(word) for word in summary.split() if word.isdecimal())
    assert min(hidden, masked, full) > 1000
