"""Tensors, which remember who wrote each element."""

import functools
import math
import weakref
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .machine import PARTITIONS, PSUM_BANK_BYTES, current_core, require
from .replay import assign, compute
from .scalars import Scalar

SBUF, PSUM, SHARED_HBM, PRIVATE_HBM = "sbuf", "psum", "shared_hbm", "private_hbm"
FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
INTEGERS = {"int32": np.int32, "uint32": np.uint32, "uint8": np.uint8}
DTYPES = FLOATS | INTEGERS
_LIMITS = {name: (np.iinfo(each).min, np.iinfo(each).max) for name, each in INTEGERS.items()}

# What wrote an element. In shared HBM, core n leaves FIRST_CORE + n until the next barrier.
NOTHING, INSTRUCTION, MATMUL, FIRST_CORE = range(4)
# A trace keeps no values for larger tensors in HBM, and their pages are never touched.
MOST_KNOWN_ELEMENTS = 1 << 20


class DynamicSlice(NamedTuple):
    start: int | Scalar
    size: int


class Storage:
    def __init__(self, values, dtype, buffer, scope=None, writer=NOTHING, known=True):
        self.values, self.dtype, self.buffer, self.scope = values, dtype, buffer, scope
        self.writers = np.zeros(values.shape, np.uint8)
        self.known, self.is_argument, self.modified = known, writer != NOTHING, False
        if known and self.is_argument:
            self.writers[...] = writer

    def settle(self):
        """After a barrier, either core may use what the other wrote."""
        if self.known:
            np.minimum(self.writers, INSTRUCTION, out=self.writers)

    def whole(self):
        return Tensor(self, self.values, self.writers)


def argument(array, known=True):
    require(array.dtype.name in DTYPES, f"unsupported dtype {array.dtype}")
    require(array.ndim and array.size, "a tensor needs positive sizes")
    require(array.flags.c_contiguous, "an argument is contiguous")
    return Storage(array, array.dtype.name, SHARED_HBM, None, INSTRUCTION, known).whole()


def allocate(shape, dtype, buffer, address):
    require(dtype in DTYPES, f"unsupported dtype {dtype}")
    require(shape and all(type(n) is int and n > 0 for n in shape), "needs positive sizes")
    core = current_core()
    if buffer == SHARED_HBM:
        return _shared_storage(core, shape, dtype).whole()
    if buffer == PRIVATE_HBM:
        return _hbm_storage(core, shape, dtype, buffer).whole()

    require(len(shape) >= 2, "SBUF and PSUM tensors need at least 2 dimensions")
    require(shape[0] <= PARTITIONS, "a tile has at most 128 partitions")
    storage = Storage(np.empty(shape, DTYPES[dtype]), dtype, buffer, core.scopes[-1])
    pool, unit = (core.sbuf, 1) if buffer == SBUF else (core.psum, PSUM_BANK_BYTES)
    size = storage.values.nbytes // shape[0]
    if address is None:
        pool.take(math.ceil(size / unit))
        weakref.finalize(storage, pool.release, math.ceil(size / unit))
    else:  # tiles that are placed by hand may overlap, which is not modelled
        require(address[1] + size <= pool.capacity * unit, f"{pool.name} capacity exceeded")
    return storage.whole()


def _hbm_storage(core, shape, dtype, buffer):
    known = not core.chip.traces or math.prod(shape) <= MOST_KNOWN_ELEMENTS
    return Storage(np.empty(shape, DTYPES[dtype]), dtype, buffer, known=known)


def _shared_storage(core, shape, dtype):
    require(len(core.scopes) == 1, "shared HBM in a loop on the device is not modelled")
    shared = core.chip.shared
    if core.shared_allocations == len(shared):
        shared.append(_hbm_storage(core, shape, dtype, SHARED_HBM))
    storage = shared[core.shared_allocations]
    core.shared_allocations += 1
    require((storage.values.shape, storage.dtype) == (shape, dtype), "cores disagree on shared HBM")
    return storage


class Gather(NamedTuple):
    """Each partition's row. Those from `limit` on are out of bounds."""

    rows: "Tensor"
    limit: int


def _view(method):
    """In a replay, a view with a runtime index moves to where that index points."""

    @functools.wraps(method)
    def make(*args, **kwargs):
        view, tape = method(*args, **kwargs), current_core().tape
        if tape is not None and view.indirect and view.gather is None:
            tape.append(lambda: vars(view).update(vars(method(*args, **kwargs))))
        return view

    return make


