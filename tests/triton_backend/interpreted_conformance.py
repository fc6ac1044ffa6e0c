"""The shared conformance cases in Triton's interpreter. test_interpreter.py runs this file."""

import pytest
import torch
import triton.language as tl
from conformance import catalog, checks
from conformance import test_large_scores as large_scores
from distributed_attention import test_accumulate
from frontend import test_merge
from masking import test_calls

from flash_attn import flash_attn_func
from flash_attn._torch import merge
from flash_attn._verify import cases
from flash_attn.backends import triton as backend
from flash_attn.backends.triton import _forward

# What SMALL leaves to hardware, but takes a path of its own in these kernels.
FROM_STANDARD = {
    "bias-11qk",
    "bias-1hq1-fp32-deterministic-causal",
    "bias-1111",
    "bias-holes-bool-on-bf16",
    "bounds-7-3",
    "gqa-7-1",
    "gqa-few-queries",
    "packed-all-empty",
    "packed-no-keys",
    "packed-no-sequences",
    "segments-sorted-causal",
    "segments-unmatched",
    "sink-no-keys",
    "window-more-queries",
}
BY_NAME = {case.name: case for case in catalog.STANDARD}
SMALL_BY_NAME = {case.name: case for case in catalog.SMALL}
CASES = [
    *catalog.SMALL,
    *catalog.SMALL_PATTERNED,
    *(BY_NAME[name] for name in sorted(FROM_STANDARD)),
    SMALL_BY_NAME["all-options"].but(name="all-options-fp32", batch=1, dtype=torch.float32),
    SMALL_BY_NAME["softcap"].but(name="softcap-huge-fp32", softcap=1e4, dtype=torch.float32),
    SMALL_BY_NAME["bias"].but(name="bias-aligned", k_length=72),
    SMALL_BY_NAME["used"].but(name="used-bias", bias="1hqk"),
    SMALL_BY_NAME["plain"].but(name="d200", heads=1, head_dim=200, value_dim=24),
    SMALL_BY_NAME["plain"].but(name="d512", heads=1, head_dim=512, causal=True),
]


@pytest.fixture(autouse=True)
def fp16_for_bf16(monkeypatch):
    """The shared checks build bf16 inputs, which the interpreter computes wrongly."""
    build = cases.build
    monkeypatch.setattr(cases, "build", lambda case, device: build(interpretable(case), device))


def interpretable(case):
    return case.but(dtype=torch.float16) if case.dtype == torch.bfloat16 else case


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    checks.check_case(interpretable(case), "triton")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(check):
    check("triton", "cpu", length=20)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores(sign):
    x = torch.full((1, 1, 1, 64), 133120.0)
    v = x.clone().requires_grad_()
    out = flash_attn_func(x * sign, x, v, softmax_scale=0.1, backend="triton")
    out.sum().backward()
    assert torch.equal(out, x) and (v.grad == 1).all()


def test_large_scores():
    large_scores.test_equal_scores_share_the_gradient(
        "triton", "cpu", *large_scores.EQUAL_SCORES[2]
    )
    large_scores.test_pieces_of_equal_scores_weigh_by_their_keys("triton", "cpu")
    large_scores.test_rows_hidden_by_a_finite_bias_have_eager_gradients("triton", "cpu", -1e30)
    large_scores.test_a_large_lse_of_more_keys_is_trusted("triton", "cpu")


def test_a_large_sink_counts_as_one_more_key():
    case = cases.Case("sink", 3, batch=1, heads=1, sink=True)
    inputs = large_scores.with_equal_scores(case, 4096, "cpu")
    inputs.problem.sink.fill_(inputs.q[0, 0, 0].double() @ inputs.k[0, 0, 0].double() / 8)
    dv = cases.run_backend(backend, inputs).dv
    torch.testing.assert_close(dv, (inputs.dout.float().sum(1, True) / 4).half().expand_as(dv))


def test_laps_are_right_and_change_no_short_sequence(monkeypatch):
    case = cases.Case("laps", (3, 3), (128, 300), heads=1, causal=True, sink=True)
    without = checks.check_case(interpretable(case), "triton", backward=False)
    monkeypatch.setattr(_forward, "_MOST_KEYS_WITHOUT_LAPS", tl.constexpr(128))
    monkeypatch.setattr(_forward, "_LAP_KEYS", tl.constexpr(64))
    lse = checks.check_case(interpretable(case), "triton", backward=False).lse
    assert torch.equal(lse[:, :3], without.lse[:, :3])


def test_masks(monkeypatch):
    test_calls.test_what_takes_no_part_gives_zeros("triton", "cpu")
    test_calls.test_empty_cells_are_skipped("triton", "cpu")
    test_calls.test_large_scores_have_the_gradients_of_a_bool_bias("triton", "cpu")
    test_calls.test_a_bad_block_index_spoils_its_own_rows("triton", "cpu", monkeypatch)
    monkeypatch.setattr(_forward, "_MOST_KEYS_WITHOUT_LAPS", tl.constexpr(128))
    monkeypatch.setattr(_forward, "_LAP_KEYS", tl.constexpr(64))
    case = cases.Case("masked-laps", 3, 500, batch=1, heads=1, mask="11", mask_kind="blocks20")
    checks.check_case(interpretable(case), "triton", backward=False)


def test_chunks_of_caches():
    for name, splits in zip(test_calls.CHUNKED_CACHES, (2, 0, 2, 0), strict=True):
        test_calls.test_chunks_of_a_cache("triton", "cpu", name, splits)
    test_calls.test_pages_before_the_chunk_may_be_gone("triton", "cpu")


def test_the_merge_kernel(monkeypatch):
    monkeypatch.setattr(merge, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(merge, "_plain", None)
    monkeypatch.setattr(backend, "can_merge", lambda device, rows: True)
    for name in sorted(test_merge.PARTS.keys() - {"packed"}):  # which has bf16
        test_merge.test_lists("cpu", name)
    test_merge.test_stacks_and_strides("cpu")
    test_merge.test_large_lses_and_nan("cpu")
    test_merge.test_more_parts_than_one_launch_takes("cpu", monkeypatch)
    test_accumulate.test_merge_with_huge_and_absent_sums("cpu")


def test_bf16_is_refused():
    q = torch.zeros(1, 2, 1, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="interpreter computes bf16 wrongly"):
        flash_attn_func(q, q, q, backend="triton")


def test_positions_beyond_the_limit_are_refused():
    q = torch.zeros(1, 1, 1, 8)
    k = q.expand(1, 2**29 + 1, 1, 8)
    with pytest.raises(ValueError, match="positions up to 536870912, not 536870913"):
        flash_attn_func(q, k, k, backend="triton")
