"""Which tiles are visited, and which binaries run."""

import pytest
import torch
from conformance.checks import check_case

from flash_attn._problem import Problem
from flash_attn._verify import cases
from flash_attn._verify.cases import Case
from flash_attn.backends import triton as backend

FP16 = torch.float16


@pytest.mark.parametrize("mask", [{"window": (3, 3)}, {"segments": "sorted"}], ids=str)
def test_hidden_tiles_are_not_read(device, mask):
    """A tile that was read and then masked would multiply its NaN by zero."""
    inputs = cases.build(Case("skips", 384, batch=1, heads=1, dtype=FP16, **mask), device)
    if "segments" in mask:
        for ids in (inputs.problem.segment_ids_q, inputs.problem.segment_ids_k):
            ids[0] = torch.arange(384) // 128
    clean = cases.run_backend(backend, inputs)
    inputs.v[:, 320:] = inputs.dout[:, 320:] = torch.nan
    poisoned = cases.run_backend(backend, inputs)
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(getattr(clean, name)[:, :128], getattr(poisoned, name)[:, :128])
    assert poisoned.out[:, 320:].isnan().all()


@pytest.mark.parametrize("by_keys", [False, True])
def test_work_items_cover_each_packed_row_once(device, by_keys):
    from flash_attn.backends.triton._plan import plan_items

    lengths = torch.randint(40, (1500,), generator=torch.Generator().manual_seed(0))
    starts = torch.cat([torch.tensor([21]), lengths]).cumsum(0).int()
    rows, span = int(starts[-1]) + 50, 12
    x = torch.empty(rows, 1, 8, device=device)

    def tiles(starts):
        problem = Problem(1.0, cu_seqlens_q=starts.to(device), cu_seqlens_k=starts.to(device))
        items = plan_items(x, x, problem, span, by_keys).cpu()
        first, owned, start = items[:, 1:2], items[:, 2:3], items[:, 5 if by_keys else 3, None]
        positions = first + torch.arange(span)
        assert torch.equal((start + positions)[positions < owned], torch.arange(rows))
        return items

    assert not tiles(starts)[:, 8].any()
    starts[1400] = starts[1399] - 1
    assert tiles(starts)[:, 8].all()


@pytest.mark.parametrize(
    ("shape", "sequences", "rows"),
    [((1, 2048), None, 0), ((3, 100), None, 600), ((2051,), 4, 4 * 256), ((3,), 50, 3 * 128)],
)
def test_the_workspace_of_fixed_splits_is_bounded(shape, sequences, rows):
    from flash_attn.backends.triton import _forward

    from .compile_ahead import GPUS, record_launches

    q, k = (torch.empty(*x, 2, 64, dtype=FP16, device="meta") for x in (shape, (50, 4096)))
    starts = sequences and torch.empty(sequences + 1, dtype=torch.int32)
    problem = Problem(1.0, cu_seqlens_q=starts, num_splits=128)
    launches = record_launches(
        GPUS["sm90"], lambda: _forward.run_forward(q, k, k, problem, q, None)
    )
    workspace = launches["forward"][2][-1].out
    assert (0 if workspace is None else workspace.numel()) == rows * 2 * 64


def test_a_position_stride_beyond_32_bit_tiles(device):
    case = Case("stride", 3, batch=1, heads=1, dtype=FP16)
    inputs = cases.build(case, device)
    spread = inputs.k.new_empty(3, 1 << 23)[None, :, None, :64].copy_(inputs.k)
    results = cases.run_backend(backend, inputs._replace(k=spread))
    assert all(map(torch.equal, results[:5], cases.run_backend(backend, inputs)[:5]))


@pytest.mark.gpu
def test_new_lengths_and_masks_compile_nothing():
    from flash_attn.backends.triton._launch import _binaries

    check_case(Case("first", (100, 30)), "triton", "cuda")
    compiled = set(_binaries)
    for length in (1, 16, 17, 128, 250):
        check_case(Case("dense", length, heads=1, batch=1, causal=True), "triton", "cuda")
        check_case(Case("packed", (length, 5), head_dim=40, window=(16, 1)), "triton", "cuda")
    assert set(_binaries) == compiled
