"""Which backend gets a call, with stand-ins for the backends of accelerators."""

import contextlib
import warnings

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._core.capabilities import for_each_type
from flash_attn._problem import Problem
from flash_attn.backends import selection, tiled

X = torch.randn(1, 4, 1, 8)


class StandIn:
    capabilities = staticmethod(tiled.capabilities)

    def __init__(self):
        self.reason = None
        self.asked, self.problems = [], []

    def refuse(self, reason):
        self.reason = reason
        selection.forget_plans()

    def machine_refusal(self, device, needs):
        self.asked.append(needs)
        return self.reason

    def forward(self, *arguments):
        self.problems.append(arguments[3])
        tiled.forward(*arguments)

    def backward(self, *arguments):
        self.problems.append(arguments[7])
        return tiled.backward(*arguments)


@pytest.fixture
def stand_ins(monkeypatch):
    """Gives the CPU an AMD GPU's order."""
    monkeypatch.setattr(selection, "_orders", {X.device: ("hip", "triton", "tiled")})
    monkeypatch.setattr(selection, "_warned", set())
    with contextlib.ExitStack() as stack:
        backends = {"hip": StandIn(), "triton": StandIn()}
        for name, backend in backends.items():
            stack.enter_context(selection.substitute(name, backend))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", selection.FallbackWarning)
        yield backends


def chosen(q=X, v=X, **options):
    with selection.record() as runs:
        flash_attn_func(q, q, v, **options)
    (run,) = runs
    return run.backend


@pytest.mark.parametrize(
    ("device", "capability", "hip", "expected"),
    [
        ("cuda", (9, 0), None, "sm90 triton tiled"),
        ("cuda", (8, 6), None, "sm80 triton tiled"),
        ("cuda", (10, 0), None, "sm80 triton tiled"),
        ("cuda", (7, 5), None, "aten tiled"),
        ("cuda", (9, 4), "7.0", "hip triton tiled"),
        ("xla", None, None, "neuron tiled"),
        ("mps", None, None, "tiled"),
        ("cpu", None, None, "aten tiled"),
    ],
)
def test_order(monkeypatch, device, capability, hip, expected):
    monkeypatch.setattr(selection, "_orders", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert selection.order(torch.device(device)) == tuple(expected.split())


def test_falling_back_warns_once_with_the_reason(stand_ins):
    assert chosen() == "hip"
    stand_ins["hip"].refuse("it takes no float32; cast the inputs")
    with pytest.warns(
        selection.FallbackWarning, match="'triton'.*'hip': it takes no float32; cast"
    ):
        assert chosen() == "triton"
    assert chosen() == "triton"
    stand_ins["triton"].refuse("another reason")
    with pytest.warns(selection.FallbackWarning, match="'tiled'.*another reason"):
        assert chosen() == "tiled"


def test_forcing(stand_ins, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "tiled")
    assert chosen() == "tiled"
    assert chosen(backend="triton") == "triton"
    stand_ins["triton"].refuse("its reason")
    with pytest.raises(ValueError, match=r"'triton' was forced.*its reason"):
        chosen(backend="triton")
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"FLASH_ATTN_BACKEND.*'fastest'"):
        chosen()
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "")
    assert chosen() == "hip"


def test_a_list_is_tried_before_the_devices_order(stand_ins, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "aten, triton")
    assert chosen() == "aten"
    assert chosen(backend="hip") == "hip"
    assert chosen(softcap=2.0) == "triton"
    stand_ins["triton"].refuse("its reason")
    with pytest.warns(selection.FallbackWarning, match="'hip' backend. Not 'triton': its reason"):
        assert chosen(softcap=2.0) == "hip"
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "aten,fastest")
    with pytest.raises(ValueError, match=r"FLASH_ATTN_BACKEND.*'fastest'"):
        chosen()


@pytest.mark.parametrize("name", ["sm80", "sm90"])
def test_forcing_a_backend_that_is_not_here(name):
    x = torch.randn(1, 2, 1, 8)
    with pytest.raises(ValueError, match="cpu is not"):
        flash_attn_func(x, x, x, backend=name)


@pytest.mark.parametrize(("value", "expected"), [("TRUE", "triton"), ("FALSE", "hip")])
def test_triton_switch_for_amd(stand_ins, monkeypatch, value, expected):
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", value)
    assert chosen() == expected


