"""The backward of heads above 256, by itself: emulated, and on a GPU."""

import contextlib

import pytest
import torch
from conformance import checks
from conformance import test_large_scores as large_scores
from cuda_emulator import emulated_sm90
from stress import draws, trials

from flash_attn._problem import Gradients
from flash_attn._verify import cases
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(6)

ON_GPU = [pytest.mark.gpu, pytest.mark.sm90]
FP16 = torch.float16
WIDE = Case("", 150, 200, batch=1, heads=2, kv_heads=1, head_dim=512)
PACKED = WIDE.but(q_length=(130, 0, 1, 70), k_length=(70, 9, 0, 135), spare_tokens=3)
CASES = [
    WIDE.but(name="plain", kv_heads=2, lse_gradient=True),
    WIDE.but(name="causal-fp16", causal=True, sink=True, dtype=FP16),
    WIDE.but(name="keyless-rows", q_length=270, k_length=65, causal=True, batch=2),
    WIDE.but(name="window", q_length=330, k_length=None, window=(70, 5), deterministic=True),
    WIDE.but(name="one-step-tiles", q_length=5, k_length=3, batch=7, heads=3),
    WIDE.but(name="d264", head_dim=264, causal=True),
    WIDE.but(name="d456-v72", head_dim=456, value_dim=72),
    WIDE.but(name="d64-v392", head_dim=64, value_dim=392, dtype=FP16),
    WIDE.but(name="segments", q_length=330, k_length=None, segments="sorted", causal=True),
    WIDE.but(name="interleaved-segments", segments="interleaved", batch=2, heads=1),
    WIDE.but(name="no-keys", k_length=0),
    WIDE.but(name="no-queries", q_length=0),
    WIDE.but(name="used", batch=2, q_used=(66, 0), k_used=(129, 7)),
    PACKED.but(name="packed", causal=True, lse_gradient=True),
    PACKED.but(name="packed-used", q_used=(64, 0, 0, 69), k_used=(70, 3, 0, 1), dtype=FP16),
]
LARGE_CASES = [
    WIDE.but(name="gqa-causal", q_length=2100, k_length=None, heads=8, kv_heads=2, causal=True),
    WIDE.but(name="many-tiles", q_length=700, k_length=900, batch=5, heads=8, kv_heads=4),
    WIDE.but(name="one-head", q_length=3000, k_length=None, heads=1, dtype=FP16),
    PACKED.but(name="long-packed", q_length=(1500, 3, 900), k_length=None, heads=8, causal=True),
]


class AfterTiled:
    """A backend's backward, given `out` and the LSE by `tiled`."""

    def __init__(self, backend):
        self.backward = backend.backward

    def __getattr__(self, name):
        if name not in ("machine_refusal", "capabilities", "forward"):
            raise AttributeError(name)
        return getattr(checks.load("tiled"), name)


@contextlib.contextmanager
def backward_alone(device):
    """Gives the emulator's controls, if it is the device."""
    with (
        emulated_sm90() if device == "cpu" else contextlib.nullcontext() as gpu,
        selection.substitute("sm90", AfterTiled(checks.load("sm90"))),
    ):
        yield gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def place(request):
    with backward_alone(request.param):
        yield request.param


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(place, case):
    checks.check_case(case, "sm90", place)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=ON_GPU, id=case.name) for case in LARGE_CASES]
)
def test_large_case_gives_the_same_bits_each_time(case):
    with backward_alone("cuda"):
        first = checks.check_case(case, "sm90", "cuda")
        inputs = cases.build(case, "cuda")
        for _ in range(3):
            again = cases.run_backend(checks.load("sm90"), inputs)
            assert all(map(torch.equal, first[2:5], again[2:5]))


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_whole_and_divided_tiles(multiprocessors, is_reversed):
    with backward_alone("cpu") as gpu:
        gpu.multiprocessors, gpu.reversed = multiprocessors, is_reversed
        checks.check_case(WIDE.but(q_length=400, k_length=450, head_dim=504), "sm90")
        assert gpu.launched == [f"{name}_bf16_d512_plain" for name in ("dq", "dk", "dv")]
        # Besides those: residues, delta, and the sum of each divided pass's parts.
        assert gpu.launches == (5 if multiprocessors == 1 else 8)


def test_random_calls_stay_within_their_buffers(place):
    trials.check_random_calls("sm90", place, 12, kinds=(draws.wide_heads,))


@pytest.mark.parametrize("field", ["seqused_q", "seqused_k"])
def test_a_bad_length_spoils_its_own_sequence(place, field):
    inputs = cases.build(WIDE.but(batch=2, q_used=(150, 150), k_used=(200, 200)), place)
    q, k, v, problem, dout, _ = inputs
    sm90 = checks.load("sm90")
    good = cases.run_backend(sm90, inputs)
    lengths = getattr(problem, field).clone()
    lengths[1] = 2**31 - 1
    found = Gradients(*map(torch.zeros_like, (q, k, v)))
    problem, delta = problem._replace(**{field: lengths}), torch.empty_like(good.lse)
    sm90.backward(dout, None, q, k, v, good.out, good.lse, problem, delta, found)
    for gradient, expected in zip(found[:3], good[2:5], strict=True):
        assert torch.equal(gradient[0], expected[0]) and gradient[1].isnan().all()


@pytest.mark.parametrize("factor", [1024, -1024])
def test_equal_large_scores_share_the_gradient(place, factor):
    """The scale is a power of two, so that `tiled` rounds the scores as the kernels do."""
    case = WIDE.but(q_length=70, k_length=90, causal=True, scale=1 / 16)
    inputs = large_scores.with_equal_scores(case, factor, place)
    results = cases.run_backend(checks.load("sm90"), inputs)
    large_scores.verify_as_if_scores_were_zero(Results(results.out, dv=results.dv), inputs)
