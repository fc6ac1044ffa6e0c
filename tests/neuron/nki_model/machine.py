"""The cores of one launch: their memory, their turns, and the record of what they did."""

import collections
import threading
import weakref

import numpy as np

PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
# Bytes of SBUF per partition, and the most cores in a logical core.
GENERATIONS = {"trn1": (192 * 1024, 1), "trn2": (224 * 1024, 2)}


class Violation(Exception):
    """The kernel did something that NKI forbids or leaves undefined."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Pool:
    """On-chip memory. A tile occupies it for as long as Python refers to the tile.

    That is never shorter than the tile is live, but it ignores fragmentation.
    """

    def __init__(self, name, capacity):
        self.name, self.capacity, self.used, self.peak = name, capacity, 0, 0

    def take(self, amount):
        require(self.used + amount <= self.capacity, f"{self.name} capacity exceeded")
        self.used += amount
        self.peak = max(self.peak, self.used)

    def release(self, amount):
        self.used -= amount


class Rehearsal:
    """One pass through a loop's body that has no effect, as when the compiler traces it."""

    def __init__(self):
        self.written, self.meets_unknown = weakref.WeakSet(), False


class Core:
    def __init__(self, chip, index):
        self.chip, self.index = chip, index
        self.sbuf = Pool("SBUF", GENERATIONS[chip.generation][0])
        self.psum = Pool("PSUM", PSUM_BANKS)
        self.shared_allocations = 0
        self.control_flow = []  # each loop's trip count, and each barrier's tensor
        self.scopes = [object()]  # the kernel, then the loop iteration under way
        self.accumulator = None  # the vector engine's: an operator, and what it has reduced so far
        self.tape = None  # the calls of that iteration, if it is being recorded

        # The rest serves a trace.
        self.program = collections.Counter()  # by name, with a loop's body counted once
        self.work = collections.Counter()  # as executed, in the units of `costs`
        self.executions = 1 if chip.traces else None  # of the instruction at hand; None: uncounted
        self.rehearsal = None
        self.reads_unknown = False  # of the instruction at hand

    def begin(self, name):
        self.reads_unknown = False
        if self.executions is not None:
            self.program[name] += 1

    def charge(self, resource, amount):
        if self.executions:
            self.work[resource] += amount * self.executions


class Chip:
    """Its cores take turns, each running until its next barrier."""

    def __init__(self, generation, cores, traces):
        require(1 <= cores <= GENERATIONS[generation][1], f"{generation} has no LNC {cores}")
        self.generation, self.traces = generation, traces
        self.cores = [Core(self, index) for index in range(cores)]
        self.shared = []  # the cores' n-th allocations in shared HBM are one tensor
        self._turns = [threading.Semaphore(index == 0) for index in range(cores)]
        self._finished, self._errors = [], []

    def run(self, program):
        """What the last core's `program()` returns."""
        threads = [threading.Thread(target=self._run_core, args=(x, program)) for x in self.cores]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        require(
            all(core.control_flow == self.cores[0].control_flow for core in self.cores),
            "loops must be equally long on every core, with the same barriers",
        )
        return self._finished[-1]

    def wait_for_others(self, core):
        require(not self._finished, "a core waits at a barrier that the other never reaches")
        self._hand_over(core)
        self._turns[core.index].acquire()
        require(not self._errors, "the other core failed")

    def _hand_over(self, core):
        self._turns[(core.index + 1) % len(self.cores)].release()

    def _run_core(self, core, program):
        self._turns[core.index].acquire()
        _thread.core, result = core, None
        try:
            with np.errstate(all="ignore"):
                result = None if self._errors else program()
        except Exception as error:
            self._errors.append(error)
        self._finished.append(result)
        self._hand_over(core)


_thread = threading.local()


def current_core():
    return _thread.core
