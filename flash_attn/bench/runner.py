"""Measures cells in a child process, so that a device fault costs one cell. Internal."""

from __future__ import annotations

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any

from flash_attn.bench.cell import Cell
from flash_attn.bench.results import OURS, Machine, Result, Settings


class Runner:
    def __init__(self, jax: bool = False) -> None:
        self._module = "flash_attn.bench.jax_mode" if jax else "flash_attn.bench.measure"
        self._pool: ProcessPoolExecutor | None = None

    def describe(self, device: str | None, backend: str | None) -> Machine:
        return self._call("describe", device, backend)

    def measure(self, cell: Cell, method: str, settings: Settings) -> Result:
        result = Result(cell, method, failures={OURS: "the measuring process died"})
        try:
            result = self._call("measure", cell, method, settings)
            if result.failures and not self._call("device_works", settings.device):
                self.close()
        except BrokenProcessPool:
            self.close()
        if culprit := result.faulted_by:
            self.close()
            others = tuple(peer for peer in settings.peers if peer != culprit)
            why = result.failures[culprit]
            result = self.measure(cell, method, replace(settings, peers=others))
            result.failures[culprit] = why
        return result

    def close(self) -> None:
        """Ends the child. The next call starts another."""
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _call(self, function: str, *arguments: object) -> Any:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pool.submit(_in_child, self._module, function, *arguments).result()


def _in_child(module: str, function: str, *arguments: object) -> Any:
    # By name, so that only the child pays for importing torch.
    return getattr(importlib.import_module(module), function)(*arguments)
