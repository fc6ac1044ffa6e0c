"""What is particular to the tiled backend: tile edges, its accelerator path, caches and memory."""

import subprocess
import sys

import pytest
import torch
from conformance import catalog
from conformance.checks import PROBLEM_CHECKS, check_case
from serving import calls

from flash_attn._problem import indices
from flash_attn._torch import passes
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import tiled
from flash_attn.backends.portable_append import Update
from flash_attn.backends.tiled import alone, layout, softmax, tiles
from flash_attn.backends.tiled.sequences import cache_rows, problem_of


@pytest.fixture(params=["skipping", "unread"])
def small_tiles(request, monkeypatch):
    """Tiles of 16, with lengths that are read (as on a CPU) or not (as on an accelerator)."""
    monkeypatch.setattr(tiles, "CPU_TILE_SCORES", 1)
    monkeypatch.setattr(tiles, "MIN_TILE_SIDE", 16)
    monkeypatch.setattr(alone, "ACCELERATOR_TILE", (16, 16))
    monkeypatch.setattr(layout, "is_readable", lambda _: request.param == "skipping")


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "case", catalog.SMALL + catalog.SMALL_PATTERNED, ids=lambda case: case.name
)
def test_many_tiles(small_tiles, case):
    check_case(
        case.but(
            dtype=torch.float64,
            bias_dtype=case.bias_dtype if case.bias_dtype is torch.bool else None,
        ),
        "tiled",
    )


@pytest.mark.parametrize("check", PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract_with_many_tiles(small_tiles, check):
    check("tiled", "cpu", 24)


@pytest.mark.parametrize("name", ["all-options", "packed-all-options", "used", "bias-bool"])
def test_reads_nothing_back_from_an_accelerator(name):
    """A meta tensor raises on any attempt to read it."""
    inputs = cases.build(next(case for case in catalog.SMALL if case.name == name), "meta")
    assert cases.run_backend(tiled, inputs).dk.shape == inputs.k.shape


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def cache_call(kind, packed):
    """Three sequences in a cache whose other slots hold NaN."""
    case = Case("cache", (5, 1, 20) if packed else 5, batch=3, heads=4, head_dim=8, causal=True)
    q, _, _, problem, *_ = cases.build(case.but(dtype=torch.float32, alibi="bh", sink=True))
    used, leftpad = int32(40, 9, 31), int32(0, 2, 11)
    fields = {"cu_seqlens_k": None, "seqused_k": used, "leftpad_k": leftpad}
    live = (torch.arange(42) >= leftpad[:, None]) & (torch.arange(42) < used[:, None])
    caches = torch.randn(2, 3, 42, 2, 8).masked_fill(~live[..., None, None], torch.nan)
    if kind == "indexed":
        caches, fields["cache_batch_idx"] = caches[:, [2, 0, 0, 1]], int32(2, 3, 0)
    elif kind == "paged":
        order = torch.randperm(18)
        caches = caches.reshape(2, 18, 7, 2, 8)[:, order]
        fields["block_table"] = order.argsort().view(3, 6).int()
        fields["block_table"][1, 2:] = -1
    return q, *caches, problem._replace(**fields)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", ["plain", "indexed", "paged"])
def test_caches(small_tiles, kind, packed):
    call = cache_call(kind, packed)
    oracle.verify(Results(*cases.run_forward(tiled, *call)), *call)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", ["plain", "indexed", "paged"])
def test_fixed_splits_take_one_sequence_at_a_time(small_tiles, kind, packed):
    q, k, v, problem = cache_call(kind, packed)
    problem = problem._replace(num_splits=2)
    out, lse = cases.run_forward(tiled, q, k, v, problem)
    oracle.verify(Results(out, lse), q, k, v, problem)
    last = slice(2, 3)
    own_q, own_out = (x[None, 6:] if packed else x[last] for x in (q, out))
    own = *cache_rows(last, k, v, problem), problem_of(last, problem)._replace(cu_seqlens_q=None)
    assert torch.equal(cases.run_forward(tiled, own_q, *own)[0], own_out)


@pytest.mark.parametrize("name", ["packed", "packed-all-options", "packed-used"])
def test_fixed_splits_on_packed_keys(small_tiles, name):
    check_case(next(x for x in catalog.SMALL if x.name == name).but(num_splits=2), "tiled")


@pytest.mark.parametrize("num_splits", [0, 1])
def test_trees_across_tiles(small_tiles, num_splits):
    q, k, v, problem = cache_call("paged", packed=False)
    problem = problem._replace(tree_mask=torch.rand(3, 5, 5) < 0.5, num_splits=num_splits)
    oracle.verify(Results(*cases.run_forward(tiled, q, k, v, problem)), q, k, v, problem)


@pytest.mark.parametrize(("queries", "trees"), [(4, 3), ((1, 0, 9), 0)], ids=["tree", "mixed"])
def test_an_append_reads_nothing_back_from_an_accelerator(monkeypatch, queries, trees):
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)
    scenario = calls.Scenario(
        queries=queries, appended=4, page_size=4, rotary_dim=8, positions=True, trees=trees
    )
    call = calls.build(scenario, "meta")
    q, *caches = (call[name] for name in ("q", "k_cache", "v_cache"))
    update = Update(
        *map(call.get, ("k", "v", "rotary_cos", "rotary_sin")), True, call["rotary_positions"]
    )
    problem = calls.problem_of(call)._replace(num_splits=2)
    assert passes.forward(q, *caches, problem, "tiled", update=update)[0].shape == q.shape


