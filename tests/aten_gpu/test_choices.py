"""Which backend and which kernel a call gets on each NVIDIA GPU, without one."""

import contextlib
import sysconfig
import warnings

import pytest
import torch
from conformance.checks import check_case
from conformance.test_large_scores import with_equal_scores
from frontend.test_selection import StandIn

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._core.capabilities import needs_of
from flash_attn._problem import Problem
from flash_attn._verify import cases
from flash_attn._verify.cases import Case
from flash_attn.backends import aten, orders, selection, triton
from flash_attn.backends.aten import cudnn_kernel, gpu

BF16, FP32 = torch.bfloat16, torch.float32
STARTS = torch.tensor([0, 40], dtype=torch.int32)


def dense(rows=40, keys=40, dtype=BF16, head_dim=8, **options):
    q, k = (torch.randn(1, n, 1, head_dim, dtype=dtype) for n in (rows, keys))
    return lambda: flash_attn_func(q, k, k, **options)


X = torch.randn(1, 40, 1, 8, dtype=BF16)
CALLS = {
    "plain": dense(),
    "causal": dense(causal=True),
    "chunk": dense(20, causal=True),
    "decode": dense(1),
    "wide": dense(head_dim=256),
    "deterministic": dense(deterministic=True),
    "softcap": dense(softcap=2.0),
    "packed": lambda: flash_attn_varlen_func(X[0], X[0], X[0], STARTS, STARTS, 40, 40),
    "paged": lambda: flash_attn_with_kvcache(X, X, X, block_table=STARTS[None, :1]),
    "fp32": dense(dtype=FP32),
    "fp32-decode": dense(1, dtype=FP32),
    "fp32-softcap": dense(dtype=FP32, softcap=2.0),
}
ON_AMPERE = {"fp32": "aten", "fp32-decode": "triton", "fp32-softcap": "triton"}
ON_BLACKWELL = ON_AMPERE | {"plain": "aten", "causal": "aten", "decode": "sm80", "paged": "sm80"}
ON_TURING = dict.fromkeys(("softcap", "packed", "paged", "fp32-softcap"), "tiled")


@pytest.fixture
def pretend(operators, monkeypatch):
    """Gives the CPU a GPU's orders, with stand-ins for its backends. A warning is an error."""
    backends = {name: StandIn() for name in ("sm90", "sm80", "triton")}

    def become(capability, has_triton=True):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setitem(selection._orders, X.device, orders.of_device(torch.device("cuda")))
        monkeypatch.setattr(orders, "nvidia_major", lambda _: capability[0])
        monkeypatch.setattr(gpu, "nvidia_major", lambda _: capability[0])
        monkeypatch.setattr(triton, "is_at_hand", lambda _: has_triton)
        return backends

    monkeypatch.setattr(selection, "_warned", set())
    with contextlib.ExitStack() as stack:
        for name, backend in backends.items():
            stack.enter_context(selection.substitute(name, backend))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", selection.FallbackWarning)
        yield become


def chosen(name):
    with selection.record() as runs:
        CALLS[name]()
    return runs[0].backend


@pytest.mark.parametrize(
    ("capability", "usual", "others"),
    [
        ((7, 5), "aten", ON_TURING),
        ((8, 6), "sm80", ON_AMPERE),
        ((9, 0), "sm90", ON_AMPERE),
        ((10, 0), "triton", ON_BLACKWELL),
        ((10, 3), "triton", ON_BLACKWELL),
        ((12, 0), "sm80", ON_AMPERE),
    ],
)
def test_each_gpu_chooses_without_a_warning(pretend, capability, usual, others):
    pretend(capability)
    for names in (list(CALLS), list(CALLS)[::-1]):  # the second time, plans are kept
        assert {n: chosen(n) for n in names} == {n: others.get(n, usual) for n in names}


def test_blackwell_without_triton_or_cudnn_still_gives_no_warning(pretend, monkeypatch):
    backends = pretend((10, 0))
    monkeypatch.setattr(cudnn_kernel, "_version", lambda: 91002)
    assert chosen("plain") == "triton"
    backends["triton"].refuse("its reason")
    assert chosen("plain") == "sm80"
    pretend((10, 0), has_triton=False)["triton"].refuse(None)
    assert chosen("plain") == "sm80"
    backends["sm80"].refuse("it was not built")
    with pytest.warns(selection.FallbackWarning, match="not built"):
        assert chosen("decode") == "triton"


