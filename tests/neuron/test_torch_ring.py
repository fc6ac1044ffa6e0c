"""`context_parallel_attention` over three gloo processes, each running the kernels."""

import dataclasses

import pytest
import torch
from distributed_attention.cases import CASES, check_case
from distributed_attention.workers import Workers

from .simulation import CORES, simulated

_SHARED = {case.name: case for case in CASES}
RING_CASES = [
    dataclasses.replace(_SHARED["everything"], dtype=torch.float32),
    dataclasses.replace(_SHARED["causal-keyless-rows"], dtype=torch.bfloat16, kv_heads=1),
    dataclasses.replace(_SHARED["causal-contiguous"], dtype=torch.float16),
]


@pytest.fixture(scope="module")
def workers():
    pool = Workers(3)
    yield pool
    pool.close()


def run_rank(case, generation):
    with simulated(generation) as launches:
        backends = check_case(case, "ring", 3, backend="neuron")
    return backends, {direction for direction, _ in launches}


@pytest.mark.parametrize("case", RING_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("generation", CORES)
def test_three_rank_ring(workers, generation, case):
    assert workers.run(run_rank, case, generation) == [({"neuron"}, {"forward", "backward"})] * 3
