"""Keys that a mask shows to many queries are shared among thread blocks: emulated, and on a GPU."""

import pytest
import torch
from conformance.checks import load, poison_free_memory
from cuda_emulator import emulated_sm90

from flash_attn import masks
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case

ON_GPU = [pytest.mark.gpu, pytest.mark.sm90]
QUERIES, KEYS = 4200, 300


def streaming(b, h, i, j):
    return (j < 4) | ((j - i).abs() < 60)


def by_head_and_entry(b, h, i, j):
    """Only head 1 has long columns, with a gap. Head 2 has fewer blocks there than pieces."""
    is_long = (h == 1) & (j // 100 == 2 * b) & ((i < 1900) | (i > 2500))
    return is_long | ((h != 2) & (j == i % 700) & (i < 900)) | ((h == 2) & (i == 2100))


LONG = Case("", QUERIES, KEYS, batch=1, heads=1)
CALLS = [
    (LONG.but(name="single-pass", head_dim=128, lse_gradient=True), streaming),
    (LONG.but(name="gqa-deterministic", heads=2, kv_heads=1, deterministic=True), streaming),
    (LONG.but(name="paired", head_dim=200, value_dim=136, dtype=torch.float16), streaming),
    (LONG.but(name="each-head", batch=2, heads=4, kv_heads=2), by_head_and_entry),
    (LONG.but(name="band", bounds=(-3000, 100), bottom_right=False), streaming),
    (LONG.but(name="segments", segments="sorted", dropout_p=0.1), streaming),
    (LONG.but(name="used", batch=2, q_used=(3001, 0), k_used=(70, 300)), streaming),
]


def build(case, rule, device):
    inputs = cases.build(case, device)
    shape = (1, 1) if rule is streaming else (case.batch, case.heads)
    mask = masks.from_mask_mod(rule, *shape, case.q_length, case.k_length, device=device)
    stored = {f"mask_{name}": getattr(mask, name) for name in ("cells", "bitmaps", "intervals")}
    return inputs._replace(problem=inputs.problem._replace(**stored))


def run(inputs):
    poison_free_memory(inputs.q.device)
    return cases.run_backend(load("sm90"), inputs)


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("case", "rule"), CALLS, ids=[case.name for case, _ in CALLS])
def test_pieces_add_up(case, rule):
    inputs = build(case, rule, "cpu")
    with emulated_sm90() as gpu:
        gpu.multiprocessors, gpu.reversed = 40, len(case.name) % 2 == 0
        oracle.verify(run(inputs), *inputs)


def test_only_the_long_tile_is_cut_and_always_alike():
    """Pieces sum in another order, which shows in the last bits of their rows alone."""
    inputs = build(LONG.but(dtype=torch.float16, deterministic=True), streaming, "cpu")
    inputs.q.zero_()  # which gives equal weights, and dO terms that cancel but for rounding
    inputs.dout[:, 400:4000] *= 1e4
    inputs.dout[:, 2200:4000] = -inputs.dout[:, 400:2200]
    found = {}
    for multiprocessors, is_reversed in ((1, False), (40, False), (40, True)):
        with emulated_sm90() as gpu:
            gpu.multiprocessors, gpu.reversed = multiprocessors, is_reversed
            found[multiprocessors, is_reversed] = run(inputs).dv
    whole, cut, again = found.values()
    assert torch.equal(cut, again)
    assert not torch.equal(cut[:, :4], whole[:, :4])
    assert torch.equal(cut[:, 128:], whole[:, 128:])


@pytest.mark.parametrize(
    ("case", "rule"), [pytest.param(*call, marks=ON_GPU, id=call[0].name) for call in CALLS]
)
def test_on_a_gpu(case, rule):
    inputs = build(case, rule, "cuda")
    first = run(inputs)
    oracle.verify(first, *inputs)
    for _ in range(3):
        again = run(inputs)
        assert torch.equal(first.dk, again.dk) and torch.equal(first.dv, again.dv)
