"""A wrong argument is refused by name, before any backend runs or any tensor changes."""

import inspect
import re

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import flash_attn
from flash_attn.backends import selection

from .wrong_values import wrong_values


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def good_calls():
    """Name -> (function, a value for each of its tensors). Every size is fixed by two of them."""
    ones, starts = torch.ones, int32(0, 2, 6)
    heads = {"alibi_slopes": ones(2, 4), "learnable_sink": ones(4)}
    dense = heads | {"bias": ones(2, 4, 6, 6), "segment_ids": ones(2, 6).int()}
    varlen = heads | {"q": ones(6, 4, 8), "cu_seqlens_q": starts, "cu_seqlens_k": starts}
    varlen |= {"max_seqlen_q": 4, "max_seqlen_k": 4}
    q, table = ones(2, 6, 4, 8), int32((1,), (0,))
    keys = {"k": ones(2, 6, 2, 8), "v": ones(2, 6, 2, 8)}
    cache = heads | keys | {"q": q, "cache_seqlens": int32(3, 4), "cache_leftpad": int32(0, 1)}
    cache |= {"k_cache": torch.zeros(2, 12, 2, 8), "v_cache": torch.zeros(2, 12, 2, 8)}
    cache |= {"rotary_cos": ones(12, 2), "rotary_sin": ones(12, 2)}
    stacked = heads | {"qkv": ones(6, 3, 4, 8), "cu_seqlens": starts, "max_seqlen": 4}
    used = {"seqused_q": int32(1, 4), "seqused_k": int32(2, 3)}
    tree = {"tree_mask": ones(2, 6, 6).bool(), "rotary_positions": ones(2, 6).int()}
    mixed = {"q": ones(6, 4, 8), "k": ones(6, 2, 8), "v": ones(6, 2, 8), "out": ones(6, 4, 8)}
    packed = {"cu_seqlens_q": starts, "rotary_positions": ones(6).int(), "block_table": table}
    return {
        "dense": ("func", dense | keys | {"q": q}),
        "kvpacked": ("kvpacked_func", dense | {"q": q, "kv": ones(2, 6, 2, 2, 8)}),
        "qkvpacked": ("qkvpacked_func", dense | {"qkv": ones(2, 6, 3, 4, 8)}),
        "varlen": ("varlen_func", varlen | used | mixed),
        "paged-varlen": ("varlen_func", varlen | keys | {"block_table": table}),
        "varlen-kvpacked": ("varlen_kvpacked_func", varlen | used | {"kv": ones(6, 2, 2, 8)}),
        "varlen-qkvpacked": ("varlen_qkvpacked_func", stacked | used),
        "cache": ("with_kvcache", cache | tree | {"cache_batch_idx": int32(1, 0)}),
        "paged-cache": ("with_kvcache", cache | {"block_table": table}),
        "mixed-cache": ("with_kvcache", cache | mixed | packed),
    }


def good_call(name):
    suffix, arguments = good_calls()[name]
    return getattr(flash_attn, f"flash_attn_{suffix}"), arguments


def spoilable(function, arguments):
    """All but the hints, which are never read, and the tensors that this call leaves out."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if not name.startswith("max_seqlen")
        and (name in arguments or not parameter.annotation.startswith("Tensor"))
    ]


# Where two arguments disagree, the message may blame either.
BLAME = {
    "q": "q|k|k_cache|batch|tokens",
    "k": "k|v",
    "v": "v|out",
    "cu_seqlens_q": "cu_seqlens_q|batch",
    "qkv": "qkv|q|batch|tokens",
    "kv": "kv|k",
    "k_cache": "k_cache|k",
    "v_cache": "v_cache|v",
    "cu_seqlens": "cu_seqlens_q|batch",
}


@pytest.mark.parametrize("call", good_calls())
def test_the_good_call_is_accepted(call):
    function, arguments = good_call(call)
    assert function(**arguments).isfinite().all()


@pytest.mark.sampled(5)
@pytest.mark.parametrize("call", good_calls())
@given(data=st.data())
def test_wrong_argument_is_refused_by_name(call, data):
    function, arguments = good_call(call)
    for name in spoilable(function, arguments):
        wrong = data.draw(wrong_values(name, arguments.get(name)), label=name)
        with selection.record() as runs, pytest.raises((ValueError, TypeError)) as refusal:
            function(**arguments | {name: wrong})
        note(refusal.value)
        assert re.search(rf"\b({BLAME.get(name, name)})\b", str(refusal.value))
        assert not runs or wrong.is_sparse  # which only the backend finds out about q, k and v
    assert not any(arguments[name].any() for name in ("k_cache", "v_cache") if name in arguments)