def test_fp32_goes_to_triton_while_tf32_is_allowed(pretend):
    pretend((9, 0))
    assert chosen("fp32") == "aten"
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert chosen("fp32") == "triton"
    finally:
        matmul.fp32_precision = before


def test_turing_runs_bf16_in_fp32(pretend, operators):
    pretend((7, 5), has_triton=False)
    check_case(Case("turing", 40, causal=True), "aten")
    assert [(name, results[0].dtype) for name, results in operators] == [
        ("_efficient_attention_forward", FP32),
        ("_efficient_attention_backward", FP32),
    ]


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "cudnn"), (FP32, "efficient")])
def test_a_plain_call_returns_the_kernels_own_memory(operators, dtype, name):
    case = Case("plain", 64, causal=True, dtype=dtype)
    results, _ = cases.run_public(case, cases.build(case), "aten")
    (forward, outputs), (backward, gradients) = operators
    assert name in forward and name in backward
    for found, made in zip(results[:5], (*outputs[:2], *gradients[:3]), strict=True):
        assert found.data_ptr() == made.data_ptr()


def test_without_triton_a_useless_lse_gives_nan(operators, monkeypatch):
    monkeypatch.setattr(triton, "is_at_hand", lambda _: False)
    case = Case("equal", 50, batch=1)
    results, _ = cases.run_public(case, with_equal_scores(case, 4096, "cpu"), "aten")
    assert results.out.isfinite().all() and results.dv.isnan().all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 4, 1, 8), {"window_size": (2, 2)}, "on a GPU it takes no window"),
        ((1, 4, 1, 520), {}, "head sizes up to 512"),
        ((65536, 4, 1, 8), {}, "up to 65535 sequences"),
        ((1, 1 << 22, 4, 128), {}, r"fewer than 2\*\*31 elements"),
    ],
)
def test_refusals_name_the_cause(operators, shape, options, message):
    x = torch.zeros(()).expand(shape)
    with pytest.raises(ValueError, match=message):
        flash_attn_func(x, x, x, backend="aten", **options)


def test_an_amd_gpu_is_refused(monkeypatch):
    needs = needs_of(X, X, X, Problem(1.0))
    monkeypatch.setattr(torch.version, "hip", None)
    assert aten.machine_refusal(torch.device("cuda"), needs) is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "NVIDIA" in aten.machine_refusal(torch.device("cuda"), needs)


def planned(q, k, v, dtype):
    tensors = (torch.zeros((), dtype=dtype).expand(shape) for shape in (q, k, v))
    return selection.select(*tensors, Problem(1.0)).name


@pytest.mark.parametrize(
    ("rows", "kv_heads", "has_triton", "name"),
    [
        (32, 8, True, "triton"),
        (32, 8, False, "aten"),
        (32, 32, True, "aten"),
        (131072, 8, True, "aten"),
    ],
)
def test_fp32_avoids_a_large_copy_of_grouped_keys(pretend, rows, kv_heads, has_triton, name):
    pretend((9, 0), has_triton)
    kv = (1, 131072, kv_heads, 128)
    assert planned((1, rows, 32, 128), kv, kv, FP32) == name


def test_values_too_large_for_the_kernel_go_to_the_next_backend(pretend):
    pretend((7, 5), has_triton=False)
    q, k = (1, 64, 64, 64), (1, 70000, 8, 64)
    assert planned(q, k, k, FP32) == "aten"
    assert planned(q, k, (1, 70000, 8, 512), FP32) == "tiled"


def test_triton_is_at_hand_only_with_pythons_header(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setattr(triton, "_unavailable", lambda *_: None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    is_at_hand = triton.is_at_hand.__wrapped__
    assert not is_at_hand(torch.device("cuda"))
    (tmp_path / "Python.h").touch()
    assert is_at_hand(torch.device("cuda"))
