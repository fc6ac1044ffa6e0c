"""`flash-attn bench --measure busy`: the block that holds a multiprocessor, and the ratios."""

import time
from unittest import mock

import pytest
import torch

from flash_attn.bench import measure, report, timing
from flash_attn.bench.cell import Cell
from flash_attn.bench.results import OURS, Machine, Run, Settings

SMALL = Cell("small", False, 1, 32, 32, 2, 2, 16, dtype="float32")
nvidia_only = pytest.mark.skipif(bool(torch.version.hip), reason="the busy block is NVIDIA's")


def test_each_entrant_is_compared_with_itself_alone(monkeypatch):
    def stopwatch(method, call, device, rest):
        is_ours = call().shape[1] == SMALL.seqlen_q  # SDPA puts the heads first
        return lambda: {"rested": (100.0, 200.0), "busy": (170.0, 210.0)}[method][not is_ours]

    monkeypatch.setattr(timing, "stopwatch", stopwatch)
    result = measure.measure(SMALL, "busy", Settings("cpu", ("sdpa",), rounds=1))
    text = report.render(Run(Machine("cuda:0", "H100", "sm90", "torch", ()), [result], ""))
    rows = [line.split() for line in text.splitlines()]
    assert ["small", "fwd", "aten", "100.0", "170.0", "1.700", "210.0", "(1.05x)"] in rows
    assert ["fwd", "1", "of", "1", "1.700", "small", "1.700", "small", "1.700"] in rows


@pytest.mark.gpu
@nvidia_only
def test_the_busy_block_stays_until_it_is_released():
    from flash_attn.bench import busy_block

    _, stream = busy_block._flags_and_stream(torch.cuda.current_device())
    with busy_block.holding(limit_us=5e6):
        time.sleep(0.05)
        assert not stream.query()
    assert stream.query()


@pytest.mark.gpu
@nvidia_only
def test_the_busy_block_ends_by_itself():
    from flash_attn.bench import busy_block

    with pytest.raises(RuntimeError, match="within 20 ms"), busy_block.holding(limit_us=2e4):
        torch.cuda.synchronize()


@pytest.mark.gpu
@nvidia_only
def test_a_call_is_timed_beside_the_busy_block():
    """Other processes share the GPU, so the ratio itself may be anything."""
    from flash_attn.bench import busy_block

    cell = Cell("long", False, 2, 4096, 4096, 16, 16, 128, causal=True)
    holding = busy_block.holding
    with mock.patch.object(busy_block, "holding", side_effect=lambda limit_us: holding(2e7)) as spy:
        result = measure.measure(cell, "busy", Settings("cuda:0", (), rounds=1))
    assert result.failures == {} and spy.called and result.over_alone(OURS) > 0
