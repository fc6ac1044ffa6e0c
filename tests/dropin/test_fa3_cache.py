"""FlashAttention-3's cache function, against an append that goes token by token."""

from itertools import accumulate

import pytest
import torch

from dropin.support import DEVICES, randn
from flash_attn._problem import FP8, Problem, indices
from flash_attn._verify import oracle

pytestmark = pytest.mark.sampled(4)

H, HK, D, PAGE, PAGES = 4, 2, 32, 4, 8
ENDS, ROWS, POSITIONS = [9, 0, 20], [3, 0, 2], [30, 5, 0]
# The counts of queries and of new keys: a number if dense. "same" shares the queries' offsets.
LAYOUTS = {
    "dense": (3, 2),
    "packed alike": ([4, 0, 1], "same"),
    "packed apart": ([4, 2, 1], [1, 0, 6]),
    "packed queries": ([4, 2, 1], 3),
    "packed keys": (2, [1, 0, 6]),
}


def make_call(layout, device="cpu", fp8=False, **options):
    """Keyword arguments, for a paged cache whose table has a row to spare."""
    torch.manual_seed(0)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def tokens(counts, heads):
        shape = (3, counts) if isinstance(counts, int) else (sum(counts) + 2,)  # 2 that none owns
        return randn(*shape, heads, D, device=device)

    def offsets(counts):
        return None if isinstance(counts, int) else ints([0, *accumulate(counts)])

    queries, keys = LAYOUTS[layout]
    counts, angles = queries if keys == "same" else keys, 6 * torch.rand(40, 8, device=device)
    floats = {
        "q": tokens(queries, H),
        "k_cache": randn(4 * PAGES, PAGE, HK, D, device=device),
        "v_cache": randn(4 * PAGES, PAGE, HK, D, device=device),
        "k": tokens(counts, HK),
        "v": tokens(counts, HK),
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
    }
    q_starts = offsets(queries)
    return {
        **{name: x.to(FP8) if fp8 else x for name, x in floats.items()},
        "cache_seqlens": ints(ENDS),
        "cache_batch_idx": ints(ROWS),
        "cache_leftpad": ints([2, 0, 0]),
        "page_table": torch.randperm(4 * PAGES, device=device).int().view(4, PAGES),
        "cu_seqlens_q": q_starts,
        "cu_seqlens_k_new": q_starts if keys == "same" else offsets(keys),
        "rotary_seqlens": ints(POSITIONS),
        **{f"{x}_descale": torch.rand(3, HK, device=device) + 0.5 for x in "qkv"},
        "return_softmax_lse": True,
        **options,
    }


