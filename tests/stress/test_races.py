"""Results are bitwise the same whatever else the device is doing.

The CPU has neither streams nor graphs. There the same steps are simply called again.
"""

import contextlib

import pytest
import torch

from .guards import bits
from .workloads import WORKLOADS

workloads = pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)


def new_stream(device):
    """A context that can be entered many times."""
    if device == "cpu":
        return contextlib.nullcontext
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return lambda: torch.cuda.stream(stream)


def synchronize(device):
    if device != "cpu":
        torch.cuda.synchronize()


def captured(step, device):
    if device == "cpu":
        return step
    with new_stream(device)():
        step()
    synchronize(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        # So that a replay which did nothing shows.
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        return results

    replay.step = step  # whose inputs the graph reads
    return replay


class Tally:
    """Counts the repeats that differ from the first results, without waiting for the device."""

    def __init__(self, step):
        self._first = [bits(result).clone() for result in step()]
        self.differing = self._first[0].new_zeros((), dtype=torch.int64)

    def add(self, results):
        pairs = zip(results, self._first, strict=True)
        self.differing += torch.stack([(bits(x) != first).any() for x, first in pairs]).any()


def test_the_tally_sees_one_changed_bit():
    x = torch.tensor([1.0, torch.nan])
    tally = Tally(lambda: [x])
    tally.add([x.clone()])
    tally.add([x.nextafter(x + 1)])
    assert tally.differing == 1


@workloads
def test_repeats_beside_a_competing_stream(backend, device, times, workload):
    step = workload(backend, device)
    tally, side = Tally(step), times(4096, 64)
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    rival = new_stream(device)
    for repeat in range(times(1000, 3)):
        # Products of changing size take a changing share of the multiprocessors.
        with rival():
            for rows in (side, side >> repeat % 6, side >> repeat % 5):
                matrix[:rows] @ matrix
        tally.add(step())
    synchronize(device)
    assert tally.differing == 0


@pytest.mark.parametrize("pair", [(0, 0), (1, 2), (3, 3), (0, 3)], ids=str)
def test_two_graphs_replay_at_once(backend, device, times, pair):
    steps = [WORKLOADS[index](backend, device) for index in pair]
    tallies = [Tally(step) for step in steps]
    lanes = [(captured(step, device), new_stream(device)) for step in steps]
    synchronize(device)
    for repeat in range(times(200, 1)):
        for (replay, stream), tally in zip(lanes, tallies, strict=True):
            with stream():
                if device != "cpu" and repeat % 20 == 0:  # both queues fill before either starts
                    torch.cuda._sleep(20_000_000)
                tally.add(replay())
    synchronize(device)
    assert [int(tally.differing) for tally in tallies] == [0, 0]
