"""Describes a transformers attention mask by our options, instead of writing it out.

transformers composes a mask from small closures. Those that `_read` knows become a window and
segment IDs, or a range of a static cache's slots. Any other becomes a `flash_attn.masks.Mask`. That
takes values on the host, so under a compiler transformers writes it out, as it does a single row,
a small overlay, and any for AMD or Neuron.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from flash_attn import masks
from flash_attn.integrations import _transformers_patterns as patterns
from flash_attn.integrations._transformers_packing import (
    DocumentFinder,
    PositionedOffset,
    can_read,
    find_documents,
    split_into_chunks,
)

# Storing a function takes longer than writing it out, and waits for the device. It saves memory.
_MOST_WRITTEN_PAIRS = 2**26
_NOT_A_TENSOR = (
    "this model computes with its attention mask outside transformers' attention interface, so it "
    "cannot use flash_attn.integrations.transformers; choose attn_implementation='sdpa' or 'eager'"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """What a model hands to its layers. No tensor, so that arithmetic on it cannot go unseen."""

    ndim: ClassVar[int] = 4  # which tells transformers that a mask is already prepared

    shape: tuple[int, int, int, int]
    # The keys from here on are a static cache's empty slots. The diagonal ends here.
    used_keys: int
    home: torch.device | str  # its device
    window: tuple[int, int] = (-1, -1)
    documents: Tensor | None = None  # (B, Sq) IDs, of the queries and of the first Sq keys
    real_keys: Tensor | None = None  # (B, used_keys), False for padding
    written_out: Tensor | None = None  # (B, 1, Sq, Sk), bool or additive
    pattern: masks.Mask | None = None  # with the padding in it
    blind: Tensor | None = None  # (B, 1, Sq), True for queries that see no key, like left padding
    finder: DocumentFinder | None = None  # if a layer's positions may still separate documents
    # One query on a static cache sees a range of slots, which only the device knows. int32 (B).
    slot_starts: Tensor | None = None
    slot_ends: Tensor | None = None
    # Of eager attention's mask, if the model is to join additive columns to this one.
    additive: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.additive is None:
            raise AttributeError
        return self.additive

    def to(self, device: Any, non_blocking: bool = False) -> Mask:
        """For models that are spread over several devices."""
        if isinstance(device, torch.dtype):
            raise TypeError(_NOT_A_TENSOR)
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, (Tensor, masks.Mask))
        }
        return dataclasses.replace(self, home=device, **moved)

    def write_out(self) -> Tensor:
        """The (B, 1, Sq, Sk) tensor that it stands for."""
        keys = torch.arange(self.shape[3], device=self.home)
        if self.written_out is not None:
            keep = self.written_out
        elif self.pattern is not None:
            keep = self.pattern.to_dense()
        elif self.slot_ends is not None:
            first = 0 if self.slot_starts is None else self.slot_starts.view(-1, 1, 1, 1)
            keep = (keys >= first) & (keys < self.slot_ends.view(-1, 1, 1, 1))
        else:
            first, end = _key_ranges(self.shape[2], self.used_keys, self.window, self.home)
            keep = (keys >= first[:, None]) & (keys < end[:, None])
        if self.real_keys is not None:
            keep = keep & _padded(self.real_keys, self.shape[3])[:, None, None]
        if self.documents is not None:
            key_ids = _padded(self.documents, self.shape[3])
            keep = keep & (self.documents[:, None, :, None] == key_ids[:, None, None])
        return keep.expand(self.shape)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor | Mask:
        """T5Gemma2 joins its self- and cross-attention masks. Anything else is refused."""
        if function not in (torch.cat, torch.concat, torch.concatenate) or not args:
            raise TypeError(_NOT_A_TENSOR)
        parts = [x.write_out() if isinstance(x, Mask) else x for x in args[0]]
        additive = [x for x in parts if x.is_floating_point()]
        if additive:  # the caller's own, so it is meant as in eager attention
            zero, hidden = additive[0].new_zeros(()), torch.finfo(additive[0].dtype).min
            parts = [x if x.is_floating_point() else torch.where(x, zero, hidden) for x in parts]
        joined = function(parts, *args[1:], **(kwargs or {}))
        return joined if additive else from_tensor(joined, joined.shape)

    def __getitem__(self, index: Any) -> Mask:
        """Gemma 4 keeps only the last queries for its last layers. Anything else is refused."""
        whole = slice(None)
        if not isinstance(index, tuple) or index[:2] + index[3:] != (whole, whole, whole):
            self._refuse()
        rows = index[2]
        if not isinstance(rows, slice) or rows.stop is not None or rows.step is not None:
            self._refuse()
        if not rows.start:
            return self
        count = len(range(self.shape[2])[rows])
        shape = (*self.shape[:2], count, self.shape[3])
        if any(x is not None for x in (self.written_out, self.pattern, self.documents)):
            return from_tensor(self.write_out()[index], shape)
        blind = None if self.blind is None else self.blind[..., rows]
        return dataclasses.replace(self, shape=shape, blind=blind)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name!r}: {_NOT_A_TENSOR}")

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __invert__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = _refuse
    __sub__ = __neg__ = __truediv__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(
            other, (int, float, Tensor)
        ):  # False would pass for a mask that hides nothing
            self._refuse()
        return self is other

    __hash__ = object.__hash__


def from_tensor(mask: Tensor, shape: Any) -> Mask:
    """From a bool or additive mask that broadcasts to `shape`."""
    blind = None
    if shape[2] > 1 and mask.dtype is torch.bool:  # a decoded token sees itself
        blind = ~mask.any(-1)
    elif shape[2] > 1 and mask.dtype is torch.float16:
        # Its lowest value swallows the scores in eager attention's fp16, but not in our fp32.
        blind = (mask == torch.finfo(mask.dtype).min).all(-1)
    return Mask(tuple(shape), shape[3], mask.device, written_out=mask, blind=blind)


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | PositionedOffset = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **options: Any,
) -> Mask:
    """The function for `AttentionMaskInterface`. Query i is token `q_offset` + i, and so on."""
    if isinstance(attention_mask, Mask):  # `generate` prepares a static cache's in advance
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    positions, has_cache = None, True
    if isinstance(q_offset, PositionedOffset):
        positions, has_cache, q_offset = q_offset.positions, q_offset.has_cache, q_offset.q_offset
    # A static cache keeps its offsets on the device, where a step can leave them.
    if q_length > 1 and not is_tracing():
        q_offset, kv_offset = (
            int(x) if isinstance(x, Tensor) else x for x in (q_offset, kv_offset)
        )

    documents = finder = None
    cache_is_empty = q_offset == 0
    may_be_empty = isinstance(cache_is_empty, Tensor) or cache_is_empty
    if attention_mask is None and 1 < q_length <= kv_length and may_be_empty:
        chunk = None if isinstance(cache_is_empty, Tensor) else _chunk(options)
        if positions is None:
            if _attends_to_own_text(shape, options):
                finder = DocumentFinder(cache_is_empty)
        elif has_cache or chunk:  # or else they are in `mask_function` already
            documents = find_documents(positions, batch_size, q_length, cache_is_empty)
            if documents is not None and chunk:
                documents = split_into_chunks(documents, chunk)
                mask_function = masking_utils.causal_mask_function

    mask, terms, device = None, _read(mask_function), options.get("device", "cpu")
    if terms is not None and not isinstance(kv_offset, Tensor):
        describe = _describe_step if isinstance(q_offset, Tensor) else _describe
        mask = describe(terms, shape, q_offset, kv_offset, attention_mask, device)
    if mask is None and q_length > 1 and _takes_patterns(device):
        mask = _store(mask_function, terms, shape, q_offset, kv_offset, attention_mask, device)
    if mask is None:
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        written_out = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            **options,
        )  # fmt: skip
        mask = from_tensor(written_out, shape)
    if mask.blind is not None and can_read(mask.blind) and not mask.blind.any():
        mask = dataclasses.replace(mask, blind=None)
    layer_types = getattr(options.get("config"), "layer_types", None) or ()
    if any("compressed" in kind for kind in layer_types):  # as DeepSeek-V4's are
        mask = dataclasses.replace(mask, additive=options.get("dtype"))
    if mask.documents is not None or (documents is None and finder is None):
        return mask
    return dataclasses.replace(mask, documents=documents, finder=finder)


def _chunk(options: dict[str, Any]) -> int | None:
    """The size of a plain chunked mask's chunks. Unlike a closure, a compiler can read this."""
    config, size = options.get("config"), options.get("local_size")
    if options.get("use_vmap") or size == getattr(config, "sliding_window", None):
        return None
    return size if size == getattr(config, "attention_chunk_size", None) else None


