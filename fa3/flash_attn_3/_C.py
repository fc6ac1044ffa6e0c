"""Stands in for FlashAttention-3's compiled module: it defines `torch.ops.flash_attn_3`.

Clients compare these schemas with their own copies, so names and aliases are FlashAttention-3's.
The operators have no gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn_3._passes import ForwardResults, _flash_attn_backward, _flash_attn_forward

_library = torch.library.Library("flash_attn_3", "DEF")


def _tensors(names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


def _buffers(names: str) -> str:
    return ", ".join(f"Tensor({name}!)? {name}=None" for name in names.split())


_LONGEST = "int? max_seqlen_q=None, int? max_seqlen_k=None"
_BAND = (
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1,"
    " int window_size_right=-1"
)
_FORWARD = f"""fwd(
    Tensor q, Tensor k, Tensor v, {_buffers("k_new v_new")}, {_tensors("q_v")}, {_buffers("out")},
    {_tensors("cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k")}, {_LONGEST},
    {_tensors("page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary")},
    {_tensors("q_descale k_descale v_descale")}, {_BAND}, int attention_chunk=0, float softcap=0.,
    bool is_rotary_interleaved=False, {_tensors("scheduler_metadata")}, int num_splits=0,
    bool? pack_gqa=None, int sm_margin=0
) -> (Tensor(out!), Tensor, Tensor, Tensor)"""
_BACKWARD = f"""bwd(
    Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse,
    {_buffers("dq dk dv")}, {_tensors("cu_seqlens_q cu_seqlens_k seqused_q seqused_k")},
    {_LONGEST}, {_BAND}, float softcap=0., bool deterministic=False, int sm_margin=0
) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"""


def _forward(call: dict[str, Any]) -> ForwardResults:
    may_be_gappy = call["cu_seqlens_k"] is not None and call["seqused_k"] is not None
    if may_be_gappy and call["leftpad_k"] is call["seqused_q"] is None:
        # With padding the keys are read as a cache, where xformers' gappy ones may be in any order.
        call["leftpad_k"] = torch.zeros_like(call["seqused_k"])
    return _flash_attn_forward(*call.values())


def _backward(call: dict[str, Any]) -> tuple[Tensor, ...]:
    call["sequed_q"], call["sequed_k"] = call.pop("seqused_q"), call.pop("seqused_k")
    delta = _flash_attn_backward(**call)
    return delta, *(delta.new_empty(0) for _ in range(4))


def _define(schema: str, kernel: Callable[[dict[str, Any]], tuple[Tensor, ...]]) -> None:
    name = _library.define(" ".join(schema.split()))
    defaults = {x.name: x.default_value for x in torch._C.parse_schema(schema).arguments}

    @torch.no_grad()
    def with_defaults(*values: Any) -> tuple[Tensor, ...]:
        # The dispatcher leaves out the last arguments if they are at their defaults.
        return kernel(defaults | dict(zip(defaults, values, strict=False)))

    _library.impl(name, with_defaults, "CompositeExplicitAutograd")


_define(_FORWARD, _forward)
_define(_BACKWARD, _backward)
