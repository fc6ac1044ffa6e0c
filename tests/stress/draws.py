"""Draws random calls. `rng` is a `random.Random`, or hypothesis's stand-in for one."""

import dataclasses
from typing import NamedTuple

import torch
from conformance.lacking import fitted, fitted_options, lacks
from conformance.short_cases import crowded
from serving.calls import CACHE_LAYOUTS, Scenario

from flash_attn._verify.cases import Case

LAYOUTS = ("contiguous", "heads-first", "padded", "misaligned", "channels-apart", "expanded")
_HALVES = (torch.bfloat16, torch.float16)
_ONLY_FOR_CACHES = ("rotary_interleaved", "num_splits")
_TILE_EDGES = tuple(tile + step for tile in (16, 64, 128, 192, 256, 384) for step in (-1, 0, 1))


@dataclasses.dataclass(frozen=True)
class Space:
    """What the calls for one backend are drawn from."""

    backend: str
    dtypes: tuple[torch.dtype, ...] = _HALVES
    head_dims: tuple[int, ...] = (1, 8, 19, 32, 40, 64, 80, 96, 111, 128, 160, 192, 224, 256)
    longest: int = 520
    # Ties options together, for a backend that compiles a kernel for each combination.
    few_variants: bool = False


def space_of(backend, device):
    on_cpu = torch.device(device).type == "cpu"
    space = Space(backend, longest=140) if on_cpu else Space(backend)
    if backend == "triton":  # whose interpreter computes bf16 wrongly
        dtype, head_dims = torch.float16 if on_cpu else torch.bfloat16, (1, 8, 19, 40, 64)
        return dataclasses.replace(space, dtypes=(dtype,), head_dims=head_dims, few_variants=True)
    if backend in ("aten", "tiled"):
        return dataclasses.replace(space, dtypes=(*_HALVES, torch.float32, torch.float64))
    return space


class Training(NamedTuple):
    """A forward and backward of a dense or varlen function."""

    case: Case
    layouts: dict[str, str]
    stacked: str | None = None  # "qkv" or "kv"


class Serving(NamedTuple):
    """A call on a cache."""

    scenario: Scenario
    layouts: dict[str, str]
    # If given, these queries of each sequence go to the varlen function instead.
    packed_queries: tuple[int, ...] | None = None


def dense(rng, space):
    q_length, k_length = _length(rng, space), _sometimes(rng, _length(rng, space), odds=2)
    batch = rng.choice((1, 2, 2, 3, 1, 2, 3, 0))
    case = _case(rng, space).but(q_length=q_length, k_length=k_length, batch=batch)
    case = case.but(
        bias=_sometimes(rng, "".join(rng.choice((letter, "1")) for letter in "bhqk")),
        bias_dtype=rng.choice((None, torch.float32, torch.bool, *_HALVES)),
        bias_holes=_coin(rng),
        segments=_sometimes(rng, rng.choice(("sorted", "interleaved"))),
    )
    return _training(rng, space, case)


def varlen(rng, space):
    count = rng.choice((1, 2, 3, 3, 4, 5, 2, 0))
    q_lengths, k_lengths = (tuple(_length(rng, space) for _ in range(count)) for _ in "qk")
    case = _case(rng, space).but(
        q_length=q_lengths,
        k_length=_sometimes(rng, k_lengths, odds=2),
        spare_tokens=rng.choice((0, 0, 1, 70)),
    )
    return _training(rng, space, case)


def stacked(rng, space):
    case, layouts, _ = rng.choice((dense, varlen))(rng, space)
    parts = rng.choice(("qkv", "kv"))
    if parts == "qkv":
        case = case.but(k_length=None, kv_heads=None)
    case = _with_few_variants(case) if space.few_variants else case
    return Training(case.but(value_dim=None), layouts, parts)