def _attends_to_own_text(shape: tuple[int, int, int, int], options: dict[str, Any]) -> bool:
    """A layer's positions say nothing about another sequence's keys, or an image's patches."""
    if "allow_is_bidirectional_skip" not in options:  # only causal masks come without it
        return True
    config = options.get("config")
    is_crossed = any(
        getattr(config, name, None)
        for name in ("is_encoder_decoder", "add_cross_attention", "is_decoder")
    )
    return shape[2] == shape[3] and hasattr(config, "vocab_size") and not is_crossed


def _describe(
    terms: list[tuple[str, Any]],
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    _, _, q_length, kv_length = shape
    if any(kind == "chunks" for kind, _ in terms):
        return None
    left = [value for kind, value in terms if kind == "left"]
    right = [value for kind, value in terms if kind == "right"]
    documents = [value for kind, value in terms if kind == "documents"]
    window = (min(left) if left else -1, min(right) if right else -1)
    used_keys = q_offset + q_length - kv_offset if left or right else kv_length
    if used_keys != kv_length and not (window[1] == 0 and 0 <= used_keys < kv_length):
        return None
    if any(side < 0 for side in left + right) or len(documents) > 1:
        return None
    if documents and not (q_offset == kv_offset == 0 and q_length == kv_length):
        return None
    # Within a document positions advance by one, so they give the distances that indices give.
    if not documents and any(kind == "by position" for kind, _ in terms):
        return None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        padding = padding[:, kv_offset : kv_offset + used_keys].bool()
        if not is_tracing(padding) and padding.all():
            padding = None
    blind = None
    if padding is not None and q_length > 1:
        first, end = _key_ranges(q_length, used_keys, window, padding.device)
        real_before = torch.nn.functional.pad(padding.cumsum(1), (1, 0))
        blind = (real_before[:, first] == real_before[:, end])[:, None]
    ids = documents[0] if documents else None
    return Mask(shape, used_keys, device, window, ids, padding, blind=blind)


def _describe_step(
    terms: list[tuple[str, Any]],
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    """For one causal query whose offset is on the device, if all its padding lies to the left."""
    batch, _, q_length, kv_length = shape
    left = [value for kind, value in terms if kind == "left"]
    others = [(kind, value) for kind, value in terms if kind != "left"]
    if q_length != 1 or [kind for kind, _ in others] != ["right"] or others[0][1] != 0:
        return None
    if any(side < 0 for side in left) or not (padding is None or can_read(padding)):
        return None
    ends = (q_offset + (1 - kv_offset)).int().expand(batch).contiguous()
    starts = (ends - (min(left) + 1)).clamp(min=0) if left else None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        slots = torch.arange(kv_length, device=device)
        is_used = slots < ends[:, None]
        is_pad = is_used & ~padding[:, kv_offset : kv_offset + kv_length].bool()
        pads = is_pad.sum(1, dtype=torch.int32)
        has_gaps = (is_pad != (slots < pads[:, None])).any() | (pads == ends).any()
        has_gaps, has_pads = torch.stack((has_gaps, pads.any())).tolist()  # in one wait
        if has_gaps:
            return None
        if has_pads:
            starts = pads if starts is None else torch.maximum(starts, pads)
    return Mask(shape, kv_length, device, slot_starts=starts, slot_ends=ends)


def _takes_patterns(device: torch.device | str) -> bool:
    """Neuron's kernels take no `masks.Mask`."""
    probe = torch.empty(0, device=device)
    return (probe.is_cpu or probe.is_cuda) and can_read(probe)


def _store(
    function: Callable[..., Any],
    terms: list[tuple[str, Any]] | None,
    shape: tuple[int, int, int, int],
    q_offset: Any,
    kv_offset: Any,
    padding: Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    """None if it is better written out."""
    terms = terms or []
    is_chunked = [kind for kind, _ in terms] == ["chunks", "right"] and terms[1][1] == 0
    if not is_chunked and math.prod(shape) <= _MOST_WRITTEN_PAIRS:
        return None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, shape[3], kv_offset)
        padding = padding[:, kv_offset : kv_offset + shape[3]].bool()
    call = shape, q_offset, kv_offset, padding
    if is_chunked:
        size, left_padding = terms[0][1]
        pattern = patterns.of_causal_chunks(size, left_padding.to(device), *call)
    else:
        pattern = patterns.of_function(function, device, *call)
    return Mask(shape, shape[3], device, pattern=pattern, blind=patterns.blind_queries(pattern))


def _key_ranges(
    queries: int, keys: int, window: tuple[int, int], device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Each query's first key within the window, and the key after its last."""
    diagonal = torch.arange(keys - queries, keys, device=device)
    left, right = (keys + queries if side < 0 else side for side in window)
    return (diagonal - left).clamp(0, keys), (diagonal + right + 1).clamp(0, keys)


def _padded(values: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, length - values.shape[1]))


def _read(function: Any) -> list[tuple[str, Any]] | None:
    """The conditions whose conjunction `function` is, or None if one of them is unknown."""
    if function is masking_utils.causal_mask_function:
        return [("right", 0)]
    if function is masking_utils.bidirectional_mask_function:
        return []
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return None
    code = getattr(function, "__code__", None)
    if code is None or code not in _FACTORIES:
        return None
    captured = dict(zip(code.co_freevars, function.__closure__, strict=True))

    def argument(name: str) -> Any:
        return captured[name].cell_contents

    factory = _FACTORIES[code]
    if factory == "sliding_window_overlay":
        return [("left", argument("sliding_window") - 1)]
    if factory == "sliding_window_bidirectional_overlay":
        return [("left", argument("sliding_window")), ("right", argument("sliding_window"))]
    if factory == "chunked_overlay":
        return [("chunks", (argument("chunk_size"), argument("left_padding")))]
    if factory == "packed_sequence_mask_function":
        return [("documents", argument("packed_sequence_mask"))]
    if factory == "and_masks":
        terms, parts = [], argument("mask_functions")
    else:
        terms, parts = [("by position", None)], [argument("mask_function")]
    for part in parts:
        found = _read(part)
        if found is None:
            return None
        terms += found
    return terms


def _closure_codes() -> dict[Any, str]:
    """Each factory's name, by the code of its closures. One that has changed is left out."""
    parameters = {
        "and_masks": ("mask_functions",),
        "sliding_window_overlay": ("sliding_window",),
        "sliding_window_bidirectional_overlay": ("sliding_window",),
        "chunked_overlay": ("chunk_size", "left_padding"),
        "packed_sequence_mask_function": ("packed_sequence_mask",),
        "remap_positions_for_packed_sequence": ("mask_function", "position_ids"),
    }
    return {
        constant: name
        for name, captured in parameters.items()
        if hasattr(masking_utils, name)
        for constant in getattr(masking_utils, name).__code__.co_consts
        if getattr(constant, "co_freevars", None) == captured
    }


_FACTORIES = _closure_codes()
