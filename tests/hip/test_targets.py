"""The kernels as they are compiled for each GPU, on its matrix instruction and its LDS banks."""

import pytest
import torch
from conformance import catalog, checks

from flash_attn._core import capabilities, trials
from flash_attn._verify import cases

pytestmark = pytest.mark.sampled(4)

# Between them they launch every attention kernel of a type and a head size.
RAGGED = cases.Case("", 70, 135, batch=1, kv_heads=1, causal=True)
CASES = [
    RAGGED.but(name="plain"),
    RAGGED.but(name="deterministic", deterministic=True),
    RAGGED.but(name="general", **catalog.DENSE_OPTIONS),
    RAGGED.but(name="decode", q_length=11, k_length=300),
    RAGGED.but(name="bitmaps", k_length=200, mask="1h", chunk=120),
    RAGGED.but(name="intervals", k_length=200, mask="1h", mask_kind="intervals"),
    RAGGED.but(name="fp8", q_length=11, k_length=300, fp8="kv"),
]
VARIANTS = [
    *(("gfx942", torch.bfloat16, dim) for dim in (64, 128, 192, 256)),
    ("gfx90a", torch.float16, 64),
    ("gfx950", torch.bfloat16, 128),
    ("gfx1100", torch.bfloat16, 128),
    ("gfx1201", torch.float16, 64),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(("architecture", "dtype", "dim"), VARIANTS, ids=str)
def test_right_and_without_bank_conflicts(
    emulate, emulator, monkeypatch, architecture, dtype, dim, case
):
    emulate(architecture)
    for name, value in {"counts_conflicts": 1, "lds_phases": 0, "bank_conflicts": 0}.items():
        monkeypatch.setattr(emulator, name, value)
    checks.check_case(case.but(dtype=dtype, head_dim=dim), "hip", backward=not case.fp8)
    assert emulator.lds_phases > 0 and emulator.bank_conflicts == 0


@pytest.mark.parametrize(("architecture", "dtype", "dim"), VARIANTS[5:], ids=str)
def test_self_check_passes_with_room(emulate, monkeypatch, architecture, dtype, dim):
    monkeypatch.setattr(trials, "TOLERANCE", trials.TOLERANCE / 2)
    call = cases.build(RAGGED.but(dtype=dtype, head_dim=dim))[:4]
    assert emulate(architecture).distrust(call[0].device, capabilities.needs_of(*call)) is None
