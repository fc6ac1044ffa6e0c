"""Records the NumPy calls of one iteration of a loop, so that the later ones only repeat them.

What an instruction checks of shapes, dtypes and tiles is the same in each iteration. Whatever
depends on values, as every access to HBM does, goes through `compute` and is checked each time.
"""

import functools
import operator

import numpy as np

from .machine import current_core

# A recording keeps every intermediate result of the body, which does not pay in a short loop.
LEAST_ITERATIONS = 4


def compute(function, *arguments):
    """Calls `function`. Each replay calls it again, and refreshes the array that it returned."""
    result, tape = function(*arguments), current_core().tape
    if tape is None:
        return result
    if result is None:
        tape.append(functools.partial(function, *arguments))
    elif isinstance(function, np.ufunc):
        tape.append(functools.partial(function, *arguments, out=result))
    elif not (arguments and np.may_share_memory(result, arguments[0])):  # a view needs nothing
        tape.append(lambda: operator.setitem(result, ..., function(*arguments)))
    return result


def assign(target, values):
    compute(operator.setitem, target, ..., values)


def cast(values, dtype):
    if values.dtype == dtype:
        return values
    result = np.empty_like(values, dtype)
    assign(result, values)
    return result
