"""The opt-in distribution `flash-attn-3`, installed where only its own tests see it."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fa3_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fa3")
    # A copy, since pip builds inside the source.
    left_out = shutil.ignore_patterns("build", "*.egg-info")
    source = shutil.copytree(Path(__file__).parents[2] / "fa3", folder / "source", ignore=left_out)
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*command, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def fa3(fa3_site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(fa3_site)
        yield importlib.import_module("flash_attn_interface")
