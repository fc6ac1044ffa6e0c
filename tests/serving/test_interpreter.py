"""Runs the smaller cache tests on the Triton backend, whose interpreter needs its own process."""

import os
import subprocess
import sys
from pathlib import Path

import torch

CHOSEN = "triton-interpreted and (small or writes_nothing or full_page_table)"

# With a GPU, all of them run on it instead.
if not torch.cuda.is_available():

    def test_triton_takes_the_same_calls():
        command = [sys.executable, "-m", "pytest", "-q", "-k", CHOSEN, Path(__file__).parent]
        environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-8000:]
