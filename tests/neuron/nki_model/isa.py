"""nki.isa: the instructions.

Parameters have the manual's names and order. Those that are not modelled are left out, and
keyword-only ones follow such a gap, so a call that NKI would bind differently is a TypeError.
"""

import enum
import functools

import numpy as np

from . import costs
from . import language as nl
from .language import Kind
from .machine import current_core, require
from .memory import FLOATS, INTEGERS, MATMUL, PSUM, SBUF, SHARED_HBM, Tensor
from .replay import cast, compute
from .scalars import Scalar

engine = enum.Enum("engine", "tensor vector scalar gpsimd unknown")
reduce_cmd = enum.Enum("reduce_cmd", "idle reduce reset_reduce")
oob_mode = enum.Enum("oob_mode", "error skip")
nc_version = enum.Enum("nc_version", {"gen2": 2, "gen3": 3, "gen4": 4})

_FP32_MIN = np.finfo(np.float32).min
_COMPARISONS = (nl.equal, nl.less, nl.less_equal, nl.greater, nl.greater_equal)
_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
# Stricter than the manual: nothing else may come between the parts of one reduction.
_KEEP_THE_ACCUMULATOR = ("nc_matmul", "tensor_scalar_reduce", "range_select", "select_reduce")


def _instruction(function):
    @functools.wraps(function)
    def counted(*args, **kwargs):
        core = current_core()
        core.begin(function.__name__)
        if function.__name__ not in _KEEP_THE_ACCUMULATOR:
            core.accumulator = None
        return function(*args, **kwargs)

    return counted


def get_nc_version():
    return nc_version.gen2 if _is_trn1() else nc_version.gen3


@_instruction
def dma_copy(dst, src, *, oob_mode=oob_mode.error):
    require(PSUM not in (dst.buffer, src.buffer), "DMA cannot reach PSUM")
    require(dst.size == src.size, "DMA needs equal sizes")
    require(not (dst.indirect and src.indirect), "two runtime addresses are not modelled")
    require(oob_mode.name == "error" or dst.gather, "skipping is modelled only for a scatter")
    for tile, other in ((dst, src), (src, dst)):
        require(not tile.gather or tile.shape[0] == other.shape[0], "a row for each partition")
    values = src.read() if src.dtype == dst.dtype else cast(src.read(), np.float32)
    dst.write(values, skip=oob_mode.name == "skip")
    costs.dma(dst, src)


@_instruction
def dma_transpose(dst, src, axes=None):
    require(not _is_trn1(), "trn1 cannot transpose by DMA")
    require(dst.buffer == SBUF and src.buffer != PSUM, "DMA cannot reach PSUM")
    require(not src.indirect, "a transpose from a runtime address is not modelled")
    require(dst.dtype == src.dtype and src.itemsize > 1, "a transpose keeps its dtype")
    order = _TRANSPOSES[len(src.shape)]
    require(axes in (None, order), "not one of DMA's three transposes")
    require(dst.shape == tuple(src.shape[axis] for axis in order), "wrong shape for the transpose")
    dst.write(src.read().transpose(order))
    costs.dma(dst, src, transposes=src.on_chip)


@_instruction
def core_barrier(data, cores):
    core = current_core()
    require(tuple(cores) == (0, 1) and len(core.chip.cores) == 2, "a barrier joins a pair of cores")
    require(data.buffer == SHARED_HBM, "a barrier guards shared HBM")
    require(len(core.scopes) == 1, "a barrier in a loop on the device is not modelled")
    core.control_flow.append(id(data.storage))
    if core.index == 1:
        data.storage.settle()
    core.chip.wait_for_others(core)


@_instruction
def memset(dst, value):
    _alike(dst)
    dst.write(_constant_for(dst, value))
    costs.stream("vector", dst)


@_instruction
def iota(dst, pattern, offset=0, channel_multiplier=0):
    _alike(dst)
    require(dst.buffer == SBUF, "iota writes SBUF")
    dst.write(_affine(dst, pattern, offset, channel_multiplier))
    costs.stream("gpsimd", dst)


@_instruction
def affine_select(
    dst, pattern, channel_multiplier, on_true_tile, on_false_value, cmp_op=nl.equal, offset=0
):
    _alike(dst, on_true_tile)
    require(dst.buffer == on_true_tile.buffer == SBUF, "GpSimd cannot reach PSUM")
    chosen = cmp_op.function(_affine(dst, pattern, offset, channel_multiplier), 0)
    dst.write(compute(np.where, chosen, _fp32(on_true_tile), np.float32(on_false_value)))
    costs.stream("gpsimd", dst)


