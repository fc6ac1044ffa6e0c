"""How each implementation is called on a workload. Internal."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flash_attn
from flash_attn.bench import aiter_calls, serving_calls
from flash_attn.bench.attention import Attention
from flash_attn.bench.cell import Cell
from flash_attn.bench.workload import Workload

_AITER_TRITON = "aiter.ops.triton.attention"


def ours(work: Workload, backend: str | None) -> Attention:
    cell, qkv = work.cell, (work.q, work.k, work.v)
    options: dict[str, Any] = {"causal": cell.causal, "backend": backend}
    options["window_size"] = (cell.window_left, -1)
    if cell.query_lengths:
        assert work.cu_seqlens is not None
        arguments = (*qkv, work.cu_seqlens, None, cell.seqlen_q, cell.seqlen_k)
        options |= {"block_table": work.block_table, "seqused_k": work.cache_seqlens}
        return Attention(partial(flash_attn.flash_attn_varlen_func, *arguments, **options))
    if cell.decodes:
        options |= {"cache_seqlens": work.cache_seqlens, "block_table": work.block_table}
        if cell.chosen:
            options["indices"] = work.indices()
        if cell.extra == "append":
            options |= _last_tokens(work)
        return Attention(partial(flash_attn.flash_attn_with_kvcache, *qkv, **options))
    options |= {"dropout_p": cell.dropout_p, "deterministic": "deterministic" in cell.extras}
    if work.segment_ids is not None:
        options["segment_ids"] = work.segment_ids
        call = partial(
            flash_attn.flash_attn_func, work.q[None], work.k[None], work.v[None], **options
        )
        return Attention(call, as_workload=lambda out: out.squeeze(0))
    if cell.lengths:
        options |= work.packing()
        return Attention(partial(flash_attn.flash_attn_varlen_func, *qkv, **options))
    if cell.extra == "varlen":
        return _ours_as_packed(work, options)
    if cell.extra == "one-segment":
        options["segment_ids"] = tuple(x.new_zeros(x.shape[:2], dtype=torch.int64) for x in qkv[:2])
    options |= work.score_options()
    return Attention(partial(flash_attn.flash_attn_func, work.q, work.k, work.v, **options))


def _ours_as_packed(work: Workload, options: dict[str, Any]) -> Attention:
    cell = work.cell
    q, k, v = (tensor.flatten(0, 1) for tensor in (work.q, work.k, work.v))
    packing = (work.query_starts(), work.key_starts(), cell.seqlen_q, cell.seqlen_k)
    call = partial(flash_attn.flash_attn_varlen_func, q, k, v, *packing, **options)
    return Attention(call, as_workload=lambda out: out.unflatten(0, (cell.batch, -1)))


def _last_tokens(work: Workload) -> dict[str, Any]:
    """Appends what the cache already holds, so that every call gives the same result."""
    assert work.cache_seqlens is not None
    before = work.cache_seqlens - 1
    slots = torch.arange(len(before), device=before.device), before
    return {"k": work.k[slots][:, None], "v": work.v[slots][:, None], "cache_seqlens": before}


def available_peers(device: torch.device) -> tuple[str, ...]:
    if device.type != "cuda":
        return ("sdpa",)
    if torch.version.hip:
        here = {
            "ck": _torch_has_ck(),
            # With AITER_TRITON_ONLY=1 it imports without these kernels.
            "aiter": hasattr(_import("aiter"), "flash_attn_func"),
            "aiter-triton": _import(f"{_AITER_TRITON}.mha") is not None,
        }
        return ("fa2", "efficient", *(name for name, found in here.items() if found))
    optional = {"fa3": _fa3_module(backward=False), "fa4": _import("flash_attn.cute")}
    optional |= {"flex": _import("triton"), "flexfa4": optional["fa4"]}
    return ("cudnn", "fa2", "efficient", *(name for name, module in optional.items() if module))


def peer(name: str, work: Workload) -> list[Attention]:
    """The forms in which the peer can make the call: none, if it lacks what the cell needs."""
    cell = work.cell
    if work.segment_ids is not None or (cell.cache_lengths and cell.extra in ("decode", "append")):
        return []
    if cell.chosen or ((cell.fp8 or cell.latent) and name != "fa3"):
        return []
    calls: dict[str, Callable[[Workload], list[Attention]]] = {
        "aiter": _aiter,
        "aiter-triton": _aiter_triton,
        "ck": _ck,
        "cudnn": _cudnn,
        "efficient": _efficient,
        "fa2": _fa2,
        "fa3": _fa3,
        "fa4": _fa4,
        "flex": partial(_flex, None),
        "flexfa4": partial(_flex, {"BACKEND": "FLASH"}),
        "sdpa": _sdpa,
    }
    return calls[name](work)


def _sdpa(work: Workload, kernel: SDPBackend | None = None) -> list[Attention]:
    cell = work.cell
    if cell.serves:
        return serving_calls.sdpa(work, kernel)
    # torch aligns a causal mask top-left, which differs from ours unless it is square.
    causal = cell.causal and cell.seqlen_q > 1
    offered = {"decode", "dropout", "bias", "bias-grad", "padding", "fp32"}
    if cell.extras - offered or cell.window_left >= 0:
        return []
    if causal and (cell.seqlen_q != cell.seqlen_k or work.bias is not None):
        return []
    q, k, v = (tensor.transpose(1, 2) for tensor in (work.q, work.k, work.v))
    call = partial(
        scaled_dot_product_attention,
        q,
        k,
        v,
        attn_mask=work.bias,
        dropout_p=cell.dropout_p,
        is_causal=causal,
        enable_gqa=cell.heads != cell.kv_heads,
    )
    context: Any = nullcontext if kernel is None else partial(sdpa_kernel, kernel)
    dout = None if work.dout is None else work.dout.transpose(1, 2)
    return [Attention(call, context, lambda out: out.transpose(1, 2), (q, k, v, dout))]


def _cudnn(work: Workload) -> list[Attention]:
    cell = work.cell
    if cell.serves:
        return serving_calls.cudnn(work)
    if cell.extra == "fp32" or (cell.extra == "bias-grad" and cell.backward):
        return []
    return _sdpa(work, SDPBackend.CUDNN_ATTENTION)


def _efficient(work: Workload) -> list[Attention]:
    # On NVIDIA it is far behind, but for the cells in which the survey found it best.
    wanted = torch.version.hip or "efficient" in work.cell.surveyed_us
    return _sdpa(work, SDPBackend.EFFICIENT_ATTENTION) if wanted and not work.cell.serves else []


def _fa2(work: Workload) -> list[Attention]:
    cell = work.cell
    if cell.serves:
        return serving_calls.fa2(work)
    if cell.extras - {"decode", "dropout", "packed"} or cell.value_dim != cell.head_dim:
        return []
    if forms := _sdpa(work, SDPBackend.FLASH_ATTENTION):
        return forms
    # The operator under scaled_dot_product_attention also takes windows and packed sequences.
    longest = (max(cell.lengths),) * 2 if cell.lengths else (cell.seqlen_q, cell.seqlen_k)
    window = {}
    if cell.window_left >= 0:
        right = 0 if cell.causal else cell.seqlen_k
        window = {"window_size_left": cell.window_left, "window_size_right": right}
    tensors = (work.q, work.k, work.v, work.cu_seqlens, work.cu_seqlens)
    operator = torch.ops.aten._flash_attention_forward.default
    call = partial(operator, *tensors, *longest, cell.dropout_p, cell.causal, False, **window)
    return [Attention(call)]


def _flex(kernel_options: dict[str, Any] | None, work: Workload) -> list[Attention]:
    """Compiled FlexAttention, with a `BlockMask` made beforehand."""
    if (rule := work.cell.mask_rule) is None:
        return []
    from torch.nn.attention.flex_attention import create_block_mask

    q, k, v = (tensor.transpose(1, 2) for tensor in (work.q, work.k, work.v))
    block_mask = create_block_mask(rule.mask_mod(), None, None, q.shape[2], k.shape[2], q.device)
    options = {"block_mask": block_mask, "kernel_options": kernel_options}
    call = partial(_compiled_flex(work.cell), q, k, v, **options)
    dout = None if work.dout is None else work.dout.transpose(1, 2)
    return [Attention(call, nullcontext, lambda out: out.transpose(1, 2), (q, k, v, dout))]


@lru_cache(maxsize=1)
def _compiled_flex(cell: Cell) -> Callable[..., Any]:
    """Afresh for each cell, since a function is compiled only so many times."""
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


def _ck(work: Workload) -> list[Attention]:
    """torch's flash operator on ROCm, served by Composable Kernel in place of AOTriton."""
    return [replace(flash, context=partial(_preferring_ck, flash.context)) for flash in _fa2(work)]