def test_fixed_splits_give_each_sequence_its_own_options():
    case = Case("splits", 40, batch=3, q_used=(40, 7, 22), **catalog.DENSE_OPTIONS)
    q, k, v, problem, *_ = cases.build(case.but(bias="bhqk", dtype=torch.float64))
    call = q, k, v, problem._replace(num_splits=1)
    oracle.verify(Results(*cases.run_forward(tiled, *call)), *call)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize(("value", "num_splits"), [(-1, 0), (99, 0), (-1, 1), (99, 1)])
@pytest.mark.parametrize("field", ["seqused_k", "leftpad_k", "cache_batch_idx", "block_table"])
def test_a_bad_cache_index_spoils_one_sequence(small_tiles, field, value, num_splits, packed):
    call = cache_call("paged" if field == "block_table" else "indexed", packed)
    call = *call[:3], call[3]._replace(num_splits=num_splits)
    good, _ = cases.run_forward(tiled, *call)
    getattr(call[3], field)[1] = value
    out, _ = cases.run_forward(tiled, *call)
    spoiled = 5 if packed else 1
    assert out[spoiled].isnan().all()
    out[spoiled] = good[spoiled]
    torch.testing.assert_close(out, good)


def tiles_visited(monkeypatch, *call):
    """The matrices and the columns of the layout, for each tile that a right forward looks at."""
    shapes, make_tile = [], tiles.Tiling.tile

    def tile(self, rows, columns, *rest):
        shapes.append((self.layout.matrices, self.layout.column_count))
        return make_tile(self, rows, columns, *rest)

    monkeypatch.setattr(tiles.Tiling, "tile", tile)
    oracle.verify(Results(*cases.run_forward(tiled, *call)), *call)
    return shapes


def test_a_wide_block_table_costs_nothing(monkeypatch):
    *tensors, problem = cache_call("paged", packed=False)
    table = torch.nn.functional.pad(problem.block_table, (0, 8000), value=-1)
    shapes = tiles_visited(monkeypatch, *tensors, problem._replace(block_table=table))
    assert max(columns for _, columns in shapes) == 42


def test_a_large_or_uneven_batch_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_SCORES", 4 * 20 * 30)
    options = catalog.DENSE_OPTIONS | {"bias": "bhqk", "segments": None}
    case = Case("parts", 20, 90, 5, head_dim=8, k_used=(9, 30, 90, 4, 7), **options)
    check_case(case, "tiled")
    shapes = tiles_visited(monkeypatch, *cases.build(case)[:4])
    assert list(dict.fromkeys(shapes)) == [(2, 30), (1, 90), (2, 7)]


def test_sorted_segments_look_at_no_distant_tile(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_SCORES", 1)
    monkeypatch.setattr(tiles, "MIN_TILE_SIDE", 16)
    q, k, v, problem, *_ = cases.build(Case("segments", 320, batch=1, heads=1, head_dim=8))
    ids = 100 - torch.arange(320)[None] // 8
    problem = problem._replace(segment_ids_q=ids, segment_ids_k=ids)
    assert len(tiles_visited(monkeypatch, q, k, v, problem)) == 320 // 16


def test_no_weight_is_subnormal_on_a_cpu():
    weights = softmax.exp_(-torch.arange(120.0))
    assert weights[weights > 0].min() > torch.finfo(weights.dtype).tiny ** 0.5
    torch.testing.assert_close(weights[:40], (-torch.arange(40.0)).exp(), rtol=1e-5, atol=0)
    assert softmax.exp_(torch.tensor(torch.nan)).isnan()


MEMORY_PROGRAM = """
import resource, sys, torch
from flash_attn import flash_attn_func

def peak():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would start from the parent's peak.
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

before = peak()
qkv = [torch.randn(1, 32768, 1, 64, requires_grad=True) for _ in range(3)]
flash_attn_func(*qkv, causal=True, backend=sys.argv[1]).sum().backward()
print(before, peak())
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aten", "tiled"])
def test_a_long_head_trains_in_linear_memory(name):
    """Its score matrix alone would take 4.3 GB."""
    before, after = map(
        int, subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM, name]).split()
    )
    print(f"peak of the process: {after / 1e6:.0f} MB, of which {before / 1e6:.0f} MB for imports")
    assert after - before < 500e6
