"""Masks and chunks, beyond their conformance cases."""

import pytest
import torch
from conformance.checks import check_case
from masking import test_calls as masking
from stress import draws, trials

from flash_attn import masks
from flash_attn._verify.cases import Case


def test_a_bad_block_index_spoils_its_own_rows(emulated, monkeypatch):
    masking.test_a_bad_block_index_spoils_its_own_rows("hip", "cpu", monkeypatch)


def test_empty_cells_are_not_even_loaded(emulated, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "counts_conflicts", 1)

    def lds_traffic(rule):
        before, mask = emulator.lds_phases, masks.from_mask_mod(rule, None, None, 512, 512)
        masking.results(*masking.normal("cpu", 512), mask=mask, backend="hip")
        return emulator.lds_phases - before

    # Narrowing a tile's range would not find these gaps.
    corners = lds_traffic(lambda b, h, i, j: (i % 384 < 128) & (j % 384 < 128))
    assert corners < 0.26 * lds_traffic(lambda b, h, i, j: i >= 0)


@pytest.mark.parametrize(("architecture", "dim"), [("gfx942", 64), ("gfx1100", 128)])
@pytest.mark.parametrize("transposed", [False, True])
def test_gaps_of_more_cells_than_a_wave_has_lanes(emulate, architecture, dim, transposed):
    emulate(architecture)
    keeps = torch.zeros(9, 140 * 64, dtype=torch.bool)
    for cell in (3, 66, 67, 139):
        keeps[:, 64 * cell + 5 : 64 * cell + 40] = True
    keeps = keeps.T if transposed else keeps
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, keeps.shape[side], 1, dim, generator=generator).bfloat16()
        for side in (0, 1, 1)
    )
    torch.testing.assert_close(
        masking.results(q, k, v, mask=masks.from_dense(keeps), backend="hip"),
        masking.results(q, k, v, bias=keeps, backend="hip"),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("kind", ["dense", "intervals"])
def test_a_mask_within_segments_and_a_window_that_begins_inside_a_cell(emulated, kind):
    case = Case("within", 260, 300, batch=1, kv_heads=1, mask="1h", mask_kind=kind, window=(77, 9))
    check_case(case, "hip")
    check_case(case.but(segments="sorted"), "hip")


def test_random_calls_stay_within_their_buffers(emulated):
    trials.check_random_calls("hip", "cpu", 30, kinds=(draws.masked, draws.chunked))