class Tensor:
    """An NkiTensor: a view of `storage`. With a `gather`, `values` has every row to choose from."""

    def __init__(self, storage, values, writers, first_partition=0, indirect=False, gather=None):
        self.storage, self._values, self._writers = storage, values, writers
        self._first_partition, self.indirect, self.gather = first_partition, indirect, gather
        self.shape = values.shape if gather is None else (gather.rows.shape[0], *values.shape[1:])
        self.dtype, self.buffer = storage.dtype, storage.buffer
        self.on_chip = storage.buffer in (SBUF, PSUM)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def itemsize(self):
        return self._values.itemsize

    @property
    def run_bytes(self):
        """How long its contiguous pieces are."""
        run, skipped = self.itemsize, self.on_chip or self.gather is not None
        for size, stride in zip(
            self.shape[skipped:][::-1], self._values.strides[::-1], strict=False
        ):
            if size > 1 and stride != run:
                break
            run *= size
        return run

    @_view
    def __getitem__(self, key):
        key = key if type(key) is tuple else (key,)
        require(self.gather is None, "a view of a gather is not modelled")
        if key[-1] is ...:
            key = (*key[:-1], slice(None))
        require(len(key) <= len(self.shape), "too many indices")
        runtime = sum(type(getattr(index, "start", index)) is Scalar for index in key)
        require(runtime + self.indirect <= 1, "a view takes one runtime index")
        require(not (runtime and self.on_chip), "a runtime index on the chip is not modelled")
        key = [_in_bounds(index, size) for index, size in zip(key, self.shape, strict=False)]
        first_partition = self._first_partition
        if self.on_chip:
            key[0] = _as_slice(key[0])
            require(key[0].step == 1, "the partition axis cannot be strided")
            first_partition += key[0].start
        if len(self.shape) - sum(type(index) is int for index in key) < 1 + self.on_chip:
            key[-1] = _as_slice(key[-1])
        key, indirect = tuple(key), self.indirect or runtime > 0
        return Tensor(
            self.storage, self._values[key], self._writers[key], first_partition, indirect
        )

    def reshape(self, shape):
        require(math.prod(shape) == self.size, "a reshape keeps the number of elements")
        require(not self.on_chip or shape[0] == self.shape[0], "a reshape keeps the partitions")
        view = self._viewed(lambda x: x.reshape(shape))
        require(np.may_share_memory(view._values, self._values), "this reshape needs a copy")
        return view

    def expand_dim(self, dim):
        require(dim != 0 or not self.on_chip, "the partition axis comes first")
        return self._viewed(lambda x: np.expand_dims(x, dim))

    def broadcast(self, dim, size):
        require(self.shape[dim] == 1, "only a dimension of size 1 can be broadcast")
        require(dim != 0 or not self.on_chip, "the partition axis cannot be broadcast")
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return self._viewed(lambda x: np.broadcast_to(x, shape))

    def vector_select(self, dim, vector_offset):
        require(dim == 0 and not self.on_chip, "a gather chooses among the rows of HBM")
        require(not self.indirect, "a view takes one runtime index")
        is_column = vector_offset.buffer == SBUF and vector_offset.shape[1:] == (1,)
        require(is_column and vector_offset.dtype in ("int32", "uint32"), "needs a column of rows")
        gather = Gather(vector_offset, self.shape[0])
        return Tensor(self.storage, self._values, self._writers, 0, True, gather)

    @_view
    def ap(self, pattern, offset=None, scalar_offset=None, vector_offset=None, indirect_dim=0):
        require(not self.indirect, "a view takes one runtime index")
        storage, (strides, shape) = self.storage, map(list, zip(*pattern, strict=True))
        first = (self._values.ctypes.data - storage.values.ctypes.data) // self.itemsize
        first += offset or 0
        row = self._values.strides[indirect_dim] // self.itemsize
        if scalar_offset is not None:
            require(vector_offset is None, "a view takes one runtime index")
            first += row * _in_bounds(scalar_offset, self.shape[indirect_dim])
        if vector_offset is not None:
            strides[0], shape[0] = row, 1
        last = first + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
        require(0 <= first <= last < storage.values.size, "access pattern out of bounds")
        first_partition = 0
        if self.on_chip:
            width = storage.values[0].size
            require(strides[0] == width, "the partition axis cannot be strided")
            first_partition = first // width
            require(last // width == first_partition + shape[0] - 1, "access beyond a partition")
        if vector_offset is not None:
            shape[0] += (storage.values.size - 1 - last) // row
        values, writers = (
            np.ndarray(shape, x.dtype, x, first * x.itemsize, [s * x.itemsize for s in strides])
            for x in (storage.values, storage.writers)
        )
        gather = None if vector_offset is None else self.vector_select(0, vector_offset).gather
        indirect = gather is not None or scalar_offset is not None
        return Tensor(storage, values, writers, first_partition, indirect, gather)

    def read(self):
        """The values, or zeros where a trace does not know them."""
        core, rows = self._accessed()
        if core.rehearsal or core.reads_unknown:
            self._chosen(rows, skip=False)
            return np.zeros(self.shape, self._values.dtype)
        if self.on_chip:
            return self._fetch(core, rows)
        return compute(lambda: np.array(self._fetch(core, rows)))

    def write(self, values, writer=INSTRUCTION, skip=False):
        core, rows = self._accessed()
        require(self._writers.flags.writeable, "write to a broadcast view")
        self.storage.modified = True
        if core.rehearsal or core.reads_unknown:
            self._chosen(rows, skip)
            if core.rehearsal:
                core.rehearsal.written.add(self.storage)
            else:
                self.storage.known = False
            return
        if type(values) is np.ndarray:
            values = compute(np.ndarray.reshape, values, self.shape)
            if self.dtype in INTEGERS and values.dtype.kind == "f":
                values = compute(_rounded, values, *_LIMITS[self.dtype])
        if self.on_chip:
            self._writers[...] = writer
            assign(self._values, values)
        else:
            compute(self._store, core, rows, values, skip)

    def written_by_matmul(self):
        return (self._writers == MATMUL).all()

    def returned(self):
        require(self.buffer == SHARED_HBM, "a result must be in shared HBM")
        require(not self.storage.known or self._writers.all(), "a result has unwritten elements")
        return self._values

    @_view
    def _viewed(self, change):
        require(self.gather is None, "a view of a gather is not modelled")
        values, writers = change(self._values), change(self._writers)
        return Tensor(self.storage, values, writers, self._first_partition, self.indirect)

    def _accessed(self):
        """The core, and the rows of a gather."""
        core = current_core()
        if not self.storage.known:
            core.reads_unknown = True
            if core.rehearsal:
                core.rehearsal.meets_unknown = True
        if self.on_chip:
            require(self.storage.scope in core.scopes, "a tile is used outside its loop body")
            if self._first_partition:
                count = self.shape[0]
                alignment = 128 if count > 64 else 64 if count > 32 else 32
                require(self._first_partition % alignment == 0, "misaligned first partition")
        return core, self.gather and self.gather.rows.read()[:, 0]

    def _fetch(self, core, rows):
        where, _ = self._chosen(rows, skip=False)
        writers = self._writers[where]
        require(np.count_nonzero(writers) == writers.size, "read of unwritten memory")
        self._check_race(core, writers)
        return self._values[where]

    def _store(self, core, rows, values, skip):
        where, taken = self._chosen(rows, skip)
        if rows is not None:
            require(len(set(where.tolist())) == len(where), "a scatter writes one row twice")
        self._check_race(core, self._writers[where])
        writer = FIRST_CORE + core.index if self.buffer == SHARED_HBM else INSTRUCTION
        self._values[where], self._writers[where] = values[taken], writer

    def _chosen(self, rows, skip):
        """The rows of `values` that an access reaches, and the partitions that take part."""
        if rows is None:
            return ..., ...
        unsigned, taken = rows.view(np.uint32), ...
        if skip:
            taken = unsigned < self.gather.limit
        last = unsigned[taken].max(initial=0)
        require(last < self.gather.limit, "index out of bounds")
        require(last < len(self._values), "access pattern out of bounds")
        return rows[taken], taken

    def _check_race(self, core, writers):
        if self.buffer == SHARED_HBM and len(core.chip.cores) > 1:
            other = FIRST_CORE + 1 - core.index
            require(not (writers == other).any(), "two cores race on shared HBM")


def _rounded(values, least, most):
    """Floats become integers as on the hardware: to the nearest, and saturating."""
    require(not np.count_nonzero(values != values), "a cast of NaN to an integer")
    return np.maximum(np.minimum(np.rint(values, dtype=np.float64), most), least)


def _as_slice(index):
    return slice(index, index + 1, 1) if type(index) is int else index


def _in_bounds(index, size):
    if type(index) is DynamicSlice:
        start = _in_bounds(index.start, size)
        index = slice(start, start + index.size)
    if type(index) is slice:
        start = 0 if index.start is None else index.start
        stop = size if index.stop is None else index.stop
        require(0 <= start < stop <= size, "slice out of bounds")
        return slice(start, stop, index.step or 1)
    index = (index.hidden_value or 0) if type(index) is Scalar else index
    require(0 <= index < size, "index out of bounds")
    return index