@contextmanager
def _preferring_ck(inner: Callable[[], Any] = nullcontext) -> Iterator[None]:
    before = torch.backends.cuda.preferred_rocm_fa_library()
    torch.backends.cuda.preferred_rocm_fa_library("ck")
    try:
        with inner():
            yield
    finally:
        torch.backends.cuda.preferred_rocm_fa_library(before)


def _torch_has_ck() -> bool:
    try:
        with _preferring_ck():
            return True
    except RuntimeError:  # torch was built without it, or it lacks this GPU
        return False


def _aiter(work: Workload) -> list[Attention]:
    aiter = _import("aiter")
    attention = None if aiter is None else aiter_calls.native(aiter, work)
    return [attention] if attention else []


def _aiter_triton(work: Workload) -> list[Attention]:
    mha, unified = (_import(f"{_AITER_TRITON}.{name}") for name in ("mha", "unified_attention"))
    attention = None if mha is None else aiter_calls.triton(mha, unified, work)
    return [attention] if attention else []


def _fa3(work: Workload) -> list[Attention]:
    cell = work.cell
    module = _fa3_module(cell.backward)
    window = (cell.window_left, -1)
    if module is None or cell.extra == "sink":
        return []
    if cell.serves:
        return serving_calls.fa3(module, work)
    if not cell.decodes:
        return _upstream(module, work, window)
    cache = {"cache_seqlens": work.cache_seqlens, "page_table": work.block_table}
    options = {"causal": cell.causal, "window_size": window, **cache}
    return [Attention(partial(module.flash_attn_with_kvcache, work.q, work.k, work.v, **options))]


