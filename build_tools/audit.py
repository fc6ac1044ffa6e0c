"""Finds what makes a CUDA kernel slow without making it wrong, and lists registers. Internal.

    python -m build_tools.audit OBJECT...

The compiler's messages are read from OBJECT.log, where the build keeps them.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from build_tools.errors import BuildError
from build_tools.sass import Instruction, Kernel, read_kernels

MATRIX_OPCODES = {"HGMMA", "QGMMA", "HMMA"}
SPILL_OPCODES = {"LDL", "STL"}
# C7510 to C7515 give the reasons for serialising wgmma.
SLOW_CODE_MESSAGE = re.compile(r"C751[0-5]|wgmma.* serialized|setmaxnreg.* ignored")


def audit(objects: Sequence[Path]) -> None:
    """Prints a line for each kernel, and raises BuildError with every fault."""
    faults: list[str] = []
    count = 0
    print("arch     registers  stack  kernel")
    for path in objects:
        log = path.with_name(path.name + ".log")
        if not log.exists():
            raise BuildError(f"{log} is missing: it must hold the compiler's messages.")
        faults += [line for line in log.read_text().splitlines() if SLOW_CODE_MESSAGE.search(line)]
        for kernel in read_kernels(path):
            count += 1
            name = _demangle(kernel.name)
            print(f"{kernel.architecture:8} {kernel.registers:9} {kernel.stack_bytes:6}  {name}")
            if spills := steady_spills(kernel):
                faults.append(
                    f"{name} ({kernel.architecture}) spills registers in a steady loop: "
                    f"{len(spills)} LDL or STL, the first at {spills[0].address:#x}"
                )
    if count == 0:
        faults.append("There is no kernel to audit.")
    if faults:
        raise BuildError("\n".join(["The audit of compiled code failed:", *faults]))


def steady_spills(kernel: Kernel) -> list[Instruction]:
    """Local-memory traffic in any loop that multiplies matrices and holds no other such loop."""
    matrix = {i.address for i in kernel.instructions if i.opcode in MATRIX_OPCODES}
    spills = [i for i in kernel.instructions if i.opcode in SPILL_OPCODES]
    if not (matrix and spills):
        return []
    multiplying = [loop for loop in natural_loops(kernel.instructions) if loop & matrix]
    steady = [loop for loop in multiplying if not any(inner < loop for inner in multiplying)]
    return [spill for spill in spills if any(spill.address in loop for loop in steady)]


def natural_loops(instructions: list[Instruction]) -> list[set[int]]:
    """The addresses in each loop.

    A backward branch alone proves nothing: ptxas moves cold code, such as the retry of a barrier
    wait, to the end and jumps back from there. So a branch closes a loop only if every path to it
    passes through its target.
    """
    predecessors: dict[int, list[int]] = defaultdict(list)
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        if instruction.target is not None:
            predecessors[instruction.target].append(instruction.address)
        leaves = instruction.opcode in ("BRA", "EXIT", "RET") and not instruction.conditional
        if following and not leaves:
            predecessors[following.address].append(instruction.address)

    loops: dict[int, set[int]] = defaultdict(set)
    for branch in instructions:
        header = branch.target
        if header is None or header > branch.address:
            continue
        body, pending = {header}, [branch.address]
        while pending:
            address = pending.pop()
            if address not in body:
                body.add(address)
                pending += predecessors[address]
        if instructions[0].address not in body - {header}:
            loops[header] |= body
    return list(loops.values())


def _demangle(name: str) -> str:
    if shutil.which("c++filt") is None:
        return name
    return subprocess.check_output(["c++filt", "--no-params", name], text=True).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Audit compiled CUDA kernels.")
    parser.add_argument("objects", nargs="+", type=Path)
    try:
        audit(parser.parse_args().objects)
    except BuildError as error:
        sys.exit(str(error))