def expected_inputs(call):
    """q, both caches and the problem after the append."""
    q, k_cache, v_cache = (call[name].clone() for name in ("q", "k_cache", "v_cache"))
    table, ends = call["page_table"][ROWS], call["cache_seqlens"].clone()
    positions = ENDS if call["rotary_seqlens"] is None else POSITIONS
    turns = torch.complex(call["rotary_cos"].float(), call["rotary_sin"].float())

    def turned(token, position):
        wide = token.float().clone()
        torch.view_as_complex(wide[:, :16].unflatten(1, (8, 2))).mul_(turns[position])
        return wide.to(token.dtype)

    def sequence(x, starts, b):
        return x[b] if starts is None else x[starts[b] : starts[b + 1]]

    for b in range(3):
        for t, token in enumerate(sequence(q, call["cu_seqlens_q"], b)):
            token.copy_(turned(token, positions[b] + t * call["causal"]))
        new = (sequence(call[name], call["cu_seqlens_k_new"], b) for name in "kv")
        for t, (key, value) in enumerate(zip(*new, strict=True)):
            slot = int(table[b, ends[b] // PAGE]), int(ends[b] % PAGE)
            k_cache[slot], v_cache[slot] = turned(key, positions[b] + t), value
            ends[b] += 1
    fields = {name: x for name, x in call.items() if name.endswith("descale") and q.dtype is FP8}
    fields |= {"seqused_k": ends, "block_table": table, "leftpad_k": call["cache_leftpad"]}
    upper = 0 if call["causal"] else None
    return q, k_cache, v_cache, Problem(D**-0.5, None, upper, True, call["cu_seqlens_q"], **fields)


def check(function, call):
    q, k_cache, v_cache, problem = expected_inputs(call)
    out, lse, _, _ = function(**call)
    rounding = max(torch.finfo(q.dtype).eps, 1e-6)
    torch.testing.assert_close(call["k_cache"].float(), k_cache.float(), atol=1e-6, rtol=rounding)
    assert call["v_cache"].float().equal(v_cache.float())
    oracle.verify(oracle.Results(out, lse), q, call["k_cache"], v_cache, problem)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["by slots", "by rotary_seqlens", "in FP8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_rotate_and_attend(fa3, layout, kind, causal, device):
    options = {} if kind == "by rotary_seqlens" else {"rotary_seqlens": None}
    call = make_call(layout, device, kind == "in FP8", causal=causal, **options)
    check(fa3.flash_attn_with_kvcache, call)


@pytest.mark.parametrize("device", DEVICES)
def test_the_private_forward_appends_by_position(fa3, device):
    order = """q k_cache v_cache k v - - cu_seqlens_q - cu_seqlens_k_new - cache_seqlens - -
        page_table cache_batch_idx cache_leftpad rotary_cos rotary_sin rotary_seqlens
        q_descale k_descale v_descale - causal"""

    def by_position(**call):
        return fa3._flash_attn_forward(*map(call.get, order.split()))

    check(by_position, make_call("packed apart", device, causal=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["packed alike", "packed apart"])
def test_a_step_compiles_to_one_graph(fa3, layout, device):
    def step(**call):
        metadata = fa3.get_scheduler_metadata(3, 4, 32, H, HK, D, call["cache_seqlens"])
        return fa3.flash_attn_with_kvcache(**call, scheduler_metadata=metadata, num_splits=256)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    check(compiled, make_call(layout, device, causal=layout == "packed alike"))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_value_is_read_on_the_host(fa3, layout, fp8):
    """A meta tensor has none to read."""
    call = make_call(layout, "meta", fp8)
    out = fa3.flash_attn_with_kvcache(**call)[0]
    assert (out.shape, out.dtype) == (call["q"].shape, torch.bfloat16)


def test_offsets_of_absent_new_keys_and_positions_without_tables_are_not_read(fa3):
    call = make_call("packed apart", k=None, v=None, rotary_cos=None, rotary_sin=None)
    bare = call | {"cu_seqlens_k_new": None, "rotary_seqlens": None}
    found, expected = (fa3.flash_attn_with_kvcache(**x)[0] for x in (call, bare))
    assert found.any() and found.equal(expected)


FAULTS = {
    "cache_seqlens": ([9, 0, -2], [False, False, True]),
    "cache_leftpad": ([0, 0, 22], [False, False, True]),
    "cache_batch_idx": ([3, 0, 4], [False, False, True]),
    "cu_seqlens_k_new": ([0, 1, 2, 12], [True, True, True]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_index_raises_or_else_gives_nan(fa3, name, monkeypatch):
    values, harmed = FAULTS[name]
    call = make_call("packed keys", **{name: torch.tensor(values).int()})
    before = call["k_cache"].clone()
    with pytest.raises(ValueError, match=rf"{name}\[\d\]"):
        fa3.flash_attn_with_kvcache(**call)
    assert call["k_cache"].equal(before)
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)  # as on a GPU
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "tiled")
    out = fa3.flash_attn_with_kvcache(**call)[0]
    assert out.isnan().flatten(1).any(1).tolist() == harmed


def test_the_gradient_of_new_keys_is_refused_not_dropped(fa3):
    call = make_call("packed apart")
    call["v"].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward"):
        fa3.flash_attn_with_kvcache(**call)[0].sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k and v must be given together"),
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"cu_seqlens_k_new": None}, r"k must have shape \(batch, new tokens"),
        ({"cu_seqlens_k_new": torch.zeros(3).int()}, "cu_seqlens_k_new must have shape"),
        ({"rotary_seqlens": torch.zeros(2).int()}, "rotary_seqlens must have shape"),
        ({"rotary_sin": None}, "rotary_cos and rotary_sin must be given together"),
        ({"softcap": -1.0}, "softcap"),
        ({"attention_chunk": -1}, "attention_chunk"),
        ({"qv": torch.zeros(1, dtype=torch.float32)}, "qv"),
        ({"cu_seqlens_q": torch.tensor([0, 1, 2, 99]).int()}, "cu_seq"),
    ],
)
def test_bad_arguments_are_named_before_any_write(fa3, change, message):
    call = make_call("packed apart", **change)
    before = call["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(**call)
    assert call["k_cache"].equal(before)
