"""What conformance asserts, as plain functions that emulated backends can call too.

A backend is given by name. `selection.substitute` puts an emulated one under its name.
"""

import torch

from flash_attn import _cases, _oracle
from flash_attn._arguments import lse_dtype
from flash_attn.backends import selection


def poison_free_memory(device):
    """Leaves NaN in the blocks that the allocator hands out next, so unwritten results show."""
    sizes = [1 << 10, 1 << 14, 1 << 17] * 4
    if torch.device(device).type != "cpu":
        sizes += [1 << 18] * 16 + [1 << 25]
    blocks = [torch.full((size,), -1, dtype=torch.int32, device=device) for size in sizes]
    del blocks


def load(name):
    backend = selection.load(name)
    assert not isinstance(backend, str), backend
    return backend


def check_case(case, backend, device="cpu", backward=True):
    """Runs a case through the public functions if they can express it, else on the backend."""
    inputs = _cases.build(case, device)
    poison_free_memory(device)
    if case.public:
        with selection.record() as runs:
            results, inputs = _cases.run_public(case, inputs, backend, backward)
        assert runs == [("forward", backend), ("backward", backend)][: 1 + backward]
    else:
        results = _cases.run_backend(load(backend), inputs, backward)
    assert results.out.dtype == case.dtype and results.out.is_contiguous()
    assert results.lse.dtype == lse_dtype(case.dtype) and results.lse.is_contiguous()
    _oracle.verify(results, *inputs[: 6 if backward else 4])
    keyless = (results.lse == -torch.inf).mT
    assert not results.out[keyless].any()
    assert not backward or not results.dq[keyless].any()
    return results
