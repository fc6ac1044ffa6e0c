"""Which cases of a test marked `sampled` are left to the slow run."""

import math
import zlib
from collections import defaultdict


def unsampled(items, backend_of):
    """`sampled(n)` spares one case in n, and at least one, of each test on each backend."""
    groups = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            groups[item.parent, item.originalname, backend_of(item), mark.args[0]].append(item)
    for (*_, one_in), cases in groups.items():
        # Every nth case could miss a whole value of a grid's parameter.
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        yield from cases[math.ceil(len(cases) / one_in) :]
