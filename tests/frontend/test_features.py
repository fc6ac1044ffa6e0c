"""A call states its features, a backend declares its own, and nothing falls between them."""

import collections
import re
from pathlib import Path

import pytest
import torch
from cuda_emulator import emulated_sm80

from flash_attn import flash_attn_func
from flash_attn._core import features, trials
from flash_attn._core.capabilities import FP8, Capability, Needs, Types, refusal
from flash_attn._core.kernel_table import Family
from flash_attn._problem import Problem
from flash_attn.backends import selection
from tools.backend_table import KERNELS, declaration

BF16 = Types("bfloat16", "bfloat16", "bfloat16")
X = torch.zeros(1, 4, 1, 8, dtype=torch.bfloat16)

# Each field with a value that asks for a feature.
CLASSIFIED = {
    "scale": (0.0, "nonpositive_scale"),
    "lower": (0, "window"),
    "upper": (0, "causal"),
    "bottom_right": (False, "top_left"),
    "cu_seqlens_q": (X, "packed_queries"),
    "cu_seqlens_k": (X, "packed_keys"),
    "segment_ids_q": (X, "segment_ids"),
    "sink": (X, "learnable_sink"),
    "rng_state": (X, "dropout"),
    "leftpad_k": (X, "cache_leftpad"),
    **{name: (1, name) for name in ("softcap", "deterministic", "num_splits", "attention_chunk")},
    "mask_cells": (X, "mask"),
    **{name: (X, name) for name in ("seqused_q", "seqused_k", "alibi_slopes", "bias")},
    **{name: (X, name) for name in ("block_table", "cache_batch_idx", "tree_mask")},
    **{name: (X, name) for name in ("qv", "indices")},
    **{f"{letter}_descale": (X, "descale") for letter in "qkv"},
    **{f"{axis}_offset": (1, "offsets") for axis in ("batch", "head", "row", "col")},
}
# These are set exactly when a classified field is.
COMPANIONS = {"segment_ids_k", "dropout_p", "mask_bitmaps", "mask_intervals"}
KNOWN = {feature for _, feature in CLASSIFIED.values()}


@pytest.mark.parametrize("field", [name for name in Problem._fields if name not in COMPANIONS])
def test_every_field_is_classified(field):
    assert field in CLASSIFIED, f"give {field} a feature in features_of(), and a line above"
    value, feature = CLASSIFIED[field]
    assert features.features_of(Problem(1.0)) == ()
    assert features.features_of(Problem(1.0)._replace(**{field: value})) == (feature,)


def test_both_languages_know_the_same_features():
    header = (Path(__file__).parents[2] / "csrc/core/features.h").read_text()
    names = re.findall(r'"(\w+)"', re.search(r"(?s)kFeatureNames\[\] = \{(.*?)\}", header)[1])
    enumerators = re.findall(r"k(\w+),", re.search(r"(?s)enum class Feature \{(.*?)\}", header)[1])
    assert enumerators == [name.title().replace("_", "") for name in names]
    assert set(names) == KNOWN >= features.TRAINING | features.CACHES


def test_the_trials_have_every_feature():
    fields = (
        {**x.options(8), **dict.fromkeys(x.arrays, X)} for x in trials.COMMON + trials.TORCH_ONLY
    )
    tried = {name for each in fields for name in features.features_of(Problem(**each))}
    # Backwards are also tried as deterministic. Only sm90, which runs no trials, has the rest.
    assert tried == KNOWN - {"deterministic", "qv", "indices"}
    for name in {*KERNELS, "neuron"} - {"sm90"}:
        assert not any(each.features - tried - {"deterministic"} for each in declaration(name))


