"""Trees of draft tokens, and the rotary positions that they need."""

import pytest
import torch

from flash_attn import flash_attn_with_kvcache

from .calls import Scenario, assert_same, build, build_on, check, copy_of

CAUSAL = {"causal": True}
ROTARY = {"rotary_dim": 32, "positions": True}
PARENTS = (None, 0, 0, 1, 2, 2, 4)

needs_trees = pytest.mark.needs("tree_mask")


def scenarios(*listed, marks=()):
    params = [pytest.param(x, id=x.name, marks=marks) for x in listed]
    return pytest.mark.parametrize("scenario", params)


@needs_trees
def test_small_tree(target):
    check(build_on(target, Scenario("", (62, 3, 0), 5, 5, page_size=16, trees=3, **ROTARY)))


@needs_trees
@scenarios(
    Scenario("one-node", queries=1, trees=3),
    Scenario("shared-causal", (126, 9), 7, 7, heads=3, trees=1, options=CAUSAL),
    Scenario("64-nodes", (100, 0), 64, 64, heads=2, page_size=5, trees=2, **ROTARY),
    Scenario("fewer-keys-than-nodes", (3, 0, 9, 12), 9, leftpad=(0, 0, 4, 1), trees=4, sink=True),
    Scenario("window", (70, 4), 9, 9, trees=2, alibi=True, options={"window_size": (5, 2)}),
    Scenario("splits", (508, 250), 8, 8, trees=2, options={"num_splits": 4, "softcap": 3.0}),
    Scenario("more-nodes-than-new-keys", (70, 4), 6, 2, shuffled_rows=True, trees=1),
    Scenario("no-nodes", queries=0, trees=3),
    marks=pytest.mark.variant,
)
def test_tree(target, scenario):
    check(build_on(target, scenario))


@pytest.mark.gpu
@scenarios(
    Scenario("16-nodes", (4090, 700, 0), 16, 16, 32, 8, 128, page_size=16, trees=3, **ROTARY),
    Scenario("33-nodes", (2047, 64), 33, 33, 7, 1, 96, page_size=1, trees=2, options=CAUSAL),
    Scenario("64-nodes", (3000, 100), 64, 64, 16, 2, 128, page_size=256, trees=1, sink=True),
    Scenario("64-nodes-d256", (1500, 0), 64, 64, 8, 1, 256, trees=2, dtype=torch.float16),
    Scenario("group-71", (2000, 129), 5, 5, 71, 1, 64, page_size=64, trees=2),
    Scenario("no-append", (2000, 40), 48, None, 8, 2, 192, 128, trees=2),
    marks=pytest.mark.variant,
)
def test_large_tree(target, scenario):
    check(build_on(target, scenario))


@needs_trees
def test_a_row_that_keeps_nothing_sees_only_the_prefix(target):
    call = build_on(target, Scenario("", (20, 0), 5, 5, page_size=16, trees=2))
    call["tree_mask"][:, 2] = False
    out, lse = check(call)
    assert out[0, 2].any() and lse[0, :, 2].isfinite().all()
    assert not out[1, 2].any() and (lse[1, :, 2] == -torch.inf).all()


def path_to(node):
    return [] if node is None else [*path_to(PARENTS[node]), node]


def test_each_node_gets_what_its_branch_alone_would():
    """This holds the oracle's idea of a tree to plain causal calls."""
    count, prefix = len(PARENTS), 20
    call = build(Scenario("", (prefix,), count, count, rotary_dim=32), dtype=torch.float64)
    paths = [path_to(node) for node in range(count)]
    tree = torch.tensor([[node in path for node in range(count)] for path in paths])
    positions = torch.tensor([[prefix + len(path) - 1 for path in paths]])
    out, _ = check(copy_of(call) | {"tree_mask": tree, "rotary_positions": positions})
    for node, path in enumerate(paths):
        branch = copy_of(call) | {name: call[name][:, path] for name in "qkv"}
        torch.testing.assert_close(out[:, node], flash_attn_with_kvcache(**branch, **CAUSAL)[:, -1])


def test_a_tree_compiles_and_may_be_a_view():
    torch.compiler.reset()
    call = build(Scenario("", (20, 3), 4, 4, trees=2, **ROTARY))
    expected = check(copy_of(call))
    call["tree_mask"] = call["tree_mask"].mT.contiguous().mT
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_same(check(call, compiled), expected)


@pytest.mark.parametrize("options", [{}, CAUSAL], ids=["unmasked", "causal"])
def test_positions_turn_each_query_and_free_the_slots_from_the_tables(target, options):
    call = build_on(target, Scenario("", (90, 90), 3, 3, options=options, **ROTARY))
    assert len(call["rotary_cos"]) < 90
    check(call, lambda **given: flash_attn_with_kvcache(**given | {"cache_seqlens": 90}))
