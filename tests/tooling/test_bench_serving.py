"""The benchmark's serving calls, against stand-ins with the peers' parameters and conventions."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from flash_attn._problem import FP8
from flash_attn.bench import cells, contenders, measure, report, runner, serving_calls
from flash_attn.bench.attention import Attention
from flash_attn.bench.cell import SERVE, Cell
from flash_attn.bench.results import OURS, Machine, Result, Run, Settings

CALL = Cell("call", False, 0, 0, 0, 6, 2, 16, True, extra="paged", dtype="float32", family=SERVE)
BATCHES = {
    "even": [(1, 40)] * 3,
    "ragged": [(1, 40), (1, 7), (1, 33)],
    "even-drafts": [(4, 40)] * 3,
    "ragged-drafts": [(4, 40), (4, 7), (4, 33)],
    "mixed": [(1, 40), (20, 25), (1, 33)],
}


def attend(q, k, v, causal):
    """One sequence as (S, H, D), with the diagonal at the bottom right."""
    keep = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q) if causal else len(k))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    if q.dtype is FP8:
        k, v = (x.float().repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scores = (q.float() @ k.mT * q.shape[-1] ** -0.5).masked_fill(~keep, -torch.inf)
        weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
        out = weights.to(FP8).float() @ v / weights.sum(-1, keepdim=True)
        return out.transpose(0, 1).bfloat16()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)
    return out.transpose(0, 1)


def on_batch(q, k, v, causal, q_starts=None, k_starts=None, used=None):
    def sequences(x, starts):
        assert x.dim() == (4 if starts is None else 3)
        return x if starts is None else [x[start:end] for start, end in pairwise(starts)]

    parts = sequences(q, q_starts), sequences(k, k_starts), sequences(v, k_starts)
    used = [None] * len(parts[0]) if used is None else used
    outs = [attend(a, b[:n], c[:n], causal) for a, b, c, n in zip(*parts, used, strict=True)]
    return torch.cat(outs).view(*q.shape[:-1], -1)


def flash_operator(q, k, v, q_starts, k_starts, max_q, max_k, dropout_p, causal, debug):
    return on_batch(q, k, v, causal, q_starts, k_starts), None


def cudnn_operator(q, k, v, bias, q_starts, k_starts, max_q, max_k, with_lse):
    assert q.shape[1] == k.shape[1] and max_q == q_starts.diff().max()
    return on_batch(q, k, v, False, q_starts, k_starts), None


def fa3_schedule(batch, max_q, max_k, heads, kv_heads, head_dim, lengths, dtype, **options):
    sizes = (batch, max_q, max_k, heads, kv_heads, head_dim, options["headdim_v"])
    return (*sizes, dtype, options["causal"])


def fa3_cache(q, k, v, *, qv, causal, cu_seqlens_q, num_splits, cache_seqlens=None, **options):
    assert num_splits == 0 and q.dtype == k.dtype == v.dtype
    max_q = q.shape[1] if cu_seqlens_q is None else options["max_seqlen_q"]
    sizes = (len(k), max_q, k.shape[1], q.shape[-2], *k.shape[2:], v.shape[-1], k.dtype, causal)
    assert options.get("scheduler_metadata", sizes) == sizes
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    return on_batch(q, k, v, causal, cu_seqlens_q, used=cache_seqlens)


def fa3_function(q, k, v, *, causal, window_size, deterministic, num_splits=1):
    return on_batch(q, k, v, causal)


def fa4_function(q, k, v, *, causal, cu_seqlens_q=None, seqused_k=None, **options):
    return on_batch(q, k, v, causal, cu_seqlens_q, used=seqused_k), None


@pytest.fixture
def peers(monkeypatch):
    modules = {
        "fa3_fwd_interface": SimpleNamespace(
            get_scheduler_metadata=fa3_schedule,
            flash_attn_with_kvcache=fa3_cache,
            flash_attn_func=fa3_function,
        ),
        "flash_attn.cute": SimpleNamespace(
            flash_attn_func=fa4_function, flash_attn_varlen_func=fa4_function
        ),
    }
    monkeypatch.setattr(contenders, "_import", modules.get)
    monkeypatch.setattr(torch.ops.aten._flash_attention_forward, "default", flash_operator)
    monkeypatch.setattr(torch.ops.aten._cudnn_attention_forward, "default", cudnn_operator)
    monkeypatch.setattr(serving_calls, "sdpa_kernel", lambda kernel: torch.no_grad())
    return ("cudnn", "fa2", "fa3", "fa4")


def run(cell, *peers):
    return measure.measure(cell, "rested", Settings("cpu", peers, rounds=1))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("batch", BATCHES)
def test_every_form_of_every_peer_is_given_the_cells_problem(peers, batch, causal):
    result = run(replace(CALL, causal=causal).with_sequences(BATCHES[batch]), *peers)
    assert result.failures == result.lost_forms == {}
    assert result.times_us.keys() == {OURS, *peers} - ({"cudnn"} if batch == "mixed" else set())


(KV8,) = cells.parse_shape(
    "batch=3,seqlen=4,seqlen_k=600,heads=8,kv_heads=2,head_dim=64,causal,kv8", "bfloat16"
)
FA3_ONLY = {
    "kv8": KV8,
    "fp8": replace(KV8, seqlen_q=600, extra="", fp8="qkv", family="fp8"),
    "wide-mla": replace(KV8, fp8="", head_dim_v=48, latent=True, family="wide-mla"),
}


@pytest.mark.parametrize("name", FA3_ONLY)
def test_fa3_alone_runs_on_fp8_and_latent_caches(peers, name):
    result = run(FA3_ONLY[name], *peers)
    assert result.failures == result.lost_forms == {}
    assert result.times_us.keys() == {OURS, "fa3"}


@pytest.mark.parametrize("name", ["kv8", "fp8"])
def test_the_allowance_for_fp8_lets_no_wrong_result_pass(peers, monkeypatch, name):
    right = on_batch
    monkeypatch.setitem(globals(), "on_batch", lambda *call, **used: 1.1 * right(*call, **used))
    assert "out is off by" in run(FA3_ONLY[name], "fa3").failures["fa3"]


def test_a_window_reaches_sdpas_mask():
    result = run(replace(CALL, window_left=5).with_sequences(BATCHES["ragged-drafts"]), "sdpa")
    assert result.failures == {} and "sdpa" in result.times_us


def test_a_peer_is_timed_in_its_fastest_form_that_is_right(monkeypatch):
    def forms(name, work):
        (right,) = serving_calls.sdpa(work)
        out = right.output()
        return [
            Attention(lambda: out.roll(1, 0), form="wrong"),
            Attention(lambda: calls.append("slow") or out),
            Attention(lambda: calls.append("fast") or out),
        ]

    def stopwatch(method, call, device, rest):
        calls.clear()
        call()
        return lambda: {"slow": 9.0, "fast": 2.0}[calls[0]] if calls else 1.0

    calls = []
    monkeypatch.setattr(contenders, "peer", forms)
    monkeypatch.setattr(measure.timing, "stopwatch", stopwatch)
    result = run(CALL.with_sequences(BATCHES["even"]), "sdpa")
    assert result.failures == {} and result.times_us["sdpa"] == 2.0
    text = report.render(Run(Machine("cpu", "CPU", "cpu", "torch", ()), [result], ""))
    assert "sdpa's wrong form failed: AssertionError: out is off by" in text


def test_a_cell_is_measured_again_without_a_peer_that_faults_the_device(peers, monkeypatch):
    device = SimpleNamespace(works=True)

    def fault(*arguments, **options):
        device.works = False
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(contenders._import("fa3_fwd_interface"), "flash_attn_with_kvcache", fault)
    monkeypatch.setattr(measure, "device_works", lambda name: device.works)
    monkeypatch.setattr(runner.Runner, "close", lambda self: setattr(device, "works", True))
    monkeypatch.setattr(
        runner.Runner, "_call", lambda self, *call: runner._in_child(self._module, *call)
    )
    cell = CALL.with_sequences(BATCHES["even"])
    result = runner.Runner().measure(cell, "rested", Settings("cpu", peers, rounds=1))
    assert result.failures == {"fa3": "RuntimeError: an illegal memory access"}
    assert result.times_us.keys() == {OURS, "cudnn", "fa2", "fa4"} and not result.faulted_by


@pytest.mark.parametrize(
    ("architecture", "live", "best"),
    [
        ("sm90", {"fa3": 300.0, "fa2": 400.0}, ("fa3", 300.0)),
        ("sm90", {"fa2": 400.0}, ("fa3*", 200.0)),
        ("sm90", {"fa2": 150.0}, ("fa2", 150.0)),
        ("sm80", {"fa2": 400.0}, ("fa2", 400.0)),
    ],
)
def test_the_surveys_record_counts_only_if_its_peer_did_not_run(architecture, live, best):
    result = Result(replace(CALL, surveyed_us={"fa3": 200.0}), "rested", "", {OURS: 1.0, **live})
    assert Run(Machine("cuda:0", "", architecture, "", ()), [result], "").best(result) == best


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES)
def test_fa2_is_right_on_a_serving_call(batch):
    cell = replace(CALL, head_dim=64, dtype="bfloat16").with_sequences(BATCHES[batch])
    result = measure.measure(cell, "rested", Settings("cuda:0", ("fa2",), rounds=1, rest=0))
    assert result.failures == {} and result.against("fa2") > 0
