"""What conformance does not show: refusals, extreme values and exact masks."""

import sys
import types
from importlib import import_module

import numpy as np
import pytest
import torch
from conformance.checks import check_usual_errors

from flash_attn import flash_attn_func
from flash_attn._problem import Problem
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import neuron, selection
from flash_attn.backends.neuron import sdk

from .estimates import packed_problem, unknown


@pytest.mark.parametrize(
    ("isa", "complaint"), [(None, "SDK is missing"), (types.ModuleType("isa"), "older than 0.7")]
)
def test_forcing_without_the_sdk_says_what_to_install(monkeypatch, isa, complaint):
    monkeypatch.setitem(sys.modules, "nki.isa", isa)
    monkeypatch.setattr(sdk, "absence", sdk.absence.__wrapped__)
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match=f"{complaint}.*install nki>=0.7 and neuronx-cc"):
        flash_attn_func(x, x, x, backend="neuron")


def test_refusals_name_their_cause(launches, monkeypatch):
    x, wide, plain = torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 257), Problem(1.0)
    assert selection.refusal(neuron, x, x, x, plain) is None
    assert "float64" in selection.refusal(neuron, x.double(), x.double(), x.double(), plain)
    assert "up to 256, not 257" in selection.refusal(neuron, wide, wide, x, plain)
    assert "up to 256, not 257" in selection.refusal(neuron, x, x, wide, plain)
    monkeypatch.delenv("NKI_SIMULATOR")
    assert "q is on cpu" in selection.refusal(neuron, x, x, x, plain)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "bias_shape", "cause"),
    [
        ((2, 2**23, 1), (2, 1, 1), None, "16777216 tokens in q"),
        ((1, 1, 1), (1, 2**24, 1), None, "16777216 tokens in k"),
        ((1, 2**20, 2**10), (1, 1, 2**10), None, "heads of tokens"),
        ((2**19, 1, 1), (2**19, 1, 1), None, "524288 blocks of 1 queries"),
        ((1, 2**23, 8), (1, 2**23, 1), None, "steps for one head"),
        ((1, 6_000_000, 160), (1, 6_000_000, 160), None, "steps for all heads"),
        ((1, 2**15, 1), (1, 2**15, 1), (1, 1, 2**15, 2**15), "elements in the padded bias"),
        ((1, 2**20, 128), (1, 2**20, 8), None, None),
    ],
)
def test_sizes_that_cannot_compile_are_refused_by_name(q_shape, k_shape, bias_shape, cause):
    q, k = (unknown(*shape, 128) for shape in (q_shape, k_shape))
    refusal = neuron.length_refusal(q, k, k, Problem(1.0, bias=bias_shape and unknown(*bias_shape)))
    assert cause in refusal if cause else refusal is None


@pytest.mark.parametrize(("sequences", "refused"), [(80_000, False), (160_000, True)])
def test_short_packed_sequences_are_refused_only_if_one_could_take_too_many_steps(
    sequences, refused
):
    x = unknown(16 * sequences, 1, 32)
    refusal = neuron.length_refusal(x, x, x, packed_problem([16] * sequences))
    assert "steps for one head" in refusal if refused else refusal is None


def test_sequences_that_share_a_cache_each_count_its_keys():
    q, cache = unknown(2**16, 1, 32), unknown(1, 3 * 2**19, 1, 32)
    rows = unknown(2**15, dtype=torch.int32)
    problem = packed_problem([2] * 2**15, cache_batch_idx=rows)._replace(cu_seqlens_k=None)
    assert "steps for one head" in neuron.length_refusal(q, cache, cache, problem)


@pytest.mark.parametrize("rate", [2**-16, 0.3, 0.999])
def test_dropout_is_the_shared_mask(launches, rate):
    case = Case("mask", 520, 128, heads=3, head_dim=8, dropout_p=rate, offsets=(1, 2, 70000, 5))
    q, k, _, problem, *_ = cases.build(case)
    identity = torch.eye(128, dtype=q.dtype)[None, :, None].expand(2, 128, 3, 128)
    out, _ = cases.run_forward(neuron, q * 0, k, identity, problem)
    dropped = oracle.dropout_mask(problem, slice(0, 2), 3, torch.arange(520), torch.arange(128))
    assert dropped.any() and not dropped.all()
    assert torch.equal(out.transpose(1, 2) == 0, dropped)


def test_segment_ids_that_are_equal_in_fp32_stay_apart(launches):
    v = torch.arange(4.0).reshape(1, 4, 1, 1)
    ids = torch.tensor([[2**30, 2**30 + 1, -(2**62), -(2**62) + 2**32]])
    assert torch.equal(flash_attn_func(v, v, v, segment_ids=ids, backend="neuron"), v)


def test_huge_scores_give_the_value(launches):
    x = torch.full((1, 1, 1, 64), 133120.0, dtype=torch.bfloat16)
    assert torch.equal(flash_attn_func(x, x, x, softmax_scale=0.3, backend="neuron"), x)


def test_the_lowest_finite_bias_hides_nothing_by_itself(launches):
    v = torch.arange(4.0).reshape(1, 4, 1, 1)
    bias = torch.full((1, 1, 4, 4), torch.finfo(torch.float32).min)
    out = flash_attn_func(v, v, v, causal=True, bias=bias, backend="neuron")
    torch.testing.assert_close(out, v / 2)


def test_an_expanded_bias_reaches_the_kernel_compact(launches, monkeypatch):
    kernel, sizes = sdk.kernel("forward"), []

    def spy(*arguments):
        sizes.extend(x.numel() for x in arguments if isinstance(x, torch.Tensor))
        return kernel(*arguments)

    monkeypatch.setattr(sdk, "kernel", lambda name: spy)
    q, k, v, problem, *_ = cases.build(Case("expanded", 140, head_dim=8, bias="111k"))
    problem = problem._replace(bias=problem.bias.expand(2, 2, 140, 140))
    oracle.verify(oracle.Results(*cases.run_forward(neuron, q, k, v, problem)), q, k, v, problem)
    assert max(sizes) == q.numel()


def test_gradients_are_as_exact_as_other_libraries(launches):
    inputs = cases.build(Case("usual", 1024, batch=1, heads=1, head_dim=128, causal=True))
    check_usual_errors(cases.run_backend(neuron, inputs), inputs)


def test_floor_division_is_exact_up_to_the_largest_position(launches):
    from flash_attn.backends.neuron.kernels import tiles
    from flash_attn.backends.neuron.kernels.values import Values

    divisors = (2, 3, 5, 7, 48, 1000, 12289)
    numbers = np.arange(2**24 - 2**14, 2**24, dtype=np.float32).reshape(128, -1)

    def kernel(x):
        out = tiles.shared("out", (len(divisors), *x.shape))
        for index in range(nl.program_id(0), len(divisors), nl.num_programs(0)):
            nisa.dma_copy(dst=out[index], src=(Values(tiles.load(x)) // divisors[index]).tile)
        return out

    nki, nisa, nl = map(import_module, ("nki", "nki.isa", "nki.language"))
    for x in (numbers, -numbers):
        assert np.array_equal(nki.simulate(nki.jit(kernel))(x), [x // each for each in divisors])
