"""Runs a diffusers model on this attention, on one device or many.

docs/migrating.md and docs/context-parallelism.md are the reference.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ModelMixin, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import pad

from flash_attn import fp8 as quantised
from flash_attn.distributed import context_parallel_attention, gather_sequence
from flash_attn.flash_attn_interface import flash_attn_func
from flash_attn.integrations import _diffusers_processors as redirection
from flash_attn.integrations._swallowed_rows import level

__all__ = ["enable"]

_NAME = "flash_attn_portable"
_FP8_ON_ONE_DEVICE = "fp8 cannot be combined with context parallelism"


def enable(
    model: nn.Module, context_parallel: ContextParallelConfig | None = None, *, fp8: bool = False
) -> None:
    """Puts `model`'s attention on `flash_attn`. `model.reset_attention_backend()` undoes that.

    Args:
        model: A diffusers model, such as a pipeline's `transformer` or `unet`.
        context_parallel: Also splits the sequence across ranks. It stands in for
            `model.enable_parallelism(config=...)`, which serves as well but needs an accelerator.
        fp8: Attends through `flash_attn.fp8.attention`, which is approximate and has no backward.
    """
    if fp8 and context_parallel is not None:
        raise ValueError(_FP8_ON_ONE_DEVICE)
    if not isinstance(model, nn.Module):
        raise TypeError(
            "model must be a torch.nn.Module, such as a pipeline's transformer, "
            f"not {type(model).__name__}"
        )
    processors = _processors(model)
    # A class that lacks the attribute calls PyTorch itself; one that sets it needs that backend.
    free = [p for p in processors if getattr(type(p), "_attention_backend", "none") is None]
    # On several ranks they would attend within their own rank's tokens only.
    direct = _calling_pytorch(model) if context_parallel is None else []
    others = ", ".join(sorted({type(p).__name__ for p in processors if p not in free + direct}))
    if not free + direct:
        raise ValueError(
            f"{type(model).__name__} has no attention processor that takes a diffusers attention "
            f"backend (it has {others or 'none at all'}). One that calls "
            "scaled_dot_product_attention serves too, in a diffusers model without context_parallel"
        )
    if context_parallel is not None:
        _split_sequence(model, processors, context_parallel)
    backend, heads_first = _BACKEND, _heads_first_attention
    if fp8:
        backend, heads_first = _FP8_BACKEND, _heads_first_fp8_attention
    for processor in direct:
        redirection.redirect(processor.__class__, backend, heads_first)
    for processor in free + direct:
        processor._attention_backend = backend
    if others:
        warnings.warn(f"{others} cannot take another backend, and stays as it is", stacklevel=2)


def _processors(model: nn.Module) -> list[Any]:
    held = (getattr(module, "processor", None) for module in model.modules())
    return [processor for processor in held if processor is not None]


def _calling_pytorch(model: nn.Module) -> list[Any]:
    """Only within diffusers models, since nothing else has `reset_attention_backend`."""
    parts = [part for part in model.modules() if isinstance(part, ModelMixin)]
    return [p for part in parts for p in _processors(part) if redirection.calls_pytorch(p)]


def _split_sequence(model: Any, processors: list[Any], config: ContextParallelConfig) -> None:
    if not isinstance(config, ContextParallelConfig):
        raise TypeError(
            f"context_parallel must be a ContextParallelConfig, not {type(config).__name__}"
        )
    if getattr(model, "_cp_plan", None) is None:
        raise ValueError(
            f"{type(model).__name__} has no _cp_plan that says where to split its sequence; give "
            "one to model.enable_parallelism"
        )
    if model._parallel_config is not None:
        raise ValueError(f"this {type(model).__name__} is already parallel; call enable(model)")
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    ranks = dist.get_world_size()
    if config.mesh is None and config.ring_degree * config.ulysses_degree != ranks:
        raise ValueError(
            f"ring_degree {config.ring_degree} times ulysses_degree {config.ulysses_degree} must "
            f"be the number of ranks, {ranks}, unless the config has a mesh"
        )
    mesh = config.mesh or init_device_mesh(
        model.device.type, config.mesh_shape, mesh_dim_names=config.mesh_dim_names
    )
    parallel = ParallelConfig(context_parallel_config=config)
    parallel.setup(dist.get_rank(), ranks, model.device, mesh=mesh)
    apply_context_parallel(model, config, model._cp_plan)
    for target in (model, *processors):
        if hasattr(target, "_parallel_config"):
            target._parallel_config = parallel


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: ParallelConfig | None = None,
    _fp8: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """A diffusers attention backend, with the meaning of its "native" one."""
    if not enable_gqa and key.shape[2] not in (1, query.shape[2]):
        raise ValueError(
            f"query has {query.shape[2]} heads and key has {key.shape[2]}, which needs enable_gqa"
        )
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not {type(attn_mask).__name__}")
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    options = {"dropout_p": dropout_p, "softmax_scale": scale, "return_lse": return_lse}
    config = None if _parallel_config is None else _parallel_config.context_parallel_config
    if _fp8 and options.pop("dropout_p"):
        raise ValueError("fp8 is for inference, and takes no dropout_p; call model.eval()")
    if config is None:
        attend = quantised.attention if _fp8 else flash_attn_func
        results = _on_one_device(attend, query, key, value, attn_mask, is_causal, options)
    elif _fp8:
        raise ValueError(_FP8_ON_ONE_DEVICE)
    elif is_causal:
        raise ValueError(
            "is_causal cannot be combined with ContextParallelConfig, because diffusers does not "
            "say in which order the ranks hold the tokens"
        )
    else:
        results = _across_ranks(query, key, value, attn_mask, config, options)
    return (results[0], results[1].mT) if return_lse else results


def _heads_first_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    _fp8: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, for (B, H, S, D) or its last dimensions."""
    q, k, v = (x[(None,) * (4 - x.dim())].transpose(1, 2) for x in (query, key, value))
    batch = max(len(q), len(k))
    q, k, v = (x.expand(batch, *x.shape[1:]) for x in (q, k, v))
    if attn_mask is not None and attn_mask.dim() == 2:  # which diffusers would read as padding
        attn_mask = attn_mask[None]
    out: Any = _attention(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, _fp8=_fp8)
    return out.transpose(1, 2)[(0,) * (4 - max(query.dim(), key.dim()))]


