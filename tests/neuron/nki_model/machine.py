"""The cores of one launch, and how much of their memory is in use."""

import contextlib
import threading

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


class Core:
    def __init__(self, chip, index):
        self.chip, self.index = chip, index
        self.sbuf = Pool("SBUF", GENERATIONS[chip.generation][0])
        self.psum = Pool("PSUM", PSUM_BANKS)
        self.shared_allocations = 0
        self.trip_counts = []
        self.scopes = [object()]  # the kernel, then each loop iteration under way
        self.matmuls = 0


class Chip:
    def __init__(self, generation, cores):
        require(1 <= cores <= GENERATIONS[generation][1], f"{generation} has no LNC {cores}")
        self.generation = generation
        self.cores = [Core(self, index) for index in range(cores)]
        self.shared = []  # the cores' n-th allocations in shared HBM are one tensor


_thread = threading.local()


def current_core():
    return _thread.core


@contextlib.contextmanager
def running(core):
    _thread.core = core
    try:
        yield
    finally:
        del _thread.core
