"""nki.language: dtypes, memories, operators, allocation and loops."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import memory
from .machine import current_core, require

float32, float16, bfloat16 = memory.FLOATS
int32, uint32, uint8 = memory.INTEGERS
sbuf, psum, shared_hbm = memory.SBUF, memory.PSUM, memory.SHARED_HBM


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
equal = Op(Kind.ARITHMETIC, np.equal)
not_equal = Op(Kind.ARITHMETIC, np.not_equal)
less = Op(Kind.ARITHMETIC, np.less)
greater_equal = Op(Kind.ARITHMETIC, np.greater_equal)
bitwise_and = Op(Kind.BITWISE, np.bitwise_and)
bitwise_xor = Op(Kind.BITWISE, np.bitwise_xor)
right_shift = Op(Kind.BITWISE, _logical_right_shift)
abs = Op(Kind.ACTIVATION, np.abs)
exp = Op(Kind.ACTIVATION, np.exp)
log = Op(Kind.ACTIVATION, np.log)
tanh = Op(Kind.ACTIVATION, np.tanh)


def ndarray(shape, dtype, buffer=sbuf, name=""):
    return memory.Tensor.allocate(tuple(shape), dtype, buffer)


def program_id(axis=0):
    require(axis == 0, "the launch grid has one axis")
    return current_core().index


def num_programs(axes=0):
    require(axes == 0, "the launch grid has one axis")
    return len(current_core().chip.cores)


def fori_loop(lower, upper, body_fun, step=1):
    require(type(step) is int and step > 0, "a loop's step must be a positive constant")
    core = current_core()
    require(len(core.scopes) == 1, "nested loops on the device are not modelled")
    indices = range(lower, upper, step)
    core.trip_counts.append(len(indices))
    for index in indices:
        core.scopes.append(object())
        require(body_fun(memory.Scalar(index)) is None, "a loop body cannot return a value")
        core.scopes.pop()
