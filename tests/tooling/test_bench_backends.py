"""`flash-attn bench --backends`: who is timed, and the order that follows from the times."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flash_attn._cli.main import main
from flash_attn._core.capabilities import for_each_type
from flash_attn.backends import selection, tiled
from flash_attn.bench import measure, ordering, report, runner
from flash_attn.bench.cell import Cell
from flash_attn.bench.results import OURS, Machine, Result, Run, Settings, forced

SMALL = Cell("small", False, 2, 48, 48, 4, 2, 16, dtype="float32")
EVERY_BACKEND = Settings("cpu", (), rounds=1, every_backend=True)
COMMAND = ["bench", "--backends", "--device", "cpu", "--rounds", "1"]


def stand_in(**changes):
    names = ("machine_refusal", "capabilities", "forward", "backward")
    return SimpleNamespace(**{name: getattr(tiled, name) for name in names} | changes)


def wrong_forward(q, k, v, problem, out, lse):
    tiled.forward(q, k, v, problem._replace(scale=1.0), out, lse)


@pytest.fixture(autouse=True)
def tiled_by_default(monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "tiled")
    monkeypatch.setattr(
        runner.Runner, "_call", lambda self, *call: runner._in_child(self._module, *call)
    )


def result(now, name="cell", **times):
    """A time of None is a failure."""
    found = Result(replace(SMALL, name=name), "rested", now)
    for backend, time in times.items():
        if time is None:
            found.failures[forced(backend)] = "wrong"
        else:
            found.times_us[forced(backend)] = time
    return found


def rendered(*results):
    return report.render(Run(Machine("cpu", "CPU", "cpu", "torch", ()), list(results), ""))


@pytest.mark.parametrize("backward", [False, True])
def test_each_backend_is_timed_on_the_cells_that_it_takes(backward):
    plain_only = stand_in(capabilities=lambda: for_each_type(("float32",), frozenset()))
    with selection.substitute("neuron", plain_only), selection.substitute("hip", stand_in()):
        plain, dropping = (
            measure.measure(replace(SMALL, backward=backward, extra=x), "rested", EVERY_BACKEND)
            for x in ("", "dropout")
        )
    assert plain.failures == dropping.failures == {}
    assert plain.backend == dropping.backend == "tiled"
    on_a_cpu = {"hip", "neuron", "tiled", "sm90"}
    assert on_a_cpu.intersection(plain.takers) == {"hip", "neuron", "tiled"}
    assert on_a_cpu.intersection(dropping.takers) == {"hip", "tiled"}


def test_the_command_prints_a_setting_and_writes_each_time(tmp_path, capsys):
    shape = ["--shape", "seqlen=32,heads=2,head_dim=16", "--pass", "fwd"]
    with selection.substitute("hip", stand_in()):
        assert main([*COMMAND, *shape, "--out", str(tmp_path)]) == 0
    (row,) = csv.DictReader((tmp_path / "cpu.csv").read_text().splitlines())
    assert row["best"] == "sdpa"
    timed = [name for name in selection.NAMES if f"ours-{name}_us" in row]
    assert {"hip", "tiled"} <= set(timed)
    timed.sort(key=lambda name: float(row[f"ours-{name}_us"]))
    assert f" FLASH_ATTN_BACKEND={','.join(timed)}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("forward", "reason"), [(wrong_forward, "is off by"), (lambda *_: int("x"), "ValueError")]
)
def test_a_wrong_or_broken_backend_fails_the_run(capsys, forward, reason):
    with selection.substitute("hip", stand_in(forward=forward)):
        assert main([*COMMAND, "--shape", "seqlen=32,heads=2,head_dim=16", "--pass", "fwd"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any("ours-hip failed" in line and reason in line for line in lines)
    assert any("FLASH_ATTN_BACKEND=" in line and line.endswith(",hip") for line in lines)


@pytest.mark.parametrize("flag", [["--jax"], ["--backend", "tiled"]], ids=str)
def test_flags_that_contradict_it_are_named(capsys, flag):
    assert main([*COMMAND, *flag]) == 2
    assert f"cannot go with {flag[0]}" in capsys.readouterr().err


def test_backends_are_compared_on_the_cells_that_they_share():
    """`a` has the lowest mean only because it takes the small cell alone."""
    results = [result("c", a=2.0, b=1.0, c=4.0), result("c", b=100.0, c=400.0)]
    assert ordering.recommend(results) == ("b", "a", "c")


def test_a_specialist_goes_before_the_backend_that_takes_everything():
    results = [result("a", a=3.0, b=1.0, c=9.0), result("a", a=1.0, c=9.0)]
    assert ordering.recommend(results) == ("b", "a", "c")
    text = rendered(replace(results[0], cell=replace(SMALL, name="won")), results[1])
    assert "FLASH_ATTN_BACKEND=b,a,c\n" in text
    assert "2 cell(s) 1.73x as fast" in text and "lowest cell fwd 1.00x" in text
    assert "keep the present choice" not in text
    assert ["won", "fwd", "3.0", "1.0", "9.0", "a", "b"] in map(str.split, text.splitlines())


def test_ratios_count_and_not_microseconds():
    results = [result("a", a=4.0, b=1.0), result("a", a=1000.0, b=1100.0)]
    assert ordering.recommend(results) == ("b", "a")


def test_a_backend_that_failed_once_goes_last():
    results = [result("a", a=1.0, b=5.0, c=3.0), result("a", a=None, b=5.0, c=3.0)]
    assert ordering.recommend(results) == ("c", "b", "a")
    text = rendered(*results)
    assert "Last, for a failure above: a." in text and "keep the present choice" not in text


@pytest.mark.parametrize(
    "results",
    [[result("a", a=1.02, b=1.0)], [result("a", a=1.0, b=2.0), result("b", a=3.0, b=1.0)]],
    ids=["noise", "no fixed order is as good"],
)
def test_the_present_choice_is_kept_without_a_gain(results):
    assert "keep the present choice" in rendered(*results)


def test_a_lone_backend_is_not_forced():
    text = rendered(result("tiled", tiled=1.0))
    assert "nothing to set" in text and "FLASH_ATTN_BACKEND" not in text


def test_host_times_do_not_outvote_the_device():
    host = replace(result("a", a=100.0, b=1.0), method="host")
    assert "FLASH_ATTN_BACKEND=a,b" in rendered(result("a", a=1.0, b=2.0), host)
    assert "FLASH_ATTN_BACKEND=b,a" in rendered(host)


def test_an_ordinary_run_recommends_nothing():
    text = rendered(Result(SMALL, "rested", "tiled", {OURS: 1.0, "sdpa": 2.0}))
    assert "Recommended" not in text and "each backend" not in text
