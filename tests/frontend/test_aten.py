"""What is particular to the aten backend: how it cuts a call, and the kernel's habits."""

import random
import warnings

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case, run_automatically
from conformance.lacking import fitted, lacks
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn._core import features
from flash_attn._problem import Problem
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import aten, selection
from flash_attn.backends.aten import batches, cpu_kernel, strips

pytestmark = pytest.mark.sampled(4)

FP32 = Case("aten", 70, 90, dtype=torch.float32)


class Watch(TorchDispatchMode):
    """Counts the kernel's calls, and notes the largest storage that any operation makes."""

    calls = largest = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        results = operator(*arguments, **(keywords or {}))
        self.calls += "flash_attention_for_cpu" in operator.name()
        if torch.is_tensor(results) and not operator.is_view:
            self.largest = max(self.largest, results.untyped_storage().nbytes())
        return results


def watched(inputs, backward=False):
    with Watch() as watch:
        results = cases.run_backend(aten, inputs, backward)
    return watch, results


def test_it_declares_all_but_what_the_tests_leave_out():
    for capability in aten.capabilities():
        assert (features.TRAINING | features.CACHES | {"tree_mask"}) - capability.features == lacks(
            "aten"
        )


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"softcap": 2.0}, "softcap"),
        ({"dropout_p": 0.2}, "dropout"),
        ({"segments": "sorted"}, "segment_ids"),
        ({"scale": -0.1}, "nonpositive_scale"),
    ],
)
def test_the_rest_goes_to_tiled_without_a_warning(monkeypatch, changes, name):
    monkeypatch.setattr(selection, "_warned", set())
    case = FP32.but(**changes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run_automatically(FP32) == {"aten"}
        assert run_automatically(case) == {"tiled"}
    with pytest.raises(ValueError, match=f"'aten' was forced.*takes no {name}"):
        cases.call(case, cases.build(case), "aten")


def test_a_torch_without_the_kernel_gets_tiled(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "_BACKWARD", "it_has_gone")
    assert run_automatically(FP32) == {"tiled"}


@pytest.mark.parametrize("case", catalog.SMALL, ids=lambda case: case.name)
def test_many_strips_and_batches(monkeypatch, case):
    monkeypatch.setattr(batches, "_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(strips, "_LOWEST", 7)
    monkeypatch.setattr(strips, "_HIGHEST", 16)
    keeps = case.bias_dtype is torch.bool
    case = case.but(dtype=torch.float64, bias_dtype=torch.bool if keeps else None)
    check_case(fitted(case, "aten"), "aten")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "changes",
    [
        {"bias": "bhqk", "bias_holes": True},
        {"bias": "b11k", "causal": True},
        {"bias": "1hq1", "k_length": None, "causal": True},
        {"bias": "b1qk", "bias_dtype": torch.float16, "window": (9, 3), "alibi": "bh"},
        {"bias": "bh1k", "batch": 4, "k_used": (50, 9, 50, 50), "sink": True},
    ],
    ids=lambda changes: changes["bias"],
)
def test_a_bias_without_a_gradient(dtype, changes):
    """With one, the backward is that of `tiled`."""
    case = FP32.but(dtype=dtype, heads=4, kv_heads=2, lse_gradient=True, **changes)
    q, k, v, problem, dout, dlse = inputs = cases.build(case)
    out, lse = cases.run_forward(aten, q, k, v, problem)
    gradients = cases.empty_gradients(q, k, v, lse, None)
    with Watch() as watch:
        aten.backward(dout, dlse, q, k, v, out, lse, problem, torch.empty_like(lse), gradients)
    assert watch.calls
    oracle.verify(Results(out, lse, *gradients), *inputs)


@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "k_length": 3000},
        {"window": (300, 20)},
        {"alibi": "h"},
        {"bias": "111k", "bias_dtype": torch.bool, "causal": True, "k_length": 3000},
        {"bias": "11qk", "bias_dtype": torch.bool},
    ],
    ids=["bottom-right", "window", "alibi", "padding", "bool"],
)
def test_no_mask_is_written_out(monkeypatch, changes):
    monkeypatch.setattr(batches, "_ELEMENTS_PER_THREAD", 1 << 10)
    case = Case("long", 2048, batch=1, heads=1, head_dim=8, dtype=torch.float32).but(**changes)
    watch, _ = watched(cases.build(case), backward=True)
    assert watch.calls and watch.largest < 2048 * 2048 / 4


def test_a_plain_or_causal_call_is_one_call_of_the_kernel():
    for case in (FP32, FP32.but(causal=True, k_length=None, kv_heads=1), FP32.but(alibi="h")):
        assert watched(cases.build(case), backward=True)[0].calls == 2


