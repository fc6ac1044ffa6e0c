"""Each Python block of the manual is a signature, or a whole program that runs on the CPU.

A program gets a process of its own, and its text decides the rest:

    init_process_group     two ranks, with the variables that torchrun sets
    backend="triton"       Triton's interpreter
    backend="neuron"       the NumPy model of NKI
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

import pytest

from . import pages, signatures

PATIENCE_SECONDS = 600
ON_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "3",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiling is most of the time
}
PROGRAMS = [
    block
    for page in pages.PAGES
    for block in pages.python_blocks(page)
    if not signatures.parse(block.text)
]


def environments(source):
    """One for each process."""
    shared = os.environ | ON_THE_CPU
    if 'backend="triton"' in source:
        shared["TRITON_INTERPRET"] = "1"
    if "init_process_group" not in source:
        return [shared]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return [shared | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def failure(block):
    """What the program printed if it fails or hangs, and otherwise None."""
    command = [sys.executable, "-m", "tests.docs.run_sample", str(block.page), str(block.line)]
    with tempfile.TemporaryFile("w+") as log, contextlib.ExitStack() as running:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        processes = []
        for environment in environments(block.text):
            process = subprocess.Popen(command, cwd=pages.ROOT, env=environment, **streams)
            processes.append(running.enter_context(process))
            running.callback(process.kill)
            process.stdin.write(block.text.encode())
            process.stdin.close()
        # Not one after the other: a rank that has failed leaves the rest waiting for it.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        log.seek(0)
        return None if set(codes) == {0} else f"exit codes {codes}\n{log.read()}"


@pytest.mark.sampled(8)
@pytest.mark.parametrize("block", PROGRAMS, ids=str)
def test_sample_runs(block):
    if output := failure(block):
        pytest.fail(output, pytrace=False)


def test_a_broken_sample_is_reported_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n- item\n\n  ```python\n  x = 1\n  out = x + missing\n  ```\n")
    (block,) = pages.python_blocks(page)
    output = failure(block)
    assert f'"{page}", line 7' in output and "NameError" in output


def test_the_first_sample_attends_causally():
    names = {}
    exec(PROGRAMS[0].text, names)
    assert names["out"].shape == names["q"].shape
    # The first query sees only the first key.
    assert names["out"][:, 0].equal(names["v"][:, 0])
