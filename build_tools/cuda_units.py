"""Generates the CUDA attention kernels' sources, and tells CMake each one's targets. Internal.

python -m build_tools.cuda_units FOLDER TARGETS SM80_TARGETS FILTER
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from build_tools import sm80_kernels, sm90_kernels
from build_tools.kernel_table import write
from build_tools.targets import HOPPER

_NOTHING = "^$"
# These have 99 KB of shared memory. PTX is compiled in full, as it may run on any later GPU.
_COMPACT_TARGETS = ("sm_86", "sm_89", "sm_120", "sm_121")


def generate(
    folder: Path, targets: Sequence[str], sm80_targets: Sequence[str], only: str
) -> dict[Path, list[str]]:
    """Each source with its targets. A family without a target still gets its empty table."""
    roomy_targets = [target for target in sm80_targets if target not in _COMPACT_TARGETS]
    hopper = sm90_kernels.generate(folder, only if HOPPER in targets else _NOTHING)
    units = {source: [HOPPER] for source in hopper}
    for source in sm80_kernels.generate(folder, only if sm80_targets else _NOTHING):
        units[source] = roomy_targets if source.stem.endswith("roomy") else list(sm80_targets)
    return units


def main(folder: str, targets: str, sm80_targets: str, only: str) -> None:
    lists = [names.replace(";", " ").split() for names in (targets, sm80_targets)]
    units = generate(Path(folder), lists[0], lists[1], only)
    calls = [f'flash_compile_for("{";".join(to)}" [[{source}]])\n' for source, to in units.items()]
    write(Path(folder, "units.cmake"), "".join(calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
