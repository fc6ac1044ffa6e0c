"""The functions under PyTorch's compilers, tracers, modes, transforms and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conformance.catalog import DENSE_OPTIONS, PACKED_OPTIONS
from torch._functorch import config as partitioner_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn._torch import operators, schema
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(4)

DENSE = Case("dense", 40, 56, heads=4, kv_heads=2, head_dim=32, causal=True, **DENSE_OPTIONS)
PACKED = Case("packed", (9, 40), (30, 21), heads=4, head_dim=32, window=(9, 2), **PACKED_OPTIONS)
both_kinds = pytest.mark.parametrize("case", [DENSE, PACKED], ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def small(count=3, **options):
    return [torch.randn(2, 9, 2, 8, **options) for _ in range(count)]


@both_kinds
def test_opcheck(backend, device, case):
    q, k, v, problem, dout, dlse = cases.build(case.but(deterministic=True), device)
    rest = schema.flatten(problem, backend)
    out, lse = operators.attention_forward(q, k, v, *rest)
    arguments = (dout, dlse, q, k, v, out, lse, problem.bias is not None, *rest)
    torch.library.opcheck(operators.attention_backward, arguments)
    into = torch.ops.flash_attn.attention_forward_into.default
    torch.library.opcheck(
        into, (out, q, k, v, *rest), test_utils=("test_schema", "test_faketensor")
    )
    for leaf in (q, k, v, problem.bias, problem.sink):
        if leaf is not None:
            leaf.requires_grad_()
    torch.library.opcheck(operators.attention_forward, (q, k, v, *rest))


@both_kinds
def test_one_graph_serves_every_length(backend, device, case, monkeypatch):
    compiled = torch.compile(cases.call, backend="aot_eager", fullgraph=True, dynamic=True)
    monkeypatch.setattr(cases, "call", lambda _, inputs, backend: compiled(case, inputs, backend))
    for step, (q_length, k_length) in enumerate([(41, 57), (70, 23), (150, 201)]):
        if case.packed:
            q_length, k_length = ((5,) * (step + 5) + (n,) for n in (q_length, k_length))
        sized = case.but(q_length=q_length, k_length=k_length, batch=5 + step)
        stance = "fail_on_recompile" if step else "default"
        with torch.compiler.set_stance(stance), selection.record() as runs:
            results, inputs = cases.run_public(sized, cases.build(sized, device), backend)
        assert runs == [("forward", backend), ("backward", backend)]
        oracle.verify(results, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_inductor_trains_with_dropout(backend, device, budget):
    q, k, v = cases.build(Case("inductor", 128), device)[:3]
    v.requires_grad_()

    def two_layers(v):
        return [flash_attn_func(q, k, v, 0.5, backend=backend) for _ in range(2)]

    compiled = torch.compile(two_layers, fullgraph=True)
    with partitioner_config.patch(activation_memory_budget=budget):
        (earlier, _), (out, other) = compiled(v), compiled(v)
        (dv,) = torch.autograd.grad(out, v, out.detach())
    assert not torch.equal(out, earlier) and not torch.equal(out, other)
    # `out` is linear in v, so these agree only if both passes use one mask.
    ratio = (v.double() * dv).sum() / out.double().square().sum()
    assert ratio.item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(backend, device, strict, tmp_path):
    class Block(torch.nn.Module):
        def forward(self, q, k, v):
            return flash_attn_func(q, k, v, causal=True, window_size=(20, 0), backend=backend)

    def qkv(length):
        return cases.build(Case("export", length), device)[:3]

    shapes = [{1: torch.export.Dim("length", max=4096)}] * 3
    program = torch.export.export(Block(), qkv(33), dynamic_shapes=shapes, strict=strict)
    assert operators.attention_forward in [node.target for node in program.graph.nodes]
    torch.export.save(program, tmp_path / "block.pt2")
    loaded = torch.export.load(tmp_path / "block.pt2").module()
    assert torch.equal(loaded(*qkv(150)), Block()(*qkv(150)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(backend, device, dtype, compiled):
    q, k, v, problem, dout, _ = cases.build(Case("autocast", dtype=dtype), device)
    wide = q.float().requires_grad_()
    attend = flash_attn_func
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with torch.autocast(device, dtype):
        out = attend(wide, k.float(), v, backend=backend)
        out.backward(dout)
    assert out.dtype == dtype and wide.grad.dtype == torch.float32
    assert torch.equal(out, flash_attn_func(q, k, v, backend=backend))
    oracle.verify(Results(out, dq=wide.grad), q, k, v, problem, dout)


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert flash_attn_func(*small(dtype=torch.float64)).dtype == torch.float64


def test_threads(backend, device):
    def work(index):
        case = Case(f"thread-{index}", 60 + 31 * index, causal=index % 2 == 0)
        return cases.run_public(case, cases.build(case, device), backend)

    with ThreadPoolExecutor(4) as pool:
        for results, inputs in list(pool.map(work, range(8))):
            oracle.verify(results, *inputs)


@pytest.mark.parametrize("route", ["eager", "operator"])
def test_second_derivative_raises(backend, device, route):
    q, k, v = cases.build(Case("twice", 9), device)[:3]
    q.requires_grad_()
    with Seen() if route == "operator" else torch.enable_grad():
        out = flash_attn_func(q, k, v, backend=backend)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    # The second term is what would hide a derivative that is silently zero.
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


def test_gradients_match_finite_differences():
    options = {"dtype": torch.float64, "requires_grad": True}
    shapes = [(1, 3, 2, 2), (1, 4, 1, 2), (1, 4, 1, 3), (3, 4), (2,)]

    def attend(q, k, v, bias, sink):
        torch.manual_seed(1)
        extras = {"bias": bias, "learnable_sink": sink, "return_lse": True}
        return flash_attn_func(q, k, v, 0.3, causal=True, softcap=1.5, **extras)

    assert torch.autograd.gradcheck(attend, [torch.randn(shape, **options) for shape in shapes])


@pytest.mark.parametrize("name", ["bias", "learnable_sink"])
def test_gradient_of_an_option_alone(name):
    case = Case("alone", 9, bias="1hqk", sink=True, dtype=torch.float32)
    q, k, v, problem, dout, _ = inputs = cases.build(case)
    options = {"bias": problem.bias.clone(), "learnable_sink": problem.sink.clone()}
    options[name].requires_grad_()
    flash_attn_func(q, k, v, **options).backward(dout)
    found = Results(dbias=options["bias"].grad, dsink=options["learnable_sink"].grad)
    oracle.verify(found, *inputs)


def test_overwritten_offsets_are_noticed():
    q = torch.randn(9, 2, 8, requires_grad=True)
    starts = torch.tensor([0, 4, 9], dtype=torch.int32)
    out = flash_attn_varlen_func(q, q, q, starts, starts, 5, 5)
    starts[1] = 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def test_dispatch_modes_see_the_operators():
    q, k, v = small(requires_grad=True)
    with Seen() as forward:
        flash_attn_func(q, k, v)
    assert forward.operators[0] == operators.attention_forward
    out = flash_attn_func(q, k, v)
    with Seen() as backward:
        out.backward(v.detach())
    assert operators.attention_backward in backward.operators


def test_function_modes_see_the_operator():
    functions = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            functions.append(function)
            return function(*args, **(kwargs or {}))

    q, k, v = small()
    with Mode():
        flash_attn_func(q, k, v)
    assert operators.attention_forward in functions


def test_plain_calls_go_around_the_dispatcher(monkeypatch):
    for name in ("attention_forward", "attention_backward"):
        monkeypatch.delattr(operators, name)
    with selection.record() as runs:
        out = flash_attn_func(*small(requires_grad=True))
        assert out.grad_fn.name() == "_DirectBackward"
        out.sum().backward()
    assert runs == [("forward", "aten"), ("backward", "aten")]


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_without_data(kind):
    with FakeTensorMode() if kind == "fake" else torch.enable_grad():
        options = {"device": "cpu" if kind == "fake" else "meta", "dtype": torch.float16}
        q = torch.empty(30, 4, 8, requires_grad=True, **options)
        k, v = torch.empty(20, 2, 8, **options), torch.empty(20, 2, 16, **options)
        starts = torch.empty(3, dtype=torch.int64, device=q.device)
        with selection.record() as runs:
            out, lse = flash_attn_varlen_func(q, k, v, starts, starts, 0, 0, 0.1, return_lse=True)
            out.sum().backward()
    assert (out.shape, lse.shape, q.grad.shape) == ((30, 4, 16), (4, 30), q.shape)
    assert lse.dtype == torch.float32 and not runs


def test_wrapper_subclasses():
    q, k, v, other = small(4)
    out = flash_attn_func(TwoTensor(q, other), k, v)
    assert torch.equal(out.a, flash_attn_func(q, k, v))
    assert torch.equal(out.b, flash_attn_func(other, k, v))
    bias = torch.randn(9, 9)
    out = flash_attn_func(q, k, v, bias=TwoTensor(bias, -bias))
    assert torch.equal(out.b, flash_attn_func(q, k, v, bias=-bias))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_operator():
    q, k, v, other = small(4)
    traced = torch.jit.trace(lambda q: flash_attn_func(q, k, v, causal=True), q)
    assert "flash_attn::attention_forward" in str(traced.graph)
    assert torch.equal(traced(other), flash_attn_func(other, k, v, causal=True))


def test_per_sample_gradients(backend, device):
    case = Case("func", 20, batch=3, causal=True, sink=True)
    q, k, v, problem, dout, _ = inputs = cases.build(case, device)

    def loss(q, k, v, sink, dout):
        out = flash_attn_func(
            q[None], k[None], v[None], causal=True, learnable_sink=sink, backend=backend
        )
        return (out * dout).sum()

    per_sample = torch.func.vmap(torch.func.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None, 0))
    dq, dk, dv, dsink = per_sample(q, k, v, problem.sink, dout)
    oracle.verify(Results(dq=dq, dk=dk, dv=dv, dsink=dsink.sum(0)), *inputs)


def test_other_derivatives_raise():
    q, k, v = small()

    def loss(q):
        return flash_attn_func(q, k, v).sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).square().sum())(q)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(loss, (q,), (q,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        loss(forward_ad.make_dual(q, q))


def test_inference_mode():
    q, k, v = small(requires_grad=True)
    with torch.inference_mode():
        out = flash_attn_func(q, k, v)
    assert torch.equal(out, flash_attn_func(q, k, v)) and not out.requires_grad
