"""A given `out` is written in place and returned, or refused before anything is written."""

import itertools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._torch import overlap

from .calls import Scenario, assert_same, build, build_on, copy_of, through_varlen

MIX = {"lengths": (90, 20, 70), "queries": (1, 0, 66), "page_size": 16, "spare_rows": (1, 2)}
CALLS = {
    "decode": (flash_attn_with_kvcache, Scenario()),
    "append": (flash_attn_with_kvcache, Scenario(appended=1, rotary_dim=32, positions=True)),
    "mix": (flash_attn_with_kvcache, Scenario(appended=1, **MIX)),
    "varlen": (through_varlen, Scenario(**MIX)),
}
every_call = pytest.mark.parametrize(("function", "scenario"), CALLS.values(), ids=CALLS)
both_operators = pytest.mark.parametrize(
    ("function", "scenario"), [CALLS["mix"], CALLS["varlen"]], ids=["mix", "varlen"]
)


@pytest.fixture
def written(monkeypatch):
    """The addresses that backends were given as `out`."""
    addresses, check_out = [], overlap.check_out

    def record(out, inputs):
        addresses.append(out.data_ptr())
        check_out(out, inputs)

    monkeypatch.setattr(overlap, "check_out", record)
    return addresses


@every_call
def test_out_may_be_a_view_of_a_larger_buffer(target, function, scenario):
    call = build_on(target, scenario)
    expected = function(**copy_of(call), return_softmax_lse=True)
    *tokens, heads, channels = call["q"].shape
    for first_channel in (8, 3):
        buffer = call["q"].new_full((*tokens, heads + 1, channels + 16), 77.0)
        out = buffer[..., 1:, first_channel : first_channel + channels]
        results = function(**copy_of(call), out=out, return_softmax_lse=True)
        assert results[0] is out
        torch.testing.assert_close(results, expected, rtol=0, atol=2e-2)
        out.fill_(77.0)
        assert (buffer == 77.0).all()


def test_packed_keys_take_an_out():
    q, k, v = torch.randn(3, 9, 2, 8)
    starts, out = torch.tensor([0, 4, 8]), torch.full_like(q, torch.nan)
    assert flash_attn_varlen_func(q, k, v, starts, starts, 4, 4, out=out) is out
    assert_same(out, flash_attn_varlen_func(q, k, v, starts, starts, 4, 4))


