"""The wide forward: latent caches, chosen keys and heads above 256, emulated and on a Hopper."""

# ruff: noqa: F811 (fixtures)

import mmap
import random
import re
from dataclasses import replace

import pytest
import torch
from conformance.checks import check_case
from serving import calls
from serving.calls import Scenario, assert_same, check
from serving.conftest import Target, emulated_hopper, target, unchecked  # noqa: F401
from stress import corruption, draws
from stress.trials import check_random_calls

from flash_attn import FallbackWarning, flash_attn_func, flash_attn_with_kvcache
from flash_attn._core.capabilities import refusal
from flash_attn._problem import Problem
from flash_attn._verify import oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection
from tools.backend_table import declaration

pytestmark = pytest.mark.sampled(6)

GPU = [pytest.mark.gpu, pytest.mark.sm90]
on_gpu = pytest.mark.parametrize(
    "target", [pytest.param(Target("sm90", "cuda"), id="gpu", marks=GPU)], indirect=True
)
everywhere = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("sm90", "cpu"), id="emulated"),
        pytest.param(Target("sm90", "cuda"), id="gpu", marks=GPU),
    ],
    indirect=True,
)

CAUSAL = {"causal": True}
MLA = Scenario(heads=16, head_dim=576, value_dim=512, page_size=64, latent=True, options=CAUSAL)
QV = replace(MLA, head_dim=64, latent=False, qv=True)
APART = replace(MLA, heads=8, kv_heads=2, head_dim=512, page_size=16, latent=False)
SPARSE = replace(MLA, lengths=(90, 3), queries=2, heads=32, chosen=70, options={})
FP8 = replace(MLA, fp8="kv")
MIXED = {"queries": (1, 0, 21), "appended": 1, "spare_rows": (1, 2)}
SCENARIOS = {
    "mla": replace(MLA, lengths=(700, 0, 64), appended=1, sink=True),
    "mla-drafts": replace(MLA, lengths=(260, 0), queries=2, appended=2, heads=48),
    "mla-mixed": replace(MLA, **MIXED, heads=4, page_size=1),
    "mla-window": replace(MLA, page_size=None, leftpad=(7, 3, 0), options={"window_size": (99, 0)}),
    "mla-tree": replace(MLA, queries=9, appended=9, trees=3),
    "mla-fixed-splits": replace(MLA, lengths=(400, 9), options={"num_splits": 3}),
    "mla-small": replace(MLA, head_dim=336, value_dim=272, dtype=torch.float16),
    "mla-unaligned": replace(MLA, head_dim=555, value_dim=301, appended=1),
    "keys-are-values": replace(MLA, head_dim=512, kv_heads=2, page_size=48),
    "qv": replace(QV, appended=1, rotary_dim=64),
    "qv-small": replace(QV, head_dim=20, value_dim=256, page_size=16, queries=5),
    "apart": replace(APART, lengths=(500, 0, 64, 128), appended=1, rotary_dim=128),
    "apart-tree": replace(APART, lengths=(200, 3), queries=33, trees=1, options={}),
    "apart-mixed": replace(APART, **MIXED, head_dim=264, value_dim=64, page_size=5, sink=True),
    "fp8": replace(FP8, lengths=(700, 0, 64, 128), appended=1, sink=True),
    "fp8-mixed": replace(FP8, **MIXED, heads=4, kv_heads=2, page_size=1, dtype=torch.float16),
    "fp8-small": replace(FP8, head_dim=328, value_dim=264, page_size=16, queries=3, trees=1),
    "fp8-pairs": replace(FP8, lengths=(400, 3), heads=128),
    "fp8-sparse": replace(SPARSE, fp8="kv", chosen=300, queries=1, appended=1),
    "pairs": replace(MLA, lengths=(600, 3), heads=128, sink=True),
    "pairs-listed": replace(APART, lengths=(200, 70), queries=(70, 58), heads=4, appended=1),
    "sparse": replace(SPARSE, appended=2, sink=True),
    "sparse-split": replace(SPARSE, lengths=(90,), queries=1, chosen=600, page_size=None),
    "sparse-mixed": replace(SPARSE, lengths=(50, 3, 9), **MIXED | {"queries": (1, 0, 5)}, heads=3),
    "sparse-qv": replace(SPARSE, head_dim=64, latent=False, qv=True, heads=96, queries=1),
    "sparse-apart": replace(SPARSE, head_dim=512, latent=False, kv_heads=2, queries=1, chosen=150),
    "sparse-none": replace(SPARSE, chosen=0),
}
_PACKED = {"q_length": (1, 0, 70, 9), "k_length": (200, 3, 70, 0), "spare_tokens": 3}
CASES = [
    Case("d512", 70, 300, batch=1, heads=2, kv_heads=1, head_dim=512, causal=True),
    Case("d320-packed", **_PACKED, heads=2, head_dim=320, window=(70, 5), dtype=torch.float16),
    Case("used", (40, 40), (9, 130), heads=1, head_dim=512, q_used=(40, 3), k_used=(0, 129)),
    Case(
        "segments", 200, batch=2, heads=2, kv_heads=1, head_dim=512, segments="sorted", causal=True
    ),
    Case("segments-interleaved", 70, 140, batch=1, heads=1, head_dim=320, segments="interleaved"),
    Case("large-logits", 30, 200, batch=1, heads=2, head_dim=512, scale=40.0),
    Case("latent", **_PACKED, heads=3, kv_heads=1, head_dim=576, value_dim=512, latent=True),
    Case("qv", 9, 150, heads=8, kv_heads=1, head_dim=64, value_dim=512, qv=True, causal=True),
]
# More tiles or blocks than a GPU has multiprocessors.
LARGE = {
    "mla-teams": replace(MLA, lengths=(4000, 1, 900, 2500), appended=1),
    "mla-heads": replace(MLA, lengths=(700,) * 64, heads=128, queries=2),
    "mla-prompts": replace(QV, lengths=(900, 3000, 5), queries=(300, 1, 600), page_size=16),
    "mla-legs": replace(MLA, lengths=(70_000,), dtype=torch.float16, options={"num_splits": 1}),
    "fp8-teams": replace(FP8, lengths=(4000, 1, 900, 2500) * 4),
    "fp8-heads": replace(FP8, lengths=(700,) * 64, heads=128, queries=2),
    "apart-prompt": replace(APART, lengths=(2000,), queries=1500),
    "apart-teams": replace(APART, lengths=(1500, 70, 3000) * 3, page_size=1),
    "sparse-prompt": replace(SPARSE, lengths=(3000,), queries=100, heads=128, chosen=512),
}