def cache(rng, space):
    case = _case(rng, space)
    count = rng.choice((1, 2, 3, 3, 4, 5, 2, 0))
    lengths = tuple(_length(rng, space) * rng.choice((1, 1, 3)) for _ in range(count))
    page_size = _sometimes(rng, rng.choice((16, 1, 5, 48, 64, 256)), odds=2)
    appended = _sometimes(rng, rng.choice((1, 1, 2, 17 if lengths else 5, 0)), odds=2)
    if space.few_variants:
        case = case.but(softcap=5.0) if page_size else _without_transforms(case)
    options = {
        "causal": case.causal,
        "window_size": case.window,
        "softcap": case.softcap,
        "rotary_interleaved": _coin(rng),
        "num_splits": _sometimes(rng, rng.choice((1, 2, 7, 128))) or 0,
    }
    if case.scale is not None:
        options["softmax_scale"] = case.scale
    rotary_dim = rng.choice((0, 0, 2, 16, 32, case.head_dim // 2 * 2))
    scenario = Scenario(
        lengths=lengths,
        queries=rng.choice((1, 1, 2, 5, 17, _length(rng, space))),
        appended=appended,
        heads=case.heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        value_dim=case.value_dim,
        dtype=case.dtype,
        page_size=page_size,
        shuffled_rows=_coin(rng),
        leftpad=_sometimes(rng, tuple(rng.randint(0, length) for length in lengths)),
        rotary_dim=rotary_dim if appended is not None and rotary_dim <= case.head_dim else 0,
        rotary_dtype=_sometimes(rng, torch.float32),
        alibi=case.alibi is not None,
        sink=case.sink,
        options=fitted_options(options, space.backend),
    )
    layouts = _layouts(rng, ("q", "k", "v", "alibi_slopes"))
    return Serving(scenario, layouts | _layouts(rng, ("k_cache", "v_cache"), LAYOUTS[:-1]))


def paged_varlen(rng, space):
    scenario, layouts, _ = cache(rng, space)
    queries = tuple(rng.choice((1, _length(rng, space))) for _ in scenario.lengths)
    options = scenario.options | ({"softcap": 5.0} if space.few_variants else {})
    options = {name: x for name, x in options.items() if name not in _ONLY_FOR_CACHES}
    scenario = dataclasses.replace(
        scenario,
        queries=max(queries, default=0),
        page_size=scenario.page_size or 16,
        appended=None,
        leftpad=None,
        rotary_dim=0,
        options=options,
    )
    return Serving(scenario, layouts, queries)


def used_varlen(rng, space):
    case, layouts, _ = varlen(rng, space)
    q_used, k_used = (
        tuple(rng.randint(0, n) for n in lengths) if rng.randint(0, 3) else None
        for lengths in (case.q_length, case.k_length or case.q_length)
    )
    parts = _sometimes(rng, "kv")
    case = case.but(q_used=q_used, k_used=k_used)
    if parts:
        return Training(case.but(value_dim=None), layouts, parts)
    return Training(fitted(case.but(num_splits=rng.choice((0, 0, 1, 5))), space.backend), layouts)


def mixed_cache(rng, space):
    scenario, layouts, _ = cache(rng, space)
    scenario = dataclasses.replace(
        scenario,
        queries=tuple(rng.choice((1, 1, 3, _length(rng, space))) for _ in scenario.lengths),
        spare_rows=_sometimes(rng, (rng.randint(0, 3), rng.randint(0, 70))) or (0, 0),
        positions=scenario.rotary_dim > 0 and _coin(rng),
        cache_layout=rng.choice(CACHE_LAYOUTS),
    )
    return Serving(scenario, layouts)


def drafts(rng, space):
    scenario, layouts, _ = cache(rng, space)
    count = rng.choice((1, 2, 5, 17, 33, 64))
    scenario = dataclasses.replace(
        scenario,
        queries=count,
        appended=None if scenario.appended is None else count,
        positions=scenario.rotary_dim > 0,
        trees=0 if "tree_mask" in lacks(space.backend) else rng.choice((1, len(scenario.lengths))),
    )
    return Serving(scenario, layouts | _layouts(rng, ("tree_mask", "rotary_positions")))


def masked(rng, space):
    case, layouts, _ = dense(rng, space)
    kind = rng.choice(("dense", "intervals", "blocks64", f"blocks{rng.randint(7, 150)}"))
    case = case.but(mask=rng.choice("b1") + rng.choice("h1"), mask_kind=kind)
    if space.few_variants:
        return Training(_without_transforms(case).but(bias=None, dropout_p=0.0), layouts)
    return Training(case.but(chunk=_sometimes(rng, _length(rng, space)) or 0), layouts)


def wide_heads(rng, space):
    """Training with a head above 256, and none of the options that sm90 leaves to Triton there."""
    trial = rng.choice((dense, varlen, used_varlen))(rng, space)
    sizes = [rng.choice((257, 264, 320, 384, 392, 500, 512, 512)), rng.choice((40, 256, 512))]
    head_dim, value_dim = sizes[:: rng.choice((1, -1))] if _coin(rng) else (sizes[0], None)
    case = _without_transforms(trial.case).but(bias=None, dropout_p=0.0, num_splits=0)
    case = case.but(segments=trial.case.segments)
    return Training(case.but(head_dim=head_dim, value_dim=value_dim), trial.layouts)


def chunked(rng, space):
    trial = rng.choice((dense, used_varlen, stacked, cache, paged_varlen, mixed_cache))(rng, space)
    chunk = max(_length(rng, space), 1)
    if isinstance(trial, Serving):
        options = trial.scenario.options | {"attention_chunk": chunk}
        return trial._replace(scenario=dataclasses.replace(trial.scenario, options=options))
    case = trial.case.but(chunk=chunk)
    if space.few_variants:
        case = _without_transforms(case).but(bias=None, dropout_p=0.0)
    return trial._replace(case=case)


def fp8_cache(rng, space):
    """Any call, with e4m3 keys and values."""
    kinds = (cache, mixed_cache, drafts, paged_varlen, dense, used_varlen, chunked, masked)
    trial = rng.choice(kinds)(rng, space)
    if isinstance(trial, Serving):
        return trial._replace(scenario=dataclasses.replace(trial.scenario, fp8="kv"))
    return Training(trial.case.but(fp8="kv"), trial.layouts)


def all_fp8(rng, space):
    """With e4m3 queries too, and none of the options that only the general kernels have."""
    trial = rng.choice((cache, mixed_cache, drafts, paged_varlen, dense, used_varlen))(rng, space)
    if isinstance(trial, Training):
        plain = {"softcap": 0.0, "alibi": None, "bias": None, "segments": None, "dropout_p": 0.0}
        return Training(trial.case.but(fp8="qkv", dtype=torch.bfloat16, **plain), trial.layouts)
    options = trial.scenario.options | {"softcap": 0.0}
    scenario = dataclasses.replace(trial.scenario, fp8="qkv", alibi=False, options=options)
    return trial._replace(scenario=without_rotary(scenario))


def without_rotary(scenario):
    return dataclasses.replace(scenario, rotary_dim=0, positions=False)


def inference(rng, space):
    """Latent, sparse and FP8 caches."""
    scenario, layouts, _ = rng.choice((cache, mixed_cache))(rng, space)
    changes = {"qv": _coin(rng), "fp8": rng.choice(("", "kv", "kv", "qkv"))}
    if changes["fp8"] == "qkv":
        changes |= {"rotary_dim": 0, "positions": False}
    if _sometimes(rng, True, odds=3):
        head_dim, value_dim = rng.choice(((576, 512), (512, 512), (336, 272), (40, 19)))
        changes |= {"head_dim": head_dim, "value_dim": value_dim, "latent": True, "qv": False}
        changes |= {"rotary_dim": 0, "positions": False}
        layouts = {name: x for name, x in layouts.items() if not name.endswith("_cache")}
    if _sometimes(rng, True, odds=3):
        options = scenario.options | {"causal": False, "window_size": (-1, -1)}
        changes |= {"chosen": _length(rng, space), "leftpad": None, "alibi": False}
        changes["options"] = options
    return Serving(dataclasses.replace(scenario, **changes), layouts)


TRAINING, SERVING = (dense, varlen, stacked), (cache, paged_varlen)
KINDS = TRAINING + SERVING
ENGINES = (mixed_cache, drafts, used_varlen)


def wide_cache(rng, space):
    """What sm90's wide forward takes."""
    trial = widened(rng, rng.choice((cache, mixed_cache, paged_varlen, drafts))(rng, space))
    scenario = trial.scenario
    if trial.packed_queries is not None:
        return trial._replace(scenario=dataclasses.replace(scenario, qv=False))
    if _sometimes(rng, True, odds=3):
        options = scenario.options | {"causal": False, "window_size": (-1, -1)}
        changes = {"chosen": _length(rng, space), "leftpad": None, "trees": 0, "options": options}
        if isinstance(scenario.queries, tuple):  # since each token is a tile
            changes["queries"] = tuple(count % 7 for count in scenario.queries)
        else:
            changes["queries"] = scenario.queries % 7
            if scenario.positions:  # one for each query and its key
                changes["appended"] = changes["queries"]
        scenario = dataclasses.replace(scenario, **changes)
    return trial._replace(scenario=scenario)


def widened(rng, trial):
    """A cache call with a latent cache, qv or wide heads, and without score options."""
    form, sizes = rng.choice(
        (
            ("latent", ((576, 512), (576, 512), (512, 512), (336, 272), (555, 19))),
            ("qv", ((64, 512), (64, 512), (19, 257))),
            ("apart", ((512, 512), (512, 512), (264, 40), (8, 500))),
        )
    )
    head_dim, value_dim = rng.choice(sizes)
    scenario, layouts = trial.scenario, trial.layouts
    changes = {"head_dim": head_dim, "value_dim": value_dim, "alibi": False}
    changes |= {"latent": form == "latent", "qv": form == "qv"}
    changes["fp8"] = rng.choice(("", "kv")) if form == "latent" else ""
    changes["heads"] = scenario.heads * rng.choice((1, 1, 8))
    changes["options"] = scenario.options | {"softcap": 0.0, "softmax_scale": 0.04}
    if form == "latent" or scenario.rotary_dim > head_dim:
        changes |= {"rotary_dim": 0, "positions": False}
    if form == "latent":
        layouts = {name: x for name, x in layouts.items() if not name.endswith("_cache")}
    return trial._replace(scenario=dataclasses.replace(scenario, **changes), layouts=layouts)


def crowd(rng, space):
    """So many short sequences that the short and medium kernels take most such calls."""
    kind, longest, slices = rng.choice(((dense, 64, 140), (dense, 256, 100), (varlen, 64, 420)))
    head_dims = tuple(size for size in space.head_dims if size <= 128)
    case, layouts, _ = kind(rng, dataclasses.replace(space, longest=longest, head_dims=head_dims))
    if longest > 64:
        case = _without_transforms(case).but(bias=None, dropout_p=0.0, value_dim=None)
    is_empty = not (case.q_length if case.packed else case.batch)
    return Training(case if is_empty else crowded(case, slices), layouts)


def longer(rng, space):
    """Long enough for the single-pass backward, and for keys that are split."""
    kind = rng.choice((dense, varlen, masked, mixed_cache))
    return kind(rng, dataclasses.replace(space, longest=1300))


_ON_NVIDIA = (*KINDS, *ENGINES, masked, chunked, fp8_cache)
EVERY_KIND = {"sm80": _ON_NVIDIA, "sm90": (*_ON_NVIDIA, all_fp8, wide_cache, wide_heads)}
COSTLY = (crowd, longer)  # the oracle takes about a second for each


def _case(rng, space):
    """The heads, the dtype and the options that every function has."""
    kv_heads = rng.randint(1, 3)
    window = tuple(rng.choice((-1, 0, _length(rng, space))) for _ in range(2))
    return Case(
        str(rng.randint(0, 9999)),  # seeds the values
        heads=kv_heads * rng.choice((1, 1, 2, 3)),
        kv_heads=kv_heads,
        head_dim=rng.choice(space.head_dims),
        value_dim=_sometimes(rng, rng.choice(space.head_dims)),
        dtype=rng.choice(space.dtypes),
        scale=_sometimes(rng, rng.choice((0.3, 0.01, -0.125, 0.0))),
        causal=_coin(rng),
        window=_sometimes(rng, window) or (-1, -1),
        softcap=_sometimes(rng, rng.choice((2.0, 30.0))) or 0.0,
        alibi=_sometimes(rng, rng.choice(("h", "bh"))),
        sink=_sometimes(rng, True) or False,
        dropout_p=_sometimes(rng, rng.choice((0.1, 0.6))) or 0.0,
        deterministic=_coin(rng),
        lse_gradient=_coin(rng),
    )


def _training(rng, space, case):
    case = fitted(_with_few_variants(case) if space.few_variants else case, space.backend)
    return Training(case, _layouts(rng, ("q", "k", "v", "dout", "dlse", "bias", "alibi_slopes")))


def _with_few_variants(case):
    """Plain, or with softcap and dropout, or with those and an unaligned bias in q's dtype."""
    if not (case.bias or case.dropout_p):
        return _without_transforms(case)
    keys = case.q_length if case.k_length is None else case.k_length
    bias = case.bias if case.bias and keys % 8 else None
    return case.but(softcap=5.0, dropout_p=case.dropout_p or 0.1, bias=bias, bias_dtype=None)


def _without_transforms(case):
    scale = case.scale if case.scale and case.scale > 0 else None
    return case.but(softcap=0.0, alibi=None, segments=None, scale=scale)


def _length(rng, space):
    edges = [edge for edge in _TILE_EDGES if edge <= space.longest] or [space.longest]
    kind = rng.randint(0, 3)
    if kind == 1:
        return rng.choice(edges)
    return rng.randint(0, 4) if kind == 3 else rng.randint(1, space.longest)


def _layouts(rng, names, layouts=LAYOUTS):
    # One unaligned tensor can put a whole call on copies, so half the calls have none.
    choices = layouts if _coin(rng) else layouts[:3]
    return {name: rng.choice(choices) for name in names}


def _coin(rng):
    return rng.choice((False, True))


def _sometimes(rng, value, odds=4):
    return value if rng.randint(1, odds) == odds else None
