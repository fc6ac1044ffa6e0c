"""`context_parallel_attention` and diffusers over gloo processes, each running the kernels."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
from distributed_attention.cases import CASES, check_case
from distributed_attention.workers import Workers

from .simulation import simulated

pytestmark = pytest.mark.slow

_SHARED = {case.name: case for case in CASES}
RING_CASES = [
    dataclasses.replace(_SHARED["everything"], dtype=torch.float32),
    dataclasses.replace(_SHARED["causal-keyless-rows"], dtype=torch.bfloat16, kv_heads=1),
    dataclasses.replace(_SHARED["causal-contiguous"], dtype=torch.float16),
]


@pytest.fixture(scope="module")
def workers():
    pool = Workers(4)
    yield pool
    pool.close()


def run_rank(case, generation):
    with simulated(generation) as launches:
        backends = check_case(case, "ring", 3, backend="neuron")
    return backends, {direction for direction, _ in launches}


@pytest.mark.parametrize(
    ("case", "generation"),
    list(zip(RING_CASES, ("trn1", "trn2", "trn2"), strict=True)),
    ids=lambda value: getattr(value, "name", value),
)
def test_three_rank_ring(workers, generation, case):
    results = workers.run(run_rank, case, generation, ranks=3)
    assert results == [({"neuron"}, {"forward", "backward"})] * 3


def run_diffusers_rank():
    from distributed_attention import models

    passes = [(direction, "neuron") for direction, _ in models.PASSES]
    with (
        simulated("trn2") as launches,
        mock.patch.dict(os.environ, FLASH_ATTN_BACKEND="neuron"),
        mock.patch.object(models, "PASSES", passes),
    ):
        models.check_split(models.qwen, (), {"ring_degree": 4})
    return len(launches)


def test_diffusers_on_a_ring_of_four(workers):
    # Two layers meet four shards in a forward, its backward and a forward without gradients.
    assert workers.run(run_diffusers_rank) == [24] * 4
