"""`vmap` for kernels that JAX cannot see into. Internal.

Each `vmap` only puts one more leading axis on every array, of size 1 where it is not mapped. The
axes are removed after partitioning, on each device, because merging them with a sharded batch
would move data between devices.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from flash_attn.jax._backends.operands import Arrays, Pass
from flash_attn.jax._backends.problem import is_symbolic


def mappable(function: Callable[[Arrays], Arrays]) -> Callable[[Arrays], Arrays]:
    """Teaches `vmap` to a function whose arrays may have any number of leading axes."""
    mapped = custom_vmap(function)

    @mapped.def_vmap
    def add_axis(
        size: int, batched: list[dict[str, bool]], arrays: Arrays
    ) -> tuple[Arrays, dict[str, bool]]:
        results = mapped({name: x if batched[0][name] else x[None] for name, x in arrays.items()})
        return results, dict.fromkeys(results, True)

    return mapped


def leading_shape(call: Pass, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(shape[: -len(call.axes(name))] for name, shape in shapes.items()))


def run_mapped(call: Pass, arrays: Arrays) -> Arrays:
    """One launch if the leading axes can join the batch, and a loop otherwise."""
    leading = leading_shape(call, {name: x.shape for name, x in arrays.items()})
    if not leading:
        return call(arrays)
    if 0 not in leading and not is_symbolic(*leading) and _joins_batch(call, arrays, leading):
        return _run_joined(call, arrays, leading)

    def run_one(index: jax.Array) -> Arrays:
        one = {name: x[0 if x.shape[0] == 1 else index] for name, x in arrays.items()}
        return run_mapped(call, one)

    return lax.map(run_one, jnp.arange(leading[0]))


def _joins_batch(call: Pass, arrays: Arrays, leading: tuple[int, ...]) -> bool:
    depth = len(leading)
    # The batch index is a dropout coordinate, and each mapped call must count it from zero.
    if call.packed or "rng_state" in arrays:
        return False
    if "mask_cells" in arrays:  # whose codes number the bitmaps of its own mask
        return False
    if "sink" in arrays and math.prod(arrays["sink"].shape[:depth]) != 1:
        return False
    if "bias" not in arrays:
        return True
    bias_batch = arrays["bias"].shape[: depth + 1]
    shared = math.prod(bias_batch) == 1 and not call.needs_dbias
    return shared or bias_batch == (*leading, arrays["q"].shape[depth])


def _run_joined(call: Pass, arrays: Arrays, leading: tuple[int, ...]) -> Arrays:
    depth = len(leading)
    batch = (*leading, arrays["q"].shape[depth])

    def join(name: str, x: jax.Array) -> jax.Array:
        if name == "sink":
            return x.reshape(-1)
        if name != "bias":
            x = jnp.broadcast_to(x, batch + x.shape[depth + 1 :])
        return lax.collapse(x, 0, depth + 1)

    results = call({name: join(name, x) for name, x in arrays.items()})
    return {name: x.reshape(batch + x.shape[1:]) for name, x in results.items()}
