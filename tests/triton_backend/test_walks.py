"""The walks that a mask's kernels take, and the order of their tiles."""

import pytest
import torch

from flash_attn import masks
from flash_attn._problem import Problem
from flash_attn.backends.triton._mask import make_mask, with_walks
from flash_attn.backends.triton._schedule import make_schedule


def walks_of(mask, span, by_keys, heads=1, **band):
    q, k = (torch.empty(1, length, 1, 8, device="meta") for length in mask.shape[2:])
    problem = Problem(1.0, **band, mask_cells=mask.cells, mask_bitmaps=mask.bitmaps)
    schedule = make_schedule(q, k, problem, heads, span, by_keys)
    return with_walks(make_mask(problem), problem, schedule, by_keys).walks


def mask_of(device, *heads):
    """From rows of cells: # is full, + partial and . empty."""
    shares = torch.tensor([[[".+#".index(x) for x in row] for row in head] for head in heads])
    return masks.from_dense(torch.kron(shares[None], torch.eye(64).long() + 1).to(device) >= 2)


@pytest.mark.parametrize(
    ("span", "by_keys", "expected"),
    [
        (64, False, ["#...", "#+.#", "....", "#.#."]),
        (128, False, ["#+.+", "+.+."]),
        (32, True, ["##.#", "##.#", ".+..", ".+..", "...#", "...#", ".#..", ".#.."]),
    ],
)
def test_only_visited_cells_are_listed_and_long_walks_come_first(device, span, by_keys, expected):
    walks = walks_of(mask_of(device, ["#...", "#+.#", "....", "#.#."]), span, by_keys)
    lengths = []
    for row, entries, ranks in zip(expected, walks.entries[0, 0], walks.ranks[0, 0], strict=True):
        listed = [2 * column + (x == "+") for column, x in enumerate(row) if x != "."]
        assert entries[: ranks[-1] // 2].tolist() == listed
        lengths.append(len(listed))
    assert [lengths[tile] for tile in walks.order[0, 0]] == sorted(lengths, reverse=True)


def test_the_order_counts_only_the_band_and_all_heads_of_a_group(device):
    full = mask_of(device, ["###"] * 3)
    assert walks_of(full, 64, False, upper=0).order.tolist() == [[[2, 1, 0]]]
    assert walks_of(full, 64, True, upper=0).order.tolist() == [[[0, 1, 2]]]
    grouped = mask_of(device, ["##.", "#..", "..."], [".##", ".#.", ".#."])
    assert walks_of(grouped, 64, True).order.tolist() == [[[1, 0, 2]]]
