import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import flash_attn
from flash_attn._cli.main import main
from flash_attn.backends import selection, tiled

ROOT = Path(__file__).parents[2]


def test_info_says_where_a_call_goes(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    assert "aten: takes it" in capsys.readouterr().out


def test_info_gives_a_refusal_and_the_build_notices(capsys, monkeypatch, tmp_path):
    record = {"modules": {}, "jaxlib": None, "notices": ["nvcc was not found."]}
    (tmp_path / "_build_info.json").write_text(json.dumps(record))
    monkeypatch.setattr(flash_attn, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "sm90")
    assert main(["info", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "nvcc was not found." in out
    assert "sm90: refuses: it needs a GPU" in out
    assert "FLASH_ATTN_BACKEND forces sm90" in out


def test_without_torch_info_works_and_check_names_the_remedy():
    def run(subcommand):  # -S hides every installed package
        command = [sys.executable, "-S", "-E", "-m", "flash_attn", subcommand]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "once torch is installed" in run("info").stdout
    check = run("check")
    assert check.returncode == 2
    assert "pip install torch" in check.stderr


def test_check_passes(capsys):
    assert main(["check"]) == 0
    assert " passed, 0 failed" in capsys.readouterr().out


def test_check_fails_on_a_slightly_wrong_gradient(capsys):
    def backward(*arguments):
        tiled.backward(*arguments)
        arguments[-1].dk.mul_(1.1)

    wrong = SimpleNamespace(**vars(tiled) | {"backward": backward})
    with selection.substitute("tiled", wrong):
        assert main(["check", "--device", "cpu"]) == 1
    assert "FAILED: dk is off by" in capsys.readouterr().out


def test_check_fails_on_a_backend_that_ignores_masks_chunks_and_trees(capsys):
    def forward(q, k, v, problem, out, lse):
        ignored = dict.fromkeys(("mask_cells", "mask_bitmaps", "mask_intervals", "tree_mask"))
        tiled.forward(q, k, v, problem._replace(attention_chunk=0, **ignored), out, lse)

    with selection.substitute("tiled", SimpleNamespace(**vars(tiled) | {"forward": forward})):
        assert main(["check", "--device", "cpu", "--backend", "tiled"]) == 1
    assert re.findall(r"  (\w.*?) +FAILED: \w+ is off by", capsys.readouterr().out) == [
        "mask of bitmaps",
        "mask of intervals",
        "chunks",
        "decode in chunks",
        "tree of drafts",
    ]


@pytest.mark.parametrize(("backend", "message"), [("sm90", "takes no call"), ("x", "one of")])
def test_checking_nothing_is_no_pass(capsys, backend, message):
    assert main(["check", "--device", "cpu", "--backend", backend]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "info --head-dim 0",
        "info --head-dim 99999999999",
        pytest.param(f"info --head-dim {10**400}", id="beyond a float"),
        "info --device cpu:99999999999",
        "check --device meta",
    ],
)
def test_an_absurd_value_gives_one_line_that_names_its_flag(capsys, command):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert command.split()[1] in line


def test_info_needs_no_memory_for_a_large_head(capsys):
    assert main(["info", "--device", "cpu", "--head-dim", str(1 << 29)]) == 0
    assert "aten: takes it" in capsys.readouterr().out
