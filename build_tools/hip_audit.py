"""Reads compiled HIP kernels, and finds what would make them slow or unloadable. Internal.

    python -m build_tools.hip_audit BUNDLE...

The build leaves a bundle for each kernel, as build/**/csrc/hip/*.hipfb.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from build_tools import hip, hip_kernels, hip_loops
from build_tools.errors import BuildError
from build_tools.hip_loops import Opcodes

# The most other vector instructions that a steady loop may have for each matrix instruction.
BUDGETS = {
    ("forward_bf16_d128_plain", "gfx942"): 3,
    ("forward_bf16_d128_plain", "gfx950"): 5,
    # Twice as many if the compiler cannot tell that a wave's lanes take the same options.
    ("dkv_bf16_d128_general", "gfx942"): 3,
}
_WITH_MASKS = {row.name for row in hip_kernels.KERNELS if "mask" in row.features}


@dataclass(frozen=True)
class CodeObject:
    """One kernel, compiled for one architecture."""

    name: str
    architecture: str
    vector_registers: int
    lds_bytes: int
    scratch_bytes: int
    opcodes: Opcodes
    steady_tile: Opcodes

    def faults(self) -> list[str]:
        limit = hip.LDS_BYTES[self.architecture]
        faults = []
        tile, budget = self.steady_tile, BUDGETS.get((self.name, self.architecture))
        if not tile.matrix and all(self.name != each.name for each in hip_kernels.HELPERS):
            faults.append("has no loop of matrix instructions, or another loop inside it")
        if budget and tile.other_vector > budget * tile.matrix:
            faults.append(
                f"has {tile.other_vector} other vector instructions to {tile.matrix} matrix ones "
                f"in its steady loop, and the budget is {budget} for each"
            )
        if self.scratch_bytes:
            faults.append(f"uses {self.scratch_bytes} bytes of scratch")
        if self.lds_bytes > limit:
            faults.append(f"uses {self.lds_bytes} bytes of LDS, and the limit is {limit}")
        if self.opcodes.starting("flat_load"):
            faults.append("has flat loads, which LDS reads wait for, so that nothing is prefetched")
        return [f"{self.name} for {self.architecture} {fault}" for fault in faults]


def read_bundle(bundle: Path, compiler: Path) -> list[CodeObject]:
    def run(tool: str, *arguments: str | Path) -> str:
        command = [hip.companion(compiler, tool), *arguments]
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode:
            raise BuildError(f"{tool} could not read {bundle}: {answer.stderr.strip()}")
        return answer.stdout

    bundler = ("clang-offload-bundler", "--type=o", f"--input={bundle}")
    objects = []
    with tempfile.TemporaryDirectory() as folder:
        elf = Path(folder, "kernel.co")
        for target in sorted(re.findall(r"^hip\S+", run(*bundler, "--list"), re.MULTILINE)):
            run(*bundler, "--unbundle", f"--targets={target}", f"--output={elf}")
            notes = dict(re.findall(r"\.(\w+): +(\S+)", run("llvm-readelf", "--notes", elf)))
            instructions = hip_loops.parse(run("llvm-objdump", "-d", elf))
            name = notes["symbol"].removesuffix(".kd")
            objects.append(
                CodeObject(
                    name=name,
                    architecture=target.rpartition("-")[2],
                    vector_registers=int(notes["vgpr_count"]),
                    lds_bytes=int(notes["group_segment_fixed_size"]),
                    scratch_bytes=int(notes["private_segment_fixed_size"]),
                    opcodes=Opcodes(each.text for each in instructions),
                    steady_tile=hip_loops.steady_tile(instructions, name in _WITH_MASKS),
                )
            )
    return objects


def audit(bundles: list[Path]) -> None:
    """Prints a line for each kernel, and raises BuildError with every fault."""
    compiler = hip.find_compiler()
    if compiler is None:
        raise BuildError("No HIP compiler was found, and the audit needs its LLVM tools.")
    faults = []
    print("arch    registers    LDS  scratch | a steady tile: matrix  vector  LDS | kernel")
    for bundle in bundles:
        for code in read_bundle(bundle, compiler):
            tile = code.steady_tile
            print(
                f"{code.architecture:8}{code.vector_registers:9}{code.lds_bytes:7}"
                f"{code.scratch_bytes:9} |{tile.matrix:22}{tile.other_vector:8}"
                f"{tile.starting('ds_'):5} | {code.name}"
            )
            faults += code.faults()
    if faults:
        raise BuildError("\n".join(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description="Audits compiled HIP kernels.")
    parser.add_argument("bundles", nargs="+", type=Path)
    try:
        audit(parser.parse_args().bundles)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
