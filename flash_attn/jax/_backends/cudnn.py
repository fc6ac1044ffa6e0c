"""cuDNN's attention as a JAX backend: dense calls, unmasked or causal on a square. Internal.

`jax.nn` rounds the LSE to 16 bits, so this binds the two private primitives under it.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from flash_attn._core.capabilities import Capability, Needs, for_each_type
from flash_attn._core.coarse_lse import COARSE
from flash_attn._core.cudnn import DECODING_ROWS, OLDEST_VERSION
from flash_attn.jax._backends.fused import local_devices
from flash_attn.jax._backends.problem import Gradients, Problem
from flash_attn.jax._backends.types import varying_like
from flash_attn.jax._backends.unfused import Unfused

_MOST_SEQUENCES, _MOST_ELEMENTS = 65535, 2**31 - 1


def is_datacentre_blackwell(device: Any) -> bool:
    return bool(device.compute_capability.startswith("10."))


class Cudnn:
    @functools.cached_property
    def library(self) -> Any:
        return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")

    def machine_refusal(self) -> str | None:
        devices = local_devices("cuda")
        if not devices or any(float(device.compute_capability) < 8 for device in devices):
            return "it needs NVIDIA GPUs from Ampere on"
        return self._library_refusal

    @functools.cached_property
    def _library_refusal(self) -> str | None:
        x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
        try:
            version = self.library.check_cudnn_version()
            out, lse = jax.eval_shape(self.forward, x, x, x, Problem())
            jax.eval_shape(self._gradients, x, x, x, x, out, lse, Problem())
        except (ImportError, AttributeError, TypeError, RuntimeError) as error:
            return f"jax {jax.__version__} does not offer cuDNN as expected ({error})"
        if version < OLDEST_VERSION:
            return f"it needs cuDNN {OLDEST_VERSION} or later, not {version}"
        return None

    def capabilities(self) -> tuple[Capability, ...]:
        return for_each_type(("float16", "bfloat16"), frozenset({"causal"}), 128)

    def distrust(self, needs: Needs) -> str | None:
        if needs.head_dim != needs.value_dim or needs.head_dim % 8:
            return "it takes one head size for q and v, a multiple of 8"
        return None

    def length_refusal(self, q: Array, k: Array, v: Array, problem: Problem) -> str | None:
        (batch, rows, heads, head_dim), keys = q.shape, k.shape[1]
        if rows <= DECODING_ROWS or keys < 2:
            return f"it takes more than {DECODING_ROWS} queries, on more than one key"
        if problem.upper is not None and rows != keys:
            return "it takes causal only with as many queries as keys"
        if batch > _MOST_SEQUENCES or max(rows, keys) * heads * head_dim > _MOST_ELEMENTS:
            return f"it takes up to {_MOST_SEQUENCES} sequences of fewer than 2**31 elements"
        return None

    def forward(self, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
        bind = self.library._dot_product_attention_fwd_p.bind
        out, lse = bind(q, k, v, *_absent(q), is_training=True, **self._options(problem))
        return out, lse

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
        def fused() -> list[Array]:
            dq, dk, dv = self._gradients(dout, q, k, v, out, lse, problem)
            if dlse is not None:
                more_dq, more_dk, _ = self._gradients(*_lse_call(dlse, q, k, v), lse, problem)
                dq, dk = dq + more_dq, dk + more_dk
            return [dq, dk, dv]

        def unfused() -> list[Array]:
            return list(Unfused().backward(dout, dlse, q, k, v, out, lse, problem, False)[:3])

        dq, dk, dv = lax.cond((jnp.abs(lse) > COARSE).any(), unfused, fused)
        delta = jnp.sum(dout.astype(lse.dtype) * out.astype(lse.dtype), -1).swapaxes(-1, -2)
        return Gradients(dq, dk, dv, delta if dlse is None else delta - dlse)

    def _gradients(
        self, dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, problem: Problem
    ) -> list[Array]:
        bind = self.library._dot_product_attention_bwd_p.bind
        return list(bind(q, k, v, *_absent(q), lse, out, dout, **self._options(problem)))

    def _options(self, problem: Problem) -> dict[str, Any]:
        masks = self.library.MaskType
        return {
            "scale": problem.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # a bias, and its gradient
            "mask_type": masks.NO_MASK if problem.upper is None else masks.CAUSAL,
            "layout": self.library.AttentionLayout.BTNH.value,
            "sliding_window_length": None,
        }


def _absent(q: Array) -> list[Array]:
    """For the bias, and the lengths, offsets and page tables of each side."""
    return [varying_like(jnp.zeros(0, q.dtype), q)] * 7


def _lse_call(
    dlse: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """dout, q, k, v and out of a backward whose dq and dk are those of `dlse` alone.

    cuDNN takes delta from dout and out. With zeros for v it is all that remains of a score's
    gradient, so two channels of `out` hold -dlse, as a rounded value and its remainder.
    """
    delta = -dlse.swapaxes(-1, -2)[..., None]
    info = jnp.finfo(q.dtype)
    rounded = lax.reduce_precision(delta, info.nexp, info.nmant)
    padding = [(0, 0)] * 3 + [(0, v.shape[3] - 2)]
    out = jnp.pad(jnp.concatenate([rounded, delta - rounded], 3).astype(q.dtype), padding)
    return jnp.ones_like(out), q, k, jnp.zeros_like(v), out
