"""Which calls the backend takes, and its check on first use."""

from types import SimpleNamespace

import pytest
import torch
from conformance import catalog
from conformance.checks import run_automatically

from build_tools import hip_kernels
from flash_attn._core import capabilities, trials
from flash_attn._verify import cases
from flash_attn.backends import selection
from flash_attn.backends.native import self_check

pytestmark = pytest.mark.sampled(4)

CASE = cases.Case("choice", 20, batch=1, heads=1)


@pytest.fixture
def amd_order(emulated, monkeypatch):
    """Makes the CPU try the HIP backend first. `tiled` stands in for Triton."""
    monkeypatch.setitem(selection._orders, torch.device("cpu"), ("hip", "tiled"))
    monkeypatch.setattr(selection, "_warned", set())


def distrust(backend, call):
    return backend.distrust(call[0].device, capabilities.needs_of(*call))


def test_the_module_lists_the_rows_that_it_was_built_from(extension):
    assert extension.kernel_table() == [row.as_python_sees_it() for row in hip_kernels.KERNELS]


def test_cpu_is_refused():
    with pytest.raises(ValueError, match="needs an AMD GPU under a ROCm build of PyTorch"):
        cases.call(CASE, cases.build(CASE), "hip")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": torch.float32}, "float16 and bfloat16"),
        ({"value_dim": 264}, "head sizes up to 256"),
    ],
)
def test_other_calls_fall_through(amd_order, changes, reason):
    with pytest.warns(selection.FallbackWarning, match=reason):
        assert run_automatically(CASE.but(**changes)) == {"tiled"}


def test_a_bias_over_a_split_cache_is_refused(emulated):
    q, k, v, problem, *_ = cases.build(CASE.but(bias="1hqk"))
    assert "bias" in selection.refusal(emulated, q, k, v, problem._replace(num_splits=2))


def test_kernels_reject_what_they_would_ignore(emulated):
    q, k, v, problem, *_ = cases.build(CASE.but(bias="1hqk"))
    with pytest.raises(ValueError, match=r"no hip kernel was built for .*bias, num_splits"):
        cases.run_forward(emulated, q, k, v, problem._replace(num_splits=2))


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("gfx1030", "are for gfx90a, gfx942, gfx950, gfx1100"),
        ("gfx90a", "PYTORCH_ROCM_ARCH=gfx90a"),
    ],
)
def test_other_gpus_are_refused(emulated, monkeypatch, architecture, reason):
    monkeypatch.setattr(emulated, "architecture", lambda device: architecture)
    assert reason in selection.refusal(emulated, *cases.build(CASE)[:4])


@pytest.mark.parametrize(("value_dim", "reason"), [(128, None), (136, "up to 128, not 136")])
def test_rdna_refuses_wide_heads(emulated, monkeypatch, value_dim, reason):
    monkeypatch.setattr(emulated, "architecture", lambda device: "gfx1201")
    monkeypatch.setattr(emulated, "build_refusal", lambda device: None)
    needs = capabilities.needs_of(*cases.build(CASE.but(value_dim=value_dim))[:4])
    found = emulated.machine_refusal(torch.device("cpu"), needs)
    assert found == (reason and f"on gfx1201 it takes head sizes {reason}")


def test_rdna_refuses_wide_heads_under_jax(monkeypatch):
    rocm = pytest.importorskip("flash_attn.jax._backends.rocm")
    gpus = [SimpleNamespace(compute_capability=name) for name in ("gfx942:xnack-", "gfx1100")]
    monkeypatch.setattr(rocm, "local_devices", lambda platform: gpus)
    needs = capabilities.needs_of(*cases.build(CASE.but(head_dim=192))[:4])
    found = rocm.HipBackend("hip", "hip", "rocm").distrust(needs)
    assert found == "on gfx1100 it takes head sizes up to 128, not 192"


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("dtype", [catalog.FP16, catalog.BF16], ids=catalog.DTYPE_NAMES.get)
def test_every_variant_passes_its_self_check_with_room(emulated, monkeypatch, dtype, dim):
    monkeypatch.setattr(trials, "TOLERANCE", trials.TOLERANCE / 2)
    assert distrust(emulated, cases.build(CASE.but(dtype=dtype, head_dim=dim))[:4]) is None


def test_self_check_launches_every_kernel_of_its_variant(emulated, emulator):
    emulator.take_launched()
    assert distrust(emulated, cases.build(CASE)[:4]) is None
    names = {each.name for each in hip_kernels.select("bf16_d64")}
    assert set(emulator.take_launched()) == {x for x in names if not x.endswith("_float16")}


def test_self_check_runs_once_for_a_variant(amd_order, emulator):
    def launches(case):
        before = emulator.launches
        assert run_automatically(case) == {"hip"}
        return emulator.launches - before

    assert launches(CASE) > 5
    assert launches(CASE.but(head_dim=40, causal=True)) == 5
    assert launches(CASE.but(dtype=torch.float16)) > 5


def test_self_check_neither_feels_nor_changes_global_state(emulated):
    call = cases.build(CASE)[:4]
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert distrust(emulated, call) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_wrong_kernels_warn_and_are_not_used(amd_order, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "ignored_barrier", 1)
    with pytest.warns(selection.FallbackWarning, match="failed their self-check.*out is off by"):
        assert run_automatically(CASE) == {"tiled"}


def test_wrong_gradients_fail_the_self_check(emulated, monkeypatch):
    sound = emulated.backward

    def backward(*arguments):
        sound(*arguments)
        arguments[-1].dk[..., -1, :, :] += 0.25

    monkeypatch.setattr(emulated, "backward", backward)
    assert "dk is off by" in distrust(emulated, cases.build(CASE)[:4])


def test_failed_launch_fails_the_self_check(emulated, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "max_workgroups", 0)
    assert "failed their self-check" in distrust(emulated, cases.build(CASE)[:4])
    monkeypatch.undo()
    assert distrust(emulated, cases.build(CASE)[:4]) is None


def test_capture_uses_only_checked_variants(amd_order, emulated, emulator, monkeypatch):
    before = emulator.launches
    with monkeypatch.context() as capture:
        capture.setattr(self_check, "_is_capturing", lambda q: True)
        with pytest.warns(selection.FallbackWarning, match="once before capturing"):
            assert run_automatically(CASE) == {"tiled"}
    assert emulator.launches == before

    assert run_automatically(CASE) == {"hip"}
    monkeypatch.setattr(self_check, "_is_capturing", lambda q: True)
    assert run_automatically(CASE) == {"hip"}


def test_forcing_skips_the_self_check(emulated, emulator):
    before = emulator.launches
    cases.call(CASE, cases.build(CASE), "hip")
    assert emulator.launches == before + 1
