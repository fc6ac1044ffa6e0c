"""Runs the operators on DTensors: each rank attends with its own heads, or its part of the batch.

These are dispatch rules rather than `register_sharding` strategies. Those can neither tell a rank
where its dropout mask starts nor take plain offsets, and they would append to a copy of a cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from flash_attn._torch import schema

_BATCH, _HEADS = 0, 1
# What each dimension of the mesh divides: the batch, the heads or nothing.
_Division = Sequence[int | None]

# Where each operand and result has its batch and its heads. An operand without one of them, or
# with a size of 1 there, is needed whole.
_DIMS: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "k", "v", "k_cache", "v_cache", "out", "dout", "qv"), (-4, -2)),
    **dict.fromkeys(("lse", "dlse", "delta"), (-3, -2)),
    **dict.fromkeys(("bias", "probabilities", "mask_cells"), (-4, -3)),
    **dict.fromkeys(("segment_ids_q", "segment_ids_k", "block_table", "positions"), (-2, None)),
    **dict.fromkeys(("seqused_q", "seqused_k", "leftpad_k", "cache_batch_idx"), (-1, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "rng_state", "cos", "sin"), (None, None)),
    **dict.fromkeys(("alibi_slopes", "q_descale", "k_descale", "v_descale"), (-2, -1)),
    "indices": (None, None),
    "tree_mask": (-3, None),
    "mask_bitmaps": (None, None),
    "mask_intervals": (-5, -4),
    "sink": (None, -1),
}
_GRADIENTS = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias"}
_CACHES = ("k_cache", "v_cache")
# With one of these, a sequence's tokens may lie in any part of the first dimension.
_INDIRECT = ("cu_seqlens_q", "block_table", "cache_batch_idx", "indices")

_RESULTS = {
    "attention_forward": ("out", "lse"),
    "attention_backward": ("dq", "dk", "dv", "dbias", "delta"),
    "attention_probabilities": ("probabilities",),
    "append_and_attend": ("out", "lse"),
    "attention_forward_into": ("lse",),
    "append_and_attend_into": ("lse",),
}


@torch.no_grad()  # autograd has seen the operator already
def _run(_: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    given = schema.by_name(operator, arguments, keywords)
    operands = _distributed({name: x for name, x in given.items() if isinstance(x, Tensor)})
    q = operands["q"]
    mesh, division = q.device_mesh, _divide(operands)
    if "rng_state" in operands:
        # Ranks that repeat each other's work must drop the same weights, however they were seeded.
        drawn = [Partial("max") if axis is None else Replicate() for axis in division]
        operands["rng_state"] = DTensor.from_local(operands["rng_state"].to_local(), mesh, drawn)
        given["batch_offset"] += _first(q, _BATCH, division)
        given["head_offset"] += _first(q, _HEADS, division)
    written = _CACHES if "dout" in operands else (*_CACHES, "out")
    for name, x in operands.items():
        wanted = _placements(name, x, division)
        if name in written:
            _check_in_place(name, x, wanted)
        elif x.placements != wanted:
            # Detached first, as torch 2.10 cannot detach the result.
            x = cast(DTensor, x.detach()).redistribute(mesh, wanted)
        given[name] = x.to_local()

    results = operator(**given)
    names = _RESULTS[operator.name().partition("::")[2]]
    if isinstance(results, Tensor):
        return _result(names[0], results, operands, division)
    return tuple(_result(*pair, operands, division) for pair in zip(names, results, strict=True))


def _check_in_place(name: str, tensor: DTensor, wanted: tuple[Placement, ...]) -> None:
    dimensions = zip(tensor.placements, wanted, tensor.device_mesh.shape, strict=True)
    if all(has == needs or ranks == 1 for has, needs, ranks in dimensions):
        return
    if name == "out":
        raise ValueError(f"out has placements {tensor.placements}, but the result has {wanted}")
    raise ValueError(
        f"{name} has placements {tensor.placements}, so it cannot be appended to in place. "
        "Replicate both caches, or shard both by heads, or by rows if there is exactly one for "
        "each sequence and no cache_batch_idx"
    )


def _distributed(tensors: Mapping[str, Tensor]) -> dict[str, DTensor]:
    """A plain tensor is taken to be the same on every rank, where that is all it can mean."""
    mesh = next(x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the DTensors' mesh, {mesh}")
    operands: dict[str, DTensor] = {}
    for name, x in tensors.items():
        if name not in _DIMS:
            raise NotImplementedError(f"{name} cannot be given with DTensors; use local_map")
        if not isinstance(x, DTensor):
            if name in ("q", "k", "v", "qv", "out", "dout", "dlse", *_CACHES) or x.requires_grad:
                raise TypeError(f"{name} is a plain tensor, but must be a DTensor like the others")
            if name.startswith("cu_seqlens") and Shard(0) in operands["q"].placements:
                raise TypeError(
                    f"q's tokens are sharded, so {name} must be a DTensor with all ranks' offsets; "
                    "for each rank's own sequences, use local_map"
                )
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        if x.device_mesh != mesh:
            raise ValueError(f"{name} is on {x.device_mesh}, but the others are on {mesh}")
        operands[name] = x
    return operands


def _divide(operands: Mapping[str, DTensor]) -> _Division:
    """Follows the caches, which cannot move, or else the first of q, k and v that is sharded.

    What does not divide is gathered.
    """
    q, k = operands["q"], operands.get("k_cache", operands["k"])
    appends = "k_cache" in operands
    leaders = [name for name in ("k_cache", "q", "k", "v") if name in operands]
    division: list[int | None] = []
    parts = [1, 1]
    for index, ranks in enumerate(q.device_mesh.shape):
        axes = [
            axis
            for name in leaders
            for axis in (_BATCH, _HEADS)
            if _is_sharded(operands[name].placements[index], _dim(name, operands[name], axis))
            and not (axis == _BATCH and any(indirect in operands for indirect in _INDIRECT))
            and _divides(q, k, axis, parts[axis], ranks)
            and (not appends or _placements("k_cache", k, [axis])[0] == k.placements[index])
        ]
        division.append(axes[0] if axes else None)
        if axes:
            parts[axes[0]] *= ranks
    return division


def _divides(q: Tensor, k: Tensor, axis: int, parts: int, ranks: int) -> bool:
    """Whether each of `parts` can be cut for `ranks`, leaving each rank queries and their keys."""
    size, k_size = (x.shape[0 if axis == _BATCH else -2] for x in (q, k))
    if k_size != 1 and k_size != size:
        return k_size % (parts * ranks) == 0
    if parts > 1:
        return size % (parts * ranks) == 0
    return size > 1 and (ranks - 1) * ((size + ranks - 1) // ranks) < size


def _is_sharded(placement: Placement, dim: int | None) -> bool:
    return type(placement) is Shard and placement.dim == dim


def _dim(name: str, tensor: Tensor, axis: int | None) -> int | None:
    dim = None if axis is None else _DIMS[name][axis]
    return None if dim is None or tensor.dim() + dim < 0 else tensor.dim() + dim


def _placements(name: str, operand: Tensor, division: _Division) -> tuple[Placement, ...]:
    dims = [_dim(name, operand, axis) for axis in division]
    return tuple(
        Replicate() if dim is None or operand.shape[dim] == 1 else Shard(dim) for dim in dims
    )


def _first(q: DTensor, axis: int, division: _Division) -> int:
    """This rank's first sequence or head."""
    mesh, part, parts = q.device_mesh, 0, 1
    for index, ranks in enumerate(mesh.shape):
        if division[index] == axis:
            part, parts = part * ranks + mesh.get_local_rank(index), parts * ranks
    return part * ((q.shape[0 if axis == _BATCH else -2] + parts - 1) // parts)


def _result(
    name: str, local: Tensor, operands: Mapping[str, DTensor], division: _Division
) -> DTensor:
    q, shape = operands["q"], list(local.shape)
    placements: list[Placement] = [Replicate()] * len(division)
    if name not in _GRADIENTS:
        for index, axis in enumerate(division):
            if (dim := _dim(name, local, axis)) is not None:
                placements[index], shape[dim] = Shard(dim), q.shape[0 if axis == _BATCH else -2]
    elif local.dim() > 1:  # else it stands for a gradient that nobody asked for
        operand = operands[_GRADIENTS[name]]
        shape = list(operand.shape)
        for index, placement in enumerate(_placements(_GRADIENTS[name], operand, division)):
            # Ranks that share an operand each have a term of its gradient.
            is_shared = division[index] is not None and placement.is_replicate()
            placements[index] = Partial() if is_shared else placement
    strides = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * torch.sym_max(shape[dim], 1)
    return DTensor.from_local(
        local, q.device_mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


_library = torch.library.Library("flash_attn", "FRAGMENT")
for _name in _RESULTS:
    torch.library.register_torch_dispatch(f"flash_attn::{_name}", DTensor, _run, lib=_library)
