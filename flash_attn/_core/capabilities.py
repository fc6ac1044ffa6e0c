"""What a call needs, what a backend declares, and the one comparison between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

from flash_attn._core import features

FP8 = "float8_e4m3fn"
# Kernels for wider heads than this take no narrower ones, which would be mostly padding.
WIDE = 256
# A wider K is of use to the native kernels only in a latent cache.
WIDEST_APART = 512

_REMEDIES = {
    "segment_ids": "pack the sequences for flash_attn_varlen_func instead",
    **dict.fromkeys(features.TABLES, "pass each sequence's cache as a row of k and v"),
}


class Types(NamedTuple):
    """Names such as "bfloat16". A gradient has the type of its tensor."""

    q: str
    kv: str
    out: str


class Needs(NamedTuple):
    """All that a call's backend depends on, but for its device and its lengths."""

    types: Types
    head_dim: int
    value_dim: int
    features: features.Features
    # Whether V is a view of K's first channels. It matters only above `WIDE`.
    latent: bool = False


class Capability(NamedTuple):
    """Calls of these types, up to these head sizes, with any of these features together."""

    types: Types
    features: frozenset[str]
    head_dim: float = inf
    value_dim: float = inf
    # If there are any, a call must have one of these.
    only_with: frozenset[str] = frozenset()
    only_latent: bool = False
    # The larger of a call's head sizes must be at least this.
    least_dim: int = 0

    def holds_heads(self, needs: Needs) -> bool:
        fits = needs.head_dim <= self.head_dim and needs.value_dim <= self.value_dim
        is_large = max(needs.head_dim, needs.value_dim) >= self.least_dim
        return fits and is_large and (needs.latent or not self.only_latent)


def needs_of(q: Any, k: Any, v: Any, problem: Any, latent: bool = False) -> Needs:
    """Of either framework's arrays and `Problem`."""
    q_type, kv_type = (str(x.dtype).removeprefix("torch.") for x in (q, k))
    types = Types(q_type, kv_type, out="bfloat16" if q_type == FP8 else q_type)
    return Needs(types, q.shape[-1], v.shape[-1], features.features_of(problem), latent)


def for_each_type(
    dtypes: Iterable[str], taken: frozenset[str], head_dim: float = inf
) -> tuple[Capability, ...]:
    """For a backend whose q, k, v and out all have one of `dtypes`."""
    return tuple(Capability(Types(x, x, x), taken, head_dim, head_dim) for x in dtypes)


def for_fp8(
    query_dtypes: Iterable[str], taken: frozenset[str], head_dim: float = inf
) -> tuple[Capability, ...]:
    """For e4m3 keys and values, with queries of that type or of one of `query_dtypes`."""
    types = [Types(x, FP8, x) for x in query_dtypes] + [Types(FP8, FP8, "bfloat16")]
    return tuple(Capability(x, taken, head_dim, head_dim) for x in types)


def refusal(capabilities: Sequence[Capability], needs: Needs) -> str | None:
    """What the call needs beyond every one of `capabilities`, by name, or None."""
    capabilities = [x for x in capabilities if not x.only_with or x.only_with & {*needs.features}]
    typed = [each for each in capabilities if each.types == needs.types]
    if not typed:
        alike = [x for x in capabilities if (x.types.kv == FP8) == (needs.types.kv == FP8)]
        if not alike:
            return f"it takes no {needs.types.kv} keys and values"
        taken = _listed(_describe(each.types) for each in alike)
        return f"it takes {taken}, not {_describe(needs.types)}; cast the inputs"
    sized = [each for each in typed if each.holds_heads(needs)]
    if not sized:
        sizes = (min(x.head_dim, x.value_dim) for x in typed if not x.only_latent)
        largest = max(sizes, default=0)
        reason = f"it takes head sizes up to {largest}, not {max(needs.head_dim, needs.value_dim)}"
        if any(each.holds_heads(needs._replace(latent=True)) for each in typed):
            return f"{reason}, unless V is a view of K's first channels"
        return reason
    gaps = [[name for name in needs.features if name not in each.features] for each in sized]
    if not all(gaps):
        return None
    if absent := [name for name in gaps[0] if all(name in gap for gap in gaps)]:
        remedies = dict.fromkeys(_REMEDIES[name] for name in absent if name in _REMEDIES)
        reason = f"it takes no {_listed(absent, 'or')}"
        if any(each.features.issuperset(absent) for each in typed):
            reason += f" with head sizes {needs.head_dim} and {needs.value_dim}"
        return "; ".join([reason, *remedies])
    least = [gap for gap in gaps if not any(set(other) < set(gap) for other in gaps)]
    return f"it does not take {_listed(sorted(name for gap in least for name in gap))} together"


def _describe(types: Types) -> str:
    others = {"keys and values": types.kv, "results": types.out}
    differing = [f"{dtype} {role}" for role, dtype in others.items() if dtype != types.q]
    return f"{types.q} with {_listed(differing)}" if differing else types.q


def _listed(names: Iterable[str], conjunction: str = "and") -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
