"""Finds the loops in a kernel's machine code. Internal.

A backward branch proves nothing: ptxas moves cold code, such as the retry of a barrier wait, to
the end and jumps back from there, and it enters some loops in their middle. So a loop here is a
set of instructions that all reach each other.
"""

from __future__ import annotations

from build_tools.sass import Instruction

Edges = dict[int, list[int]]


class ControlFlow:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.successors: Edges = {instruction.address: [] for instruction in instructions}
        self.predecessors: Edges = {instruction.address: [] for instruction in instructions}
        for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
            leaves = instruction.opcode in ("BRA", "EXIT", "RET") and not instruction.conditional
            for target in (instruction.target, None if leaves else following and following.address):
                if target in self.predecessors:
                    self.successors[instruction.address].append(target)
                    self.predecessors[target].append(instruction.address)

    def innermost_loops(self, marks: set[int], within: set[int] | None = None) -> list[set[int]]:
        """The addresses of each loop that holds a marked address, and no smaller such loop."""
        within = set(self.successors) if within is None else within
        loops = []
        pending = marks & within
        while pending:
            mark = pending.pop()
            loop = _reach(mark, self.successors, within) & _reach(mark, self.predecessors, within)
            if loop:
                pending -= loop
                # What still cycles without the loop's entries is a loop inside it.
                entries = {a for a in loop if not loop.issuperset(self.predecessors[a])}
                loops += self.innermost_loops(marks, loop - (entries or {min(loop)})) or [loop]
        return loops


def _reach(start: int, edges: Edges, within: set[int]) -> set[int]:
    """Where one or more steps lead."""
    reached: set[int] = set()
    pending = list(edges[start])
    while pending:
        address = pending.pop()
        if address in within and address not in reached:
            reached.add(address)
            pending += edges[address]
    return reached
