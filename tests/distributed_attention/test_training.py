"""The helpers, and the call inside PyTorch's training machinery."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from distributed_attention.workers import first_ranks
from flash_attn import flash_attn_func
from flash_attn.distributed import context_parallel_attention, gather_sequence, shard_sequence


def round_trip(layout):
    place = {"group": first_ranks(3), "layout": layout, "dim": -1}
    shard = shard_sequence(torch.arange(11), **place)
    assert gather_sequence(shard, **place).tolist() == list(range(11))
    assert gather_sequence(shard > 4, length=11, **place).tolist() == [i > 4 for i in range(11)]
    return shard.tolist()


def test_layouts(workers):
    contiguous, zigzag = (workers.run(round_trip, x, ranks=3) for x in ("contiguous", "zigzag"))
    assert contiguous == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert zigzag == [[0, 1, 9, 10], [2, 3, 7, 8], [4, 5, 6]]


def train_a_layer(strategy, wrapper):
    place = {"group": first_ranks(2), "layout": "zigzag"}
    options = {"causal": True, "dropout_p": 0.25}
    torch.manual_seed(0)
    x, weight = torch.randn(2, 15, 8), torch.randn(8, 48, requires_grad=True)

    def layer(x, attend, **more):
        with torch.autocast("cpu", enabled=wrapper == "autocast"):
            q, k, v = (x @ weight / 3).unflatten(-1, (3, 2, 8)).unbind(2)
            return attend(q.float(), k, v, **options, **more)

    def split(x):
        return layer(x, context_parallel_attention, strategy=strategy, **place)

    torch.manual_seed(1)
    expected = layer(x, flash_attn_func)
    (expected_gradient,) = torch.autograd.grad(expected.square().mean(), weight)

    run = {
        "autocast": split,
        "checkpoint": lambda x: checkpoint(split, x, use_reentrant=False),
        "compile": torch.compile(split, backend="eager"),
    }[wrapper]
    torch.manual_seed(1)
    out = gather_sequence(run(shard_sequence(x, **place)), **place)
    (gradient,) = torch.autograd.grad(out.square().mean(), weight)
    dist.all_reduce(gradient, group=place["group"])
    tolerance = {"rtol": 0.02, "atol": 0.01} if wrapper == "autocast" else {}
    torch.testing.assert_close((out, gradient), (expected, expected_gradient), **tolerance)


@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint", "compile"])
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_layer_trains_as_on_one_device(workers, strategy, wrapper):
    workers.run(train_a_layer, strategy, wrapper, ranks=2)
