"""What reaches Neuron's compiler: compiled graphs, and the operations around an eager call."""

import dataclasses
import functools
import os
from unittest import mock

import pytest
import torch
from conformance.catalog import DENSE_OPTIONS, OFFSETS, PACKED_OPTIONS
from functorch.compile import make_boxed_func
from serving import calls as serving
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._problem import indices
from flash_attn._torch import arguments, dispatch, passes
from flash_attn._torch.buffers import empty_gradients
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case

from .simulation import simulated
from .torch_neuronx_model import cpu_as_neuron

pytestmark = pytest.mark.sampled(4)

SMALL = Case("small", 20, heads=2, kv_heads=1, head_dim=8, causal=True)
DECODE = serving.Scenario("", (20, 3), appended=1, head_dim=8, page_size=4, rotary_dim=8, sink=True)


@pytest.fixture(autouse=True)
def on_neuron():
    torch.compiler.reset()
    forced = mock.patch.dict(os.environ, FLASH_ATTN_BACKEND="neuron")
    with forced, simulated("trn1"), cpu_as_neuron():
        yield
    torch.compiler.reset()


def assert_fit_int32(values):
    for value in tree_leaves(values):
        if torch.is_tensor(value) and value.dtype is torch.int64:
            assert torch.equal(value, value.int().long())
        assert type(value) is not int or -(2**31) <= value < 2**31


def compiled(function):
    """It, and the operators of each graph that a backend behind AOTAutograd would get."""
    graphs = []

    def lower(module, _):
        graphs.append([str(x.target) for x in module.graph.nodes if x.op == "call_function"])
        # An open end of a slice is no constant of the program.
        nodes = [x for x in module.graph.nodes if x.target is not torch.ops.aten.slice.Tensor]
        assert_fit_int32([(x.args, x.kwargs) for x in nodes] + list(module.buffers()))
        assert not [name for name in graphs[-1] if "flash_attn" in name]
        return make_boxed_func(module)

    return torch.compile(function, backend=aot_autograd(fw_compiler=lower), fullgraph=True), graphs


def kernels_in(graphs):
    return [graph.count("nki.kernel.default") for graph in graphs]


def train(function, inputs, *more, **options):
    """Judges a causal call."""
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    state = cases.next_rng_state(inputs.q.device) if "dropout_p" in options else None
    out = function(*leaves, *more, causal=True, **options)
    results = oracle.Results(out, None, *torch.autograd.grad(out, leaves, inputs.dout))
    oracle.verify(results, *inputs[:3], inputs.problem._replace(rng_state=state), inputs.dout)


def test_compiled_training_reaches_the_kernels_at_each_length():
    function, graphs = compiled(flash_attn_func)
    for length, head_dim in ((20, 8), (21, 16)):
        case = SMALL.but(q_length=length, head_dim=head_dim, dropout_p=0.2, segments="sorted")
        inputs = cases.build(case)
        train(function, inputs, dropout_p=0.2, segment_ids=inputs.problem.segment_ids_q)
    assert kernels_in(graphs) == [1] * 4


def test_compiled_packed_training_reaches_the_kernels():
    function, graphs = compiled(flash_attn_varlen_func)
    inputs = cases.build(SMALL.but(q_length=(9, 20)))
    starts = inputs.problem.cu_seqlens_q
    train(function, inputs, starts, starts, 20, 20)
    assert kernels_in(graphs) == [1, 1]


def test_compiled_decoding_reaches_the_kernels():
    function, graphs = compiled(flash_attn_with_kvcache)
    serving.check(serving.build(DECODE), function)
    assert kernels_in(graphs) == [2]


def test_a_compiled_mixed_batch_reaches_the_forward_kernel():
    function, graphs = compiled(flash_attn_with_kvcache)
    mix = dataclasses.replace(DECODE, queries=(1, 5), positions=True)
    serving.check(serving.build(mix), function)
    assert kernels_in(graphs) == [1]


def test_dropout_survives_an_operator_that_narrows_int64():
    function = torch.compile(flash_attn_func, backend="eager", fullgraph=True)
    train(function, cases.build(SMALL.but(dropout_p=0.2)), dropout_p=0.2)


class Operations(TorchDispatchMode):
    """Those that launch something: no view, no allocation and nothing inside a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert_fit_int32([x for x in tree_leaves((args, kwargs)) if not torch.is_tensor(x)])
        if not (operator.is_view or "empty" in str(operator) or operator.namespace == "nki"):
            self.names.append(str(operator))
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def count(monkeypatch):
    """Of the operations in a function, which a mode would otherwise see as one operator."""
    monkeypatch.setattr(dispatch, "choose", lambda values: dispatch.DIRECT)
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)

    def count(function):
        with Operations() as operations:
            function()
        return len(operations.names)

    return count


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (SMALL, (2, 4)),
        (SMALL.but(q_length=(9, 20)), (2, 4)),
        (SMALL.but(dropout_p=0.1), (2, 4)),
        (SMALL.but(q_length=(9, 20), **PACKED_OPTIONS), (2, 4)),
        (SMALL.but(offsets=OFFSETS, **DENSE_OPTIONS), (4, 7)),
    ],
    ids=["dense", "packed", "dropout", "packed-all-options", "all-options"],
)
def test_operations_around_a_pass(count, case, expected):
    q, k, v, problem, dout, dlse = cases.build(case)
    out, lse, _ = passes.forward(q, k, v, problem)
    gradients = empty_gradients(q, k, v, lse, problem.bias)
    forward = count(lambda: passes.forward(q, k, v, problem))
    backward = count(lambda: passes.backward(dout, dlse, q, k, v, out, lse, problem, gradients))
    assert (forward, backward) == expected


def test_operations_around_a_public_call(count):
    q, k, v, problem, *_ = cases.build(SMALL.but(**DENSE_OPTIONS))
    options = {"bias": problem.bias > 0, "segment_ids": problem.segment_ids_q.int(), "softcap": 4.0}
    options |= {"alibi_slopes": problem.alibi_slopes, "learnable_sink": problem.sink}
    assert count(lambda: flash_attn_func(q, k, v, causal=True)) == 1
    assert count(lambda: flash_attn_func(q, k, v, 0.1, return_lse=True, **options)) == 6
    # Two of these are the model's way to write a cache in place.
    assert count(functools.partial(flash_attn_with_kvcache, **serving.build(DECODE))) == 1 + 2


def test_the_fallbacks_dropout_has_no_wide_constant(count):
    q, k, v, *_ = cases.build(SMALL)
    assert count(lambda: flash_attn_func(q, k, v, 0.1, backend="tiled"))
    with pytest.raises(AssertionError):
        count(lambda: torch.arange(3) & 0xFFFFFFFF)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((torch.int32, torch.uint8), torch.int32),
        ((torch.int32, torch.int64), torch.int64),
    ],
)
def test_segment_ids_are_widened_only_to_match(monkeypatch, given, expected):
    x, ids = torch.zeros(1, 4, 1, 8), [torch.zeros(1, 4, dtype=dtype) for dtype in given]
    assert {each.dtype for each in arguments.segment_ids(ids, x, x)} == {expected}
    monkeypatch.setattr(dispatch, "NEURON", "neuron")
    assert {each.dtype for each in arguments.segment_ids(ids, x, x)} == {torch.int64}
    monkeypatch.undo()