@_instruction
def scalar_load(src):
    require(src.buffer == SBUF and src.shape == (1, 1), "a scalar comes from a 1x1 tile in SBUF")
    require(src.dtype == nl.int32, "a scalar is int32")
    values = src.read()
    return Scalar.computed(values.item) if _is_real() else Scalar(None)


@_instruction
def tensor_copy(dst, src, engine=engine.unknown):
    _alike(dst, src)
    require(engine.name != "scalar" or not _is_trn1(), "trn1's scalar engine has no tensor_copy")
    dst.write(src.read() if src.dtype == dst.dtype else _fp32(src))
    costs.stream("vector" if engine.name == "unknown" else engine.name, dst)


@_instruction
def tensor_copy_predicated(dst, src, predicate):
    _alike(dst, predicate)
    require(predicate.dtype in (nl.uint8, nl.uint32), "a predicate is an unsigned integer")
    dst.write(compute(np.where, _flat(predicate), _constant_for(dst, src), _flat(dst)))
    costs.stream("vector", dst)


@_instruction
def nc_matmul(dst, stationary, moving, *, is_moving_onezero=False, accumulate=None):
    _on_chip(dst, stationary, moving)
    require(stationary.buffer == moving.buffer == SBUF, "a matmul reads SBUF")
    require(dst.buffer == PSUM and dst.dtype == nl.float32, "a matmul writes fp32 PSUM")
    dtypes = {stationary.dtype, moving.dtype}
    require(dtypes <= FLOATS.keys(), "a matmul multiplies floats")
    require(nl.float32 not in dtypes or len(dtypes) == 1, "an fp32 input needs an fp32 partner")
    (depth, height), (other_depth, width) = _sizes(stationary), _sizes(moving)
    require(depth == other_depth, "the contracted partitions differ")
    require(height <= 128, "the stationary tile is at most 128 wide")
    require(width <= 512, "the moving tile is at most 512 wide")
    require(_sizes(dst) == (height, width), "wrong shape for the product")
    product = compute(np.matmul, _fp32(stationary).T, _fp32(moving))
    if dst.written_by_matmul() if accumulate is None else accumulate:
        product = compute(np.add, product, _flat(dst)) if dst.written_by_matmul() else product
        require(dst.written_by_matmul() or not _is_real(), "only a matmul's result can be added to")
    dst.write(product, MATMUL)
    costs.matmul(width, moving.dtype)
    if not is_moving_onezero:
        current_core().charge("products", depth * height * width)


@_instruction
def nc_transpose(dst, data, engine=engine.unknown):
    _on_chip(dst, data)
    require(dst.dtype == data.dtype, "a transpose keeps its dtype")
    require(_sizes(dst) == _sizes(data)[::-1], "wrong shape for the transpose")
    values = _flat(data).T
    if engine.name == "vector":
        require(max(values.shape) <= 32, "the vector engine transposes at most 32x32")
        costs.stream("vector", dst)
    else:
        require((data.buffer, dst.buffer) == (SBUF, PSUM), "this transpose is from SBUF to PSUM")
        if _is_trn1():  # which multiplies by the identity, and so spreads NaN
            require(dst.dtype == nl.float32, "trn1's tensor engine writes fp32")
            values = compute(np.matmul, values, np.eye(values.shape[1], dtype=np.float32))
        costs.matmul(values.shape[1], data.dtype)
    dst.write(values)


@_instruction
def activation(
    dst, op, data, bias=None, scale=1.0, reduce_op=None, reduce_res=None, reduce_cmd=reduce_cmd.idle
):
    _alike(dst, data)
    require(op.kind is Kind.ACTIVATION, "not an activation function")
    values = compute(np.multiply, _fp32(data), _per_partition(scale, data))
    if bias is not None:
        require(isinstance(bias, Tensor) or not _is_trn1(), "trn1 takes its bias as a tile")
        values = compute(np.add, values, _per_partition(bias, data))
    if op is nl.log and _is_real():
        compute(_check_logarithm, values)
    values = compute(op.function, values)
    dst.write(values)
    require(reduce_res is None or reduce_op is nl.add, "an activation can only sum")
    if reduce_res is not None:
        _reduce(reduce_res, reduce_op, values, reduce_cmd)
    costs.stream("scalar", dst, reduces=reduce_res is not None)


def activation_reduce(dst, op, data, reduce_op, reduce_res, bias=None, scale=1.0):
    activation(dst, op, data, bias, scale, reduce_op, reduce_res, reduce_cmd.reset_reduce)


