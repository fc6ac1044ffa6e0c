"""Runs a drawn call between guards, and judges it by the oracle."""

import contextlib
import itertools
import random

import torch
from serving import calls
from torch.utils._pytree import tree_map_only

import flash_attn
from flash_attn._problem import FP8, lse_dtype, result_dtype
from flash_attn._verify import cases, oracle
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection

from . import draws
from .guards import guarded

FEW_VALUES, FEW_KEYS = 256, 4


def check_random_calls(backend, device, count, seed=0, kinds=draws.KINDS, space=None, guards=True):
    """Judges `count` calls that the backend takes, by default from its whole space."""
    space, taken = space or draws.space_of(backend, device), 0
    for number in range(4 * count):
        trial = kinds[number % len(kinds)](random.Random(f"{seed}/{number}"), space)
        try:
            check(trial, backend, device, guards)
        except Exception as error:
            if is_refusal(error):
                continue
            raise AssertionError(f"call {number} of seed {seed}: {trial}") from error
        if (taken := taken + 1) == count:
            return
    raise AssertionError(f"{backend} took only {taken} of {4 * count} calls")


def is_refusal(error):
    return isinstance(error, ValueError) and "was forced but cannot take" in str(error)


def check(trial, backend, device, guards=True):
    check_one = _check_training if isinstance(trial, draws.Training) else _check_serving
    with guarded(backend) if guards else contextlib.nullcontext(), selection.record() as runs:
        check_one(trial, backend, device)
    assert {run.backend for run in runs} == {backend}


def laid_out(tensor, layout):
    """The same values with other strides. "expanded" repeats those of the first head instead."""
    if tensor is None or layout == "contiguous" or tensor.dim() < 2:
        return tensor
    if layout == "expanded":
        return tensor[..., :1, :].expand_as(tensor)
    if layout == "heads-first":
        return tensor.movedim(-2, 0).contiguous().movedim(0, -2)
    *outer, channels = tensor.shape
    room, used = {
        "padded": (channels + 16, slice(8, -8)),
        "misaligned": (channels + 1, slice(1, None)),
        "channels-apart": (2 * channels, slice(None, None, 2)),
    }[layout]
    return tensor.new_zeros(*outer, room)[..., used].copy_(tensor)


def judge(results, q, k, v, problem, dout=None, dlse=None):
    """The accuracy rule of docs/api.md, with its provisions for dropout and for tiny calls."""
    # The oracle waits for its device so often that processes sharing a GPU would starve each other.
    results, q, k, v, problem, dout, dlse = _on_cpu((results, q, k, v, problem, dout, dlse))
    wrong = _misses(results, q, k, v, problem, dout, dlse)
    if wrong and dout is not None and problem.dropout_p:
        # A backward takes delta from the rounded `out`. Plain PyTorch does not, and so is exact
        # for a query with one key, although dropout's factor makes its `out` inexact.
        rounding = results.out.double() - oracle.reference(q, k, v, problem).out
        shift = (dout.double() * rounding).sum(-1).mT.nan_to_num(0.0)
        again = _misses(results, q, k, v, problem, dout, -shift if dlse is None else dlse - shift)
        wrong = {name: message for name, message in wrong.items() if name in again}
    assert not wrong, "; ".join(wrong.values())


def _misses(results, q, k, v, problem, dout, dlse):
    misses = {}
    for name, error, allowed in oracle.compare(results, q, k, v, problem, dout, dlse):
        if not error <= allowed:
            exact = getattr(oracle.reference(q, k, v, problem, dout, dlse), name.split("'")[0])
            if is_tiny(exact, q, k, v, problem):
                allowed += _roundings(name, exact, result_dtype(q.dtype))
        if not error <= allowed:
            misses[name] = f"{name} is off by {error:.3g} > {allowed:.3g}"
    return misses


