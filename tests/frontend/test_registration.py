"""Importing the package is enough for torch to know the operators, in whichever order."""

import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from flash_attn._core import imports

SAVED = Path(__file__).parents[1] / "released" / "format1" / "calls.pt2"
OPERATORS = """
for name in ("attention_forward", "attention_backward", "append_and_attend"):
    getattr(torch.ops.flash_attn, name).default
"""


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "could not register" not in done.stderr, done.stderr


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "modules", ["torch, flash_attn", "flash_attn, torch", "flash_attn.bert_padding, torch"]
)
def test_operators_exist_and_no_tool_is_loaded(modules):
    tools = {"torch._dynamo", "torch.distributed.tensor", "torch.utils.flop_counter"}
    run(f"import sys, {modules}{OPERATORS}assert not {tools} & set(sys.modules)")


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["flash_attn, {tools}", "{tools}, flash_attn"])
def test_tools_know_the_operators(modules):
    tools = "torch._dynamo, torch.distributed.tensor, torch.utils.flop_counter"
    run(f"""
import sys, {modules.format(tools=tools)}
assert torch.ops.flash_attn.attention_forward in torch.utils.flop_counter.flop_registry
assert "flash_attn._torch.dtensor" in sys.modules
""")


@pytest.mark.slow
def test_a_saved_program_loads():
    run(f"import flash_attn, torch; torch.export.load({str(SAVED)!r}).module()")


@pytest.mark.slow
@pytest.mark.parametrize("module", ["_problem", "backends.portable_append"])
def test_a_lower_layer_may_be_what_imports_torch(module):
    run(f"import flash_attn.{module}, torch; flash_attn.flash_attn_func{OPERATORS}")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("finished = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield []
    sys.modules.pop("awaited", None)


def test_functions_run_once_after_their_module(calls):
    for _ in range(2):
        imports.after_import("awaited", lambda: calls.append(sys.modules["awaited"].finished))
    assert importlib.util.find_spec("awaited").loader.get_source("awaited") and not calls
    module = importlib.import_module("awaited")
    assert type(module.__loader__) is type(module.__spec__.loader) is type(imports.__loader__)
    importlib.reload(module)
    assert calls == [True, True]
    imports.after_import("awaited", lambda: calls.append("at once"))
    assert calls[-1] == "at once"


def test_a_failure_does_not_fail_the_import(calls):
    imports.after_import("awaited", lambda: 1 / 0)
    with pytest.warns(UserWarning, match="could not register with awaited: ZeroDivisionError"):
        assert importlib.import_module("awaited").finished
