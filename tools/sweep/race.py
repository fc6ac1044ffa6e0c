"""Verifies and times the built variants by the benchmark's method, and ranks them."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from flash_attn.backends import selection
from flash_attn.backends.native import nvidia
from flash_attn.backends.native.backend import NativeBackend
from flash_attn.bench import cells, measure
from flash_attn.bench.cell import Cell
from flash_attn.bench.results import Result, Settings
from tools.sweep import MANIFEST, SHIPPED


def run(arguments: argparse.Namespace) -> int:
    if arguments.rounds < 1:
        raise ValueError(f"--rounds is {arguments.rounds}, but must be at least 1")
    chosen = _cells(arguments)
    manifest = json.loads((arguments.folder / MANIFEST).read_text())
    name, builds = manifest["backend"], {}
    for variant in manifest["variants"]:
        if "fault" in variant:
            print(f"{variant['name']}: {variant['fault']}")
        if "module" in variant:
            backend = load(name, arguments.folder / variant["module"])
            builds[variant["name"]] = partial(selection.substitute, name, backend)

    settings = Settings(arguments.device, tuple(arguments.peers), arguments.rounds, name)
    results = []
    for cell in chosen:
        results.append(measure.measure(cell, "rested", settings, builds))
        print(describe(results[-1]), flush=True)
        if not measure.device_works(arguments.device):
            print("A variant has faulted the GPU, so the other cells cannot run.")
            break
    print(ranking(results))
    return int(any(result.failures for result in results))


def load(name: str, path: Path) -> NativeBackend:
    # A package name of its own keeps Python from taking it for a module that is loaded already.
    spec = importlib.util.spec_from_file_location(f"{path.stem}._C_cuda", path)
    assert spec is not None and spec.loader is not None
    backend = type(getattr(nvidia, name))(name, "cuda")
    backend.module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(backend.module)
    return backend  # type: ignore[no-any-return]


def _cells(arguments: argparse.Namespace) -> list[Cell]:
    chosen = [cell for text in arguments.shape for cell in cells.parse_shape(text, arguments.dtype)]
    chosen += [
        cell.in_dtype(arguments.dtype)
        for cell in cells.gpu_cells()
        if any(re.search(pattern, cell.name) for pattern in arguments.filter)
    ]
    if chosen := [cell for cell in chosen if cell.group in arguments.groups]:
        return chosen
    raise ValueError("no cell was chosen; give a filter or --shape")


def describe(result: Result) -> str:
    times = sorted((microseconds, name) for name, microseconds in result.times_us.items())
    lines = [f"  {microseconds:10.1f} us  {name}" for microseconds, name in times]
    lines += [f"  {'failed':>13}  {name}: {reason}" for name, reason in result.failures.items()]
    return "\n".join([f"{result.cell.name} {result.cell.group}", *lines])


def ranking(results: Sequence[Result]) -> str:
    """Only what ran in every cell is ranked, so that the means can be compared."""
    timed = [result.times_us for result in results if SHIPPED in result.times_us]
    rows = []
    for name in set.intersection(*map(set, timed)) if timed else ():
        speeds = [times[SHIPPED] / times[name] for times in timed]
        rows.append((geometric_mean(speeds), min(speeds), name))
    lines = [f"  {mean:6.3f} {low:6.3f}  {name}" for mean, low, name in sorted(rows, reverse=True)]
    title = f"Speed against the shipped code in {len(timed)} cells, geometric mean and lowest:"
    return "\n".join([title, *lines])
