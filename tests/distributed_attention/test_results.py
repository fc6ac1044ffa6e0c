"""Outputs and gradients over gloo and NCCL equal those of one device."""

import pytest

from distributed_attention.cases import ARRANGEMENTS, CASES, GPU_CASES, check_case


@pytest.mark.sampled(6)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_matches_one_device(workers, arrangement, case):
    strategy, ranks = ARRANGEMENTS[arrangement]
    workers.run(check_case, case, strategy, ranks, ranks=ranks)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_one_rank(workers, strategy):
    (case,) = (case for case in CASES if case.name == "everything")
    workers.run(check_case, case, strategy, 1, ranks=1)


@pytest.mark.gpu
@pytest.mark.parametrize("case", GPU_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("arrangement", ["ring2", "ring3", "ring4", "ulysses3", "hybrid2x2"])
def test_processes_sharing_a_gpu(gpu_workers, arrangement, case):
    import torch

    from flash_attn.backends import selection

    strategy, ranks = ARRANGEMENTS[arrangement]
    fastest = selection.order(torch.device("cuda", 0))[0]
    used = gpu_workers.run(check_case, case, strategy, ranks, "cuda", fastest, ranks=ranks)
    assert set().union(*used) == {fastest}