def without_holes(call):
    """Blocks of chosen keys without a -1 take a path of their own."""
    indices = call["indices"]
    first = indices[..., : indices.shape[-1] * 3 // 4]
    first.copy_(torch.where(first < 0, indices.amax(-1, True), first))
    return call


@everywhere
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(target, name):
    check(calls.build_on(target, SCENARIOS[name]))


@everywhere
def test_whole_blocks_of_chosen_keys(target):
    check(without_holes(calls.build_on(target, replace(SPARSE, heads=64, queries=1, chosen=300))))


@everywhere
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(target, case):
    check_case(case, "sm90", target.device, backward=False)


@on_gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_scenario(target, name):
    call = calls.build_on(target, LARGE[name])
    out, lse = check(without_holes(call) if "indices" in call else call)
    for _ in range(20):  # a race would show
        assert_same(flash_attn_with_kvcache(**call, return_softmax_lse=True), (out, lse))


@everywhere
@pytest.mark.parametrize("scenario", [MLA, APART, FP8, replace(QV, page_size=8)])
@pytest.mark.parametrize("page", [-1, 2**31 - 1])
def test_a_bad_page_spoils_its_sequence(target, unchecked, scenario, page):
    call = calls.build_on(target, replace(scenario, lengths=(130, 5)))
    call["block_table"][0, 1] = page
    out = flash_attn_with_kvcache(**call)
    assert out[0].isnan().all() and out[1].isfinite().all()


@everywhere
def test_a_descale_may_be_negative_or_zero(target):
    call = calls.build_on(target, FP8)
    call["k_descale"] *= torch.tensor([[-1], [0], [1]], device=target.device)
    call["v_descale"] *= -1
    check(call)


@everywhere
def test_values_are_appended_after_keys(target):
    call = calls.build_on(target, replace(MLA, appended=2))
    call["v"] = -call["k"][..., :512]
    check(call)


@pytest.mark.parametrize("scenario", [MLA, SPARSE])
def test_pages_that_lie_over_32_gigabytes_apart(emulated, scenario):
    call = calls.build(replace(scenario, lengths=(70,), options={"backend": "sm90"}))
    expected, cache = flash_attn_with_kvcache(**call), call["k_cache"]
    # Only what is touched takes memory. 0x4000 is MAP_NORESERVE.
    memory = mmap.mmap(-1, len(cache) << 35, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
    spread = torch.frombuffer(memory, dtype=cache.dtype)
    spread = spread.as_strided(cache.shape, (1 << 34, *cache.stride()[1:])).copy_(cache)
    call |= {"k_cache": spread, "v_cache": spread[..., :512]}
    assert_same(flash_attn_with_kvcache(**call), expected)


@on_gpu
@pytest.mark.parametrize("name", ["mla", "qv", "apart", "sparse"])
def test_a_graph_replays_with_other_lengths(target, name):
    calls.assert_replays_with_other_lengths(calls.build_on(target, SCENARIOS[name]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("scenario", "kernel"),
    [
        (MLA, "d576v512_latent"),
        (QV, "d576v512_latent"),
        (replace(MLA, head_dim=512), "d576v512_latent"),
        (APART, "d512_wide"),
    ],
)
def test_each_form_has_its_kernel(emulated, scenario, kernel, dtype):
    emulated.reversed = True
    check(calls.build(replace(scenario, lengths=(260,)), dtype=dtype) | {"backend": "sm90"})
    assert emulated.launched == [f"wide_{'fp16' if dtype is torch.float16 else 'bf16'}_{kernel}"]


@pytest.mark.parametrize("seed", range(4))
def test_pieces_on_a_gpu_of_any_size(emulated, seed):
    draw = random.Random(seed)
    for model in (MLA, QV, APART, SPARSE, FP8):
        emulated.multiprocessors = draw.choice([1, 3, 9, 33])
        emulated.reversed = draw.random() < 0.5
        lengths = tuple(int(500 ** draw.random()) for _ in range(draw.randint(1, 4)))
        packed = tuple(draw.choice([0, 1, 1, 5]) for _ in lengths)
        scenario = replace(
            model,
            lengths=lengths,
            queries=draw.choice([1, 3, packed]),
            heads=model.kv_heads * draw.choice([1, 6, 40, 128 // model.kv_heads]),
            page_size=draw.choice([None, 1, 16, 64, 256]),
            options=model.options | {"backend": "sm90", "num_splits": draw.choice([0, 0, 2])},
        )
        print(emulated.multiprocessors, emulated.reversed, scenario)
        check(calls.build(scenario))


@everywhere
def test_random_calls_stay_within_their_buffers(target):
    count = 60 if target.device == "cuda" else 12
    space = draws.Space("sm90", longest=140)  # the oracle runs on the CPU
    check_random_calls("sm90", target.device, count, kinds=(draws.wide_cache,), space=space)


@everywhere
def test_corrupt_indices_stay_within_their_buffers(target, monkeypatch):
    count, narrow = 40 if target.device == "cuda" else 5, draws.cache
    monkeypatch.setattr(draws, "cache", lambda rng, space: draws.widened(rng, narrow(rng, space)))
    corruption.check_corrupt_cache_indices("sm90", target.device, count)
    corruption.check_corrupt_mixes("sm90", target.device, count)


@pytest.mark.parametrize("model", [MLA, FP8], ids=["fp16", "fp8"])
def test_legs_are_joined(emulated, model):
    emulated.multiprocessors = 1
    scenario = replace(model, lengths=(32_900,), heads=3, sink=True, options={"backend": "sm90"})
    check(calls.build(scenario, dtype=torch.float16))


@pytest.mark.parametrize("guess", [(300, 5, 100), (-1, 2**31 - 1, 0)])
def test_a_wrong_guess_at_the_lengths_is_harmless(emulated, guess):
    call = calls.build(replace(MLA, lengths=(300, 0, 200), options={"backend": "sm90"}))
    emulated.stale_address, emulated.stale_values = call["cache_seqlens"].data_ptr(), guess
    check(call)


@pytest.mark.parametrize("compiled", [False, True])
def test_whether_v_is_a_view_chooses_the_backend_of_each_call(emulated, monkeypatch, compiled):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "sm90,tiled")
    monkeypatch.setattr(selection, "_warned", set())
    attend = flash_attn_func
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    q, k = torch.randn(2, 1, 5, 1, 576, dtype=torch.bfloat16)
    view, other = k[..., :512], (-k)[..., :512]
    with selection.record() as runs, pytest.warns(FallbackWarning, match="unless V is a view"):
        results = [(v, attend(q, k, v)) for v in (view, other, view)]
    assert [run.backend for run in runs] == ["sm90", "tiled", "sm90"]
    for v, out in results:
        oracle.verify(oracle.Results(out), q, k, v, Problem(576**-0.5))


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (replace(MLA, options={"softcap": 5.0}), "no softcap with head sizes 576 and 512"),
        (replace(APART, alibi=True), "no alibi_slopes with head sizes 512 and 512"),
        (replace(QV, head_dim=72), "no qv with head sizes 72 and 512"),
        (replace(QV, value_dim=128), "no qv with head sizes 64 and 128"),
        (replace(APART, fp8="kv"), "up to 256, not 512, unless V is a view"),
        (replace(QV, fp8="kv"), "up to 256, not 512"),
        (replace(MLA, head_dim=584), "head sizes up to 512, not 584$"),
    ],
)
def test_the_rest_is_refused_by_name(scenario, reason):
    call = calls.build(scenario)
    needs = selection.needs_of(call["q"], call["k_cache"], call["v_cache"], calls.problem_of(call))
    assert re.search(reason, refusal(declaration("sm90"), needs))


def test_a_latent_head_trains_on_another_backend(emulated, monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    q, k = (torch.randn(1, 5, 1, 576, dtype=torch.bfloat16, requires_grad=True) for _ in "qk")
    v = k[..., :512]
    with selection.record() as runs, pytest.warns(FallbackWarning, match="backward takes"):
        out = flash_attn_func(q, k, v, backend="sm90")
        (dq,) = torch.autograd.grad(out, q, dout := out.detach())
    assert runs == [("forward", "sm90"), ("backward", "tiled")]
    oracle.verify(oracle.Results(out, None, dq), q, k, v, Problem(576**-0.5), dout)
