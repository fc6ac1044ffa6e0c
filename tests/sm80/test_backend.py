"""Which calls the backend takes, and its check on first use."""

from types import SimpleNamespace

import pytest
import torch
from conformance.checks import check_case, run_automatically
from serving import calls

from flash_attn import flash_attn_func
from flash_attn._core import trials
from flash_attn._problem import FP8
from flash_attn._verify import cases
from flash_attn.backends import selection
from flash_attn.backends.native import binding, nvidia

pytestmark = pytest.mark.sampled(4)

CASE = cases.Case("choice", 20, batch=1, heads=1)


@pytest.fixture
def ampere(emulated, monkeypatch):
    """Makes the CPU try sm80 first. `tiled` stands in for Triton."""
    monkeypatch.setitem(selection._orders, torch.device("cpu"), ("sm80", "tiled"))
    monkeypatch.setattr(selection, "_warned", set())
    return emulated


def test_self_check_runs_once_for_a_head_size_and_covers_its_kernels(ampere, monkeypatch):
    monkeypatch.setattr(trials, "TOLERANCE", trials.TOLERANCE / 2)
    assert run_automatically(CASE.but(head_dim=80)) == {"sm80"}
    # Three passes and decode, each in two variants, both passes for short sequences, and the
    # forward and both decode kernels for an FP8 cache.
    assert len(set(ampere.launched)) == 13
    before = len(ampere.launched)
    assert run_automatically(CASE.but(head_dim=96)) == {"sm80"}
    assert len(ampere.launched) == before + 2


def test_wrong_kernels_warn_and_are_not_used(ampere):
    ampere.ignored_barrier = 3
    with pytest.warns(selection.FallbackWarning, match="failed their self-check"):
        assert run_automatically(CASE) == {"tiled"}


def test_a_cache_call_is_checked_too(ampere):
    call = calls.build(calls.Scenario(page_size=16, appended=1))
    with selection.record() as runs:
        calls.check(call)
    assert {run.backend for run in runs} == {"sm80"}
    assert {name.split("_")[0] for name in ampere.launched} == {"forward", "dqkv", "dq", "decode"}


@pytest.mark.parametrize(
    ("trial", "spoil"),
    [
        ("decode", lambda problem: problem._replace(seqused_k=problem.seqused_k - 9)),
        (
            "paged prefill",
            lambda problem: problem._replace(block_table=problem.block_table.flip(1)),
        ),
    ],
)
def test_a_wrong_cache_kernel_fails_the_self_check(ampere, monkeypatch, trial, spoil):
    backend = selection.load("sm80")
    sound = backend.forward

    def forward(q, k, v, problem, *results):
        is_meant = problem.seqused_k is not None and (problem.block_table is None) == (
            trial == "decode"
        )
        sound(q, k, v, spoil(problem) if is_meant else problem, *results)

    monkeypatch.setattr(backend, "forward", forward)
    with pytest.warns(selection.FallbackWarning, match=f"in a {trial} call"):
        assert run_automatically(CASE) == {"tiled"}


@pytest.mark.parametrize("token", [0, -1], ids=["forward", "decode"])
def test_a_wrong_kernel_for_fp8_fails_the_self_check(ampere, monkeypatch, token):
    backend = selection.load("sm80")
    sound = backend.forward

    def forward(q, k, v, problem, out, lse):
        sound(q, k, v, problem, out, lse)
        if k.dtype is FP8:
            out[token] = 0

    monkeypatch.setattr(backend, "forward", forward)
    with pytest.warns(selection.FallbackWarning, match="in a FP8 mixed batch call"):
        assert run_automatically(CASE) == {"tiled"}


def test_a_wrong_append_fails_the_self_check(ampere, monkeypatch):
    backend = selection.load("sm80")
    sound = backend.append_and_attend

    def append_and_attend(q, k_cache, v_cache, update, *rest):
        sound(q, k_cache, v_cache, update._replace(interleaved=True), *rest)

    monkeypatch.setattr(backend, "append_and_attend", append_and_attend)
    with pytest.warns(selection.FallbackWarning, match="in a paged append call"):
        assert run_automatically(CASE) == {"tiled"}


def test_torch_without_the_exchange_api(emulated):
    backend = selection.load("sm80")
    backend.functions = binding.ThroughCapsules(backend.module)
    check_case(CASE.but(bias="1hqk", dropout_p=0.1, segments="sorted"), "sm80")
    calls.check(calls.build(calls.Scenario(page_size=16, appended=1)) | {"backend": "sm80"})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"dtype": torch.float32}, "float16 and bfloat16"), ({"value_dim": 264}, "up to 256")],
)
def test_other_calls_fall_through(ampere, changes, reason):
    with pytest.warns(selection.FallbackWarning, match=reason):
        assert run_automatically(CASE.but(**changes)) == {"tiled"}


@pytest.mark.parametrize(
    ("capability", "can_run", "reason"),
    [
        ((7, 5), True, "from Ampere on"),
        ((8, 9), False, "`TORCH_CUDA_ARCH_LIST=8.9 pip"),
        ((9, 0), False, "`TORCH_CUDA_ARCH_LIST=9.0 FLASH_ATTN_SM80_ON_HOPPER=1 pip"),
        ((12, 0), True, None),
    ],
)
def test_a_gpu_without_kernels_is_told_the_remedy(monkeypatch, capability, can_run, reason):
    monkeypatch.setattr(nvidia, "_capability", lambda device: capability)
    backend = nvidia.Sm80Backend("sm80", "cuda")
    backend.module = SimpleNamespace(can_run=lambda family, device: can_run)
    found = backend.machine_refusal(torch.device("cuda", 0))
    assert reason in found if reason else found is None


def test_lazily_negated_options_keep_their_sign(emulated):
    def negated_lazily(values):
        view = torch.complex(values, -values).conj().imag
        assert view.is_neg() and torch.equal(view, values)
        return view

    case = CASE.but(bias="1hqk", bias_dtype=torch.float32, alibi="h", sink=True)
    q, k, v, problem, *_ = cases.build(case)
    plain = {"bias": problem.bias, "alibi_slopes": problem.alibi_slopes}
    plain["learnable_sink"] = problem.sink
    expected = flash_attn_func(q, k, v, **plain, backend="sm80")
    for name, values in plain.items():
        options = plain | {name: negated_lazily(values)}
        assert torch.equal(flash_attn_func(q, k, v, **options, backend="sm80"), expected), name
