"""Tensors, which remember who wrote each element, and scalars known only on the device."""

import math
import weakref

import ml_dtypes
import numpy as np

from .machine import PARTITIONS, PSUM_BANK_BYTES, current_core, require

SBUF, PSUM, SHARED_HBM = "sbuf", "psum", "shared_hbm"
FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
INTEGERS = {"int32": np.int32, "uint32": np.uint32, "uint8": np.uint8}
DTYPES = FLOATS | INTEGERS

# What wrote an element. In HBM, core n leaves FIRST_CORE + n.
NOTHING, INSTRUCTION, MATMUL, HOST, FIRST_CORE = range(5)


class Scalar:
    """An NkiScalar: it can index a tensor, but the tracing Python cannot see its value."""

    def __init__(self, value):
        self.hidden_value = value

    def _no_value(self, *_):
        require(False, "a scalar on the device has no Python value")

    __bool__ = __int__ = __index__ = __float__ = __eq__ = _no_value


class Storage:
    def __init__(self, buffer, dtype, scope):
        self.buffer, self.dtype, self.scope = buffer, dtype, scope


class Tensor:
    """An NkiTensor: a view of `storage`."""

    def __init__(self, storage, values, writers, first_partition=0, indirect=False):
        self._storage, self._values, self._writers = storage, values, writers
        self._first_partition, self._indirect = first_partition, indirect
        self.shape, self.dtype, self.buffer = values.shape, storage.dtype, storage.buffer

    @classmethod
    def argument(cls, array):
        require(array.dtype.name in DTYPES, f"unsupported dtype {array.dtype}")
        require(array.ndim and array.size, "a tensor needs positive sizes")
        storage = Storage(SHARED_HBM, array.dtype.name, None)
        return cls(storage, array, np.broadcast_to(np.uint8(HOST), array.shape))

    @classmethod
    def allocate(cls, shape, dtype, buffer):
        require(dtype in DTYPES, f"unsupported dtype {dtype}")
        require(shape and all(type(n) is int and n > 0 for n in shape), "needs positive sizes")
        core = current_core()
        if buffer == SHARED_HBM:
            return cls._allocate_shared(core, shape, dtype)

        require(len(shape) >= 2, "SBUF and PSUM tensors need at least 2 dimensions")
        require(shape[0] <= PARTITIONS, "a tile has at most 128 partitions")
        amount = math.prod(shape[1:]) * np.dtype(DTYPES[dtype]).itemsize
        pool = {SBUF: core.sbuf, PSUM: core.psum}[buffer]
        if buffer == PSUM:
            amount = math.ceil(amount / PSUM_BANK_BYTES)
        pool.take(amount)
        storage = Storage(buffer, dtype, core.scopes[-1])
        weakref.finalize(storage, pool.release, amount)
        return cls._unwritten(storage, shape)

    @classmethod
    def _allocate_shared(cls, core, shape, dtype):
        require(len(core.scopes) == 1, "shared HBM in a loop on the device is not modelled")
        shared = core.chip.shared
        if core.shared_allocations == len(shared):
            shared.append(cls._unwritten(Storage(SHARED_HBM, dtype, None), shape))
        tensor = shared[core.shared_allocations]
        core.shared_allocations += 1
        require((tensor.shape, tensor.dtype) == (shape, dtype), "cores disagree on shared HBM")
        return tensor

    @classmethod
    def _unwritten(cls, storage, shape):
        return cls(storage, np.empty(shape, DTYPES[storage.dtype]), np.zeros(shape, np.uint8))

    @property
    def on_chip(self):
        return self.buffer != SHARED_HBM

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        require(len(key) <= len(self.shape), "too many indices")
        runtime = sum(isinstance(index, Scalar) for index in key) + self._indirect
        require(runtime <= 1, "a view takes one runtime index")
        require(
            not self.on_chip or all(isinstance(index, slice) for index in key),
            "only slices of a tile are modelled",
        )
        key = tuple(_in_bounds(index, size) for index, size in zip(key, self.shape, strict=False))
        require(
            len(key) < len(self.shape) or any(isinstance(index, slice) for index in key),
            "a view of a single element is not modelled",
        )
        first_partition = self._first_partition
        if self.on_chip:
            require(key[0].step == 1, "the partition axis cannot be strided")
            first_partition += key[0].start
        values, writers = self._values[key], self._writers[key]
        return Tensor(self._storage, values, writers, first_partition, bool(runtime))

    def broadcast(self, dim, size):
        require(self.shape[dim] == 1, "only a dimension of size 1 can be broadcast")
        require(dim != 0 or not self.on_chip, "the partition axis cannot be broadcast")
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        values, writers = (np.broadcast_to(x, shape) for x in (self._values, self._writers))
        return Tensor(self._storage, values, writers, self._first_partition, self._indirect)

    def read(self):
        self._check_access()
        require(self._writers.all(), "read of unwritten memory")
        return self._values

    def write(self, values, writer=INSTRUCTION):
        self._check_access()
        require(self._writers.flags.writeable, "write to an argument or a broadcast view")
        if self.dtype in INTEGERS and np.asarray(values).dtype.kind == "f":
            limits = np.iinfo(INTEGERS[self.dtype])
            exact = (values == np.rint(values)) & (limits.min <= values) & (values < limits.max + 1)
            require(np.all(exact), "an inexact cast to an integer is not modelled")
        self._values[...] = values
        self._writers[...] = writer if self.on_chip else FIRST_CORE + current_core().index

    def written_by_matmul(self):
        return (self._writers == MATMUL).all()

    def returned(self):
        require(self.buffer == SHARED_HBM, "a result must be in shared HBM")
        require(self._writers.all(), "a result has unwritten elements")
        return self._values

    def _check_access(self):
        core = current_core()
        if self.on_chip:
            require(self._storage.scope in core.scopes, "a tile is used outside its loop body")
            count = self.shape[0]
            alignment = 128 if count > 64 else 64 if count > 32 else 32
            require(self._first_partition % alignment == 0, "misaligned first partition")
        elif len(core.chip.cores) > 1:
            other = FIRST_CORE + 1 - core.index
            require(not (self._writers == other).any(), "two cores race on shared HBM")


def _in_bounds(index, size):
    if isinstance(index, slice):
        start = 0 if index.start is None else index.start
        stop = size if index.stop is None else index.stop
        require(0 <= start < stop <= size, "slice out of bounds")
        return slice(start, stop, index.step or 1)
    index = index.hidden_value if isinstance(index, Scalar) else index
    require(0 <= index < size, "index out of bounds")
    return index
