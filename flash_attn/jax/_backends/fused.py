"""The native kernels as a JAX backend, through the handlers of csrc/bindings/xla.cpp. Internal."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from flash_attn._core import extension
from flash_attn._core.capabilities import Capability
from flash_attn._core.kernel_table import CHUNK_BYTES, Family
from flash_attn.jax._backends.operands import Arrays, present, problem_arrays
from flash_attn.jax._backends.problem import Gradients, Problem, lse_shape, sum_to_shape
from flash_attn.jax._backends.types import varying_like

_UNBOUNDED = 1 << 62
_ATTRIBUTE_TYPES = {"float": np.float64, "int": np.int64, "int | None": np.int64, "bool": np.bool_}


def local_devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


class FusedBackend:
    """The kernels called `name` in the module of `vendor`, on a JAX platform."""

    def __init__(self, name: str, vendor: str, platform: str) -> None:
        self.name = name
        self.vendor = vendor
        self.platform = platform

    @cached_property
    def module(self) -> Any:
        return extension.load(self.vendor)

    def device_refusal(self, device: Any) -> str | None:
        return None

    @cached_property
    def family(self) -> Family:
        return Family(self.name, self.module.kernel_table())

    def machine_refusal(self) -> str | None:
        if not (devices := local_devices(self.platform)):
            return f"JAX has no {self.platform} device"
        if self.module is None:
            return extension.absence(self.vendor)
        if not hasattr(self.module, "xla_handlers"):
            return "it was built without jaxlib's headers; install jaxlib and reinstall flash-attn"
        return next(filter(None, map(self.device_refusal, devices)), self.family.absence)

    def capabilities(self) -> tuple[Capability, ...]:
        """Any call may be differentiated, and its backward runs on the same backend."""
        family = self.family
        return tuple(x for x in family.capabilities if x.head_dim <= family.widest_backward)

    def forward(self, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
        operands = {"q": _padded(q), "k": _padded(k), "v": _padded(v)}
        results = {
            "out": ShapeDtypeStruct((*q.shape[:-1], operands["v"].shape[-1]), q.dtype),
            "lse": ShapeDtypeStruct(lse_shape(q), jnp.float32),
        }
        arrays = self._call("forward", operands, results, problem)
        return arrays["out"][..., : v.shape[-1]], arrays["lse"]

    def backward(
        self,
        dout: Array,
        dlse: Array | None,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        lse: Array,
        problem: Problem,
        needs_dbias: bool,
    ) -> Gradients:
        tensors = {"q": q, "k": k, "v": v, "out": out, "dout": dout}
        operands = {name: _padded(x) for name, x in tensors.items()}
        operands |= present({"lse": lse, "dlse": dlse})
        models = {"dq": "q", "dk": "k", "dv": "v", "delta": "lse"}
        bias = problem.bias if needs_dbias else None
        if bias is not None:
            operands["dbias_zeros"] = _bias_accumulator(bias, q, problem.deterministic)
            models["dbias"] = "dbias_zeros"
        results = {
            name: ShapeDtypeStruct(operands[model].shape, operands[model].dtype)
            for name, model in models.items()
        }
        arrays = self._call("backward", operands, results, problem)
        dq, dk, dv = (arrays[f"d{name}"][..., : tensors[name].shape[-1]] for name in "qkv")
        dbias = None if bias is None else sum_to_shape(arrays["dbias"], bias.shape)
        return Gradients(dq, dk, dv, arrays["delta"], dbias)

    @cached_property
    def _targets(self) -> dict[str, str]:
        targets = {}
        for direction, handler in self.module.xla_handlers().items():
            targets[direction] = f"flash_attn_{self.name}_{direction}"
            # XLA spells the GPU platforms in capitals.
            platform = self.platform if self.platform == "cpu" else self.platform.upper()
            jax.ffi.register_ffi_target(targets[direction], handler, platform=platform)
        return targets

    def _call(
        self,
        direction: str,
        tensors: Arrays,
        results: dict[str, ShapeDtypeStruct],
        problem: Problem,
    ) -> Arrays:
        operands = tensors | _readable(problem_arrays(problem))
        options = {"family": self.name, **_options(problem)}
        layouts = {name: (x.dtype.name, x.shape) for name, x in (operands | results).items()}
        device = local_devices(self.platform)[0].local_hardware_id or 0
        size = self.module.xla_workspace_bytes(layouts, options, device)
        outputs = results | {"workspace": ShapeDtypeStruct((size,), jnp.uint8)}
        aliases = {}
        if "dbias" in results:
            aliases[list(operands).index("dbias_zeros")] = list(results).index("dbias")
        *arrays, _ = jax.ffi.ffi_call(
            self._targets[direction], list(outputs.values()), input_output_aliases=aliases
        )(
            *varying_like(list(operands.values()), operands),
            names=" ".join([*operands, *outputs]),
            options=options,
        )
        return dict(zip(results, arrays, strict=True))


def _options(problem: Problem) -> dict[str, Any]:
    """Every static field, so that the handler can refuse one that it does not know."""
    bounded = replace(
        problem,
        lower=-_UNBOUNDED if problem.lower is None else problem.lower,
        upper=_UNBOUNDED if problem.upper is None else problem.upper,
    )
    return {
        item.name: _ATTRIBUTE_TYPES[str(item.type)](getattr(bounded, item.name))
        for item in fields(problem)
        if item.metadata.get("static") and item.name != "checkpoint_name"
    }


def _padded(x: Array) -> Array:
    missing = -x.shape[-1] % (CHUNK_BYTES // x.dtype.itemsize)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _readable(arrays: Arrays) -> Arrays:
    def convert(name: str, x: Array) -> Array:
        if name == "bias" and x.dtype not in (jnp.float16, jnp.bfloat16, jnp.bool_):
            return x.astype(jnp.float32)
        if name.startswith("segment_ids"):
            # The kernels read 64-bit IDs, which the handler takes as pairs of words.
            words = lax.bitcast_convert_type(x, jnp.uint32)
            return words if words.ndim == 3 else jnp.stack([words, jnp.zeros_like(words)], -1)
        return x

    return {name: convert(name, x) for name, x in arrays.items()}


def _bias_accumulator(bias: Array, q: Array, deterministic: bool) -> Array:
    """Zeros for the kernels to add into. Summing them to the bias's shape gives its gradient."""
    shape = bias.shape
    if deterministic and shape[2] == 1:
        # Each element may have only one writer, and a vector for each head is still linear.
        shape = (q.shape[0], q.shape[2], 1, shape[3])
    return jnp.zeros(shape, jnp.float32)
