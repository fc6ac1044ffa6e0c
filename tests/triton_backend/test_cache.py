"""K and V as a cache: pages, splits and bad indices, which the shared cases leave out."""

from itertools import accumulate

import pytest
import torch

from flash_attn._problem import Gradients, Problem
from flash_attn._verify import cases, oracle
from flash_attn._verify.oracle import Results
from flash_attn.backends import triton as backend

HEADS, KV_HEADS, HEAD_DIM, CAPACITY = 4, 2, 64, 288
LENGTHS = (200, 0, 37)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def normal(device, *shape):
    return torch.randn(*shape, HEAD_DIM).to(device, torch.float16)


def dense_cache(device, lengths=LENGTHS):
    """K and V, with NaN in the unused slots."""
    unused = (torch.arange(CAPACITY) >= torch.tensor(lengths)[:, None]).to(device)
    caches = (normal(device, len(lengths), CAPACITY, KV_HEADS) for _ in "kv")
    return [cache.masked_fill(unused[..., None, None], torch.nan) for cache in caches]


def paged_cache(device, page_size):
    """K, V and a problem whose table is shuffled, and invalid past each length."""
    pages = [x.view(-1, page_size, KV_HEADS, HEAD_DIM) for x in dense_cache(device)]
    order = torch.randperm(len(pages[0]), device=device)
    table = order.argsort().int().view(len(LENGTHS), -1)
    lengths = indices(LENGTHS, device)
    table[torch.arange(0, CAPACITY, page_size, device=device) >= lengths[:, None]] = -1
    return *(x[order] for x in pages), Problem(0.125, upper=0, seqused_k=lengths, block_table=table)


def check(q, k, v, problem):
    out, lse = cases.run_forward(backend, q, k, v, problem)
    oracle.verify(Results(out, lse), q, k, v, problem)
    return out


@pytest.mark.parametrize(
    ("page_size", "queries", "splits"), [(1, 1, 0), (16, 3, 3), (3, 70, 0), (288, 1, 2)]
)
def test_pages(device, page_size, queries, splits):
    k, v, problem = paged_cache(device, page_size)
    check(normal(device, 3, queries, HEADS), k, v, problem._replace(num_splits=splits))


@pytest.mark.parametrize(("page_size", "queries"), [(16, 1), (None, 20)])
def test_unaligned_heads_are_read_in_place(device, monkeypatch, page_size, queries):
    if page_size:
        k, v, problem = paged_cache(device, page_size)
    else:
        k, v, problem = *dense_cache(device), Problem(0.125, seqused_k=indices(LENGTHS, device))
    k[..., 0] = k[..., 60:] = v[..., 8:] = torch.nan
    monkeypatch.setattr("flash_attn.backends.triton._heads.readable", None)
    check(normal(device, 3, queries, HEADS)[..., :59], k[..., 1:60], v[..., :8], problem)


@pytest.mark.parametrize("starts", [(0, 1, 2, 3), (0, 90, 90, 91)], ids=["decode", "mixed"])
def test_packed_queries_over_pages(device, starts):
    k, v, problem = paged_cache(device, 16)
    problem = problem._replace(cu_seqlens_q=indices(starts, device))
    check(normal(device, starts[-1] + 1, HEADS), k, v, problem)


@pytest.mark.parametrize("splits", [1, 18])
def test_options_with_rows_and_left_padding(device, splits):
    k, v = dense_cache(device)
    k[0, :5] = v[0, :5] = torch.nan
    problem = Problem(
        0.125,
        lower=-150,
        upper=0,
        softcap=5.0,
        alibi_slopes=torch.rand(2, HEADS, device=device) / 10,
        sink=torch.randn(HEADS, device=device),
        seqused_k=indices([37, 200], device),
        cache_batch_idx=indices([2, 0], device),
        leftpad_k=indices([0, 5], device),
        num_splits=splits,
    )
    check(normal(device, 2, 2, HEADS), k, v, problem)


def test_fixed_splits_make_a_sequence_independent_of_its_batch(device):
    k, v, problem = paged_cache(device, 16)
    q, problem = normal(device, 3, 1, HEADS), problem._replace(num_splits=3)
    alone = problem._replace(
        seqused_k=problem.seqused_k[:1], block_table=problem.block_table[:1, :13].contiguous()
    )
    for whole, part in zip(
        cases.run_forward(backend, q, k, v, problem),
        cases.run_forward(backend, q[:1], k, v, alone),
        strict=True,
    ):
        assert torch.equal(whole[:1], part)


