"""Calls leave no memory behind, and running out of it spoils no later call."""

import gc
import itertools
import sys
import weakref

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

from .draws import space_of
from .guards import bits, guarded
from .workloads import WORKLOADS

pytestmark = pytest.mark.sampled(4)


def tensor_bytes(device):
    if device != "cpu":
        return torch.cuda.memory_allocated()
    return sum(x.numel() * x.element_size() for x in gc.get_objects() if type(x) is torch.Tensor)


def resident_bytes():
    """Of the process, where a leak in the extension would show. Linux only."""
    if sys.platform != "linux":
        return 0
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmRSS"))


def collect_all_garbage():
    """One pass is too few: the finalizers that it runs can let go of further cycles."""
    while gc.collect():
        pass


def check_no_growth(call, device, count):
    for number in range(count // 10):
        call(number)
    collect_all_garbage()
    # With the collector off, a tensor that only a cycle holds counts as a leak.
    gc.disable()
    try:
        tensors, blocks, resident = tensor_bytes(device), sys.getallocatedblocks(), resident_bytes()
        for number in range(count):
            call(number)
        assert tensor_bytes(device) <= tensors, "tensors leak"
    finally:
        gc.enable()
    collect_all_garbage()
    assert sys.getallocatedblocks() - blocks < 1000 + count // 4, "Python objects leak"
    assert resident_bytes() - resident < 16 << 20, "host memory leaks"


def test_memory_does_not_grow(backend, device, times):
    dtype = space_of(backend, device).dtypes[0]
    tokens = torch.randn(3, times(600, 40), 2, 64, dtype=dtype, device=device)
    caches, starts = tokens[:2, None].clone(), torch.tensor([0, 1, 7], device=device)

    def call(number):
        # The lengths change, so that whatever is kept for each shape would pile up.
        length = 7 + number * 37 % (tokens.shape[1] - 7)
        qkv = tokens[:, :length].clone().requires_grad_()
        if number % 3 == 0:
            flash_attn_func(*qkv[:, None], causal=True, backend=backend).sum().backward()
        elif number % 3 == 1:
            flash_attn_varlen_func(*qkv, starts, starts, 6, 6, backend=backend).sum().backward()
        else:
            q, k, v = qkv.detach()[:, None, :1]
            flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=length, backend=backend)

    check_no_growth(call, device, times(10_000, 150))


@pytest.mark.parametrize(
    ("leak", "message"),
    [(lambda: torch.zeros(1), "tensors"), (lambda: [object() for _ in range(99)], "Python")],
)
def test_a_planted_leak_is_found(leak, message):
    kept = []
    with pytest.raises(AssertionError, match=f"{message}.* leak"):
        check_no_growth(lambda _: kept.append(leak()), "cpu", 30)


class Cycle:
    def __init__(self, objects):
        self.itself, self.objects = self, [object() for _ in range(objects)]


def test_garbage_that_outlives_one_collection_hides_no_leak():
    gc.disable()  # until the check turns it on, so that the garbage is still there
    weakref.finalize(Cycle(objects=0), id, Cycle(objects=10_000))
    test_a_planted_leak_is_found(lambda: [object() for _ in range(99)], "Python")


def assert_repeats(step, expected):
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(step(), expected, strict=True))


def test_a_good_call_follows_one_that_no_memory_holds(backend, device):
    step = WORKLOADS[0](backend, device)
    expected = step()
    k = expected[0][:1, :1, :1].expand(2**14, 1, 1, -1)
    q = k.expand(-1, 2**24, 2**6, -1)  # whose `out` takes petabytes
    with pytest.raises(RuntimeError, match=r"out of memory|allocate"):
        flash_attn_func(q, k, k, backend=backend)
    assert_repeats(step, expected)


@pytest.mark.parametrize("workload", WORKLOADS[1::2], ids=lambda workload: workload.__name__)
def test_a_good_call_follows_each_failed_allocation(backend, device, workload):
    step = workload(backend, device)
    expected = step()
    for allocation in itertools.count():
        try:
            with guarded(backend, failing_allocation=allocation):
                step()
        except torch.OutOfMemoryError:
            assert_repeats(step, expected)
        else:
            break
    assert allocation >= 2, "not even `out` and the LSE were seen being allocated"