def _on_one_device(
    attend: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    options: dict[str, Any],
) -> Any:
    if not causal:
        return attend(q, k, v, bias=mask, **options)
    # PyTorch's diagonal starts at the first key, and ours ends at the last.
    queries = q.shape[1]
    k, v, mask = k[:, :queries], v[:, :queries], None if mask is None else mask[..., :queries]
    return attend(q, k, v, window_size=(-1, queries - k.shape[1]), bias=mask, **options)


@torch.compiler.disable
def _across_ranks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    config: ContextParallelConfig,
    options: dict[str, Any],
) -> Any:
    ring, ulysses = config._ring_mesh.size(), config._ulysses_mesh.size()
    if ulysses == 1:
        strategy, group = "ring", config._ring_mesh
    elif ring == 1:
        strategy, group = "ulysses", config._ulysses_mesh
    else:
        strategy, group = "hybrid", config._mesh["ring", "ulysses"]
    # Each rank may hold pieces of several streams, but masks follow their keys, so any order does.
    place = {"group": group, "layout": "contiguous"}
    is_even = not (config.ring_anything or config.ulysses_anything)
    length = (q.shape[1] * group.size(), k.shape[1] * group.size()) if is_even else None

    if mask is not None:
        _check_follows_keys(mask, k)
        mask = gather_sequence(mask, dim=-1, length=length[1] if length else None, **place)
        if ring > 1:
            q, mask = level(q, mask, mask.shape[-1])
    heads = q.shape[2]
    if heads % ulysses:
        q, k, v, mask = _with_spare_heads(q, k, v, mask, ulysses)
    results = context_parallel_attention(
        q, k, v, strategy=strategy, length=length, bias=mask, **place, **options
    )
    if options["return_lse"]:
        return results[0][:, :, :heads], results[1][:, :heads]
    return results[:, :, :heads]


def _check_follows_keys(mask: Tensor, k: Tensor) -> None:
    if mask.shape[-1:] != k.shape[1:2] or mask.shape[-2:-1] not in ((), (1,)):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, but under context parallelism it must cover "
            f"this rank's own keys, as (batch, heads or 1, 1, {k.shape[1]}); split it as they are"
        )
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("attn_mask gets no gradient under context parallelism; detach it")


def _with_spare_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, ranks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Adds heads of zeros until `ranks` divides their number."""
    spare_kv = -k.shape[2] % ranks
    spare = spare_kv * (q.shape[2] // k.shape[2])
    if mask is not None and mask.dim() >= 3 and mask.shape[-3] > 1:
        mask = pad(mask, (0, 0, 0, 0, 0, spare))
    return pad(q, (0, 0, 0, spare)), pad(k, (0, 0, 0, spare_kv)), pad(v, (0, 0, 0, spare_kv)), mask


def _register(name: str, attention: Callable[..., Any]) -> Any:
    """Adds a member to diffusers' closed enum, since taking one over would affect other models."""
    if (member := AttentionBackendName._value2member_map_.get(name)) is not None:
        return member
    added: Any = str.__new__(AttentionBackendName, name)
    added._name_, added._value_ = name.upper(), name
    setattr(AttentionBackendName, added._name_, added)
    AttentionBackendName._member_map_[added._name_] = added
    AttentionBackendName._value2member_map_[name] = added
    _AttentionBackendRegistry.register(added, supports_context_parallel=name == _NAME)(attention)
    return added


_BACKEND = _register(_NAME, _attention)
_FP8_BACKEND = _register(f"{_NAME}_fp8", partial(_attention, _fp8=True))
_heads_first_fp8_attention = partial(_heads_first_attention, _fp8=True)
