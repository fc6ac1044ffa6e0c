"""The default run and the slow one share out the tests, and lose none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLED = "tests/conformance/test_cases.py"


def collected(*options):
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", f"-otestpaths={SAMPLED}"]
    environment = os.environ | {"PYTEST_ADDOPTS": ""}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([*command, *options], cwd=root, env=environment, text=True)
    return {line for line in output.splitlines() if line.startswith(SAMPLED)}


@pytest.mark.slow
def test_each_case_is_in_one_run_and_each_test_in_the_default_one():
    default, slow, every = collected(), collected("-m", "slow"), collected(SAMPLED)
    assert default and slow and default == every - slow
    assert {x.partition("[")[0] for x in default} == {x.partition("[")[0] for x in every}
