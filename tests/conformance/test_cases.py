"""Every case of the catalog, on every backend, against the oracle."""

import pytest

from conformance import catalog
from conformance.checks import check_case, load
from conformance.lacking import fitted
from flash_attn._verify import cases
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(8)

# Without its option, a case of such a name would only repeat another.
ONLY_FOR = {"segments": "segment_ids", "dropout": "dropout", "softcap": "softcap"}
ONLY_FOR |= {"mask": "mask", "chunk": "attention_chunk"}


def each(listed):
    def param(case):
        feature = ONLY_FOR.get(case.name.partition("-")[0])
        return pytest.param(
            case, id=case.name, marks=[pytest.mark.needs(feature)] if feature else []
        )

    return pytest.mark.parametrize("case", [param(case) for case in listed])


@each(catalog.SMALL + catalog.STANDARD)
def test_case(backend, device, case):
    check_case(fitted(case, backend), backend, device)


@each(catalog.PATTERNED)
def test_patterned_case(backend, device, case):
    check_case(case, backend, device)


def inference_param(case):
    marks = [pytest.mark.needs("fp8_cache" if case.fp8 == "kv" else "inference")]
    if case.name.startswith("fp8-qkv"):
        marks = [pytest.mark.needs("fp8_queries")]
    if case.name in ("latent", "qv"):
        marks = [pytest.mark.needs("latent")]
    marks += [pytest.mark.variant] * (not case.name.endswith("packed"))
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [inference_param(case) for case in catalog.INFERENCE])
def test_inference_case(backend, device, case):
    check_case(case, backend, device, backward=False)


@pytest.mark.gpu
@each(catalog.LARGE)
def test_large_case(backend, device, case):
    check_case(case, backend, device)


def split_param(case):
    for_triton = [each for each in catalog.SPLIT if each.head_dim == 64][::4]
    return pytest.param(
        case, id=case.name, marks=[] if case in for_triton else [pytest.mark.variant]
    )


@pytest.mark.gpu
@pytest.mark.fused
@pytest.mark.parametrize("case", [split_param(case) for case in catalog.SPLIT])
def test_split_case(backend, device, case):
    check_case(case, backend, device)


@pytest.mark.needs("num_splits")
def test_fixed_splits_have_gradients(backend, device):
    lengths = {"q_length": (1, 0, 20, 70), "k_length": (300, 4, 0, 90), "q_used": (1, 0, 9, 70)}
    case = cases.Case("fixed-splits", **lengths, kv_heads=1, causal=True, sink=True, num_splits=3)
    check_case(case.but(spare_tokens=2), backend, device)


@each(catalog.WIDE)
def test_wide_case_is_right_or_refused(backend, device, case):
    case = fitted(case, backend)
    inputs = cases.build(case, device)
    if backend not in ("aten", "tiled") and selection.refusal(load(backend), *inputs[:4]):
        case = case.but(q_used=None, k_used=None)  # which a dense function cannot express
        with pytest.raises(ValueError, match=f"'{backend}' was forced but cannot take"):
            cases.call(case, cases.build(case, device), backend)
    else:
        check_case(case, backend, device)
