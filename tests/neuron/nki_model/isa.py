"""nki.isa: the instructions.

Parameters have the manual's names and order. Those that the kernels never pass are left out, and
keyword-only ones follow such a gap, so a call that NKI would bind differently is a TypeError.
"""

import enum

import numpy as np

from . import language as nl
from .language import Kind
from .machine import current_core, require
from .memory import FLOATS, INTEGERS, MATMUL, PSUM, SBUF, Scalar, Tensor

engine = enum.Enum("engine", "tensor vector")
reduce_cmd = enum.Enum("reduce_cmd", "idle reset_reduce")


def dma_copy(dst, src):
    require(PSUM not in (dst.buffer, src.buffer), "DMA cannot reach PSUM")
    require(dst.shape == src.shape, "DMA needs equal shapes")
    require(dst.dtype == src.dtype, "a casting DMA is not modelled")
    dst.write(src.read())


def memset(dst, value):
    _alike(dst)
    dst.write(_constant_for(dst, value))


def iota(dst, pattern, offset=0, channel_multiplier=0):
    _alike(dst)
    require(dst.buffer == SBUF, "iota writes SBUF")
    [[step, count]] = pattern
    require(count == dst.shape[1], "the pattern must fill a partition")
    partitions = np.arange(dst.shape[0])[:, None]
    dst.write(offset + channel_multiplier * partitions + step * np.arange(count))


def scalar_load(src):
    require(src.buffer == SBUF and src.shape == (1, 1), "a scalar comes from a 1x1 tile in SBUF")
    require(src.dtype == nl.int32, "a scalar is int32")
    return Scalar(src.read().item())


def tensor_copy(dst, src):
    _alike(dst, src)
    dst.write(src.read() if src.dtype == dst.dtype else _fp32(src))


def tensor_copy_predicated(dst, src, predicate):
    _alike(dst, predicate)
    require(predicate.dtype in (nl.uint8, nl.uint32), "a predicate is an unsigned integer")
    dst.write(np.where(predicate.read(), _constant_for(dst, src), dst.read()))


def nc_matmul(dst, stationary, moving, *, accumulate):
    _matrices(dst, stationary, moving)
    require(stationary.buffer == moving.buffer == SBUF, "a matmul reads SBUF")
    require(dst.buffer == PSUM and dst.dtype == nl.float32, "a matmul writes fp32 PSUM")
    dtypes = {stationary.dtype, moving.dtype}
    require(dtypes <= FLOATS.keys(), "a matmul multiplies floats")
    require(nl.float32 not in dtypes or len(dtypes) == 1, "an fp32 input needs an fp32 partner")
    require(stationary.shape[0] == moving.shape[0], "the contracted partitions differ")
    require(stationary.shape[1] <= 128, "the stationary tile is at most 128 wide")
    require(moving.shape[1] <= 512, "the moving tile is at most 512 wide")
    require(dst.shape == (stationary.shape[1], moving.shape[1]), "wrong shape for the product")
    product = _fp32(stationary).T @ _fp32(moving)
    if accumulate:
        require(dst.written_by_matmul(), "only a matmul's result can be accumulated onto")
        product += dst.read()
    dst.write(product, MATMUL)
    current_core().matmuls += 1


def nc_transpose(dst, data, engine):
    _matrices(dst, data)
    require(dst.dtype == data.dtype, "a transpose keeps its dtype")
    require(dst.shape == data.shape[::-1], "wrong shape for the transpose")
    values = data.read()
    if engine.name == "vector":
        require(max(data.shape) <= 32, "the vector engine transposes at most 32x32")
    else:
        require((data.buffer, dst.buffer) == (SBUF, PSUM), "this transpose is from SBUF to PSUM")
        if _is_trn1():
            require(dst.dtype == nl.float32, "trn1's tensor engine writes fp32")
            require(np.isfinite(values).all(), "trn1 does not transpose Inf or NaN exactly")
    dst.write(values.T)


