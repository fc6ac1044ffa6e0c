"""Reads the conditions out of the small closures from which transformers composes a mask."""

from __future__ import annotations

from typing import Any

import torch
from transformers import masking_utils


def read_terms(function: Any) -> list[tuple[str, Any]] | None:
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
        found = read_terms(part)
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
