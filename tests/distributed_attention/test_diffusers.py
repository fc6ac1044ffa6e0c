"""diffusers models and calls give what its native attention gives."""

import copy
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flash_attn.backends import selection

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from distributed_attention.models import (  # noqa: E402
    PASSES,
    assert_same,
    check_split,
    flux,
    qwen,
    results,
)
from flash_attn.integrations.diffusers import enable  # noqa: E402

ROOT = Path(__file__).parents[2]
OURS = "flash_attn_portable"


@pytest.mark.parametrize("build", [flux, qwen])
def test_model_on_one_process(build):
    model, inputs = build()
    bystander = copy.deepcopy(model)
    enable(model)
    with selection.record() as runs:
        found = results(copy.deepcopy(model), inputs)
        expected = results(bystander, inputs)
        model.reset_attention_backend()
        model(**inputs)
    assert runs == PASSES
    assert_same(found, expected)


@pytest.mark.slow
def test_model_compiles_to_one_graph():
    model, inputs = flux()
    expected = model(**inputs).sample
    enable(model)
    with selection.record() as runs:
        found = torch.compile(model, backend="eager", fullgraph=True)(**inputs).sample
    assert runs == PASSES[:2]
    assert_same(found, expected)


MASKS = {
    "none": lambda keys: None,
    "padding": lambda keys: torch.arange(keys) < torch.tensor([[3], [keys]]),
    "scores": lambda keys: torch.randn(7, keys),
    "per-head": lambda keys: torch.randn(2, 4, 1, keys),
}


@pytest.mark.parametrize("keys", [4, 7, 11])
@pytest.mark.parametrize("mask", [*MASKS, "causal"])
def test_call_means_what_native_means(mask, keys):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 7, 4, 8), torch.randn(2, keys, 2, 8), torch.randn(2, keys, 2, 8)
    options = {"is_causal": True} if mask == "causal" else {"attn_mask": MASKS[mask](keys)}
    options.update(scale=0.7, enable_gqa=True)
    expected = dispatch_attention_fn(q, k, v, backend="native", **options)
    assert_same(dispatch_attention_fn(q, k, v, backend=OURS, **options), expected)


def test_a_row_hidden_by_a_finite_mask_has_the_gradients_of_plain_attention():
    q, k, v, dout = torch.randn(4, 2, 7, 4, 8)
    mask = torch.where(torch.arange(7) < torch.tensor([[0], [4]]), 0.0, -1e9)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) + mask[:, None, None]).softmax(-1)
    plain = torch.einsum("bhij,bjhd->bihd", weights, v)
    ours = dispatch_attention_fn(q, k, v, mask, scale=1.0, backend=OURS)
    assert_same(*(torch.autograd.grad(out, leaves, dout) for out in (ours, plain)))


def test_lse_is_laid_out_by_token():
    q = torch.randn(2, 7, 4, 8)
    options = {"attention_kwargs": {"return_lse": True}, "scale": 1.0}
    _, lse = dispatch_attention_fn(q, q, q, backend=OURS, **options)
    assert_same(lse, torch.einsum("bihd,bjhd->bihj", q, q).logsumexp(-1))


def test_processors_that_take_no_backend_are_named():
    legacy = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=8)
    with pytest.raises(ValueError, match=r"no attention processor.*AttnProcessor2_0"):
        enable(legacy)
    with pytest.warns(UserWarning, match="AttnProcessor2_0 cannot take another backend"):
        enable(torch.nn.ModuleList([legacy, flux()[0]]))
    with pytest.raises(TypeError, match="pipeline's transformer"):
        enable(object())


SPLITS = {
    "flux-ring3": (flux, (), {"ring_degree": 3}),
    "flux-ulysses3": (flux, (), {"ulysses_degree": 3}),
    "flux-hybrid": (flux, (), {"ring_degree": 2, "ulysses_degree": 2}),
    "flux-ring4-enable_parallelism": (flux, (), {"ring_degree": 4}, True),
    "qwen-ring3": (qwen, (), {"ring_degree": 3}),
    "qwen-hybrid": (qwen, (), {"ring_degree": 2, "ulysses_degree": 2}),
    # Only the text is uneven, since diffusers cannot gather an uneven output over gloo.
    "qwen-uneven-ring": (qwen, (6, 11), {"ring_degree": 4, "ring_anything": True}),
    "qwen-uneven-heads": (qwen, (6, 11), {"ulysses_degree": 4, "ulysses_anything": True}),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("split", SPLITS)
def test_model_across_ranks(workers, three_workers, split):
    build, sizes, degrees, *rest = SPLITS[split]
    pool = three_workers if 3 in degrees.values() else workers
    pool.run(check_split, build, sizes, degrees, *rest)


def refuse_what_cannot_be_split():
    model, inputs = flux()
    with pytest.raises(ValueError, match="must be the number of ranks, 4"):
        enable(model, diffusers.ContextParallelConfig(ring_degree=3))
    config = diffusers.ContextParallelConfig(ring_degree=dist.get_world_size())
    enable(model, config)
    with pytest.raises(ValueError, match="already parallel"):
        enable(model, config)
    # Its order, text and then image, is not the order in which the ranks hold the tokens.
    whole_mask = torch.ones(2, 1, 1, 48, dtype=torch.bool)
    with pytest.raises(ValueError, match="this rank's own keys"):
        model(**inputs, joint_attention_kwargs={"attention_mask": whole_mask})
    q = torch.randn(1, 4, 2, 8)
    options = {"backend": OURS, "parallel_config": model._parallel_config}
    with pytest.raises(ValueError, match="is_causal cannot be combined"):
        dispatch_attention_fn(q, q, q, is_causal=True, **options)
    with pytest.raises(ValueError, match="attn_mask gets no gradient"):
        dispatch_attention_fn(q, q, q, torch.zeros(1, 4, requires_grad=True), **options)


def test_refusals_across_ranks(workers):
    workers.run(refuse_what_cannot_be_split)


@pytest.mark.slow
def test_example_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    example = ["examples/flux_context_parallel.py", "--side", "6", "--text-tokens", "4"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *example],
        cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    errors = re.findall(r"relative error of the \w+: (\S+)", done.stdout)
    assert len(errors) == 2 and all(float(error) < 1e-5 for error in errors), done.stdout
