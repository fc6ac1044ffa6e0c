"""docs/backends.md says what the backends say."""

import re
import subprocess
import sys

from flash_attn.backends import selection

from .pages import ROOT

PAGE = ROOT / "docs" / "backends.md"


def test_the_options_are_current(tmp_path):
    # Spoilt, so that a generator which wrote nothing would fail too.
    copy = tmp_path / PAGE.name
    copy.write_text(PAGE.read_text().replace("| yes |", "| no |"))
    # In a process of its own, since backends cache what the stand-ins tell them.
    subprocess.run([sys.executable, "-m", "tools.backend_table", copy], cwd=ROOT, check=True)
    assert PAGE.read_text() == copy.read_text(), "run `python -m tools.backend_table`"


def test_each_backend_says_what_hardware_it_ran_on():
    section = PAGE.read_text().split("### On hardware")[1].split("\n#")[0]
    assert tuple(re.findall(r"(?m)^\| \[?`(\w+)`", section)) == selection.NAMES
