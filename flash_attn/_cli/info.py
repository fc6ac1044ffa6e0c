"""`flash-attn info`: what was built, which devices there are, and where calls go. Internal."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
from collections import Counter
from pathlib import Path

import flash_attn
from flash_attn._cli import flags
from flash_attn._core import extension
from flash_attn._core.checks import MAX_ROWS
from flash_attn._core.environment import forced_backend, is_preference

SUMMARY = "Show the built kernels, the devices, and which backend a call gets and why."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kernels", action="store_true", help="name every built kernel")
    add("--device", help="explain a call on this device only")
    add("--dtype", choices=("bfloat16", "float16", "float32", "float64"), default="bfloat16")
    add("--head-dim", type=int, default=128)


def run(arguments: argparse.Namespace) -> int:
    flags.check_count("--head-dim", arguments.head_dim, MAX_ROWS)
    package = Path(flash_attn.__file__).parent
    print(f"flash-attn {_version('flash-attn')}, imported from {package}")
    print(", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "jax")))
    _print_build(package / "_build_info.json", arguments.kernels)
    if importlib.util.find_spec("torch") is None:
        print("\nDevices and backends are listed once torch is installed.")
    else:
        _print_devices(arguments)
    return 0


def _print_build(record_path: Path, name_kernels: bool) -> None:
    print("\nBuild")
    if not record_path.exists():
        print("  This is a source folder that pip has not built.")
    record = json.loads(record_path.read_text()) if record_path.exists() else {}
    for vendor in ("cuda", "hip"):
        built = record.get("modules", {}).get(vendor)
        if built:
            print(f"  {vendor}: for {', '.join(built['architectures'])}, by {built['compiler']}")
        if module := extension.load(vendor):
            kernels = [row[:2] for row in module.kernel_table()]
            for backend, count in Counter(backend for backend, _ in kernels).items():
                print(f"    {count} {backend} kernels")
            for backend, name in kernels if name_kernels else ():
                print(f"      {backend} {name}")
        elif built:
            print(f"    {extension.absence(vendor)}")
    if record.get("jaxlib"):
        print(f"  JAX handlers: for jaxlib {record['jaxlib']} or later")
    for notice in record.get("notices", ()):
        print(f"  {notice}")


def _print_devices(arguments: argparse.Namespace) -> None:
    import torch

    from flash_attn._problem import Problem
    from flash_attn._verify import devices
    from flash_attn.backends import selection

    dtype, head_dim = getattr(torch, arguments.dtype), arguments.head_dim
    problem = Problem(scale=head_dim**-0.5, upper=0)
    for device in [devices.choose(arguments.device)] if arguments.device else devices.present():
        name, architecture = devices.describe(device)
        print(f"\nDevice {device}: {name} [{architecture}]")
        print(f"  A causal {arguments.dtype} call with head size {head_dim}:")
        x = torch.zeros((), dtype=dtype, device=device).expand(1, 128, 2, head_dim)
        taken = False
        for backend, refusal, *_ in selection.explain(x, x, x, problem):
            verdict = "could take it, but is slower" if taken else "takes it"
            print(f"    {backend}: {f'refuses: {refusal}' if refusal else verdict}")
            taken = taken or not refusal
    if forced := forced_backend():
        print(f"\nFLASH_ATTN_BACKEND {'prefers' if is_preference(forced) else 'forces'} {forced}.")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
