"""What shape-only traces show: programs' sizes, the tiles that they visit and their ceilings."""

import functools

import pytest
import torch

from flash_attn._problem import Problem

from . import estimates
from .estimates import causal_scores, packed_problem, unknown
from .simulation import CORES

LONG = 128 * 1024
# Of 128 by 512, in one causal document of 2048 tokens.
DOCUMENT_TILES = 40


@functools.cache
def causal(length):
    return estimates.dense(length, 32, 8, upper=0)


@pytest.mark.slow
def test_a_long_call_is_a_small_program():
    sizes = [each.instructions for each in causal(LONG)]
    assert sum(sizes) < 300_000
    shorter = [each.instructions for each in estimates.dense(LONG // 8, 8, 2, batch=3, upper=0)]
    assert sizes == pytest.approx(shorter, rel=0.02)


def test_a_batch_beyond_32_bits_of_elements_traces():
    q, k = unknown(2**22, 8, 128), unknown(2**22, 1, 128)
    [each] = estimates.trace(q, k, packed_problem([2**15] * 2**7), "trn1", backward=False)
    assert each.tiles == 8 * 2**7 * 2**30 / estimates.TILE


@pytest.mark.slow
@pytest.mark.parametrize("length", [LONG, 8192])
def test_ceilings(length):
    forward, backward = (each.ceiling(32 * causal_scores(length)) for each in causal(length))
    assert 0.50 <= forward < 1 and 0.45 <= backward < 1


@pytest.mark.slow
def test_stages_overlap_in_psum():
    assert all(each.chip.cores[0].psum.peak >= 4 for each in causal(LONG))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2)])
@pytest.mark.parametrize("generation", CORES)
def test_packed_documents_visit_little_that_is_hidden(generation, heads, kv_heads):
    for each in estimates.packed([2048] * 16, heads, kv_heads, generation, upper=0):
        assert 1 <= each.tiles / (16 * heads * DOCUMENT_TILES) <= 1.3


@pytest.mark.parametrize(
    "labels",
    [torch.arange(16, dtype=torch.int32), 2**40 * (3 - torch.arange(16))],
    ids=["int32-rising", "int64-falling"],
)
def test_sorted_segments_visit_little_that_is_hidden(labels):
    ids = labels.repeat_interleave(2048)[None]
    options = {"upper": 0, "segment_ids_q": ids, "segment_ids_k": ids}
    for each in estimates.dense(16 * 2048, 1, 1, generation="trn1", **options):
        assert each.tiles == 16 * DOCUMENT_TILES


def test_a_window_visits_only_its_band():
    for each in estimates.dense(LONG, 4, 1, generation="trn1", lower=-1023, upper=0):
        # The band of 128 rows is 1151 keys wide, which is three tiles.
        assert each.tiles == pytest.approx(3 * 4 * LONG / 128, rel=0.01)


@pytest.mark.parametrize("heads", [1, 2], ids=["by-keys", "by-heads"])
def test_paired_cores_share_one_kv_head(heads):
    for name, chip in estimates.dense(1024, heads, 1):
        first, second = (core.work["products"] for core in chip.cores)
        assert (
            first == second == estimates.PRODUCTS[name] * heads * 1024**2 * estimates.HEAD_DIM / 2
        )


def test_decoding_packs_a_group_and_reads_each_key_once():
    lengths = torch.tensor([4096, 1024, 0], dtype=torch.int32)
    q, k = unknown(3, 1, 32, 128), unknown(3, 8192, 4, 128)
    [(_, chip)] = estimates.trace(q, k, Problem(0.1, seqused_k=lengths), backward=False)
    # A tile has at least 16 rows, which hold the group's 8 heads.
    assert sum(core.work["products"] for core in chip.cores) == 2 * 16 * 128 * 4 * 5120


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "rows", "heads", "options"),
    [
        (torch.bfloat16, 128, 2048, 1, False),
        (torch.bfloat16, 256, 128, 8, False),
        (torch.float32, 256, 1024, 1, False),
        (torch.bfloat16, 128, 1024, 1, True),
        (torch.float32, 256, 1024, 1, True),
    ],
)
def test_the_largest_steps_fit_trainium1(dtype, head_dim, rows, heads, options):
    """The model raises if they do not. docs/neuron.md gives the margin."""
    q, k = (unknown(1, length, heads, head_dim, dtype=dtype) for length in (rows, 8192))
    problem = Problem(0.1)
    if options:
        problem = problem._replace(
            softcap=5.0,
            alibi_slopes=torch.ones(heads),
            bias=unknown(1, 1, rows, 8192, dtype=torch.float32),
            segment_ids_q=torch.zeros(1, rows, dtype=torch.int64),
            segment_ids_k=torch.zeros(1, 8192, dtype=torch.int64),
            dropout_p=0.1,
            rng_state=torch.tensor([1, 2]),
        )
    for _, chip in estimates.trace(q, k, problem, "trn1"):
        assert chip.cores[0].sbuf.peak <= 176 * 1024