def test_distrust_applies_only_to_automatic_selection(stand_ins):
    def verdicts(*forced):
        return [verdict[:2] for verdict in selection.explain(X, X, X, Problem(1.0), *forced)]

    stand_ins["hip"].distrust = lambda *_: "its self-check failed"
    assert chosen(backend="hip") == "hip"
    assert verdicts("hip") == [("hip", None)]
    assert verdicts() == [("hip", "its self-check failed"), ("triton", None), ("tiled", None)]
    with pytest.warns(selection.FallbackWarning, match="self-check"):
        assert chosen() == "triton"
    stand_ins["hip"].distrust = lambda *_: None
    assert chosen() == "hip"


def test_a_backend_is_asked_once_for_each_kind_of_call(stand_ins):
    longer, narrower = X.repeat(2, 3, 2, 1), X[..., :4]
    starts = torch.tensor([0, 4])
    for _ in range(2):
        chosen()
        chosen(longer, longer, return_lse=True)
        chosen(X.double(), X.double())
        chosen(narrower, X)
        chosen(X, narrower)
        chosen(causal=True, softcap=2.0)
        flash_attn_varlen_func(X[0], X[0], X[0], starts, starts, 4, 4)
        flash_attn_with_kvcache(X, X.clone(), X.clone(), X, X, cache_seqlens=0)
        flash_attn_func(X.clone().requires_grad_(), X, X).sum().backward()
    assert [(needs.types.q, *needs[1:4]) for needs in stand_ins["hip"].asked] == [
        ("float32", 8, 8, ()),
        ("float64", 8, 8, ()),
        ("float32", 4, 8, ()),
        ("float32", 8, 4, ()),
        ("float32", 8, 8, ("causal", "softcap")),
        ("float32", 8, 8, ("packed_queries", "packed_keys")),
        ("float32", 8, 8, ("seqused_k",)),
    ]


def test_a_kept_plan_takes_no_call_that_is_meant_for_another(stand_ins, monkeypatch):
    stand_ins["hip"].capabilities = lambda: for_each_type(["float32"], frozenset())
    assert chosen() == "hip"
    assert chosen(backend="tiled") == "tiled"
    for variable, value in {
        "FLASH_ATTN_BACKEND": "triton",
        "FLASH_ATTENTION_TRITON_AMD_ENABLE": "1",
    }.items():
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert chosen() == "triton"
    with selection.substitute("hip", other := StandIn()):
        chosen()
    assert len(other.problems) == 1
    assert chosen() == "hip"
    with pytest.warns(selection.FallbackWarning, match="takes no softcap"):
        assert chosen(softcap=2.0) == "triton"


def test_lengths_are_checked_on_every_call(stand_ins):
    longer = X.repeat(1, 3, 1, 1)
    stand_ins["hip"].length_refusal = lambda q, *_: "too long" if q.shape[1] > 4 else None
    assert chosen() == "hip"
    with pytest.warns(selection.FallbackWarning, match="too long"):
        assert chosen(longer, longer) == "triton"
    assert chosen() == "hip"


def test_a_backend_that_cannot_be_imported_is_passed_over(stand_ins, monkeypatch):
    monkeypatch.setitem(selection._LOCATIONS, "hip", ("a_missing_package", None))
    del selection._loaded["hip"]
    with pytest.warns(selection.FallbackWarning, match="a_missing_package"):
        assert chosen() == "triton"


def test_backward_runs_on_the_backend_of_the_forward(stand_ins, monkeypatch):
    out = flash_attn_func(X.clone().requires_grad_(), X, X)
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "tiled")
    with selection.record() as runs:
        out.sum().backward()
    assert runs == [("backward", "hip")]


def test_torch_can_ask_for_determinism(stand_ins):
    out = flash_attn_func(X.clone().requires_grad_(), X, X)
    torch.use_deterministic_algorithms(True)
    try:
        out.sum().backward()
        chosen()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [problem.deterministic for problem in stand_ins["hip"].problems] == [False, True, True]


def test_dropout_too_small_to_drop_costs_nothing(stand_ins):
    state = torch.get_rng_state()
    chosen(dropout_p=1e-6)
    assert stand_ins["hip"].problems == [Problem(8**-0.5)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_a_gpu_gets_its_first_choice():
    x = torch.randn(1, 4, 1, 64, dtype=torch.bfloat16, device="cuda")
    with selection.record() as runs:
        flash_attn_func(x, x, x)
    assert runs == [("forward", selection.order(x.device)[0])]
