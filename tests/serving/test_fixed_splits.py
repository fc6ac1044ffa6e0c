"""With `num_splits`, a sequence's bits depend on no other sequence."""

import itertools

import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

from .calls import Scenario, assert_same, build_on, check, rows_of

pytestmark = pytest.mark.needs("num_splits")

GPU = [pytest.mark.gpu, pytest.mark.variant]
# (keys, queries) of each sequence.
SHORT = ((600, 1), (70, 66), (300, 3))
LONG = ((5000, 1), (1200, 300), (3000, 5), (2100, 17), (40, 1), (2500, 65), (900, 130), (4000, 2))
mixes = pytest.mark.parametrize(
    ("sequences", "heads", "head_dim", "num_splits"),
    [
        pytest.param(SHORT, (2, 1), 64, 4, id="short"),
        pytest.param(LONG, (8, 2), 128, 1, id="1", marks=GPU),
        pytest.param(LONG, (7, 1), 64, 5, id="5", marks=GPU),
        pytest.param(LONG, (16, 1), 128, 128, id="128", marks=GPU),
    ],
)


def offsets(counts, like):
    return like.new_tensor([0, *itertools.accumulate(counts)])


def batches(count):
    """Each sequence alone, some in another order, and many copies of the longest."""
    crowd = [0] * (24 if count > len(SHORT) else 2)
    return [*([b] for b in range(count)), [2, 1], crowd]


def assert_independent(attend, together, rows):
    """`attend` gives `out` and the LSE of the listed sequences, packed."""
    for chosen in batches(len(rows)):
        out, lse = (torch.cat([x[rows[b]] for b in chosen]) for x in (together[0], together[1].T))
        assert_same(attend(chosen), (out, lse.T))


@mixes
def test_a_cache_call_is_the_same_in_any_batch(target, sequences, heads, head_dim, num_splits):
    lengths, queries = zip(*sequences, strict=True)
    options = {"causal": True, "num_splits": num_splits}
    scenario = Scenario("", lengths, queries, None, *heads, head_dim, page_size=16, options=options)
    call = build_on(target, scenario)
    rows = [rows_of(call, b) for b in range(len(sequences))]

    def attend(chosen, packed=True):
        width = -(-max(lengths[b] for b in chosen) // 16)
        q = torch.cat([call["q"][rows[b]] for b in chosen])
        own = {
            "q": q if packed else q[None],
            "cu_seqlens_q": offsets([queries[b] for b in chosen], call["cu_seqlens_q"]),
            "cache_seqlens": call["cache_seqlens"][chosen],
            "block_table": call["block_table"][chosen, :width],
        }
        if not packed:
            own["cu_seqlens_q"] = None
        return flash_attn_with_kvcache(**call | own, return_softmax_lse=True)

    out, lse = check(call)
    assert_independent(attend, (out, lse), rows)
    for b, own in enumerate(rows):
        assert_same(attend([b], packed=False), (out[None, own], lse[None, :, own]))


@mixes
def test_packed_keys_are_the_same_in_any_batch(target, sequences, heads, head_dim, num_splits):
    keys, queries = zip(*sequences, strict=True)
    kind = {"device": target.device, "dtype": target.dtype}
    qs = [torch.randn(count, heads[0], head_dim, **kind) for count in queries]
    ks, vs = ([torch.randn(count, heads[1], head_dim, **kind) for count in keys] for _ in "kv")
    like = torch.empty(0, dtype=torch.int32, device=target.device)

    def attend(chosen):
        tensors = [torch.cat([parts[b] for b in chosen]) for parts in (qs, ks, vs)]
        starts = [offsets([counts[b] for b in chosen], like) for counts in (queries, keys)]
        options = {"causal": True, "num_splits": num_splits, "return_lse": True}
        return flash_attn_varlen_func(*tensors, *starts, None, None, **options)

    rows = [slice(*pair) for pair in itertools.pairwise(offsets(queries, like).tolist())]
    assert_independent(attend, attend(range(len(sequences))), rows)
