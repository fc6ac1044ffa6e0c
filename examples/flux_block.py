"""Trains one Flux joint attention block in Flax, sharded over the batch and the heads.

Text and image tokens have their own projections and attend to each other as one sequence, as in
MM-DiT (Esser et al., 2024). The block learns to imitate a second one with other weights.

    pip install ".[flax]"
    python examples/flux_block.py                  # Flux's size on a GPU, a small one on a CPU
    JAX_NUM_CPU_DEVICES=8 python examples/flux_block.py
"""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import linen
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flash_attn.jax.flax import DotProductAttention


@dataclass(frozen=True)
class Size:
    heads: int
    rotary_dims: tuple[int, int, int]  # channels for a token's image index, row and column
    text_tokens: int
    grid: int  # the image is grid x grid tokens

    @property
    def head_dim(self) -> int:
        return sum(self.rotary_dims)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


SIZES = {"flux": Size(24, (16, 56, 56), 512, 64), "small": Size(4, (4, 6, 6), 16, 8)}


def rotary_angles(size: Size) -> Array:
    """(tokens, 1, head size / 2). Text tokens all sit at the origin."""
    cell = jnp.pad(jnp.arange(size.grid**2), (size.text_tokens, 0))
    coordinates = (jnp.zeros_like(cell), cell // size.grid, cell % size.grid)
    angles = [
        position[:, None] * 10_000.0 ** -(jnp.arange(0, dims, 2) / dims)
        for position, dims in zip(coordinates, size.rotary_dims, strict=True)
    ]
    return jnp.concatenate(angles, -1)[:, None]


def rotate(x: Array, angles: Array) -> Array:
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    pairs = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return pairs.reshape(x.shape).astype(x.dtype)


class JointAttention(linen.Module):
    size: Size

    @linen.compact
    def __call__(self, text: Array, image: Array) -> tuple[Array, Array]:
        size, dtype = self.size, text.dtype

        def project(role: str) -> Array:
            parts = []
            for stream, tokens in (("text", text), ("image", image)):
                name = f"{stream}_{role}"
                x = linen.DenseGeneral((size.heads, size.head_dim), dtype=dtype, name=name)(tokens)
                if role != "value":
                    x = linen.RMSNorm(dtype=dtype, name=f"{name}_norm")(x)
                parts.append(x)
            return jnp.concatenate(parts, 1)

        angles = rotary_angles(size)
        attention = DotProductAttention(size.head_dim, size.heads, attn_mask_type="no_mask")
        mixed = attention(
            rotate(project("query"), angles), rotate(project("key"), angles), project("value")
        )

        def merge(x: Array, name: str) -> Array:
            return linen.DenseGeneral(size.width, axis=(-2, -1), dtype=dtype, name=name)(x)

        text, image = jnp.split(mixed, [size.text_tokens], 1)
        return merge(text, "text_out"), merge(image, "image_out")


def shard_heads(params: Any, mesh: Mesh) -> Any:
    def place(path: tuple[Any, ...], x: Array) -> Array:
        spec = P()
        if x.ndim == 3:
            spec = P("heads") if path[-2].key.endswith("_out") else P(None, "heads")
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, params)


def train(size: Size, steps: int, devices: list[Any]) -> list[float]:
    head_shards = math.gcd(len(devices), size.heads, 4)
    mesh = Mesh(np.array(devices).reshape(-1, head_shards), ("batch", "heads"))
    print(f"{size.text_tokens + size.grid**2} tokens, {size.heads} heads, mesh {dict(mesh.shape)}")

    keys = jax.random.split(jax.random.key(0), 4)
    tokens = [
        jax.random.normal(key, (mesh.shape["batch"], count, size.width), jnp.bfloat16)
        for key, count in ((keys[0], size.text_tokens), (keys[1], size.grid**2))
    ]
    tokens = jax.device_put(tokens, NamedSharding(mesh, P("batch")))
    block, optimizer = JointAttention(size), optax.adam(0.1 / size.width)
    initialise = jax.jit(block.init)
    params, teacher = (shard_heads(initialise(key, *tokens), mesh) for key in keys[2:])

    @jax.jit
    def step(params: Any, state: Any, tokens: list[Array], targets: Any) -> tuple[Any, Any, Array]:
        def loss_of(params: Any) -> Array:
            errors = jax.tree.map(jnp.subtract, block.apply(params, *tokens), targets)
            return jnp.square(jnp.concatenate(errors, 1).astype(jnp.float32)).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    targets = jax.jit(block.apply)(teacher, *tokens)
    state, losses = optimizer.init(params), []
    for index in range(steps):
        params, state, loss = step(params, state, tokens, targets)
        losses.append(float(loss))
        print(f"step {index}: loss {losses[-1]:.6f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a Flux joint attention block.")
    parser.add_argument("--size", choices=SIZES, help="default: small on a CPU, else flux")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    name = arguments.size or ("small" if jax.default_backend() == "cpu" else "flux")
    train(SIZES[name], arguments.steps, jax.devices())
