"""What the functions do with `qv`, `indices` and FP8 before a backend sees them."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from serving.calls import Scenario, assert_same, build, copy_of
from torch.utils.flop_counter import FlopCounterMode

from flash_attn import FallbackWarning, flash_attn_func, flash_attn_with_kvcache
from flash_attn._core.capabilities import for_each_type
from flash_attn._problem import FP8, Problem
from flash_attn._verify import oracle
from flash_attn.backends import aten, orders, selection, triton

SMALL = Scenario(lengths=(9, 3), head_dim=16, appended=1, page_size=4)
LATENT = replace(SMALL, value_dim=8, latent=True)
KV8, SPARSE = replace(SMALL, fp8="kv"), replace(SMALL, chosen=5)
LATENT8 = replace(LATENT, fp8="kv")
X = torch.zeros(2, 1, 4, 16, dtype=torch.bfloat16)
TABLE = torch.zeros(20, 4, dtype=torch.bfloat16)
E5M2 = torch.zeros(6, 4, 1, 16, dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("scenario", "changes", "message"),
    [
        (SMALL, {"qv": X[..., :8]}, "qv must have shape"),
        (SMALL, {"qv": X.float()}, "qv is torch.float32"),
        (SMALL, {"v": None}, "k and v must be given together, unless"),
        (SMALL, {"k_descale": torch.ones(1)}, "k_descale is only for float8_e4m3fn"),
        (SMALL, {"k_cache": E5M2, "v_cache": E5M2}, "float8_e5m2"),
        (SMALL, {"q": X.to(FP8)}, "q is torch.float8_e4m3fn"),
        (LATENT, {"rotary_cos": TABLE, "rotary_sin": TABLE}, "rotary_cos.*V's channels"),
        (LATENT8, {"v_descale": None}, "view of k_cache.*v_descale is None"),
        (LATENT8, {"k_descale": None, "v": X[:, :, :1, :8]}, "view of k_cache.*k_descale is None"),
        (LATENT8, {"v_descale": torch.ones(1)}, "equal k_descale and v_descale, but they differ"),
        (KV8, {"q_descale": torch.ones(1)}, "q_descale is only for"),
        (KV8, {"v_descale": torch.ones(2, 4)}, "v_descale has shape"),
        (KV8, {"v_descale": torch.ones(1).half()}, "v_descale must be float32"),
        (KV8, {"k": X[:, :, :1].to(FP8)}, "k is torch.float8_e4m3fn, but must have q's"),
        (replace(SMALL, fp8="qkv"), {"rotary_cos": TABLE, "rotary_sin": TABLE}, "cannot turn"),
        (SPARSE, {"indices": torch.zeros(2, 5).int()}, "indices must have shape"),
        (SPARSE, {"indices": torch.zeros(2, 1, 5)}, "indices must be int32"),
        (SPARSE, {"indices": torch.full((2, 1, 5), 24)}, r"indices\[0, 0, 0\] is 24"),
        (SPARSE, {"causal": True}, "indices cannot be combined with causal"),
        (SPARSE, {"window_size": (3, -1)}, "indices cannot be combined with.*window_size"),
        (SPARSE, {"alibi_slopes": torch.ones(4)}, "indices cannot be combined with alibi"),
    ],
)
def test_bad_arguments_are_named_before_any_write(scenario, changes, message):
    call = build(scenario)
    before = copy_of(call)
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(**call | changes)
    assert_same(call, before)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("tracked", "cause"), [("qv", "qv"), ("k_descale", "FP8"), ("q", "FP8")])
def test_a_gradient_is_refused_by_name(tracked, cause, compiled):
    kv = X if tracked == "qv" else X.to(FP8)
    call = {"q": X, "k": kv, "v": kv}
    call[tracked] = (torch.ones(4) if tracked == "k_descale" else X.clone()).requires_grad_()
    attend = flash_attn_func
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for function, arguments in ((attend, call), (flash_attn_with_kvcache, None)):
        if arguments is None:
            arguments = {{"k": "k_cache", "v": "v_cache"}.get(n, n): x for n, x in call.items()}
        out = function(**arguments)
        with pytest.raises(NotImplementedError, match=f"{cause}.*has no backward"):
            out.sum().backward()


@pytest.mark.parametrize(
    "scenario", [LATENT, replace(LATENT, chosen=5, fp8="kv"), replace(SMALL, qv=True, fp8="qkv")]
)
def test_a_compiled_append_is_the_eager_one(scenario):
    torch.compiler.reset()
    call, eager = build(scenario), build(scenario)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**call), flash_attn_with_kvcache(**eager))
    assert_same(call, eager)


def test_autocast_leaves_fp8_alone():
    fp8 = X.to(FP8)
    with torch.autocast("cpu", torch.float16):
        assert flash_attn_func(fp8, fp8, fp8).dtype is torch.bfloat16
        assert flash_attn_func(X.float(), fp8, fp8).dtype is torch.float16
        assert flash_attn_with_kvcache(X.float(), fp8, fp8).dtype is torch.float16
        with pytest.raises(TypeError, match="q is"):
            flash_attn_with_kvcache(fp8, X, X)


def test_flops_count_the_chosen_keys_and_qv():
    with FlopCounterMode(display=False) as counter:
        flash_attn_with_kvcache(**build(replace(SPARSE, qv=True)))
    assert counter.get_total_flops() == 2 * (2 * 4) * 5 * (3 * 16)


def test_the_rule_rejects_an_fp8_result_that_is_slightly_off():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, 1, 64).to(FP8) for n in (64, 4096, 4096))
    out = flash_attn_func(q, k, v)
    oracle.verify(oracle.Results(out), q, k, v, Problem(0.125))
    with pytest.raises(AssertionError, match="out"):
        oracle.verify(oracle.Results(out * 1.08), q, k, v, Problem(0.125))


def test_a_warning_says_when_no_faster_backend_exists(monkeypatch):
    class Native:
        machine_refusal = staticmethod(lambda device, needs: None)
        capabilities = staticmethod(lambda: for_each_type(["bfloat16"], frozenset(), 256))

    monkeypatch.setattr(selection, "order", lambda device: ("sm90", "tiled"))
    monkeypatch.setattr(orders, "of_call", lambda *call: None)
    monkeypatch.setattr(selection, "_warned", set())
    with selection.substitute("sm90", Native):
        with pytest.warns(FallbackWarning, match="the fastest that it has.*takes no qv"):
            flash_attn_func(X, X, X, qv=X)
        with pytest.warns(FallbackWarning, match="the slower 'tiled'.*cast the inputs"):
            flash_attn_func(X.half(), X.half(), X.half())


def test_a_head_too_wide_for_a_backward_still_trains(monkeypatch):
    monkeypatch.setattr(aten, "backward_refusal", triton.backward_refusal, raising=False)
    monkeypatch.setattr(selection, "_warned", set())
    q, k, v = (torch.randn(1, 5, 1, 576, requires_grad=True) for _ in range(3))
    with selection.record() as runs, pytest.warns(FallbackWarning, match="backward takes"):
        gradients = torch.autograd.grad(flash_attn_func(q, k, v), (q, k, v), dout := q.detach())
    assert runs == [("forward", "aten"), ("backward", "tiled")]
    oracle.verify(oracle.Results(None, None, *gradients), q, k, v, Problem(576**-0.5), dout)


# With a GPU, the same tests run on it instead.
if not torch.cuda.is_available():

    @pytest.mark.slow
    def test_triton_in_its_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-k", "interpreted", Path(__file__).parent]
        environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-8000:]


def test_qv_under_transforms():
    queries, (k, v, w) = torch.randn(3, 1, 5, 2, 8), torch.randn(3, 1, 5, 2, 8)
    w.requires_grad_()

    def attend(q, qv=w):
        return flash_attn_func(q, k, v, qv=qv)

    out = torch.vmap(attend)(queries)
    torch.testing.assert_close(out, torch.stack([attend(q) for q in queries]))
    with pytest.raises(NotImplementedError, match="qv has no backward"):
        out.sum().backward()
    for argument in (0, 1):
        with pytest.raises(NotImplementedError, match="qv has no backward"):
            torch.func.grad(lambda *x: attend(*x).sum(), argument)(queries[0], w.detach())
