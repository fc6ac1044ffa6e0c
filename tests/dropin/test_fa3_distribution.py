"""`flash-attn-3` is there only for those who install it."""

import importlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from setuptools.config.pyprojecttoml import read_configuration

from flash_attn.bench import contenders

ROOT = Path(__file__).parents[2]
MODULES = {"flash_attn_interface", "flash_attn_3"}
SEARCH = f"""
from importlib import metadata, util
opted_in = any(metadata.distributions(name="flash-attn-3"))
print([name for name in {MODULES} if util.find_spec(name) and not opted_in])
"""


def test_the_main_package_ships_neither_module():
    settings = read_configuration(ROOT / "pyproject.toml")["tool"]["setuptools"]
    shipped = {name.partition(".")[0] for name in (*settings["packages"], *settings["py-modules"])}
    assert "flash_attn" in shipped and not shipped & MODULES


def test_neither_is_found_from_the_checkout_with_the_main_package_installed():
    assert importlib.metadata.version("flash-attn")
    assert subprocess.check_output([sys.executable, "-c", SEARCH], cwd=ROOT, text=True) == "[]\n"


def test_it_owns_both_modules_and_needs_this_very_release(fa3, fa3_site):
    (distribution,) = importlib.metadata.distributions(path=[str(fa3_site)])
    assert distribution.name == "flash-attn-3"
    assert set(distribution.read_text("top_level.txt").split()) == MODULES
    (needed,) = map(Requirement, distribution.requires)
    release = read_configuration(ROOT / "pyproject.toml")["project"]["version"]
    assert (needed.name, str(needed.specifier)) == ("flash-attn", f"=={release}")
    level = importlib.import_module("flash_attn_3").__version__
    assert distribution.version == f"{level}+{release.partition('+')[2]}"


def test_the_benchmark_does_not_time_it_as_a_peer(fa3, monkeypatch):
    peer = object()
    modules = {"flash_attn_interface": fa3, "fa3_fwd_interface": peer}
    monkeypatch.setattr(contenders, "_import", modules.get)
    assert contenders._fa3_module(backward=True) is None
    assert contenders._fa3_module(backward=False) is peer