@pytest.mark.parametrize("name", KERNELS)
def test_each_native_forward_has_a_backward(name):
    rows = [kernel.as_python_sees_it() for kernel in KERNELS[name] if kernel.family == name]
    rows = [row for row in rows if "descale" not in row.features]  # FP8 has none anywhere
    backward = Family(name, (row._replace(backward=False) for row in rows if row.backward))
    widest = Family(name, rows).widest_backward  # above which a backend refuses a backward
    for row in (row for row in rows if row.head_dim <= widest and row.types[1] != FP8):
        trained = tuple(row.features - features.CACHES - {"tree_mask", "indices"})
        needs = Needs(Types(*row.types), row.head_dim, row.value_dim, trained)
        assert refusal(backward.capabilities, needs) is None, row.name


def test_a_decode_kernel_admits_only_cache_calls():
    rows = [kernel.as_python_sees_it() for kernel in KERNELS["sm90"]]
    wide = next(x for x in rows if x.family == "decode" and x.types == BF16)._replace(head_dim=576)
    declared = Family("sm90", [*rows, wide]).capabilities
    assert refusal(declared, Needs(BF16, 576, 8, ("block_table",))) is None
    assert "head sizes" in refusal(declared, Needs(BF16, 576, 8, ("causal",)))


@pytest.mark.parametrize("name", selection.NAMES)
def test_a_made_up_feature_is_refused_by_every_declaration(name):
    assert refusal(declaration(name), Needs(BF16, 8, 8, ("causal",))) is None
    assert refusal(declaration(name), Needs(BF16, 8, 8, ("causal", "x"))) == "it takes no x"


def test_a_call_with_a_made_up_feature_runs_nowhere(backend, device, monkeypatch):
    x = X.to(device)
    flash_attn_func(x, x, x, backend=backend)  # whose plan must not serve the next
    monkeypatch.setattr(features, "features_of", lambda problem: ("made_up",))
    with pytest.raises(ValueError, match=f"'{backend}' was forced.*takes no made_up"):
        flash_attn_func(x, x, x, backend=backend)
    with pytest.raises(RuntimeError, match=r"no backend can.*'tiled': it takes no made_up"):
        flash_attn_func(x, x, x)


@pytest.mark.parametrize("name", selection.NAMES)
@pytest.mark.parametrize(
    "types", [Types(*["int8"] * 3), BF16._replace(kv="int8"), BF16._replace(out="int8")]
)
def test_an_unknown_type_is_refused_by_every_declaration(name, types):
    assert "int8" in refusal(declaration(name), Needs(types, 8, 8, ()))


def test_features_that_no_kernel_has_together_are_named():
    needs = Needs(BF16, 8, 8, ("causal", "dropout", "tree_mask"))
    assert refusal(declaration("sm80"), needs) == "it does not take dropout and tree_mask together"


def test_each_head_size_has_its_own_limit():
    declared = [Capability(BF16, frozenset(), 576, 512)]
    assert refusal(declared, Needs(BF16, 576, 512, ())) is None
    assert "head sizes" in refusal(declared, Needs(BF16, 512, 576, ()))


def test_the_binding_refuses_a_field_that_it_skips():
    longer = collections.namedtuple("Problem", (*Problem._fields, "made_up"))
    with emulated_sm80():
        forward = selection.load("sm80").forward
        forward(X, X, X, Problem(1.0), torch.empty_like(X), None)
        with pytest.raises(ValueError, match=r"does not read Problem\.made_up"):
            forward(X, X, X, longer(*Problem(1.0), None), torch.empty_like(X), None)


@pytest.mark.parametrize(
    ("changed", "dtype", "message"),
    [
        ("qkvo", torch.float32, "no sm80 kernel was built for float32 queries"),
        ("kv", torch.float16, "bfloat16 queries, float16 keys and values"),
        ("o", torch.float16, "float16 results"),
        ("v", torch.float16, "v must be bfloat16"),
        ("kv", torch.int16, "the kernels take float16, bfloat16"),
    ],
)
def test_the_module_takes_no_type_for_another(changed, dtype, message):
    q, k, v, out = (X.to(dtype) if name in changed else X.clone() for name in "qkvo")
    with emulated_sm80(), pytest.raises(ValueError, match=message):
        selection.load("sm80").forward(q, k, v, Problem(1.0), out, None)
