"""Each command of ours that the manual shows gets as far as it can without its hardware.

`flash-attn bench` chooses its cells as on an H100, and the others have their arguments parsed.
"""

import argparse
import re
import runpy
import shlex
import sys

import pytest

from flash_attn._cli import bench
from flash_attn._cli.main import main
from flash_attn.backends import selection
from flash_attn.bench.results import Machine

from . import pages
from .pages import ROOT

PEERS = ("cudnn", "fa2", "efficient", "fa3", "fa4", "flex", "flexfa4")
H100 = Machine("cuda:0", "H100", "sm90", "torch", PEERS)
SCRIPT = r"(build_tools|examples|flash_attn|tests|tools)[./]\S+"
OUR_VARIABLES = r"\bFLASH_(?:ATTN|ATTENTION|TEST)_[A-Z0-9_]+"


def commands(pattern):
    """From shell blocks and from sentences, without the variables that they set."""
    found = {}
    for page in pages.PAGES:
        scripts = [block.text for block in pages.blocks(page) if block.language == "sh"]
        lines = re.split(r"\n|&&", "\n".join(scripts).replace("\\\n", " "))
        for line in (*lines, *pages.code_spans(page)):
            line = re.sub(r"^\s*(\w+=\S+ +)*", "", line)
            if re.match(pattern, line):
                words = shlex.split(line, comments=True)
                found[" ".join(words)] = words
    return pytest.mark.parametrize("words", found.values(), ids=list(found))


class Parsed(Exception):
    pass


@pytest.fixture
def stop_after_parsing(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *arguments):
        raise Parsed(parse(parser, *arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)


def jobs_of(words):
    with pytest.raises(Parsed) as parsed:
        main(words[1:])
    (arguments,) = parsed.value.args
    if getattr(arguments, "backend", None):
        selection.check_name(arguments.backend)
    if arguments.subcommand != "bench":
        return [arguments.subcommand]
    bench.check_arguments(arguments)
    bench.choose_peers(arguments, H100)
    return bench.choose_jobs(arguments, H100)


@commands("flash-attn ")
def test_our_command_has_work_to_do(words, stop_after_parsing):
    assert jobs_of(words)


def test_a_stale_command_is_found(stop_after_parsing):
    with pytest.raises(ValueError, match="matches none"):
        jobs_of(["flash-attn", "bench", "^gone"])
    with pytest.raises(SystemExit):
        jobs_of(["flash-attn", "info", "--gone"])


# A sentence may name a module without its arguments, and AWS's SDK is not here.
@commands(rf"python -m {SCRIPT} +(?!SDK/)[^ #]|(python|torchrun.*) examples/")
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_a_script_takes_its_arguments(words, stop_after_parsing, monkeypatch):
    first = next(index for index, word in enumerate(words) if re.match(SCRIPT, word))
    monkeypatch.setattr(sys, "argv", words[first:])
    monkeypatch.chdir(ROOT)
    run = runpy.run_module if words[first - 1] == "-m" else runpy.run_path
    with pytest.raises(Parsed):
        run(words[first], run_name="__main__")


def test_each_block_says_what_it_is():
    """Or a sample could go unrun."""
    blocks = [block for page in pages.PAGES for block in pages.blocks(page)]
    assert [str(x) for x in blocks if x.language not in ("python", "sh", "text")] == []


def test_each_example_is_named_by_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in tests] == []


def test_each_variable_is_read():
    named = {name for page in pages.PAGES for name in re.findall(OUR_VARIABLES, page.read_text())}
    folders = ("build_tools", "flash_attn", "tests")
    sources = [ROOT / "setup.py", *(x for name in folders for x in (ROOT / name).rglob("*.py"))]
    assert named <= set(re.findall(OUR_VARIABLES, "".join(path.read_text() for path in sources)))
