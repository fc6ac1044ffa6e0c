"""What vLLM asks of an attention backend: its declarations, a step's metadata, and the layer.

A step is one call, which reads every length from vLLM's buffers on the device. So a captured graph
replays any batch that fits those buffers.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
import vllm
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from flash_attn._problem import FP8
from flash_attn.flash_attn_interface import flash_attn_varlen_func
from flash_attn.integrations import _vllm_cache

if vllm.__version_tuple__[:2] < (0, 36):
    raise ImportError(f"flash_attn's backend needs vLLM 0.36 or later, not {vllm.__version__}")

_CACHELESS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY
_logger = init_logger("vllm.flash_attn")  # vLLM prints only its own loggers' notices


class Backend(AttentionBackend):
    """vLLM refuses by name whatever is not declared here."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_vllm_cache.FP8_NAMES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM would then give hybrid models pages that straddle our blocks.
        return [MultipleOf(16)]

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_CACHELESS)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if kv_cache_dtype in _vllm_cache.FP8_NAMES and current_platform.fp8_dtype() is not FP8:
            return f"an FP8 cache must be {FP8}, not this GPU's {current_platform.fp8_dtype()}"
        if kv_cache_dtype in ("float16", "bfloat16") and str(dtype) != f"torch.{kv_cache_dtype}":
            return f"kv_cache_dtype {kv_cache_dtype} is not the model's dtype, {dtype}"
        return None


@dataclasses.dataclass
class Metadata:
    """vLLM's own tensors, under the names by which its layers and connectors look for them."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class Builder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._heeds_ranges = any(layers[name].use_mm_prefix for name in layer_names)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        """The other two arguments are hints for a schedule, which the kernels make themselves."""
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise _unsupported("a `causal` for each request")
        if self._heeds_ranges and any((step.mm_req_doc_ranges or {}).values()):
            raise _unsupported("bidirectional ranges in a prompt (mm_req_doc_ranges)")
        if step.rswa_prefix_lens is not None:
            raise _unsupported("a prefix outside the sliding window (rswa_prefix_lens)")
        tensors = step.query_start_loc, step.seq_lens, step.block_table_tensor, step.slot_mapping
        return Metadata(*tensors, step.causal)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing in it is derived from the buffers that a drafter advances."""


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # A model that names its backend gets it without vLLM's checks.
        if not Backend.supports_kv_cache_dtype(kv_cache_dtype):
            raise _unsupported(f"kv_cache_dtype {kv_cache_dtype}")
        if reason := Backend.supports_combination(
            head_size, torch.get_default_dtype(), kv_cache_dtype
        ):
            raise _unsupported(f"this cache: {reason}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks  # a parameter, whose values are loaded later
        self.softcap = float(logits_soft_cap or 0)
        # vLLM's window counts the query's own key, and has both sides unless the step is causal.
        self.window_size = (-1, -1) if sliding_window is None else (sliding_window - 1,) * 2
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        _logger.info_once("The CUSTOM attention backend is flash_attn's.")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _CACHELESS:
            _vllm_cache.write(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Takes and fills (T, H, D). Rows that only pad the batch give zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise _unsupported("a quantised output (output_scale, output_block_scale)")
        if attn_metadata is None:  # vLLM is measuring memory, before it has a cache
            return output.zero_()
        starts = attn_metadata.query_start_loc
        options: dict[str, Any]
        if self.attn_type in _CACHELESS:
            options = {"k": key, "v": value, "cu_seqlens_k": starts}
        else:
            options = _vllm_cache.arguments(layer, kv_cache) | {
                "cu_seqlens_k": None,
                "seqused_k": attn_metadata.seq_lens,
                "block_table": attn_metadata.block_table,
                "causal": attn_metadata.causal,
            }
        # vLLM's num_splits bounds the scratch of its own kernels. Ours would fix the split.
        return flash_attn_varlen_func(
            query,
            cu_seqlens_q=starts,
            max_seqlen_q=None,
            max_seqlen_k=None,
            softmax_scale=self.scale,
            window_size=self.window_size,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            learnable_sink=self.sinks,
            q_descale=layer._q_scale if query.dtype is FP8 else None,
            out=output,
            **options,
        )


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"flash_attn's backend does not support {what}; choose another --attention-backend"
    )