def activation(
    dst, op, data, bias=None, scale=1.0, reduce_op=None, reduce_res=None, reduce_cmd=reduce_cmd.idle
):
    _alike(dst, data)
    require(op.kind is Kind.ACTIVATION, "not an activation function")
    values = _fp32(data) * _per_partition(scale, data)
    if bias is not None:
        require(isinstance(bias, Tensor) or not _is_trn1(), "trn1 takes its bias as a tile")
        values = values + _per_partition(bias, data)
    if op is nl.log:
        require(not ((values < 2.0**-64) | (values > 2.0**64)).any(), "log is out of its range")
    values = op.function(values)
    dst.write(values)
    if reduce_res is not None:
        require(reduce_op is nl.add, "an activation can only sum")
        require(reduce_cmd.name == "reset_reduce", "the sum would start from stale registers")
        _one_per_partition(reduce_res, data)
        reduce_res.write(values.sum(1, keepdims=True))


def reciprocal(dst, data):
    _alike(dst, data)
    dst.write(1 / _fp32(data))


def tensor_reduce(dst, op, data, axis, *, keepdims=False):
    _matrices(data)
    require(op in (nl.add, nl.maximum), "not a reduction operator")
    require(axis == 1, "only free axes can be reduced")
    _one_per_partition(dst, data)
    dst.write(op.function.reduce(_fp32(data), axis=1, keepdims=True))


def tensor_tensor(dst, data1, data2, op):
    _alike(dst, data1, data2)
    _not_both_in_psum(data1, data2)
    require(
        any(tile.dtype in FLOATS for tile in (dst, data1, data2)),
        "integer arithmetic, whose overflow is undocumented, is not modelled",
    )
    dst.write(_arithmetic(op, _fp32(data1), _fp32(data2)))


def tensor_scalar(dst, data, op0, operand0):
    _alike(dst, data)
    if op0.kind is not Kind.BITWISE:
        dst.write(_arithmetic(op0, _fp32(data), _per_partition(operand0, data)))
        return
    require(dst.dtype == data.dtype and dst.dtype in INTEGERS, "bitwise operators need integers")
    if isinstance(operand0, Tensor):
        _one_per_partition(operand0, data)
        require(operand0.dtype == data.dtype, "bitwise operators do not cast")
        dst.write(op0.function(data.read(), operand0.read()))
    else:
        dst.write(op0.function(data.read(), _constant_for(data, operand0)))


def scalar_tensor_tensor(dst, data, op0, operand0, op1, operand1):
    _alike(dst, data, operand1)
    _not_both_in_psum(data, operand1)
    first = _arithmetic(op0, _fp32(data), _per_partition(operand0, data))
    dst.write(_arithmetic(op1, first, _fp32(operand1)))


def _is_trn1():
    return current_core().chip.generation == "trn1"


def _matrices(*tiles):
    require(all(tile.on_chip for tile in tiles), "compute engines cannot reach HBM")
    require(all(len(tile.shape) == 2 for tile in tiles), "only one free axis is modelled")


def _alike(*tiles):
    _matrices(*tiles)
    require(all(tile.shape == tiles[0].shape for tile in tiles), "tiles must have equal shapes")


def _not_both_in_psum(first, second):
    require(not first.buffer == second.buffer == PSUM, "at most one input can be in PSUM")


def _one_per_partition(tile, data):
    _matrices(tile)
    require(tile.shape == (data.shape[0], 1), "needs one element per partition")


def _fp32(tile):
    return tile.read().astype(np.float32, copy=False)


def _arithmetic(op, left, right):
    require(op.kind is Kind.ARITHMETIC, "not an arithmetic operator")
    return op.function(left, right).astype(np.float32, copy=False)


def _per_partition(operand, data):
    if isinstance(operand, Tensor):
        _one_per_partition(operand, data)
        require(operand.dtype == nl.float32, "an arithmetic operand is fp32")
        return operand.read()
    require(type(operand) is float, "an arithmetic operand is fp32")
    return np.float32(operand)


def _constant_for(tile, value):
    kind = float if tile.dtype in FLOATS else int
    require(type(value) is kind, f"needs a constant {kind.__name__}")
    return value
