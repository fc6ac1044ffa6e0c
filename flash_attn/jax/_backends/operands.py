"""A forward or backward pass as a function of named arrays, and what their axes mean. Internal."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from jax import Array

from flash_attn.jax._backends.problem import Backend, Problem
from flash_attn.jax._backends.types import standard_promotion

Arrays = dict[str, Array]

# In a dense call: b is the batch, h the query heads, g the key heads, and a dot anything else.
_AXES = {
    **dict.fromkeys(("q", "out", "dout", "dq"), "b.h."),
    **dict.fromkeys(("k", "v", "dk", "dv"), "b.g."),
    **dict.fromkeys(("lse", "dlse", "delta"), "bh."),
    **dict.fromkeys(("bias", "dbias", "mask_cells"), "bh.."),
    **dict.fromkeys(("segment_ids_q", "segment_ids_k"), "b."),
    **dict.fromkeys(("seqused_q", "seqused_k"), "b"),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "rng_state", "dropout_origin"), "."),
    "alibi_slopes": "bh",
    "sink": "h",
    "mask_bitmaps": "....",
    "mask_intervals": "bh...",
}
_PROBLEM_ARRAYS = tuple(item.name for item in fields(Problem) if not item.metadata.get("static"))


def problem_arrays(problem: Problem) -> Arrays:
    return present({name: getattr(problem, name) for name in _PROBLEM_ARRAYS})


def present(arrays: dict[str, Array | None]) -> Arrays:
    return {name: array for name, array in arrays.items() if array is not None}


@dataclass(frozen=True)
class Pass:
    """The static part of a call to a backend. It is a backward if it is given `dout`."""

    backend: Backend
    options: Problem  # without its arrays
    packed: bool
    needs_dbias: bool = False

    @staticmethod
    def of(backend: Backend, problem: Problem, needs_dbias: bool = False) -> Pass:
        options = replace(problem, **dict.fromkeys(_PROBLEM_ARRAYS))  # type: ignore[arg-type]
        return Pass(backend, options, problem.packed, needs_dbias)

    def axes(self, name: str) -> str:
        axes = _AXES[name]
        if not self.packed:
            return axes
        # Packed tensors have no batch axis, and per-sequence arrays cannot be split without one.
        return axes[1:] if len(axes) > 2 else axes.replace("b", ".")

    @standard_promotion()
    def __call__(self, arrays: Arrays) -> Arrays:
        optional = {name: arrays.get(name) for name in _PROBLEM_ARRAYS}
        problem = replace(self.options, **optional)  # type: ignore[arg-type]
        q, k, v = arrays["q"], arrays["k"], arrays["v"]
        if "dout" not in arrays:
            out, lse = self.backend.forward(q, k, v, problem)
            return {"out": out, "lse": lse}
        dout, dlse, out, lse = arrays["dout"], arrays.get("dlse"), arrays["out"], arrays["lse"]
        gradients = self.backend.backward(dout, dlse, q, k, v, out, lse, problem, self.needs_dbias)
        return present(gradients._asdict())