@every_call
def test_autograd_learns_that_out_changed(target, function, scenario):
    call = build_on(target, scenario)
    out = torch.zeros_like(call["q"])
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    function(**call, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_call
def test_a_mode_sees_one_operator_that_writes_to_out(written, function, scenario):
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.extend([] if operator.is_view else [operator.name()])
            return operator(*arguments, **(keywords or {}))

    call = build(scenario)
    expected, out = function(**copy_of(call)), torch.empty_like(call["q"])
    with Mode():
        assert function(**call, out=out) is out
    assert len(seen) == 1 and seen[0].endswith("_into") and written == [out.data_ptr()]
    assert_same(out, expected)


@both_operators
@pytest.mark.parametrize(
    ("device", "compiler"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_compiled(written, function, scenario, device, compiler):
    torch.compiler.reset()
    call = build(scenario, device)
    eager, out = copy_of(call), torch.empty_like(call["q"])
    assert torch.compile(function, fullgraph=True, backend=compiler)(**call, out=out) is out
    assert compiler != "inductor" or written == [out.data_ptr()]
    assert_same(out, function(**eager))
    assert_same(call, eager)


@both_operators
def test_exported(function, scenario):
    class Step(torch.nn.Module):
        def forward(self, call):
            return function(**call)

    call = build(scenario)
    eager = copy_of(call)
    call["out"] = torch.empty_like(call["q"])
    torch.export.export(Step(), (copy_of(call),)).module()(call)
    assert_same(call.pop("out"), function(**eager))
    assert_same(call, eager)


def test_vmap_fills_each_entry():
    call = build(CALLS["varlen"][1])
    q = call.pop("q")
    qs = torch.stack([q, -q])
    outs = torch.empty_like(qs)
    torch.vmap(lambda q, out: through_varlen(q, **call, out=out))(qs, outs)
    assert_same(outs, torch.stack([through_varlen(q, **call) for q in qs]))


@both_operators
def test_a_negated_view_gets_the_values(function, scenario):
    call = build(scenario)
    out = torch._neg_view(torch.empty_like(call["q"]))
    assert function(**copy_of(call), out=out) is out
    assert_same(out.resolve_neg(), function(**call))


def inside(tensor, like):
    return tensor.flatten()[: like.numel()].view(like.shape)


BAD_OUTS = {
    "list": (lambda c: [], TypeError, "out must be a torch.Tensor"),
    "dtype": (lambda c: c["q"].float(), TypeError, "out is torch.float32, but must have"),
    "device": (lambda c: c["q"].to("meta"), ValueError, "out is on meta"),
    "shape": (lambda c: c["q"][1:].clone(), ValueError, "out must have shape"),
    "gradient": (lambda c: c["q"].clone().requires_grad_(), ValueError, "with gradients"),
    "expanded": (lambda c: c["q"][:1].clone().expand_as(c["q"]), ValueError, "memory of its own"),
    "folded": (
        lambda c: c["q"].clone().as_strided(c["q"].shape, (128, 32, 1)),
        ValueError,
        r"out has strides \(128, 32, 1\)",
    ),
    "q": (lambda c: c["q"], ValueError, "out overlaps q"),
    "cache": (lambda c: inside(c["v_cache"], c["q"]), ValueError, "overlaps (v_cache|the values)"),
}


@both_operators
@pytest.mark.parametrize(("make", "error", "message"), BAD_OUTS.values(), ids=BAD_OUTS)
def test_bad_out_raises_before_any_write(function, scenario, make, error, message):
    call = build(Scenario(**vars(scenario) | {"lengths": (300, 20, 70)}))
    before = copy_of(call)
    with pytest.raises(error, match=message):
        function(**call, out=make(call))
    assert_same(call, before)


def test_out_may_not_overlap_the_new_keys():
    call = build(Scenario(appended=1, kv_heads=4))
    with pytest.raises(ValueError, match="out overlaps k;"):
        flash_attn_with_kvcache(**call, out=call["k"])


@both_operators
@pytest.mark.parametrize("name", ["q", "v_cache", "learnable_sink"])
def test_out_is_refused_only_while_gradients_are_on(function, scenario, name):
    call = build(Scenario(**vars(scenario) | {"sink": True}))
    expected, out = function(**copy_of(call)), torch.empty_like(call["q"])
    call[name].requires_grad_()
    with pytest.raises(ValueError, match="out cannot be given with gradients"):
        function(**call, out=out)
    with torch.no_grad():
        assert_same(function(**call, out=out), expected)


@both_operators
def test_out_may_interleave_with_q(function, scenario):
    call = build(scenario)
    expected = function(**copy_of(call))
    call["q"], out = torch.stack([call["q"], call["q"]], -2).unbind(-2)
    assert_same(function(**call, out=out), expected)


def test_shared_memory_is_found_exactly():
    rng, memory = random.Random(0), torch.empty(2000, dtype=torch.uint8)

    def draw():
        sizes, strides = ([rng.randint(0, most) for _ in range(3)] for most in (4, 20))
        dtype = rng.choice((torch.uint8, torch.float16, torch.float32))
        view = memory.view(dtype).as_strided(sizes, strides, rng.randint(0, 40))
        steps = [[i * s for i in range(n)] for n, s in zip(sizes, strides, strict=True)]
        firsts = [view.storage_offset() + sum(each) for each in itertools.product(*steps)]
        return view, {x * dtype.itemsize + byte for x in firsts for byte in range(dtype.itemsize)}

    answers = []
    for (one, ones), (other, others) in ((draw(), draw()) for _ in range(500)):
        answers.append(overlap.share_memory(one, other))
        assert answers[-1] == bool(ones & others)
    assert 20 < sum(answers) < 480
