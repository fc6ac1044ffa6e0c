"""Spoils one index of a drawn call, which must cause NaN and no access out of bounds."""

import dataclasses
import random
from functools import partial
from unittest import mock

import torch
from serving import calls

from flash_attn import flash_attn_with_kvcache
from flash_attn._problem import indices
from flash_attn._verify import cases

from . import draws
from .guards import bits, guarded
from .trials import is_refusal

_INT32_MAX = 2**31 - 1


def check_corrupt_offsets(backend, device, count, seed=0):
    """Corrupts `cu_seqlens_q` or `cu_seqlens_k`, forward and backward."""
    _repeat(_corrupt_offsets, backend, device, count, seed)


def check_corrupt_cache_indices(backend, device, count, seed=0, fp8=""):
    """Corrupts a length, a left padding, a row or a page, with and without an append."""
    _repeat(partial(_corrupt_cache_index, fp8=fp8), backend, device, count, seed)


def check_corrupt_mixes(backend, device, count, seed=0, fp8=""):
    """Corrupts an offset, a length or a rotary position of a packed cache call."""
    _repeat(partial(_corrupt_mix, fp8=fp8), backend, device, count, seed)


def _repeat(attempt, backend, device, count, seed):
    space, done = draws.space_of(backend, device), 0
    # On the CPU a bad index would be refused before it reached the backend.
    with guarded(backend), mock.patch.object(indices, "checks_enabled", lambda q: False):
        for number in range(20 * count):
            try:
                done += attempt(random.Random(f"{seed}/{number}"), space, device)
            except Exception as error:
                if not is_refusal(error):
                    raise AssertionError(f"attempt {number} of seed {seed}") from error
            if done == count:
                return
    raise AssertionError(f"{backend} took only {done} corrupt calls")


def _beyond(rng, limit):
    """A value that is not from 0 to `limit`."""
    near = (-1, -rng.randint(2, 300), limit + 1, limit + rng.randint(2, 300))
    return rng.choice((*near, 2**29, 2**30, _INT32_MAX, -_INT32_MAX - 1))


def _in_format(scenario, fp8):
    scenario = dataclasses.replace(scenario, fp8=fp8)
    return draws.without_rotary(scenario) if fp8 == "qkv" else scenario


def _corrupt_offsets(rng, space, device):
    case = draws.varlen(rng, space).case
    if not any(case.q_length):
        return False
    inputs = cases.build(case, device)
    sequence = rng.choice([b for b, length in enumerate(case.q_length) if length])
    field, tokens = rng.choice((("cu_seqlens_q", inputs.q), ("cu_seqlens_k", inputs.k)))
    starts, entry = getattr(inputs.problem, field).clone(), sequence + rng.randint(0, 1)
    decreasing = entry > sequence and rng.randint(0, 2) == 0
    starts[entry] = starts[sequence] - 1 if decreasing else _beyond(rng, len(tokens))
    corrupt = inputs._replace(problem=inputs.problem._replace(**{field: starts}))

    def run(inputs):
        torch.manual_seed(0)
        return cases.run_public(case, inputs, space.backend)[0]

    good, found = run(inputs), run(corrupt)
    note = f"{field} = {starts.tolist()} in {case}"
    first, end = inputs.problem.cu_seqlens_q[sequence : sequence + 2].tolist()
    assert found.out[first:end].isnan().all() and found.dq[first:end].isnan().all(), note
    assert (found.out.isnan() | _close(found.out, good.out)).all(), note
    return True


def _corrupt_cache_index(rng, space, device, fp8):
    scenario = draws.cache(rng, space).scenario
    if not scenario.lengths or not scenario.queries:
        return False
    # Each sequence has a last key, which its last query sees.
    lengths = tuple(length + 1 for length in scenario.lengths)
    call = calls.build(_in_format(dataclasses.replace(scenario, lengths=lengths), fp8), device)
    before, good = calls.copy_of(call), calls.copy_of(call)
    expected = flash_attn_with_kvcache(**good, backend=space.backend)

    victim, (rows, slots) = rng.randrange(len(lengths)), call["k_cache"].shape[:2]
    appended = scenario.appended or 0
    width = call["block_table"].shape[1] if scenario.page_size else 1
    targets = {
        "cache_seqlens": (victim, slots * width - appended),
        "cache_leftpad": (victim, lengths[victim] + appended),
        "cache_batch_idx": (victim, rows - 1),
        "block_table": ((victim, (lengths[victim] + appended - 1) // slots), rows - 1),
    }
    name = rng.choice([name for name in targets if name in call])
    entry, limit = targets[name]
    value = _beyond(rng, limit)
    pads = name == "cache_seqlens" and value == -appended  # which is no fault
    call[name][entry] = value - pads
    out = flash_attn_with_kvcache(**call, backend=space.backend)

    note = f"{name}[{entry}] = {call[name][entry]} in {scenario}, with each length one more"
    assert out[victim, -1].isnan().all(), note
    out[victim] = expected[victim]
    assert _close(out, expected).all(), note
    assert _has_no_stray_write(call, before, good), note
    return True


def _corrupt_mix(rng, space, device, fp8):
    scenario = draws.mixed_cache(rng, space).scenario
    if not any(scenario.queries):
        return False
    call = calls.build(_in_format(scenario, fp8), device)
    before, good = calls.copy_of(call), calls.copy_of(call)
    expected = flash_attn_with_kvcache(**good, backend=space.backend)

    victim = rng.choice([b for b, count in enumerate(scenario.queries) if count])
    rows = calls.rows_of(call, victim)
    added = scenario.queries[victim] * ("k" in call)
    room = call["k_cache"].shape[1] * (call["block_table"].shape[1] if scenario.page_size else 1)
    targets = {
        "cu_seqlens_q": (victim + rng.randint(0, 1), len(call["q"])),
        "cache_seqlens": (victim, room - added),
        "rotary_positions": (rng.randrange(rows.start, rows.stop), calls.POSITIONS - 1),
    }
    name = rng.choice([name for name in targets if name in call])
    entry, limit = targets[name]
    value = _beyond(rng, limit)
    call[name][entry] = value - (name == "cache_seqlens" and value == -added)
    out = flash_attn_with_kvcache(**call, backend=space.backend)

    note = f"{name}[{entry}] = {call[name][entry]} in {scenario}"
    assert out[rows].isnan().all(), note
    if name == "cu_seqlens_q":
        good = before
    else:
        out[rows] = expected[rows]
        assert _close(out, expected).all(), note
    assert _has_no_stray_write(call, before, good), note
    return True


def _has_no_stray_write(call, before, good):
    caches = ([bits(x[name]) for x in (call, before, good)] for name in ("k_cache", "v_cache"))
    return all(((found == old) | (found == new)).all() for found, old, new in caches)


def _close(found, expected):
    """Not bitwise: a spoilt sequence changes how the others are divided among thread blocks."""
    tolerance = 8 * torch.finfo(found.dtype).eps
    return torch.isclose(found, expected, rtol=tolerance, atol=tolerance)
