"""nki.language: dtypes, memories, operators, allocation and loops."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import memory, replay
from .machine import Rehearsal, current_core, require
from .scalars import Scalar

float32, float16, bfloat16 = memory.FLOATS
int32, uint32, uint8 = memory.INTEGERS
sbuf, psum, shared_hbm, private_hbm = (
    memory.SBUF,
    memory.PSUM,
    memory.SHARED_HBM,
    memory.PRIVATE_HBM,
)
NkiTensor = memory.Tensor


class Kind(enum.Enum):
    ARITHMETIC = enum.auto()
    BITWISE = enum.auto()
    ACTIVATION = enum.auto()


class Op(NamedTuple):
    kind: Kind
    function: Callable


def _logical_right_shift(bits, count):
    return (bits.view(f"u{bits.itemsize}") >> np.asarray(count, np.uint8)).view(bits.dtype)


add = Op(Kind.ARITHMETIC, np.add)
subtract = Op(Kind.ARITHMETIC, np.subtract)
multiply = Op(Kind.ARITHMETIC, np.multiply)
maximum = Op(Kind.ARITHMETIC, np.maximum)
minimum = Op(Kind.ARITHMETIC, np.minimum)
equal = Op(Kind.ARITHMETIC, np.equal)
not_equal = Op(Kind.ARITHMETIC, np.not_equal)
less = Op(Kind.ARITHMETIC, np.less)
less_equal = Op(Kind.ARITHMETIC, np.less_equal)
greater = Op(Kind.ARITHMETIC, np.greater)
greater_equal = Op(Kind.ARITHMETIC, np.greater_equal)
bitwise_and = Op(Kind.BITWISE, np.bitwise_and)
bitwise_or = Op(Kind.BITWISE, np.bitwise_or)
bitwise_xor = Op(Kind.BITWISE, np.bitwise_xor)
left_shift = Op(Kind.BITWISE, np.left_shift)
right_shift = Op(Kind.BITWISE, _logical_right_shift)
abs = Op(Kind.ACTIVATION, np.abs)
copy = Op(Kind.ACTIVATION, np.asarray)
exp = Op(Kind.ACTIVATION, np.exp)
log = Op(Kind.ACTIVATION, np.log)
tanh = Op(Kind.ACTIVATION, np.tanh)


def ndarray(shape, dtype, buffer=sbuf, name="", address=None):
    return memory.allocate(tuple(shape), dtype, buffer, address)


def ds(start, size):
    return memory.DynamicSlice(start, size)


def program_id(axis=0):
    require(axis == 0, "the launch grid has one axis")
    return current_core().index


def num_programs(axes=0):
    require(axes == 0, "the launch grid has one axis")
    return len(current_core().chip.cores)


def fori_loop(lower, upper, body_fun, step=1):
    require(type(step) is int and step > 0, "a loop's step must be a positive constant")
    core = current_core()
    require(len(core.scopes) == 1, "AWS lists nested loops on the device as a known issue")
    bounds = [getattr(bound, "hidden_value", bound) for bound in (lower, upper)]
    require(None not in bounds, "the trace does not know how long a loop is")
    require(max(bounds) < 2**31, "a loop counts in 32 bits")
    indices = range(*bounds, step)
    core.control_flow.append(len(indices))
    core.begin("fori_loop")
    if core.chip.traces and not _rehearse(core, body_fun, len(indices)):
        indices = ()
    executions, core.executions = core.executions, None
    if core.chip.traces or len(indices) < replay.LEAST_ITERATIONS:
        for index in indices:
            _iterate(core, body_fun, Scalar(index))
    else:
        _record_and_replay(core, body_fun, indices)
    core.executions = executions


def _rehearse(core, body, count):
    """Counts a body once for all iterations. Says whether their values can be worked out too."""
    rehearsal = core.rehearsal = Rehearsal()
    core.executions = count
    _iterate(core, body, Scalar(None))
    core.rehearsal, core.executions = None, 1
    for storage in rehearsal.written if rehearsal.meets_unknown else ():
        storage.known = False
    return not rehearsal.meets_unknown


def _record_and_replay(core, body, indices):
    """Records the second iteration, since the first may find tiles that are not written yet."""
    _iterate(core, body, Scalar(indices[0]))
    index = Scalar(indices[1])
    tape = core.tape = []
    _iterate(core, body, index)
    core.tape = None
    for index.hidden_value in indices[2:]:
        for call in tape:
            call()


def _iterate(core, body, index):
    core.scopes.append(object())
    core.accumulator = None
    require(body(index) is None, "a loop body cannot return a value")
    core.scopes.pop()