def is_tiny(exact, q, k, v, problem):
    """Whether plain PyTorch may be exact by luck: few values are compared, or few keys summed."""
    return exact.count_nonzero() <= FEW_VALUES or most_keys(q, k, v, problem) <= FEW_KEYS


def most_keys(q, k, v, problem):
    """That any query sees."""
    bias = problem.bias
    keeps = bias if bias is None or bias.dtype is torch.bool else bias.isfinite()
    counting = problem._replace(scale=0.0, alibi_slopes=None, sink=None, bias=keeps)
    return round(oracle.reference(q, k, v, counting).lse.max().exp().item())


def _roundings(name, exact, dtype):
    """Two units in the last place of the exact result, or of 1 if its terms have cancelled."""
    size = max(exact.abs().nan_to_num(0.0, 0.0).max().item(), 1.0)
    return 2 * size * torch.finfo(lse_dtype(dtype) if name == "lse" else dtype).eps


def _on_cpu(tensors):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tensors)


def _check_training(trial, backend, device):
    def relaid(fields):
        names = [name for name in trial.layouts if name in fields._fields]
        return fields._replace(**{n: laid_out(getattr(fields, n), trial.layouts[n]) for n in names})

    inputs = relaid(cases.build(trial.case, device))
    inputs = inputs._replace(problem=relaid(inputs.problem))
    call = _stacked_call(trial) if trial.stacked else cases.call
    backward = not trial.case.fp8
    results, inputs = cases.run_public(trial.case, inputs, backend, backward, call)
    assert results.out.dtype == trial.case.dtype and results.out.is_contiguous()
    judge(results, *(inputs if backward else inputs[:4]))


def _stacked_call(trial):
    def call(case, inputs, backend):
        parts = torch.stack([getattr(inputs, name) for name in trial.stacked], -3)
        layout = trial.layouts["k"].replace("expanded", "contiguous")
        tensors = [inputs.q] * (trial.stacked == "kv") + [laid_out(parts, layout)]
        if case.packed:
            starts = [inputs.problem.cu_seqlens_q, inputs.problem.cu_seqlens_k][: len(tensors)]
            tensors += starts + [None] * len(starts)
        name = f"flash_attn{'_varlen' * case.packed}_{trial.stacked}packed_func"
        options = cases.keywords(case, inputs.problem)
        return getattr(flash_attn, name)(*tensors, **options, backend=backend)

    return call


def _check_serving(trial, backend, device):
    call = calls.build(trial.scenario, device)
    call |= {name: laid_out(call[name], how) for name, how in trial.layouts.items() if name in call}
    expected, problem = calls.after_append(call), calls.problem_of(call)
    if trial.packed_queries is None:
        q = expected["q"]
        results = flash_attn.flash_attn_with_kvcache(
            **call, return_softmax_lse=True, backend=backend
        )
    else:
        q, starts, results = _call_varlen(call, trial.packed_queries, backend)
        problem = problem._replace(cu_seqlens_q=starts)
    calls.assert_same(call["v_cache"], expected["v_cache"])
    rounding = torch.finfo(FP8).eps if trial.scenario.fp8 else 4 * torch.finfo(q.dtype).eps
    calls.assert_same(call["k_cache"], expected["k_cache"], rounding * ("rotary_cos" in call))
    judge(Results(*results), q, call["k_cache"], call["v_cache"], problem)


def _call_varlen(call, queries, backend):
    options = dict(call)
    q, k, v, lengths = map(options.pop, ("q", "k_cache", "v_cache", "cache_seqlens"))
    counts = lengths.new_tensor(queries)
    q = q[torch.arange(q.shape[1], device=q.device) < counts[:, None]]
    starts = [
        lengths.new_tensor([0, *itertools.accumulate(x)]) for x in (queries, lengths.tolist())
    ]
    results = flash_attn.flash_attn_varlen_func(
        q, k, v, *starts, None, None, **options, return_lse=True, backend=backend
    )
    return q, starts[0], results