def _fa4(work: Workload) -> list[Attention]:
    cell = work.cell
    module = _import("flash_attn.cute")
    window = (cell.window_left if cell.window_left >= 0 else None, None)
    if module is None:
        return []
    if cell.serves:
        return serving_calls.fa4(module, work)
    if work.block_table is None:
        return _upstream(module, work, window)
    cache = {"seqused_k": work.cache_seqlens, "page_table": work.block_table}
    options = {"causal": cell.causal, "window_size": window, **cache}
    return [Attention(partial(module.flash_attn_varlen_func, work.q, work.k, work.v, **options))]


def _upstream(module: ModuleType, work: Workload, window: object) -> list[Attention]:
    """The dense and packed calls, which FA3 and FA4 spell alike."""
    cell = work.cell
    if cell.extras - {"decode", "packed", "deterministic", "softcap", "sink"}:
        return []
    function = module.flash_attn_func
    if cell.lengths:
        function = partial(module.flash_attn_varlen_func, **work.packing())
    deterministic = cell.extra == "deterministic"
    options = {"causal": cell.causal, "window_size": window, "deterministic": deterministic}
    call = partial(function, work.q, work.k, work.v, **options, **work.score_options())
    forms = [Attention(call)]
    # Neither splits the keys unless asked to, which a call with few tiles needs.
    if cell.family and not cell.backward:
        forms.append(Attention(partial(call, num_splits=0), form="split"))
    return forms


def _fa3_module(backward: bool) -> ModuleType | None:
    """FA3 itself, or else the forward-only build that PyPI carries as fa3-fwd."""
    module = _import("flash_attn_interface")
    if module is not None and not _is_ours(module):
        return module
    return None if backward else _import("fa3_fwd_interface")


def _is_ours(module: ModuleType) -> bool:
    """Whether it is this project's flash-attn-3, or else hands out our own functions."""
    function = getattr(module, "flash_attn_func", None)
    return hasattr(module, "_RUNS_ON_FLASH_ATTN") or function is flash_attn.flash_attn_func


@cache
def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception:  # a peer built for another torch fails in many ways
        return None