@_instruction
def reciprocal(dst, data):
    _alike(dst, data)
    dst.write(compute(np.reciprocal, _fp32(data)))
    costs.stream("vector", dst, inputs=8)


@_instruction
def tensor_reduce(dst, op, data, axis, negate=False, keepdims=False):
    _on_chip(dst, data)
    require(op in (nl.add, nl.maximum, nl.minimum), "not a reduction operator")
    axes = (axis,) if type(axis) is int else tuple(axis)
    require(axes[0] > 0 and axes == tuple(range(axes[0], len(data.shape))), "only last free axes")
    values = compute(op.function.reduce, cast(data.read(), np.float32), axes)
    require((dst.shape[0], dst.size) == (len(values), values.size), "wrong shape for the reduction")
    dst.write(compute(np.negative, values) if negate else values)
    costs.stream("vector", data)


@_instruction
def tensor_partition_reduce(dst, op, data):
    require(dst.buffer == data.buffer == SBUF, "GpSimd cannot reach PSUM")
    require(op in (nl.add, nl.maximum), "not a reduction operator")
    require(_sizes(dst) == (1, _sizes(data)[1]), "wrong shape for the reduction")
    dst.write(compute(op.function.reduce, _fp32(data), 0))
    costs.stream("gpsimd", data, inputs=data.shape[0])


@_instruction
def tensor_tensor(dst, data1, data2, op):
    _alike(dst, data1, data2)
    _not_both_in_psum(data1, data2)
    tiles, engine = (dst, data1, data2), "vector"
    if op.kind is Kind.BITWISE:
        dst.write(_bitwise(op, dst, data1, data2, _flat(data2)))
    elif all(tile.dtype in (nl.int32, nl.uint32) and tile.buffer == SBUF for tile in tiles):
        require(op in (nl.add, nl.subtract, nl.multiply), "not modelled for integers")
        exact = compute(op.function, cast(_flat(data1), np.int64), _flat(data2))
        values, engine = cast(exact, INTEGERS[dst.dtype]), "gpsimd"
        compute(_check_overflow, values, exact)
        dst.write(values)
    else:
        dst.write(_arithmetic(op, _fp32(data1), _fp32(data2)))
    costs.stream(engine, dst, inputs=2)


@_instruction
def tensor_scalar(dst, data, op0, operand0, reverse0=False, op1=None, operand1=None):
    _alike(dst, data)
    if op0.kind is Kind.BITWISE:
        require(dst.dtype in INTEGERS, "bitwise operators need integers")
        require(op1 is None and not reverse0, "a second bitwise operator is not modelled")
        if isinstance(operand0, Tensor):
            _one_per_partition(operand0, data)
            values = _bitwise(op0, dst, data, operand0, _flat(operand0))
        else:
            values = _bitwise(op0, dst, data, data, _constant_for(dst, operand0))
    else:
        values = _arithmetic(op0, _fp32(data), _per_partition(operand0, data), reverse0)
        if op1 is not None:
            values = _arithmetic(op1, values, _per_partition(operand1, data))
    dst.write(values)
    costs.stream("vector", dst)


@_instruction
def tensor_scalar_reduce(
    dst, data, op0, operand0, reduce_op, reduce_res=None, *, reduce_cmd=reduce_cmd.reset_reduce
):
    _alike(dst, data)
    values = _arithmetic(op0, _fp32(data), _per_partition(operand0, data))
    dst.write(values)
    _reduce(reduce_res, reduce_op, values, reduce_cmd)
    costs.stream("vector", dst, reduces=reduce_res is not None)


@_instruction
def scalar_tensor_tensor(dst, data, op0, operand0, op1, operand1):
    _alike(dst, data, operand1)
    _not_both_in_psum(data, operand1)
    first = _arithmetic(op0, _fp32(data), _per_partition(operand0, data))
    dst.write(_arithmetic(op1, first, _fp32(operand1)))
    costs.stream("vector", dst, inputs=2)


@_instruction
def range_select(
    dst,
    on_true_tile,
    comp_op0,
    comp_op1,
    bound0,
    bound1,
    reduce_cmd=reduce_cmd.reset_reduce,
    reduce_res=None,
    reduce_op=nl.maximum,
    range_start=0,
    on_false_value=_FP32_MIN,
):
    require(not _is_trn1(), "trn1 has no range_select")
    _alike(dst, on_true_tile)
    require(comp_op0 in _COMPARISONS and comp_op1 in _COMPARISONS, "not a comparison")
    require(np.float32(on_false_value) == _FP32_MIN, "range_select fills with the lowest fp32")
    require(type(range_start) is int, "a range starts at a constant")
    columns = np.arange(range_start, range_start + _sizes(dst)[1], dtype=np.float32)
    first = compute(comp_op0.function, columns, _per_partition(bound0, dst))
    second = compute(comp_op1.function, columns, _per_partition(bound1, dst))
    values = compute(
        np.where, compute(np.logical_and, first, second), _fp32(on_true_tile), _FP32_MIN
    )
    _select(dst, values, reduce_res, reduce_op, reduce_cmd, inputs=1)


