"""`flash-attn bench --jax` on the CPU."""

import subprocess
import sys

import pytest

from flash_attn.bench import cells, jax_mode
from flash_attn.bench.results import OURS, Settings

from .conftest import ROOT

SHAPE = "seqlen=40,heads=4,kv_heads=2,head_dim=16"


@pytest.mark.slow
def test_command_times_both_passes_beside_the_peers():
    command = [sys.executable, "-m", "flash_attn", "bench", "--jax", "--device", "cpu"]
    command += ["--rounds", "1", "--shape", f"{SHAPE},causal"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if line.startswith(SHAPE)]
    assert len(rows) == 2
    assert all("unfused" in row and row.count("x)") == 2 for row in rows)


def test_dropout_is_verified_and_a_wrong_result_is_not_timed(monkeypatch):
    cell, settings = cells.parse_shape(f"{SHAPE},dropout", "float32")[0], Settings("cpu", (), 1)
    assert jax_mode.measure(cell, "rested", settings).times_us[OURS] > 0
    monkeypatch.setattr(jax_mode, "flash_attn_func", lambda q, *_, **options: q)
    result = jax_mode.measure(cell, "rested", settings)
    assert "out is off" in result.failures[OURS] and not result.times_us
