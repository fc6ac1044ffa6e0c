"""Runs the kernels' tests in Triton's interpreter.

Each file gets a process of its own, because Triton chooses between compiling and interpreting
when it is first imported.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FILES = [
    "interpreted_conformance.py",
    "interpreted_subnormals.py",
    "test_cache.py",
    "test_rotary.py",
    "test_scheduling.py",
    "test_walks.py",
    "../aten_gpu/test_large_scores.py",
]


# With a GPU, the same tests run on it instead.
if not torch.cuda.is_available():

    @pytest.mark.slow
    @pytest.mark.parametrize("name", FILES)
    def test_in_the_interpreter(name):
        command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent / name)]
        environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
        assert "skipped" not in run.stdout.splitlines()[-1]
