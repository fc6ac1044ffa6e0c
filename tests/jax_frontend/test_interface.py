"""Bad input, the choice of backend, and what a fused call compiles to."""

import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flash_attn import FallbackWarning
from flash_attn.jax import flash_attn_func, flash_attn_varlen_func
from flash_attn.jax._backends import selection
from flash_attn.jax._backends.nvidia import Sm80Backend
from flash_attn.jax._backends.problem import Problem
from flash_attn.jax._backends.rocm import HipBackend

from .conftest import ROOT
from .support import assert_close, normals, with_gradients

pytestmark = pytest.mark.sampled(4)

Q, KV = (2, 9, 4, 8), (2, 11, 2, 8)
ONE = np.zeros(Q, np.float16)


def test_does_not_import_torch():
    program = (
        "import sys, numpy, flash_attn.jax, flash_attn.jax.flax\n"
        "x = numpy.ones((1, 2, 1, 8), 'float32')\n"
        "assert (flash_attn.jax.flash_attn_func(x, x, x) == 1).all()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a JAX or NumPy array"),
        ({"q": ONE.astype(np.int32)}, TypeError, "q must be float16"),
        ({"v": ONE.astype(np.float32)}, TypeError, "one dtype"),
        ({"q": ONE[:, :, :3]}, ValueError, "q has 3 heads"),
        ({"dropout_p": 0.1}, TypeError, "dropout_rng"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"window_size": 3}, TypeError, "window_size"),
        ({"bias": np.zeros((9, 5))}, ValueError, "bias has shape"),
        ({"bias": np.zeros(9, np.int32)}, TypeError, "bias must be float"),
        ({"alibi_slopes": np.zeros(3)}, ValueError, "alibi_slopes"),
        ({"learnable_sink": np.zeros(3)}, ValueError, "learnable_sink"),
        ({"segment_ids": np.zeros((2, 9))}, TypeError, "segment_ids must be an integer"),
        ({"segment_ids": np.zeros((2, 8), int)}, ValueError, "segment_ids must have shape"),
        ({"segment_ids": np.full((2, 9), 2**40)}, ValueError, "jax_enable_x64"),
        ({"return_lse": True, "return_attn_probs": True}, ValueError, "exclude each other"),
        ({"backend": "triton"}, ValueError, "backend is 'triton'"),
        ({"backend": "hip"}, ValueError, "hip cannot take the call: JAX has no rocm device"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(**{"q": ONE, "k": ONE, "v": ONE, **changes})


def test_a_traced_option_is_named():
    with pytest.raises(TypeError, match="softmax_scale is traced"):
        jax.jit(flash_attn_func)(ONE, ONE, ONE, softmax_scale=0.5)


def test_block_table_is_refused():
    starts = np.array([0, 9])
    with pytest.raises(ValueError, match="block_table"):
        flash_attn_varlen_func(*[ONE[0]] * 3, starts, starts, 9, 9, block_table=starts[None])


@pytest.mark.parametrize("starts", [[0, 5, 10], [0, 6, 4], [-1, 4, 9]])
@pytest.mark.parametrize("backend", ["unfused", pytest.param("fused", marks=pytest.mark.gpu)])
def test_bad_offsets_raise_if_known_and_give_nan_if_traced(starts, backend):
    def run(starts):
        return flash_attn_varlen_func(*[ONE[0]] * 3, starts, starts, 9, 9, backend=backend)

    with pytest.raises(ValueError, match=r"cu_seqlens_q\[[02]\] is"):
        run(np.array(starts))
    assert np.isnan(jax.jit(run)(np.array(starts))).any()


def test_traced_offsets_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    run = jax.jit(lambda starts: flash_attn_varlen_func(*[ONE[0]] * 3, starts, starts, 9, 9))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"cu_seqlens_.\[2\] is 10"):
        run(np.array([0, 5, 10])).block_until_ready()


@pytest.mark.parametrize("packed", [False, True])
def test_attention_probabilities_explain_the_output(packed):
    q, k, v = normals(*[(2, 9, 2, 8)] * 3, dtype=jnp.float32)
    options = {"dropout_p": 0.4, "causal": True, "dropout_rng": jax.random.PRNGKey(0)}
    if packed:
        tokens, starts = (x.reshape(18, 2, 8) for x in (q, k, v)), np.array([0, 9, 18])
        run = partial(flash_attn_varlen_func, *tokens, starts, starts, 9, 9)
    else:
        run = partial(flash_attn_func, q, k, v)
    out, _, signed = map(np.asarray, run(return_attn_probs=True, **options))
    assert signed.shape == (2, 2, 128, 128)
    weights = signed[..., :9, :9]
    weights = weights.clip(0) / np.abs(weights).sum(-1, keepdims=True) / (1 - 0.4)
    assert_close(out.reshape(q.shape), np.einsum("bhqk,bkhd->bqhd", weights, v))


