"""What a ring computes and sends, and when. One process plays the ranks."""

import itertools

import pytest
import torch

from flash_attn._problem import Problem
from flash_attn.backends import selection
from flash_attn.bench import ring as benchmark
from flash_attn.distributed import _layout, _ring
from flash_attn.distributed._schedule import Geometry, plan


def shards(length, ranks, layout):
    return _layout.deal(_layout.even_sizes(length, ranks), layout)


def band(rows, columns, lower, upper):
    visible = torch.ones(rows, columns, dtype=torch.long)
    visible = visible if lower is None else visible.triu(lower)
    return visible if upper is None else visible.tril(upper)


def pairs_in(block):
    sizes = (side.stop - side.start for side in (block.rows, block.columns))
    return band(*sizes, block.lower, block.upper)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("ranks", [2, 5, 8])
def test_each_visible_pair_is_computed_once(ranks, layout):
    lengths = [(32, 32), (37, 37), (3, 21), (21, 6)]
    bounds = [(None, None), (None, 0), (-4, 0), (-9, 2), (5, None), (None, -3)]
    for (rows, columns), (lower, upper) in itertools.product(lengths, bounds):
        queries, keys = shards(rows, ranks, layout), shards(columns, ranks, layout)
        q_positions, k_positions = (
            [torch.tensor([i for at, n in shard for i in range(at, at + n)]) for shard in side]
            for side in (queries, keys)
        )
        counts = torch.zeros(rows, columns, dtype=torch.long)
        for rank in range(ranks):
            for step, blocks in enumerate(plan(Geometry(queries, keys, lower, upper, False), rank)):
                for block in blocks:
                    i, j = q_positions[rank][block.rows], k_positions[rank - step][block.columns]
                    counts[i[:, None], j] += pairs_in(block)
        assert torch.equal(counts, band(rows, columns, lower, upper))


def test_zigzag_gives_every_rank_one_equal_call_a_step():
    held = shards(128, 8, "zigzag")
    for rank in range(8):
        steps = plan(Geometry(held, held, None, 0, False), rank)
        work = [[int(pairs_in(block).sum()) for block in blocks] for blocks in steps]
        assert work == [[16 * 17 // 2]] + [[16 * 8]] * 7


def test_a_window_ends_the_ring_early():
    held = shards(128, 8, "contiguous")
    assert {len(plan(Geometry(held, held, -20, 0, False), rank)) for rank in range(8)} == {3}


class LoggingLink:
    rank = 1

    def __init__(self, log):
        self.log, self.heads = log, set()

    def shift(self, tensors, hops, incoming, tag):
        name = "keys" if tag == _ring.KEYS_TAG else "gradients"
        self.heads.update(x.shape[2] for x in tensors)
        self.log.append((f"send {name}",))
        return lambda: self.log.append((f"await {name}",)) or list(tensors)


def test_transfers_span_compute_and_carry_only_kv_heads():
    q, k = torch.randn(1, 4, 8, 8, requires_grad=True), torch.randn(1, 4, 2, 8)
    held = shards(12, 3, "zigzag")
    with selection.record() as log:
        link = LoggingLink(log)
        out, _ = _ring.ring_attention(q, k, k, Problem(1.0), _ring.Ring(link, held, held))
        out.sum().backward()
    assert link.heads == {2}
    assert [event[0] for event in log] == [
        *["send keys", "forward", "await keys"] * 2, "forward",
        "send keys", "backward", "send gradients", "await keys",
        "send keys", "backward", "await gradients", "send gradients", "await keys",
        "backward", "await gradients", "send gradients", "await gradients",
    ]  # fmt: skip


SMALL = "--device cpu --length 48 --heads 4 --kv-heads 2 --head-dim 8 --rounds 1"


def test_benchmark_reports_each_split(capsys):
    benchmark.main(f"3 2x4 {SMALL}".split())
    rows = [line.strip("|").split("|") for line in capsys.readouterr().out.splitlines()[-3:]]
    whole, ring, hybrid = ([float(cell) for cell in row] for row in rows)
    assert [row[:2] for row in (whole, ring, hybrid)] == [[1, 1], [3, 1], [2, 4]]
    assert ring[3] == pytest.approx(ring[2] / (whole[2] / 3), rel=0.1)


def test_benchmark_times_no_wrong_result(monkeypatch):
    monkeypatch.setattr(_ring, "merge", lambda out, lse, part, part_lse: out.copy_(part))
    with pytest.raises(SystemExit, match="out of rank 0 of 3 is off"):
        benchmark.main(f"3 {SMALL}".split())
