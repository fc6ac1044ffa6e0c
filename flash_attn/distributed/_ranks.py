"""The ranks that share a sequence, whether a process group or a device mesh names them."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from flash_attn.distributed import _transport


class Ranks(NamedTuple):
    """This rank's group along each dimension. Ranks are numbered with the last one fastest."""

    groups: tuple[ProcessGroup, ...]

    @classmethod
    def of(cls, group: ProcessGroup | DeviceMesh) -> Ranks:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group first")
        if isinstance(group, ProcessGroup):
            return cls((group,))
        if not isinstance(group, DeviceMesh):
            raise TypeError(
                "group must be a ProcessGroup that this rank belongs to (such as "
                f"torch.distributed.group.WORLD) or a DeviceMesh, not {group!r}"
            )
        if group.ndim > 2:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions; select the one or two that split "
                "the sequence, as in mesh['ring', 'ulysses']"
            )
        if group.mesh_dim_names == ("ulysses", "ring"):
            raise ValueError("group must have the dimensions ('ring', 'ulysses'), in this order")
        return cls(tuple(group.get_all_groups()))

    @property
    def size(self) -> int:
        return prod(group.size() for group in self.groups)

    @property
    def rank(self) -> int:
        rank = 0
        for group in self.groups:
            rank = rank * group.size() + group.rank()
        return rank

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked along a new first dimension."""
        x = x[None]
        for group in reversed(self.groups):
            x = _transport.all_gather(x, group).flatten(0, 1)
        return x

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value]
        for group in reversed(self.groups):
            values = [x for part in _transport.all_gather_object(values, group) for x in part]
        return values