@pytest.mark.parametrize("layout", ["pages", "rows", "packed"])
def test_fixed_splits_give_a_sequence_its_own_bits_in_a_mixed_batch(device, layout):
    """Its queries choose the tile and the pieces: three for 2 queries, two for 90, one for 129."""
    used = {"pages": (2, 0, 129), "rows": (90, 3, 1), "packed": (8, 2, 9)}[layout]
    if layout == "pages":
        k, v, problem = paged_cache(device, 16)
    else:
        k, v = dense_cache(device)
        problem = Problem(0.125, upper=0, seqused_k=indices(LENGTHS, device))
    k, v = k[:, :, :1], v[:, :, :1]
    problem = problem._replace(num_splits=3, sink=torch.randn(2, device=device))
    # Every sequence is followed by a row that it does not use, and the first has one before it.
    starts = list(accumulate((length + 1 for length in used), initial=1))
    q = normal(device, starts[-1] + 1, 2)
    mixed = problem._replace(cu_seqlens_q=indices(starts, device), seqused_q=indices(used, device))
    caches = k, v
    if layout == "packed":
        caches = k.flatten(0, 1), v.flatten(0, 1)
        mixed = mixed._replace(cu_seqlens_k=indices([CAPACITY * b for b in range(4)], device))
    out, lse = cases.run_forward(backend, q, *caches, mixed)
    oracle.verify(Results(out, lse), q, *caches, mixed)

    for b in (0, 2):
        own, rows = slice(b, b + 1), slice(starts[b], starts[b] + used[b])
        alone, caches = problem._replace(seqused_k=problem.seqused_k[own]), (k[own], v[own])
        if layout == "pages":
            alone, caches = alone._replace(block_table=problem.block_table[own]), (k, v)
        own_out, own_lse = cases.run_forward(backend, q[None, rows], *caches, alone)
        assert torch.equal(own_out[0], out[rows]) and torch.equal(own_lse[0], lse[:, rows])


def test_fixed_splits_of_dense_queries_with_used_lengths(device):
    k, v = dense_cache(device)
    lengths = {"seqused_q": indices([2, 12, 9], device), "seqused_k": indices(LENGTHS, device)}
    check(normal(device, 3, 12, HEADS), k, v, Problem(0.125, upper=0, num_splits=2, **lengths))


@pytest.mark.parametrize(("queries", "splits", "trees"), [(5, 2, 3), (64, 0, 1)])
def test_trees(device, queries, splits, trees):
    """The last sequence has fewer keys than 64 drafts."""
    k, v, problem = paged_cache(device, 16)
    tree = torch.rand(trees, queries, queries, device=device) < 0.5
    problem = problem._replace(upper=None, num_splits=splits, tree_mask=tree)
    check(normal(device, 3, queries, KV_HEADS), k, v, problem)


@pytest.mark.parametrize(("page", "splits"), [(-1, 1), (3 * CAPACITY // 8, 2), (2**31 - 1, 1)])
def test_a_bad_page_spoils_only_the_rows_that_see_it(device, page, splits):
    k, v, problem = paged_cache(device, 8)
    q, problem = normal(device, 3, 6, HEADS), problem._replace(lower=-4, num_splits=splits)
    good = check(q, k, v, problem)
    # The first sequence's queries are at 194 to 199, so two of them reach back to key 191.
    problem.block_table[0, :24] = page
    out, lse = cases.run_forward(backend, q, k, v, problem)
    assert out[0, :2].isnan().all() and lse[0, :, :2].isnan().all()
    assert torch.equal(out[0, 2:], good[0, 2:]) and torch.equal(out[1:], good[1:])


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("seqused_k", (-1, CAPACITY + 1)),
        ("leftpad_k", (-1, 38)),
        ("cache_batch_idx", (-1, 3)),
    ],
)
def test_a_bad_index_spoils_only_its_sequence(device, field, values, splits):
    k, v = dense_cache(device, (37, 37, 37))
    q = normal(device, 3, 1, HEADS)
    problem = Problem(
        0.125,
        seqused_k=indices([37] * 3, device),
        leftpad_k=indices([2] * 3, device),
        cache_batch_idx=indices([2, 1, 0], device),
        num_splits=splits,
    )
    good = check(q, k, v, problem)
    getattr(problem, field)[::2] = indices(values, device)
    out, lse = cases.run_forward(backend, q, k, v, problem)
    assert out[::2].isnan().all() and lse[::2].isnan().all()
    assert torch.equal(out[1], good[1])


def test_a_cache_has_no_backward(device):
    k, v, problem = paged_cache(device, 16)
    q = normal(device, 3, 1, HEADS)
    out, lse = cases.run_forward(backend, q, k, v, problem)
    with pytest.raises(ValueError, match="block_table has no backward"):
        backend.backward(q, None, q, k, v, out, lse, problem, lse, Gradients(q, k, v))
