"""Cache calls that have broken other attention libraries."""

import pytest
import torch

from flash_attn import flash_attn_with_kvcache
from flash_attn._problem import Problem
from flash_attn._verify import oracle

from .calls import Scenario, assert_same, build, build_on, check, copy_of

pytestmark = pytest.mark.sampled(4)

STEP = Scenario("", (15, 300), appended=1, heads=8, kv_heads=2, page_size=16, rotary_dim=32)


@pytest.mark.large
def test_append_with_a_batch_stride_of_2_to_the_30(target):
    # Only the pages that are touched cost memory on the CPU.
    storage = torch.UntypedStorage(2 * (2**32 + 2**15), device=target.device)
    flat = torch.empty(0, dtype=torch.float16, device=target.device).set_(storage)
    k_cache, v_cache = flat.as_strided((2, 5, 64, 2, 128), (2**14, 2**30, 256, 128, 1)).zero_()
    q, k, v = torch.randn(3, 4, 3, 2, 128).to(flat)
    rows = torch.arange(1, 5, device=target.device)
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, cache_batch_idx=rows)
    for cache, new in ((k_cache, k), (v_cache, v)):
        assert_same(cache[1:, :3], new)
        assert not cache[0].any() and not cache[:, 3:].any()
    oracle.verify(oracle.Results(out), q, k, v, Problem(128**-0.5))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "num_splits"), [(1024, 64, 2), (80000, 1, 0)])
def test_more_blocks_than_a_grid_has_rows(target, batch, heads, num_splits):
    q, k, v = torch.randn(3, batch, 1, heads, 32, device="cuda", dtype=target.dtype)
    k_cache, v_cache = torch.randn(2, batch, 16, heads, 32, device="cuda", dtype=target.dtype)
    lengths = torch.full((batch,), 15, device="cuda")
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=lengths, num_splits=num_splits
    )
    assert_same(k_cache[:, 15:], k)
    oracle.verify(oracle.Results(out), q, k_cache, v_cache, Problem(32**-0.5))


@pytest.mark.parametrize("size", [2**29, 2**31 - 1, 2**63])
@pytest.mark.parametrize("side", [0, 1], ids=["left", "right"])
def test_a_huge_window_turns_queries_like_any_other(target, side, size):
    def window(size):
        return {"window_size": (-1, size) if side else (size, -1)}

    call = build_on(target, Scenario("", (15, 70), queries=3, appended=3, rotary_dim=32))
    expected = check(copy_of(call) | window(2**29 - 1))[0]
    assert_same(flash_attn_with_kvcache(**call, **window(size)), expected)


@pytest.mark.parametrize("page_size", [None, 20])
def test_nan_in_unused_slots(target, page_size):
    call = build_on(
        target, Scenario("", (32, 64, 96, 48), heads=8, kv_heads=8, page_size=page_size)
    )
    zeroed = call | {name: call[name].nan_to_num(0.0) for name in ("k_cache", "v_cache")}
    assert call["v_cache"].isnan().any()
    assert_same(flash_attn_with_kvcache(**call), check(zeroed)[0])


def test_queries_without_keys(target):
    scenario = Scenario("", (2, 0), queries=5, options={"causal": True})
    out, lse = check(build_on(target, scenario))
    assert not out[0, :3].any() and not out[1].any()
    assert (lse[0, :, :3] == -torch.inf).all() and (lse[1] == -torch.inf).all()


def test_append_to_a_full_page_table_is_named_where_indices_are_checked():
    q, k, v = torch.randn(3, 1, 1, 2, 64)
    caches, table = torch.zeros(2, 3, 256, 2, 64), torch.tensor([[1]])
    with pytest.raises(ValueError, match=r"cache_seqlens\[0\] is 256.*block_table"):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=table[0] * 256, block_table=table)
    assert not caches.any()


def test_append_to_a_full_page_table(target, unchecked):
    q, k, v = torch.randn(3, 1, 1, 2, 64).to(target.device, target.dtype)
    caches = torch.randn(2, 3, 256, 2, 64).to(q)
    before = caches.clone()
    # The entry after the table's end names a real page.
    table = torch.tensor([[1, 2]], dtype=torch.int32, device=q.device)[:, :1]
    lengths = torch.tensor([256], device=q.device)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)
    assert out.isnan().all()
    assert_same(caches, before)


@pytest.mark.gpu
@pytest.mark.multi_gpu
def test_tensors_on_another_device(target):
    call = build(Scenario("", (2047,), 1, 1, 32, 32, 128), "cuda:1", torch.float16)
    with torch.cuda.device(0):
        assert check(call)[0].device.index == 1 and torch.cuda.current_device() == 0


@pytest.mark.parametrize("appended", [None, 1])
def test_compiles_to_one_graph(target, appended):
    torch.compiler.reset()
    compiler = "inductor" if target.device == "cuda" else "aot_eager"
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=compiler)
    call = build_on(target, Scenario("", (15, 40), appended=appended, heads=8, page_size=16))
    eager = copy_of(call)
    assert_same(check(call, compiled), check(eager))
    assert_same(call, eager)


def test_a_growing_integer_length_compiles_only_twice():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        flash_attn_with_kvcache, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    call = build(Scenario("", (20, 20), appended=1, rotary_dim=16))
    for length in range(5, 12):
        call["cache_seqlens"] = length
        assert_same(compiled(**copy_of(call)), flash_attn_with_kvcache(**copy_of(call)))
    assert len(graphs) <= 2


@pytest.mark.gpu
def test_graph_replays_as_the_lengths_advance(target):
    call = build_on(target, Scenario(**vars(STEP) | {"appended": 4}))
    call["k"], call["v"] = call["k"][:, :1], call["v"][:, :1]
    flash_attn_with_kvcache(**copy_of(call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)

    def replay(**_):
        graph.replay()
        return results

    for _ in range(4):
        for name in "qkv":
            call[name].normal_()
        check(call, replay)
        call["cache_seqlens"] += 1


@pytest.mark.gpu
def test_side_stream_without_host_sync(target):
    call = build_on(target, STEP)
    expected, q = check(copy_of(call))[0], call["q"].clone()
    call["q"].zero_()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            call["q"].copy_(q)
            out = flash_attn_with_kvcache(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(out, expected)


@pytest.mark.gpu
def test_queued_calls_wait_for_each_other(target):
    """Each call reads the last one's output and reuses its workspace, with nothing in between."""
    call = build_on(target, Scenario("", (3000, 500), 1, 1, 8, 2, 128, rotary_dim=64))

    def chain(between):
        inputs = copy_of(call)
        torch.cuda._sleep(20_000_000)
        for _ in range(20):
            inputs["q"] = flash_attn_with_kvcache(**inputs, softmax_scale=1.0)
            between()
        return inputs["q"]

    assert_same(chain(lambda: None), chain(torch.cuda.synchronize))
