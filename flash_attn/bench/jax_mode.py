"""`flash-attn bench --jax`: measure.py's three functions for the JAX front end. Internal.

The inputs and the oracle are PyTorch's, shared through DLPack, and our PyTorch call is a peer.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from flash_attn.bench import contenders, timing, verify
from flash_attn.bench import measure as torch_mode
from flash_attn.bench.cell import Cell
from flash_attn.bench.measure import device_works as device_works
from flash_attn.bench.results import OURS, Machine, Result, Settings
from flash_attn.bench.workload import Workload, make_workload
from flash_attn.jax import flash_attn_func, flash_attn_varlen_func
from flash_attn.jax._api import arguments
from flash_attn.jax._backends import selection
from flash_attn.jax._backends.problem import Problem

# By default JAX takes most of the card, and PyTorch needs some of it here.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

TORCH = "torch"
# Of q, k, v, and the arrays that get no gradient.
Attention = Callable[[Array, Array, Array, dict[str, Any]], Array]


def describe(device_name: str | None, backend: str | None) -> Machine:
    if backend is not None:
        selection.candidates(backend, "--backend")
    machine = torch_mode.describe(device_name, None)
    if machine.is_gpu and jax.default_backend() != "gpu":
        raise ValueError(f"JAX does not see {machine.name}; install its GPU plugin")
    return replace(
        machine,
        # A name of its own keeps PyTorch's records and files apart from this run's.
        architecture=f"{machine.architecture}-jax",
        software=f"jax {jax.__version__}, {machine.software}",
        peers=(TORCH, "cudnn" if machine.is_gpu and not torch.version.hip else "xla"),
    )


def measure(cell: Cell, method: str, settings: Settings) -> Result:
    result = Result(cell, method)
    device = torch.device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    stopwatches: dict[str, timing.Stopwatch] = {}
    with torch_mode.noting_failure(result, OURS):
        if cell.decodes:
            raise ValueError("the JAX front end has no KV cache")
        work = make_workload(cell, device)
        for name in (OURS, *settings.peers):
            with torch_mode.noting_failure(result, name):
                if stopwatch := _verified_stopwatch(name, work, settings, result):
                    stopwatches[name] = stopwatch
        samples: dict[str, list[float]] = {name: [] for name in stopwatches}
        for _ in range(1 if method == "sustained" else settings.rounds):
            for name in random.sample(list(stopwatches), len(stopwatches)):
                samples[name].append(stopwatches[name]())
        result.times_us = {name: median(times) for name, times in samples.items()}
    return result


def _verified_stopwatch(
    name: str, work: Workload, settings: Settings, result: Result
) -> timing.Stopwatch | None:
    cell, device = work.cell, work.q.device
    if name == TORCH:
        call, outputs = torch_mode.first_call(work, contenders.ours(work, None))
        verify.verify(work, verify.take_samples(work, None), outputs, own_mask=cell.dropout_p > 0)
        return timing.stopwatch(result.method, call, device, settings.rest)

    attention = _ours(cell, settings.backend) if name == OURS else _jax_nn(cell, name)
    if attention is None:
        return None
    timing.synchronize(device)
    q, k, v, dout, bias, starts = (
        None if x is None else jnp.from_dlpack(x.detach())
        for x in (work.q, work.k, work.v, work.dout, work.bias, work.cu_seqlens)
    )
    assert q is not None and k is not None and v is not None
    key = jax.device_put(jax.random.key(0), q.device) if cell.dropout_p else None
    fixed = {"bias": bias, "starts": starts, "key": key}
    if name == OURS:
        choice = selection.choose(settings.backend, q, k, v, Problem(bias=bias))
        result.backend = choice.name if device.type != "cpu" else "unfused"
    if dout is None:
        call = partial(jax.jit(lambda *inputs: (attention(*inputs),)), q, k, v, fixed)
    else:
        _, pullback = jax.vjp(lambda *qkv: jax.jit(attention)(*qkv, fixed), q, k, v)
        call = partial(jax.jit(lambda pullback, dout: pullback(dout)), pullback, dout)

    state = None
    if key is not None:
        state = torch.tensor(np.asarray(arguments.rng_state(key)).view(np.int64))
    arrays = jax.block_until_ready(call())
    verify.verify(work, verify.take_samples(work, state), [torch.from_dlpack(x) for x in arrays])
    return _stopwatch(result.method, call, device, settings.rest)


def _stopwatch(
    method: str, call: Callable[[], Any], device: torch.device, rest: float
) -> timing.Stopwatch:
    if device.type == "cpu" and method != "host":  # where PyTorch cannot wait for XLA
        return timing.stopwatch(method, lambda: jax.block_until_ready(call()), device)
    if method != "rested":
        return timing.stopwatch(method, call, device)
    calls = timing.burst_length(timing.wall_clock(call, 3, device), least=3)

    def event_after(results: tuple[Array, ...]) -> torch.cuda.Event:
        # No event can be put on XLA's stream, but DLPack makes PyTorch's stream wait for it.
        torch.from_dlpack(results[0])
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def rested() -> float:
        time.sleep(rest)
        # The host queues the burst while one untimed call runs.
        start = event_after(call())
        for _ in range(calls):
            results = call()
        end = event_after(results)
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / calls

    return rested


def _ours(cell: Cell, backend: str | None) -> Attention:
    options: dict[str, Any] = {
        "dropout_p": cell.dropout_p,
        "causal": cell.causal,
        "window_size": (cell.window_left, -1),
        "deterministic": cell.extra == "deterministic",
        "backend": backend,
    }

    def attention(q: Array, k: Array, v: Array, fixed: dict[str, Any]) -> Array:
        if not cell.lengths:
            return flash_attn_func(q, k, v, bias=fixed["bias"], dropout_rng=fixed["key"], **options)
        starts = fixed["starts"]
        return flash_attn_varlen_func(q, k, v, starts, starts, None, None, **options)

    return attention


def _jax_nn(cell: Cell, implementation: Any) -> Attention | None:
    """None if `jax.nn.dot_product_attention` does not offer what the cell needs."""
    windowed = cell.window_left >= 0
    if cell.extra not in ("", "bias") or (windowed and not cell.causal):
        return None
    if cell.causal and cell.seqlen_q != cell.seqlen_k:  # it aligns top-left
        return None
    return lambda q, k, v, fixed: jax.nn.dot_product_attention(
        q,
        k,
        v,
        fixed["bias"],
        is_causal=cell.causal,
        local_window_size=(cell.window_left, 0) if windowed else None,
        implementation=implementation,
    )