@_instruction
def select_reduce(
    dst,
    predicate,
    on_true,
    on_false,
    reduce_res=None,
    reduce_cmd=reduce_cmd.idle,
    reduce_op=nl.maximum,
):
    _alike(dst, predicate, on_true)
    _not_both_in_psum(predicate, on_true)
    require(predicate.dtype == nl.uint8, "this predicate has 8 or 16 bits")
    values = compute(np.where, _flat(predicate), _fp32(on_true), _per_partition(on_false, dst))
    _select(dst, values, reduce_res, reduce_op, reduce_cmd, inputs=2)


def _select(dst, values, result, op, command, inputs):
    require(op is nl.maximum, "a selection can only take the maximum")
    dst.write(values)
    _reduce(result, op, values, command)
    costs.stream("vector", dst, inputs, reduces=result is not None)


def _reduce(result, op, values, command):
    """Reading the result ends a reduction."""
    core = current_core()
    earlier, core.accumulator = core.accumulator, None
    if command.name == "idle" and result is None:
        return
    reduced = compute(op.function.reduce, values, 1)
    if command.name != "reset_reduce":
        continues = command.name == "reduce" and earlier is not None and earlier[0] is op
        require(continues, "the reduction would start from stale registers")
        reduced = compute(op.function, earlier[1], reduced)
    if result is None:
        core.accumulator = op, reduced
    else:
        _one_per_partition(result, values)
        result.write(reduced)


def _check_logarithm(values):
    require(not ((values < 2.0**-64) | (values > 2.0**64)).any(), "log is out of its range")


def _check_overflow(values, exact):
    require(not np.count_nonzero(values != exact), "integer overflow is undocumented")


def _is_trn1():
    return current_core().chip.generation == "trn1"


def _is_real():
    """Whether the values that this instruction has read are those of a real run."""
    core = current_core()
    return not (core.rehearsal or core.reads_unknown)


def _sizes(tile):
    """Partitions, and elements in each."""
    return tile.shape[0], tile.size // tile.shape[0]


def _on_chip(*tiles):
    require(all(tile.on_chip for tile in tiles), "compute engines cannot reach HBM")


def _alike(first, *others):
    _on_chip(first, *others)
    for tile in others:
        is_alike = tile.shape == first.shape or _sizes(tile) == _sizes(first)
        require(is_alike, "tiles must have equal shapes")


def _not_both_in_psum(first, second):
    require(not first.buffer == second.buffer == PSUM, "at most one input can be in PSUM")


def _one_per_partition(tile, data):
    _on_chip(tile)
    require(_sizes(tile) == (data.shape[0], 1), "needs one element per partition")


def _flat(tile):
    return compute(np.ndarray.reshape, tile.read(), (tile.shape[0], -1))


def _fp32(tile):
    return cast(_flat(tile), np.float32)


def _affine(tile, pattern, offset, channel_multiplier):
    values = offset + channel_multiplier * np.arange(tile.shape[0])
    for step, count in pattern:
        values = np.add.outer(values, step * np.arange(count))
    require(values.size == tile.size, "the pattern must fill a partition")
    return values.reshape(tile.shape[0], -1)


def _arithmetic(op, left, right, reverse=False):
    require(op.kind is Kind.ARITHMETIC, "not an arithmetic operator")
    return cast(compute(op.function, *((right, left) if reverse else (left, right))), np.float32)


def _bitwise(op, dst, data, operand, operand_values):
    require(dst.dtype == data.dtype and dst.dtype in INTEGERS, "bitwise operators need integers")
    require(operand.dtype == data.dtype, "bitwise operators do not cast")
    return compute(op.function, _flat(data), operand_values)


def _per_partition(operand, data):
    if isinstance(operand, Tensor):
        _one_per_partition(operand, data)
        require(operand.dtype == nl.float32, "an arithmetic operand is fp32")
        return _flat(operand)
    require(type(operand) is float, "an arithmetic operand is fp32")
    return np.float32(operand)


def _constant_for(tile, value):
    kind = float if tile.dtype in FLOATS else int
    require(type(value) is kind, f"needs a constant {kind.__name__}")
    return value
