"""Integers that only the device knows."""

import operator

from .machine import current_core, require
from .replay import compute


def _arithmetic(function):
    def evaluate(*operands):
        left, right = (getattr(each, "hidden_value", each) for each in operands)
        value = None if left is None or right is None else function(left, right)
        require(value is None or -(2**31) <= value < 2**31, "a scalar wrapped")
        return value

    def method(self, other):
        require(type(other) in (int, Scalar), "a scalar meets only scalars and ints")
        current_core().begin("scalar_alu")
        return Scalar.computed(lambda: evaluate(self, other))

    return method


class Scalar:
    """An NkiScalar: it can index a tensor, but the tracing Python cannot see its value.

    In a trace, the model may not know the value either.
    """

    def __init__(self, value):
        self.hidden_value = value

    @staticmethod
    def computed(function):
        scalar = Scalar(None)
        compute(lambda: setattr(scalar, "hidden_value", function()))
        return scalar

    def _no_value(self, *_):
        require(False, "a scalar on the device has no Python value")

    __bool__ = __int__ = __index__ = __float__ = __eq__ = _no_value
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
