"""How `num_splits` cuts packed and ragged calls, and what that costs."""

import pytest
import torch

from flash_attn._problem import Problem
from flash_attn._verify import cases, oracle
from flash_attn.backends.native import binding

HEADS, DIM = 2, 64


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def normal(*shape, heads=1):
    return torch.randn(*shape, heads, DIM).bfloat16()


def checked(emulated, q, k, v, problem):
    results = cases.run_forward(emulated, q, k, v, problem)
    oracle.verify(oracle.Results(*results), q, k, v, problem)
    return results


@pytest.mark.parametrize("splits", [2, 128])
def test_a_packed_sequence_has_the_bits_that_it_has_alone(emulated, splits):
    """At most 256, 6, 2 and 1 pieces, whichever bound places their results."""
    torch.manual_seed(0)
    q_starts, k_starts = integers(2, 3, 43, 43, 143, 273), integers(0, 300, 560, 565, 700, 840)
    q, k, v = normal(275, heads=HEADS), normal(840), normal(840)
    problem = Problem(0.1, upper=0, num_splits=splits)
    packed = problem._replace(cu_seqlens_q=q_starts, cu_seqlens_k=k_starts)
    out, _ = checked(emulated, q, k, v, packed)
    for sequence in (0, 1, 3, 4):
        rows, keys = (slice(*x[sequence : sequence + 2]) for x in (q_starts, k_starts))
        alone, _ = cases.run_forward(emulated, q[None, rows], k[None, keys], v[None, keys], problem)
        assert torch.equal(out[rows], alone[0])


@pytest.mark.parametrize("splits", [0, 3])
def test_unused_queries_of_a_cut_sequence_give_zeros(emulated, emulator, splits):
    q, k = normal(2, 5, heads=HEADS), normal(2, 600)
    emulator.take_launched()
    checked(emulated, q, k, k, Problem(0.1, seqused_q=integers(2, 5), num_splits=splits))
    assert "merge_pieces_bfloat16" in emulator.take_launched()


def test_a_long_prompt_takes_no_room_for_pieces(emulated, monkeypatch):
    class Measured(Exception):
        pass

    def allocate(like, size):
        raise Measured(size)

    monkeypatch.setattr(binding, "allocate", allocate)
    monkeypatch.setattr(emulated, "functions", binding.ThroughCapsules(emulated.module))
    q, k = normal(2049, heads=HEADS), normal(2, 4096)
    problem = Problem(0.1, cu_seqlens_q=integers(0, 1, 2049), num_splits=128)
    with pytest.raises(Measured) as caught:
        cases.run_forward(emulated, q, k, k, problem)
    assert caught.value.args[0] < 1.5 * (2 * 256 * HEADS * DIM * 4)
