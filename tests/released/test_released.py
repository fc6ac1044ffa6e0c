"""What was released keeps working. `record.py` wrote each folder, under that release."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from . import record

HERE = Path(__file__).parent
releases = pytest.mark.parametrize("folder", sorted(HERE.glob("format*")), ids=lambda x: x.name)


def promised(folder, part):
    return json.loads((folder / "surface.json").read_text())[part]


@releases
def test_every_name_takes_its_arguments(folder):
    assert set(promised(folder, "modules")) <= set(record.public_modules())
    for path, listed in promised(folder, "names").items():
        module, name = path.split(":")
        now = record.parameters(getattr(importlib.import_module(module), name))
        positional = " ".join(each for each in now if not each.startswith("*"))
        before, *keywords = f" {listed}".split(" *")
        assert f"{positional} ".startswith(f"{before.strip()} ".lstrip()), path
        assert {f"*{keyword}" for keyword in keywords} <= set(now), path


@releases
def test_every_flag_remains(folder):
    for command, flags in promised(folder, "flags").items():
        assert set(flags.split()) <= set(record.flags(command))


def described(arguments):
    return [(x.name, str(x.real_type), x.is_write, x.kwarg_only) for x in arguments]


@releases
def test_operators_gain_only_last_arguments_with_defaults(folder):
    importlib.import_module("flash_attn.flash_attn_interface")
    now = {schema.name: schema for schema in map(torch._C.parse_schema, record.schemas())}
    for old in map(torch._C.parse_schema, promised(folder, "operators")):
        new, count = now[old.name], len(old.arguments)
        assert described(new.arguments[:count]) == described(old.arguments)
        assert described(new.returns) == described(old.returns)
        assert all(argument.has_default_value() for argument in new.arguments[count:])


def check_program(folder):
    importlib.import_module("flash_attn.flash_attn_interface")
    stored = torch.load(folder / "values.pt")
    results = record.run_program(torch.export.load(folder / "calls.pt2").module(), stored["inputs"])
    torch.testing.assert_close(results, stored["results"])


@releases
def test_a_saved_program_gives_the_same_results(folder):
    check_program(folder)


WITH_A_NEW_FIELD = """
import sys, typing
from pathlib import Path
from flash_attn import _problem

old = _problem.Problem
fields = {name: hint.__forward_arg__ for name, hint in old.__annotations__.items()}
new = typing.NamedTuple("Problem", [*fields.items(), ("made_up", "Tensor | None")])
new._field_defaults = old._field_defaults | {"made_up": None}
new.__new__.__defaults__ = tuple(new._field_defaults.values())
_problem.Problem = new

from released import record, test_released
test_released.check_program(Path(sys.argv[1]))
test_released.test_operators_gain_only_last_arguments_with_defaults(Path(sys.argv[1]))
assert sum("made_up=None" in schema for schema in record.schemas()) == 6
"""


@pytest.mark.slow
@releases
def test_it_does_so_after_problem_gains_a_field(folder):
    subprocess.run([sys.executable, "-c", WITH_A_NEW_FIELD, folder], cwd=HERE.parent, check=True)


@releases
def test_a_state_dict_loads(folder):
    state, qkv, rotated = torch.load(folder / "values.pt")["rotary"]
    module = record.rotary_module()
    module.load_state_dict(state)
    torch.testing.assert_close(module(qkv), rotated)
