"""Prompt chunks, single tokens and drafts in one packed call, against the oracle."""

import dataclasses
import random
from math import nan

import pytest
import torch

from flash_attn import flash_attn_with_kvcache
from flash_attn._verify import oracle

from . import mixes
from .calls import (
    Scenario,
    after_append,
    build,
    build_on,
    check,
    copy_of,
    problem_of,
    through_varlen,
)

pytestmark = pytest.mark.sampled(4)

CAUSAL = {"causal": True}
STEP = Scenario(
    "step", (90, 20, 5, 0), (1, 0, 20, 3), 1, page_size=16, rotary_dim=32, options=CAUSAL
)


def but(scenario, name, **changes):
    return dataclasses.replace(scenario, name=name, **changes)


def scenarios(listed, for_triton=None):
    """Triton gets only the first few, since it compiles a kernel for most."""
    params = [
        pytest.param(x, id=x.name, marks=[] if x in listed[:for_triton] else [pytest.mark.variant])
        for x in listed
    ]
    return pytest.mark.parametrize("scenario", params)


def check_mix(call, function=None):
    if function is None:
        suits_varlen = "block_table" in call and not {"k", "cache_leftpad"} & set(call)
        function = through_varlen if suits_varlen else flash_attn_with_kvcache
    q = after_append(call)["q"]
    out, _ = check(call, function)
    # A long sequence's outputs are so small that a prompt's first rows would excuse any error.
    starts, lengths = call["cu_seqlens_q"].tolist(), call["cache_seqlens"].tolist()
    rows = [
        row
        for first, end, length in zip(starts, starts[1:], lengths, strict=False)
        if end - first <= 64 and length >= 500
        for row in range(first, end)
    ]
    if len(rows) >= 4 and "window_size" not in call and "cache_leftpad" not in call:
        tensors = q, call["k_cache"], call["v_cache"]
        oracle.verify(oracle.Results(out), *tensors, problem_of(call), rows=torch.tensor(rows))


@scenarios([but(STEP, "positions", positions=True, spare_rows=(2, 3))])
def test_small_step(target, scenario):
    check(build_on(target, scenario))


@scenarios(
    [
        STEP,
        but(STEP, "own-rows", page_size=None, spare_rows=(1, 70)),
        but(STEP, "chosen-rows", page_size=None, shuffled_rows=True, leftpad=(70, 3, 5, 0)),
        but(STEP, "own-rows-no-append", page_size=None, appended=None, rotary_dim=0),
        but(STEP, "still-queries", options={}),
        but(STEP, "still-queries-with-positions", options={}, positions=True),
        but(STEP, "rotary-6", rotary_dim=6, positions=True),
        but(STEP, "only-spare-rows", queries=(0, 0, 0, 0), spare_rows=(1, 2)),
        but(STEP, "no-tokens", queries=(0, 0, 0, 0), positions=True),
        but(STEP, "no-sequences", lengths=(), queries=(), spare_rows=(0, 2)),
        Scenario("no-sequences-no-table", (), (), heads=1, spare_rows=(0, 58)),
    ],
    for_triton=2,
)
def test_step(target, scenario):
    check(build_on(target, scenario))


@scenarios([mixes.draw(seed, small=True) for seed in range(4)], for_triton=1)
def test_short_random_mix(target, scenario):
    check_mix(build_on(target, scenario))


@pytest.mark.gpu
@scenarios([mixes.draw(seed, small=False) for seed in range(30)], for_triton=2)
def test_random_mix(target, scenario):
    check_mix(build_on(target, scenario))


@pytest.mark.parametrize("length", [None, 7])
def test_one_length_for_a_mix(target, length):
    appended = None if length is None else 1
    call = build_on(target, Scenario("", (7, 7), (1, 4), appended, options=CAUSAL))
    for name in ("k_cache", "v_cache"):
        call[name].normal_()
    call["cache_seqlens"].fill_(length or call["k_cache"].shape[1])
    check(call, lambda **given: flash_attn_with_kvcache(**given | {"cache_seqlens": length}))


def test_used_queries_of_a_paged_call(target):
    call = build_on(target, Scenario("", (90, 20, 200), (3, 2, 70), page_size=16, options=CAUSAL))
    call["seqused_q"] = call["cache_seqlens"].new_tensor([1, 0, 66])
    call["q"][1:5] = call["q"][71:] = nan
    check(call, through_varlen)


def test_a_mix_compiles_once_for_all_sizes():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        flash_attn_with_kvcache,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for lengths, queries in (((90, 20), (1, 22)), ((3, 150, 0, 9, 8), (40, 1, 2, 0, 1))):
        check(build(but(STEP, "", lengths=lengths, queries=queries, positions=True)), compiled)
    assert len(graphs) == 1


def buffers_for(calls):
    """Tensors that hold any of these calls' in their first entries."""
    buffers = dict(calls[0])
    for name, first in calls[0].items():
        if torch.is_tensor(first):
            sizes = zip(*(call[name].shape for call in calls), strict=True)
            buffers[name] = first.new_empty([max(each) for each in sizes])
    return buffers


def load(buffers, call):
    for name, x in call.items():
        if torch.is_tensor(x):
            buffers[name].fill_(nan if x.is_floating_point() else 2**30)
            buffers[name][tuple(map(slice, x.shape))] = x


def captured(call):
    flash_attn_with_kvcache(**copy_of(call), return_softmax_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)

    def replay(**_):
        for result in results:
            result.fill_(nan)
        graph.replay()
        return results

    return replay


@pytest.mark.gpu
@scenarios(
    [
        but(STEP, "positions", positions=True),
        but(STEP, "d128", heads=8, kv_heads=2, head_dim=128, sink=True),
        but(STEP, "splits", heads=7, page_size=5, options=CAUSAL | {"num_splits": 32}),
    ],
    for_triton=1,
)
def test_one_graph_replays_any_mix(target, scenario):
    batches = [
        ((2000, 1, 700, 64, 1500, 0, 333, 9), (1,) * 8),
        ((0, 900, 0, 0, 0, 0, 0, 0), (0, 700, 0, 0, 0, 0, 0, 0)),
        ((0, 0, 0, 0, 0, 0, 0, 3000), (0, 0, 0, 0, 0, 0, 0, 1)),
        *(mixes.lengths_and_queries(random.Random(seed), small=False) for seed in range(3)),
    ]
    calls = [build_on(target, but(scenario, "", lengths=x, queries=n)) for x, n in batches]
    buffers = buffers_for(calls)
    buffers["out"] = torch.empty_like(buffers["q"])
    load(buffers, calls[0])
    replay = captured(buffers)
    for call in calls:
        load(buffers, call)
        check_mix(buffers, replay)
