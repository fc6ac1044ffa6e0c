"""A bad call on one rank raises on all of them, and leaves the group usable."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distributed_attention.workers import first_ranks, mesh
from flash_attn import flash_attn_func
from flash_attn.distributed import context_parallel_attention, gather_sequence, shard_sequence


def ones(batch=1, length=4, heads=4, size=8, **options):
    return torch.ones(batch, length, heads, size, **options)


def attempt(group, **changes):
    """The error that a call gives, or None."""
    arguments = {"q": ones(), "k": ones(), "v": ones(), "layout": "zigzag", **changes}
    try:
        context_parallel_attention(group=group, **arguments)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def on_rank(rank, changes):
    return changes if dist.get_rank() == rank else {}


DEVIATIONS = {
    "batch size is 1 on rank 0 but 2 on rank 2": lambda: dict.fromkeys("qkv", ones(batch=2)),
    "of q is (4, 8) on rank 0 but (8, 8) on rank 2": lambda: {"q": ones(heads=8)},
    "of v is (4, 8) on rank 0 but (4, 2)": lambda: {"v": ones(size=2)},
    "dtype is torch.float32": lambda: dict.fromkeys("qkv", ones().double()),
    "from causal and window_size": lambda: {"causal": True},
    "layout is 'zigzag' on rank 0": lambda: {"layout": "contiguous"},
    "softmax_scale is": lambda: {"softmax_scale": 2.0},
    "dropout_p is 0.0": lambda: {"dropout_p": 0.5},
    "segment_ids is 'absent'": lambda: {"segment_ids": torch.zeros(1, 4, dtype=torch.long)},
    "requires_grad is [] on rank 0 but ['k']": lambda: {"k": ones(requires_grad=True)},
    "return_lse is False": lambda: {"return_lse": True},
    "length is None on rank 0 but 16": lambda: {"length": 16},
    # These that rank refuses by itself.
    "q must be a torch.Tensor": lambda: {"q": None},
    "k has head size 2": lambda: {"k": ones(size=2)},
    "layout must be 'contiguous' or 'zigzag' with causal": lambda: {"layout": None, "causal": True},
    "layout must be 'contiguous' or 'zigzag', not 'striped'": lambda: {"layout": "striped"},
    "strategy must be": lambda: {"strategy": "tree"},
    "'sm90' was forced": lambda: {"backend": "sm90"},
    "length=20 gives 5 to rank 2": lambda: {"length": 20},
    "length must be an integer": lambda: {"length": 16.0},
}


def deviate(message, strategy):
    group = mesh(2, 2) if strategy == "hybrid" else dist.group.WORLD
    with mock.patch.dict(os.environ, FLASH_ATTN_CHECK="1"):
        error = attempt(group, **{"strategy": strategy, **on_rank(2, DEVIATIONS[message]())})
    assert attempt(group, strategy=strategy) is None
    return error


@pytest.mark.parametrize("strategy", ["ring", "hybrid"])
@pytest.mark.parametrize("message", DEVIATIONS)
def test_every_rank_hears_of_a_deviation(workers, message, strategy):
    for error in workers.run(deviate, message, strategy):
        assert error is not None and message in error


def count_exchanges():
    group = dist.new_group(range(4))
    gather_sequence(ones(), group=group, layout="zigzag", length=16)
    assert "softcap" in attempt(group, length=16, **on_rank(1, {"softcap": 5.0}))
    counts = []
    for length, check in ((16, "0"), (16, "0"), (16, "1"), (None, "0")):
        with (
            mock.patch.dict(os.environ, FLASH_ATTN_CHECK=check),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as exchange,
        ):
            assert attempt(group, length=length) is None
        counts.append(exchange.call_count)
    return counts


def test_only_a_stated_length_on_a_checked_group_skips_the_exchange(workers):
    assert workers.run(count_exchanges) == [[1, 0, 1, 1]] * 4


def refuse_together():
    world, ranks = dist.group.WORLD, torch.arange(4).view(2, 2)
    assert "group must be a ProcessGroup" in attempt(None)
    assert "is 'hybrid' and group is 1-D" in attempt(world, strategy="hybrid")
    assert "is 'ring' and group is 2-D" in attempt(mesh(2, 2))
    swapped = DeviceMesh("cpu", ranks, mesh_dim_names=("ulysses", "ring"))
    assert "in this order" in attempt(swapped, strategy="hybrid")
    six_heads = dict.fromkeys("qkv", ones(heads=6))
    assert "6 heads, which 4 Ulysses ranks" in attempt(world, strategy="ulysses", **six_heads)
    for positional in ({"dropout_p": 0.1}, {"window_size": (2, 2)}, {"bias": torch.zeros(16)}):
        assert "layout must be" in attempt(world, layout=None, **positional)
    assert "does not broadcast" in attempt(world, bias=torch.zeros(4, 4))
    unequal = {"q": ones(length=2), "alibi_slopes": torch.ones(4), "dropout_p": 0.1}
    assert "as many queries as keys" in attempt(world, **unequal)
    with pytest.raises(ValueError, match="shape is"):
        gather_sequence(ones(heads=1 + dist.get_rank()), group=world, layout="zigzag")
    with pytest.raises(ValueError, match="dim is 4"):
        shard_sequence(ones(), group=world, layout="zigzag", dim=4)
    for strategy in ("ring", "ulysses"):
        q = ones(requires_grad=True)
        out = context_parallel_attention(q, q, q, group=world, strategy=strategy)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(out.sum(), q, create_graph=True)


def test_calls_that_no_rank_can_make(workers):
    workers.run(refuse_together)


def use_own_shard_sizes(strategy):
    torch.manual_seed(0)
    whole = torch.randn(1, 20, 3, 8)
    own = whole.split([13, 0, 7], dim=1)[dist.get_rank()]
    place = {"group": first_ranks(3), "layout": "contiguous"}
    out = context_parallel_attention(own, own, own, strategy=strategy, causal=True, **place)
    expected = flash_attn_func(whole, whole, whole, causal=True)
    torch.testing.assert_close(gather_sequence(out, **place), expected)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_shards_of_any_lengths(workers, strategy):
    workers.run(use_own_shard_sizes, strategy, ranks=3)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_attention(ones(), ones(), ones(), group=None)
