"""The guards and the judge catch faults planted in a backend that is otherwise right."""

import types

import pytest
import torch

from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection, tiled

from . import draws, trials
from .corruption import check_corrupt_cache_indices
from .guards import GuardError

pytestmark = pytest.mark.sampled(4)

TRIAL = draws.Training(Case("planted", 20, head_dim=8, alibi="h"), {"k": "padded"})


def element(tensor, offset):
    """The element that lies `offset` from a tensor's first, whether or not it is the tensor's."""
    return tensor.as_strided((), (), tensor.storage_offset() + offset)


def faulty(forward=None, backward=None):
    """`tiled`, followed by a fault that gets the pass's tensors as attributes."""

    def run_forward(q, k, v, problem, out, lse):
        tiled.forward(q, k, v, problem, out, lse)
        if forward:
            forward(types.SimpleNamespace(q=q, k=k, v=v, problem=problem, out=out, lse=lse))

    def run_backward(*arguments):
        tiled.backward(*arguments)
        if backward:
            backward(arguments[-1])

    backend = vars(tiled) | {"forward": run_forward, "backward": run_backward}
    return selection.substitute("tiled", types.SimpleNamespace(**backend))


STRAY_WRITES = {
    "past-out": (lambda x: element(x.out, x.out.numel()).zero_(), None, "near out"),
    "before-lse": (lambda x: element(x.lse, -1).fill_(torch.nan), None, "near lse"),
    "into-an-input": (lambda x: element(x.v, 5).neg_(), None, "near v"),
    "between-rows": (lambda x: element(x.k, 8).zero_(), None, "near k"),
    "past-an-option": (lambda x: element(x.problem.alibi_slopes, 2).zero_(), None, "alibi_slopes"),
    "past-workspace": (lambda x: element(torch.empty(7), 7).zero_(), None, "empty"),
    "past-a-gradient": (None, lambda x: element(x.dk, x.dk.numel() + 999).zero_(), "near dk"),
}


@pytest.mark.parametrize("name", STRAY_WRITES)
def test_a_stray_write_is_found(name):
    *fault, message = STRAY_WRITES[name]
    with faulty(*fault), pytest.raises(GuardError, match=message):
        trials.check(TRIAL, "tiled", "cpu")


WRONG_RESULTS = {
    "stray-read": (lambda x: x.out.add_(0 * element(x.v, x.v.numel())), None, "out is off by inf"),
    "unwritten": (None, lambda x: x.dv[0, 0].copy_(x.dv.new_empty(())), "dv is off by inf"),
    "a-tenth-more": (None, lambda x: x.dq.mul_(1.1), "dq is off"),
}


@pytest.mark.parametrize("name", WRONG_RESULTS)
def test_a_wrong_result_is_found(name):
    *fault, message = WRONG_RESULTS[name]
    with faulty(*fault), pytest.raises(AssertionError, match=message):
        trials.check(TRIAL, "tiled", "cpu")


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv", "dbias"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_half_again_the_accuracy_rule_fails_a_large_call(name, dtype, rate):
    inputs = cases.build(Case("large", 150, causal=True, bias="1hqk", dtype=dtype, dropout_p=rate))
    exact = oracle.reference(*inputs)
    allowed = {c.name: c.allowed for c in oracle.compare(exact, *inputs)}[name]

    def planted(share):
        wrong = getattr(exact, name).clone()
        wrong[(-1,) * wrong.dim()] += share * allowed
        return exact._replace(**{name: wrong})

    trials.judge(planted(0.9), *inputs)
    with pytest.raises(AssertionError, match=f"{name} is off"):
        trials.judge(planted(1.5), *inputs)


def test_without_a_fault_the_trial_passes():
    with faulty():
        trials.check(TRIAL, "tiled", "cpu")


def test_a_backend_that_hides_a_corrupt_index_is_found():
    with faulty(lambda x: x.out.nan_to_num_()), pytest.raises(AssertionError, match="attempt"):
        check_corrupt_cache_indices("tiled", "cpu", 1)