@pytest.fixture
def pairs(monkeypatch):
    """Whether each try at pairs of heads gave the results."""
    tries, in_pairs = [], cpu_kernel._in_pairs

    def noted(*arguments):
        tries.append((found := in_pairs(*arguments)) is not None)
        return found

    monkeypatch.setattr(cpu_kernel, "_LARGE_KEYS", 0)
    monkeypatch.setattr(cpu_kernel, "_in_pairs", noted)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    return tries


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "changes",
    [{}, {"q_length": 2}, {"heads": 12}, {"head_dim": 19}, {"k_used": (90, 7), "sink": True}],
    ids=str,
)
def test_narrow_heads_decode_in_pairs(pairs, dtype, changes):
    case = Case("pairs", 1, 150, batch=2, heads=6, kv_heads=6, head_dim=64, dtype=dtype)
    check_case(case.but(**changes), "aten")
    assert pairs and all(pairs)


@pytest.mark.parametrize(
    "changes", [{"heads": 130}, {"heads": 3, "kv_heads": 3}, {"q_length": 3}, {"head_dim": 72}]
)
def test_other_heads_decode_singly(pairs, changes):
    case = Case("pairs", 1, 130, heads=2, kv_heads=2, dtype=torch.float32)
    check_case(case.but(**changes), "aten")
    assert not pairs


@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_head_is_not_spoilt_by_its_pair(pairs, name, value):
    inputs = cases.build(Case("pairs", 1, 150, heads=2, dtype=torch.float32))
    clean, _ = cases.run_forward(aten, *inputs[:4])
    getattr(inputs, name)[:, 5, 1] = value
    out, _ = cases.run_forward(aten, *inputs[:4])
    torch.testing.assert_close(out[:, :, 0], clean[:, :, 0])
    assert pairs == [True, name == "v"] and not out[:, :, 1].isfinite().any()


def test_short_sequences_of_one_length_share_a_call():
    lengths = tuple(random.Random(0).choices((1, 2, 5), k=90))
    inputs = cases.build(FP32.but(q_length=lengths, k_length=None, causal=True, alibi="bh"))
    watch, results = watched(inputs, backward=True)
    assert watch.calls == 2 * 3
    oracle.verify(results, *inputs)


@pytest.mark.parametrize("page_size", [16, 4096])
def test_only_the_slots_in_use_are_copied(page_size):
    q, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 8192 // page_size, page_size, 2, 8)
    table = torch.randint(len(k), (2, 500), dtype=torch.int32)
    problem = Problem(0.3, block_table=table, seqused_k=torch.tensor([40, 40], dtype=torch.int32))
    watch, results = watched(cases.Inputs(q, k, v, problem, None, None))
    assert watch.largest <= 2 * 48 * k[0, 0].nbytes
    oracle.verify(results, q, k, v, problem)


def test_a_prefix_that_a_batch_shares_is_not_copied():
    q, k = torch.randn(8, 1, 4, 8), torch.randn(1, 900, 2, 8).expand(8, -1, -1, -1)
    watch, results = watched(cases.Inputs(q, k, k, Problem(0.3), None, None))
    assert watch.largest < k[0].nbytes
    oracle.verify(results, q, k, k, Problem(0.3))


@pytest.mark.parametrize("keys", [1, 3, 40])
@pytest.mark.parametrize("attend", [flash_attn_func, flash_attn_with_kvcache])
def test_a_query_of_nan_gives_nan(attend, keys):
    q, (k, v) = torch.randn(1, 2, 2, 8), torch.randn(2, 1, keys, 1, 8)
    q[0, 1, 0, 5] = torch.nan
    assert torch.equal(attend(q, k, v, backend="aten").isnan().all(3), q.isnan().any(3))


def test_an_lse_of_zero_is_told_from_a_row_without_keys():
    q, v = torch.zeros(1, 3, 1, 8), torch.randn(1, 3, 1, 8)
    keeps = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 0, 1]], dtype=torch.bool)
    out, lse = flash_attn_func(q, q, v, causal=True, bias=keeps, return_lse=True, backend="aten")
    assert lse.flatten().tolist() == [0, -torch.inf, 0]
    assert torch.equal(out, v * torch.tensor([1, 0, 1])[:, None, None])


def test_a_plain_call_returns_the_kernels_own_memory(monkeypatch):
    made = []
    for name in ("forward", "backward"):
        run = getattr(cpu_kernel, name)
        monkeypatch.setattr(cpu_kernel, name, lambda *x, run=run: made.append(run(*x)) or made[-1])
    results, inputs = cases.run_public(FP32, cases.build(FP32), "aten")
    oracle.verify(results, *inputs)
    for found, own in zip((results.out, *results[2:5]), (made[0][0], *made[1]), strict=True):
        assert found.data_ptr() == own.data_ptr()
