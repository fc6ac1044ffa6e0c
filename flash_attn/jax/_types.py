"""Keeps the sharding in JAX's array types out of the backends' way. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def _varying_axes(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def varying_like(tree: Tree, models: Any) -> Tree:
    """Marks `tree` as varying over every `shard_map` axis that an array in `models` varies over.

    Loop carries and `custom_vjp` need equal marks. The transpose sums a replicated gradient.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(models)))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(sorted(axes - _varying_axes(x))), to="varying"), tree
    )


def call_untyped(function: Callable[..., tuple[Array, ...]], q: Array, *rest: Any) -> Any:
    """`function(q, *rest)` with explicit mesh axes left to the compiler.

    It returns `out` and `lse`, which are sharded as q is.
    """
    operands = (q, *rest)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*varying_like(operands, operands))
    *batch, rows, heads, _ = jax.typeof(q).sharding.spec
    specs = PartitionSpec(*batch, rows, heads, None), PartitionSpec(*batch, heads, rows)
    return jax.sharding.auto_axes(
        function,
        axes=mesh.explicit_axes,
        out_sharding=tuple(NamedSharding(mesh, spec) for spec in specs),
    )(*varying_like(operands, operands))
