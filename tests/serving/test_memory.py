"""What a cache call allocates on a GPU."""

import pytest
import torch

from flash_attn import flash_attn_with_kvcache

from .calls import Scenario, build_on, check

pytestmark = pytest.mark.gpu


def peak_bytes(call):
    flash_attn_with_kvcache(**call)  # whatever is allocated once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flash_attn_with_kvcache(**call)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("lengths", "queries"), [((2048,), 2048), ((2048, 900, 70), (2048, 1, 3))], ids=["dense", "mix"]
)
def test_many_splits_of_a_prompt_take_bounded_memory(target, lengths, queries):
    """Partial results for all 128 would take 4 GiB."""
    options = {"causal": True, "num_splits": 128}
    scenario = Scenario("", lengths, queries, None, 32, 8, 128, page_size=16, options=options)
    assert peak_bytes(build_on(target, scenario)) < 400 << 20


@pytest.mark.parametrize(
    ("queries", "appended", "layout"),
    [
        (1, None, "apart"),
        pytest.param(1, 1, "halves", marks=pytest.mark.variant),
        pytest.param((1, 130), 1, "apart", marks=pytest.mark.variant),
    ],
    ids=["read", "append-to-halves", "mix"],
)
def test_a_pool_of_unaligned_heads_is_not_copied(request, target, queries, appended, layout):
    if target.backend == "hip":
        request.applymarker(pytest.mark.xfail(reason="hip copies it", strict=True))
    scenario = Scenario("", (64, 9), queries, appended, 4, 2, 100, page_size=16)
    call = build_on(target, scenario)
    shape = (16000, *call["k_cache"].shape[1:])
    if layout == "halves":
        pools = call["q"].new_zeros(*shape[:-1], 200).chunk(2, -1)
    else:
        pools = [call["q"].new_zeros(shape) for _ in "kv"]
    for name, pool in zip(("k_cache", "v_cache"), pools, strict=True):
        pool[: len(call[name])] = call[name]
        call[name] = pool
    check(call)
    assert peak_bytes(call) < pools[0].numel() * pools[0].element_size() // 2
