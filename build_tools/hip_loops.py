"""Counts what a wave executes in a HIP kernel's steady loop. Internal."""

from __future__ import annotations

import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter

from build_tools.control_flow import ControlFlow
from build_tools.sass import Instruction

MATRIX = ("v_mfma", "v_wmma")

_LINE = re.compile(r"^\t(\w+)([^/]*)// (\w+):(?:.*<\w+\+0x(\w+)>)?", re.MULTILINE)


class Opcodes(Counter[str]):
    def starting(self, *prefixes: str) -> int:
        return sum(count for opcode, count in self.items() if opcode.startswith(prefixes))

    @property
    def matrix(self) -> int:
        return self.starting(*MATRIX)

    @property
    def other_vector(self) -> int:
        return self.starting("v_") - self.matrix


def parse(disassembly: str) -> list[Instruction]:
    """llvm-objdump's listing of one kernel. `text` is the opcode, in AMD's words."""
    lines = _LINE.findall(disassembly)
    origin = int(lines[0][2], 16)
    instructions = []
    for opcode, _, address, target in lines:
        # Code under a mask of lanes counts as executed: only an empty mask would skip it.
        jumps = "branch" in opcode and opcode != "s_cbranch_execz"
        kind = "BRA" if jumps else "EXIT" if opcode == "s_endpgm" else opcode
        leads_to = int(target, 16) if jumps else None
        instructions.append(
            Instruction(int(address, 16) - origin, kind, leads_to, "cbranch" in opcode, opcode)
        )
    return instructions


def steady_tile(instructions: list[Instruction], takes_masks: bool = False) -> Opcodes:
    """The cheapest turn of the main loop that has all its matrix instructions.

    That is a tile with no mask, no option and no rescaling. It is empty if there is no such loop,
    or another inside it, as when the compiler retries an atomic or serialises a buffer load. Only
    a kernel that `takes_masks` may have others, which hold neither and which a turn can pass by.
    """
    flow = ControlFlow(instructions)
    opcodes = {each.address: each.text for each in instructions}
    loops = flow.innermost_loops({at for at, name in opcodes.items() if name.startswith(MATRIX)})
    if not loops:
        return Opcodes()
    loop = max(loops, key=len)
    # Every turn passes each barrier, so the loop can be cut open at one.
    cut = max(at for at in loop if opcodes[at].startswith("s_barrier"))
    accesses = {at for at in loop if re.match(r"buffer_load|\w+_atomic", opcodes[at])}
    order = _order_around_loops(flow, loop, cut)
    if len(order) < len(loop) and (not takes_masks or flow.innermost_loops(accesses, loop - {cut})):
        return Opcodes()

    worth, previous = {cut: (0, 0)}, {}
    for at in order:
        if sources := [x for x in flow.predecessors[at] if x in worth]:
            previous[at] = max(sources, key=worth.__getitem__)
            (matrix, thrift), own = worth[previous[at]], Opcodes([opcodes[at]])
            worth[at] = (matrix + own.matrix, thrift - own.other_vector)
    if cut not in previous:
        return Opcodes()

    turn, step = Opcodes([opcodes[cut]]), previous[cut]
    while step != cut:
        turn[opcodes[step]] += 1
        step = previous[step]
    return turn if turn.matrix == Opcodes(opcodes[at] for at in loop).matrix else Opcodes()


def _order_around_loops(flow: ControlFlow, loop: set[int], cut: int) -> list[int]:
    """One turn of `loop` that ends with `cut`, without the loops inside it."""
    while True:
        before = {at: [x for x in flow.predecessors[at] if x in loop and x != cut] for at in loop}
        try:
            order = list(TopologicalSorter(before).static_order())
        except CycleError as error:
            loop = loop - set(error.args[1])
        else:
            return sorted(order, key=lambda at: at == cut)
