"""Compiles each variant into a module of its own, from a scratch copy of the sources."""

from __future__ import annotations

import itertools
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from build_tools import audit, cmake
from build_tools.cuda_units import write
from build_tools.errors import BuildError
from build_tools.kernel_table import PASSES
from build_tools.plan import make_plan
from tools.sweep import MANIFEST, SHIPPED

SCRATCH = cmake.SOURCE / "build" / "sweep" / sys.implementation.cache_tag


@dataclass(frozen=True)
class Variant:
    name: str
    statements: str = ""  # C++ that changes `tiling`, given `pass`
    patch: Path | None = None


def listed(computes: str | None, settings: Sequence[str], patches: Sequence[Path]) -> list[Variant]:
    """The shipped code, every combination of the settings, and each patch."""
    variants = [Variant(SHIPPED)]
    if bool(settings) != bool(computes):
        raise ValueError("--set and --pass go together")
    if computes:
        for chosen in itertools.product(*map(_choices, settings)):
            body = " ".join(f"tiling.{assignment};" for assignment in chosen)
            statements = f"if (pass == Pass::{PASSES[computes]}) {{ {body} }}"
            variants.append(Variant(",".join(chosen), statements))
    return variants + [Variant(str(patch), patch=patch.resolve(strict=True)) for patch in patches]


def _choices(setting: str) -> list[str]:
    match = re.fullmatch(r"(\w+)=(\w+(?:,\w+)*)", setting)
    if match is None:
        raise ValueError(f"--set has {setting!r}, but takes the form block_columns=32,64")
    return [f"{match[1]}={value}" for value in match[2].split(",")]


def with_tiling_changed(header: str, backend: str, statements: str) -> str:
    """A tiling.h whose tiling_for() applies `statements` to what the shipped one gives."""
    return header.replace("Tiling tiling_for(", "Tiling shipped_tiling_for(") + (
        f"namespace flash::{backend} {{\n"
        "constexpr Tiling tiling_for(Pass pass, auto... rest) {\n"
        "  Tiling tiling = shipped_tiling_for(pass, rest...);\n"
        f"  {statements}\n  return tiling;\n}}\n}}\n"
    )


def build(folder: Path, backend: str, kernels: str, variants: Sequence[Variant]) -> None:
    """A variant that does not compile is left out, and one that fails the audit is marked."""
    plan = make_plan()
    if "cuda" not in plan.modules:
        raise BuildError(" ".join(plan.notices))
    pattern = f"^(?:{backend}/|decode/).*(?:{kernels})"
    plan = replace(plan, modules={"cuda": plan.modules["cuda"]}, kernel_filter=pattern)
    folder.mkdir(parents=True, exist_ok=True)
    entries: list[dict[str, str]] = []
    for number, variant in enumerate(variants):
        entry = {"name": variant.name}
        try:
            built = cmake.build(plan, SCRATCH, _sources(backend, variant))
            objects = [path for path in cmake.cuda_objects(built) if path.name.startswith(backend)]
            if not objects:
                raise ValueError(f"no {backend} kernel for these targets matches {kernels!r}")
            entry["module"] = f"variant{number}.so"
            shutil.copy(next(built.glob("_C_cuda*.so")), folder / entry["module"])
            audit.audit(objects)
        except BuildError as error:
            if variant.name == SHIPPED and "module" not in entry:
                raise
            entry["fault"] = (
                str(error).splitlines()[-1] if "module" in entry else "does not compile"
            )
        entries.append(entry)
    (folder / MANIFEST).write_text(json.dumps({"backend": backend, "variants": entries}, indent=2))
    for entry in entries:
        print(f"{entry['name']}: {entry.get('fault', 'built')}")


def _sources(backend: str, variant: Variant) -> Path:
    """The variant's csrc/. Files that did not change keep their times, and are not recompiled."""
    staged, sources = SCRATCH / "staged", SCRATCH / "csrc"
    shutil.rmtree(staged, ignore_errors=True)
    shutil.copytree(cmake.SOURCE / "csrc", staged / "csrc")
    if variant.statements:
        tiling = staged / "csrc" / "cuda" / backend / "tiling.h"
        tiling.write_text(with_tiling_changed(tiling.read_text(), backend, variant.statements))
    if (
        variant.patch
        and subprocess.run(["patch", "-tsNp1", "-i", variant.patch], cwd=staged).returncode
    ):
        raise ValueError(f"{variant.patch} does not apply to csrc/")
    _mirror(staged / "csrc", sources)
    return sources


def _mirror(origin: Path, copy: Path) -> None:
    wanted = {path.relative_to(origin) for path in origin.rglob("*") if path.is_file()}
    for path in list(copy.rglob("*")):
        if path.is_file() and path.relative_to(copy) not in wanted:
            path.unlink()
    for name in wanted:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        write(copy / name, (origin / name).read_text())
