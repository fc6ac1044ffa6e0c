"""Decides what this machine builds, and records why. Internal."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from build_tools import compilers, headers, targets
from build_tools.compilers import Compiler
from build_tools.errors import BuildError
from build_tools.targets import Targets

FILTER_VARIABLE = "FLASH_ATTN_KERNELS"


@dataclass(frozen=True)
class Module:
    """One vendor's extension module."""

    architectures: tuple[str, ...]
    compiler: Compiler
    host_compiler: Compiler


@dataclass(frozen=True)
class Plan:
    modules: dict[str, Module]  # by vendor: "cuda", "hip"
    kernel_filter: str
    notices: tuple[str, ...]

    def requirements(self) -> list[str]:
        return ["cmake>=3.26", "ninja", *headers.REQUIREMENTS] if self.modules else []

    def record(self) -> dict[str, object]:
        """What is installed as flash_attn/_build_info.json. Needs the requirements installed."""
        notices = list(self.notices)
        jaxlib = None
        if self.modules and headers.xla_include():
            jaxlib = importlib.metadata.version("jaxlib")
        elif self.modules:
            notices.append("The JAX handlers were left out, as the build found no jaxlib.")
        modules = {
            vendor: {"architectures": module.architectures, "compiler": module.compiler.version}
            for vendor, module in self.modules.items()
        }
        return {"modules": modules, "jaxlib": jaxlib, "notices": notices}


def make_plan() -> Plan:
    """Raises BuildError if a target that was asked for cannot be built."""
    modules: dict[str, Module] = {}
    notices: list[str] = []
    vendors: list[tuple[str, Targets, Callable[[Targets, Compiler], Compiler]]] = [
        ("cuda", targets.cuda_targets(), _cuda_compiler),
        ("hip", targets.hip_targets(), _hip_compiler),
    ]
    for vendor, wanted, find_compiler in vendors:
        notices += wanted.notices
        if not wanted.architectures:
            continue
        names = ", ".join(wanted.architectures)
        try:
            host = compilers.find_host_compiler()
            modules[vendor] = Module(wanted.architectures, find_compiler(wanted, host), host)
        except BuildError as error:
            if wanted.asked_by:
                raise BuildError(
                    f"{wanted.asked_by} asks for {names}. {error}\n"
                    f"To install without these kernels, set {wanted.asked_by}=none."
                ) from None
            notices.append(f"No kernels were compiled for the {names} GPU found. {error}")

    if not modules and not notices:
        notices.append(
            "No kernels were compiled, as the build saw no GPU. To compile for one, reinstall "
            f"with {targets.CUDA_VARIABLE} or {targets.HIP_VARIABLE} set."
        )
    kernel_filter = _kernel_filter()
    if modules and kernel_filter:
        notices.append(f"Only kernels that match {FILTER_VARIABLE}={kernel_filter} were compiled.")
    return Plan(modules, kernel_filter, tuple(notices))


def _cuda_compiler(wanted: Targets, host: Compiler) -> Compiler:
    nvcc = compilers.find_nvcc(wanted.architectures, host)
    # An asked-for build may be meant for another machine, with another driver.
    if not wanted.asked_by:
        for driver_version in targets.query_nvidia_gpus("driver_version"):
            compilers.check_driver(nvcc, driver_version)
    return nvcc


def _hip_compiler(wanted: Targets, host: Compiler) -> Compiler:
    return compilers.find_hip_compiler(wanted.architectures)


def _kernel_filter() -> str:
    pattern = os.environ.get(FILTER_VARIABLE, "")
    try:
        re.compile(pattern)
    except re.error as error:
        raise BuildError(f"{FILTER_VARIABLE}={pattern} is no regular expression: {error}") from None
    return pattern
