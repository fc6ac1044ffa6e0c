"""The part of the conformance suite that aten takes on a GPU, on each of its kernels."""

import pytest
import torch
from conformance import catalog, checks, test_contract, test_field_cases

from flash_attn import flash_attn_func
from flash_attn._core.capabilities import needs_of
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends.aten import gpu

pytestmark = pytest.mark.sampled(4)

FP16, FP32 = torch.float16, torch.float32
OWN = [
    Case("causal-square", 100, heads=4, kv_heads=2, causal=True),
    Case("deepseek", 70, head_dim=192, value_dim=128, causal=True),
    Case("top-left-more-keys", 40, 70, causal=True, bottom_right=False),
    Case("top-left-more-queries", 70, 40, causal=True, bottom_right=False),
    Case("fp32-grouped", 45, 70, heads=6, kv_heads=2, head_dim=20, causal=True, dtype=FP32),
    Case("fp32-one-key-head", 64, heads=4, kv_heads=1, dtype=FP32, deterministic=True),
]


def each(listed):
    def is_taken(case):
        small = (
            case if case.packed or case.q_used or case.k_used else case.but(q_length=1, k_length=1)
        )
        return not gpu.machine_refusal(None, needs_of(*cases.build(small)[:4]))

    return pytest.mark.parametrize(
        "case",
        [case for case in listed if not case.packed and is_taken(case)],
        ids=lambda x: x.name,
    )


@each(catalog.SMALL + OWN)
def test_case(place, kernel, case):
    checks.check_case(case, "aten", place)


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="aten takes no AMD GPU")
@each(catalog.STANDARD + catalog.WIDE + catalog.LARGE)
def test_larger_case(kernel, case):
    checks.check_case(case, "aten", "cuda")


@pytest.mark.parametrize("check", [checks.check_strided_buffers, checks.check_given_out])
def test_given_buffers(place, kernel, check):
    check("aten", place)


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_merged_results_are_trusted(place, kernel, dtype):
    """A ring's two steps for the later half of the queries."""
    q, k, v, problem, dout, _ = inputs = cases.build(
        Case("ring", 50, 100, kv_heads=1, causal=True, dtype=dtype), place
    )
    backend, parts = checks.load("aten"), []
    out, lse = cases.run_forward(backend, q, k, v, problem)
    for keys, upper in ((slice(0, 50), None), (slice(50, 100), 0)):
        shard, delta = (q, k[:, keys], v[:, keys]), torch.full_like(lse, torch.nan)
        parts.append(cases.empty_gradients(*shard, lse, None))
        own = problem._replace(upper=upper)
        backend.backward(dout, None, *shard, out, lse, own, delta, parts[-1])
        expected = (dout.double() * out.double()).sum(-1).mT.float()
        torch.testing.assert_close(delta, expected, atol=1e-4, rtol=1e-4)
    dk, dv = (torch.cat([part[i] for part in parts], 1) for i in (1, 2))
    oracle.verify(oracle.Results(out, lse, parts[0].dq.float() + parts[1].dq, dk, dv), *inputs)


@pytest.mark.parametrize("layout", test_contract.LAYOUTS)
def test_any_strides(place, kernel, layout):
    case = Case("strides", 50, heads=4, kv_heads=2, causal=True)
    q, k, v, problem, dout, _ = cases.build(case, place)
    q, k, v, dout = map(test_contract.LAYOUTS[layout], (q, k, v, dout))
    results, inputs = cases.run_public(case, cases.Inputs(q, k, v, problem, dout, None), "aten")
    oracle.verify(results, *inputs)
    assert all(x.is_contiguous() for x in results[:5])


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (test_contract.test_out_is_the_same_without_the_lse, (Case("prefill", 150), "heads-first")),
        (test_field_cases.test_rows_without_keys, (2, 3)),
        (test_field_cases.test_rows_without_keys, (0, 5)),
        (test_field_cases.test_strided_output_gradient, ("expanded",)),
        (test_field_cases.test_misaligned_views, ("offset",)),
        (test_field_cases.test_misaligned_views, ("narrowed",)),
        (test_field_cases.test_huge_inputs, (256, 1, 64)),
        (test_field_cases.test_huge_inputs, (256, -1, 128)),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_shared_check(place, kernel, monkeypatch, check, arguments):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "aten")
    check("aten", place, *arguments)


def test_compiled_calls_and_results_that_are_overwritten(place, kernel):
    case = Case("compiled", 40, causal=True)
    q, k, v, _, dout, _ = inputs = cases.build(case, place)
    torch.compiler.reset()
    call = torch.compile(cases.call, backend="aot_eager", fullgraph=True)
    oracle.verify(cases.run_public(case, inputs, "aten", call=call)[0], *inputs)
    out = flash_attn_func(q.requires_grad_(), k, v, backend="aten")
    assert torch.equal(out.copy_(dout), dout)


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="aten takes no AMD GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
class TestOnlyOnAGpu:
    @pytest.mark.parametrize("causal", [False, True])
    def test_deterministic(self, monkeypatch, causal):
        monkeypatch.setenv("FLASH_ATTN_BACKEND", "aten")
        test_field_cases.test_deterministic_is_bitwise_repeatable("aten", "cuda", causal)

    def test_error_of_cudnn(self):
        """The memory-efficient kernel's dq is above it, though within the accuracy rule."""
        test_contract.test_error_is_no_larger_than_other_libraries("aten", "cuda")

    def test_it_never_waits_and_can_be_captured(self, kernel):
        case = Case("graph", 200, causal=True)
        inputs = cases.build(case, "cuda")
        cases.run_backend(gpu, inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            cases.run_backend(gpu, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = cases.run_backend(gpu, inputs)
        inputs.q.neg_()
        graph.replay()
        oracle.verify(results, *inputs)
