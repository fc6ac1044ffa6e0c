"""The tile orders of csrc/core/schedule.h, on the host."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def test_every_tile_is_taken_once(tmp_path):
    program, sources = tmp_path / "sweep", HERE.parents[1] / "csrc"
    build = ["c++", "-std=c++20", "-O1", f"-I{sources}", HERE / "schedule_sweep.cpp", "-o", program]
    subprocess.run(build, check=True)
    assert subprocess.run([program], capture_output=True, text=True).stdout == "2880 plans\n"
