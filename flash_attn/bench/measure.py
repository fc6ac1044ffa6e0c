"""Verifies and times one cell, for us and for each peer. Internal."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._verify import cases, devices
from flash_attn.backends import selection
from flash_attn.bench import contenders, timing, verify
from flash_attn.bench.attention import Attention
from flash_attn.bench.cell import Cell
from flash_attn.bench.results import NEIGHBOUR, OURS, Machine, Result, Settings, forced
from flash_attn.bench.workload import Workload, make_workload


def describe(device_name: str | None, backend: str | None) -> Machine:
    if backend is not None:
        selection.check_name(backend)
    device = devices.choose(device_name)
    software = f"torch {torch.__version__}"
    if device.type == "cuda" and not torch.version.hip:
        software += f", cuDNN {torch.backends.cudnn.version()}"
    name, architecture = devices.describe(device)
    return Machine(str(device), name, architecture, software, contenders.available_peers(device))


# Our entrants by name, each with the context that puts its kernels in place.
Builds = Mapping[str, Callable[[], contextlib.AbstractContextManager[object]]]
INSTALLED: Builds = {OURS: contextlib.nullcontext}


def measure(cell: Cell, method: str, settings: Settings, builds: Builds = INSTALLED) -> Result:
    """Whatever fails is named in the result, and the rest is still timed."""
    result = Result(cell, method)
    device = torch.device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with noting_failure(result, OURS):
        entrants = _verified_entrants(make_workload(cell, device), settings, builds, result)
        if cell.neighbours:
            entrants |= _verified_neighbours(device, settings, result)
        # A sustained sample is already the mean of a second's calls. The host's take milliseconds.
        rounds = {"sustained": 1, "host": 5 * settings.rounds}.get(method, settings.rounds)
        _race(entrants, rounds, settings.rest, device, result)
    return result


def device_works(device_name: str) -> bool:
    """False after a fault that ruins every later call in this process."""
    try:
        return torch.ones(1, device=device_name).item() == 1
    except RuntimeError:
        return False


class Entrant(NamedTuple):
    call: Callable[[], object]
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


Entrants = dict[str, Entrant]


def _verified_entrants(
    work: Workload, settings: Settings, builds: Builds, result: Result
) -> Entrants:
    entrants: Entrants = {}
    drops = work.cell.dropout_p > 0
    samples = verify.take_samples(work, None)

    def enter(name: str, attention: Attention) -> None:
        rng_state = cases.next_rng_state(work.q.device) if drops else None
        with selection.record() as runs:
            call, outputs = first_call(work, attention)
        if name in builds:
            result.backend = runs[-1].backend if runs else ""
        verify.verify(work, verify.take_samples(work, rng_state) if drops else samples, outputs)
        entrants[name] = Entrant(call, attention.context)

    for name, context in builds.items():
        with noting_failure(result, name):
            enter(name, replace(contenders.ours(work, settings.backend), context=context))
    for backend in selection.NAMES if settings.every_backend else ():
        with noting_failure(result, forced(backend)), _unless_refused():
            enter(forced(backend), contenders.ours(work, backend))
    for name in () if work.cell.neighbours else settings.peers:
        worked = device_works(settings.device)
        entrants |= _verified_peer(name, work, samples, result)
        if worked and name in result.failures and not device_works(settings.device):
            result.faulted_by = name
    return entrants


def _verified_peer(
    name: str, work: Workload, samples: list[verify.Sample], result: Result
) -> Entrants:
    """The fastest form of its call that is right, if there is any."""
    right: list[Entrant] = []
    wrong: dict[str, str] = {}
    with noting_failure(result, name):
        for attention in contenders.peer(name, work):
            try:
                call, outputs = first_call(work, attention)
                own_mask = work.cell.dropout_p > 0
                verify.verify(work, samples, outputs, own_mask, attention.rounds_queries)
                right.append(Entrant(call, attention.context))
            except Exception as error:  # a peer may raise anything
                wrong[f"{name}'s {attention.form or 'plain'} form"] = _reason(error)
        if right:
            result.lost_forms |= wrong
            fastest = min(right, key=partial(_glance, work.q.device)) if right[1:] else right[0]
            timing.synchronize(work.q.device)  # raises if a later form faulted the device
            return {name: fastest}
        if wrong:
            result.failures[name] = next(iter(wrong.values()))
    return {}


def _glance(device: torch.device, entrant: Entrant) -> float:
    with entrant.context():
        return timing.stopwatch("rested", entrant.call, device, rest=0)()


def _verified_neighbours(device: torch.device, settings: Settings, result: Result) -> Entrants:
    neighbours = result.cell.neighbours
    if peer := neighbours[0].called_by:
        if peer not in (*settings.peers, "sdpa"):  # which every torch has
            return {}
        work = make_workload(neighbours[0], device)
        return _verified_peer(peer, work, verify.take_samples(work, None), result)

    with noting_failure(result, NEIGHBOUR):
        calls = []
        for cell in neighbours:
            work = make_workload(cell, device)
            call, outputs = first_call(work, contenders.ours(work, settings.backend))
            verify.verify(work, verify.take_samples(work, None), outputs)
            calls.append(call)
        return {NEIGHBOUR: Entrant(lambda: [call() for call in calls])}
    return {}


def first_call(
    work: Workload, attention: Attention
) -> tuple[Callable[[], object], tuple[Tensor, ...]]:
    """The call to time, and what it gives."""
    with attention.context():
        out = attention.output()
        if work.dout is None:
            return attention.call, (out,)
        leaves = work.leaves()
        backward = partial(torch.autograd.grad, out, leaves, work.dout, retain_graph=True)
        if not work.cell.whole_step:
            return backward, backward()
        *inputs, dout = attention.own_layout or (*leaves, work.dout)
        return lambda: torch.autograd.grad(attention.call(), inputs, dout), backward()  # type: ignore[arg-type]


def _race(
    entrants: Entrants, rounds: int, rest: float, device: torch.device, result: Result
) -> None:
    tables = {result.method: result.times_us}
    if result.method == "busy":
        tables["rested"] = result.alone_us
    stopwatches: dict[tuple[str, str], timing.Stopwatch] = {}
    samples: dict[tuple[str, str], list[float]] = {turn: [] for turn in product(entrants, tables)}
    for _ in range(rounds):
        for name, method in random.sample(list(samples), len(samples)):
            if name in result.failures:
                continue
            call, context = entrants[name]
            with noting_failure(result, name), context():
                if (name, method) not in stopwatches:
                    stopwatches[name, method] = timing.stopwatch(method, call, device, rest)
                samples[name, method].append(stopwatches[name, method]())
    for (name, method), times in samples.items():
        if name not in result.failures:
            tables[method][name] = median(times)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "was forced but cannot take" not in str(error):
            raise


@contextlib.contextmanager
def noting_failure(result: Result, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a peer may raise anything
        result.failures.setdefault(name, _reason(error))


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