def test_a_refused_call_warns_once_or_raises_if_forced(host_kernels, monkeypatch):
    selection._warn_once.cache_clear()
    wide = [ONE.astype(np.float32)] * 3
    with pytest.warns(FallbackWarning, match="not float32; cast"):
        flash_attn_func(*wide)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flash_attn_func(*wide)
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "fused")
    with pytest.raises(ValueError, match=r"FLASH_ATTN_BACKEND is 'fused', but .* not float32"):
        flash_attn_func(*wide)


def test_a_call_on_another_platform_than_the_kernels_is_unfused(host_backend, monkeypatch):
    kernels = {"host": selection.Kernels("cuda", lambda: host_backend)}
    monkeypatch.setattr(selection, "KERNELS", kernels)
    monkeypatch.setattr(selection, "local_devices", lambda platform: ["a GPU"])
    arrays, before = normals(Q, KV, KV), host_backend.module.launches()
    assert selection.choose(None, *arrays, Problem()).name == "host"
    assert_close(flash_attn_func(*arrays), flash_attn_func(*arrays, backend="unfused"))
    assert host_backend.module.launches() == before


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_fused_program_is_two_calls_and_no_copy(platform, request):
    if platform == "cpu":
        request.getfixturevalue("host_kernels")
    text = (
        jax.jit(with_gradients(flash_attn_func)).lower(*normals(Q, Q, KV, KV)).compile().as_text()
    )
    assert text.count('custom_call_target="flash_attn_') == text.count(" custom-call(") == 2
    assert not [name for name in ("copy", "fusion", "conditional", "while") if f" {name}(" in text]


def test_handler_reports_a_workspace_that_is_too_small(host_backend, monkeypatch):
    monkeypatch.setattr(host_backend.module, "xla_workspace_bytes", lambda *_: 256)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="workspace is too small"):
        jax.block_until_ready(host_backend.forward(*normals(Q, KV, KV), Problem()))


def test_planning_reports_a_buffer_that_does_not_fit(host_backend):
    with pytest.raises(ValueError, match="sink has the wrong shape"):
        host_backend.forward(*normals(Q, KV, KV), Problem(sink=jnp.zeros(3)))


FAULTS = {
    None: lambda problem: problem,
    "causal": lambda problem: replace(problem, upper=None),
    "packed": lambda problem: replace(problem, dropout_p=problem.dropout_p / 2),
    "bias": lambda problem: replace(problem, segment_ids_q=None, segment_ids_k=None),
    "decode": lambda problem: replace(problem, seqused_k=None),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("fault", FAULTS)
def test_amd_kernels_check_themselves_inside_a_trace(host_backend, fault):
    class OnTheHost(HipBackend):
        module, _targets = host_backend.module, host_backend._targets

        def device_refusal(self, device):
            return None

        def forward(self, q, k, v, problem):
            return super().forward(q, k, v, FAULTS[fault](problem))

    verdicts = []
    backend = OnTheHost("host", "host", "cpu")
    jax.eval_shape(lambda x: verdicts.append(selection.refusal(backend, x, x, x, Problem())), ONE)
    if fault:
        assert f"is wrong for float16 at head sizes (32, 32), in a {fault} call" in verdicts[0]
    else:
        assert verdicts == [None]


@pytest.mark.parametrize(
    ("capability", "names"),
    [("8.0", "sm80"), ("9.0", "sm90"), ("10.0", "cudnn sm80"), ("12.0", "sm80")],
)
def test_each_nvidia_gpu_tries_its_own_kernels(monkeypatch, capability, names):
    gpu = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(selection, "local_devices", lambda platform: [gpu] * (platform == "cuda"))
    assert selection.candidates(None, "backend") == names.split()


def test_sm80_asks_the_handlers_for_its_kernels(host_backend):
    class OnTheHost(Sm80Backend):
        module, _targets = host_backend.module, host_backend._targets

    def family(backend):
        (call,) = jax.make_jaxpr(lambda x: backend.forward(x, x, x, Problem()))(ONE).eqns
        return dict(call.params["attributes"])["options"]["family"]

    assert family(OnTheHost("sm80", "cuda", "cpu")) == "sm80" and family(host_backend) == "host"
