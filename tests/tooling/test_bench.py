"""The benchmark's arithmetic, its verification, and what it does when something fails."""

import csv
import multiprocessing
import os
import re
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest
import torch

import flash_attn
from flash_attn._cli.main import main
from flash_attn.bench import cells, contenders, measure, report, runner, timing
from flash_attn.bench.cell import Cell
from flash_attn.bench.plot import write_plot
from flash_attn.bench.results import OURS, Machine, Result, Run, Settings
from flash_attn.bench.workload import make_workload

pytestmark = pytest.mark.sampled(4)

H100 = Machine("cuda:0", "H100", "sm90", "torch", ("cudnn", "fa2"))
SMALL = Cell("small", False, 2, 96, 96, 4, 2, 16, causal=True)
ON_CPU = Settings("cpu", ("sdpa",), rounds=1)
SHAPE = "seqlen=64,heads=2,head_dim=16"


def replay(ours, slowdown=1.0):
    """A run in which we are the peer `ours`, and every time is the record's times `slowdown`."""
    results = []
    for cell in cells.recorded_cells():
        times = {peer: time * slowdown for peer, time in cell.recorded_us.items()}
        if ours in times:
            live = {peer: times[peer] for peer in H100.peers if peer in times}
            results.append(Result(cell, "rested", "sm90", {OURS: times[ours], **live}))
    return Run(H100, results, "flash-attn bench")


def summary(run, title="Geometric means"):
    """The rows of the report's table with this title, by group."""
    table = report.render(run).partition(title)[2].split("\n\n")[1]
    return {group: rest for group, *rest in map(str.split, table.splitlines()[1:])}


def group_scores(run):
    return [float(row[3]) for row in summary(run).values()]


def with_awkward_cells(run):
    """In these we are four times as fast as FA2, and twice as fast as cuDNN."""
    times = {OURS: 100.0, "cudnn": 200.0, "fa2": 400.0}
    more = [Result(cell, "rested", "sm90", dict(times)) for cell in cells.awkward_cells()]
    return replace(run, results=run.results + more)


def test_the_work_of_each_cell_gives_its_recorded_floor():
    rows = cells.table("h100_peers.csv")
    assert len(rows) == 58
    for cell, row in zip(cells.recorded_cells(), rows, strict=True):
        compute_us, floor_us = cell.flops() / 835e6, float(row["floor_us"])
        assert min(cell.recorded_us.values()) == float(row["best_us"])
        if cell.decodes:
            assert cell.rate(floor_us) == pytest.approx(3200, rel=0.01)
        elif cell.seqlen_q >= 2048 and not cell.lengths:
            assert compute_us == pytest.approx(floor_us, rel=0.001)
        else:  # short sequences may be bound by memory
            assert 0.3 * floor_us < compute_us < 1.001 * floor_us


@pytest.mark.parametrize(
    ("peer", "scores"), [("fa2", [0.51, 0.54, 0.83]), ("fa3", [0.98, 0.98, 0.88])]
)
def test_a_peers_records_give_its_known_scores(peer, scores):
    assert group_scores(replay(peer)) == pytest.approx(scores, abs=0.006)


def test_records_are_scaled_only_past_three_percent():
    exact, slower, much_slower = (replay("fa3", factor) for factor in (1, 1.02, 1.1))
    assert group_scores(slower)[0] == pytest.approx(group_scores(exact)[0] / 1.02, abs=0.002)
    assert "records are unscaled" in report.render(slower)
    assert group_scores(much_slower) == group_scores(exact)
    assert "1.100 of their recorded times" in report.render(much_slower)
    assert "scaled by that factor" in report.render(much_slower)


def test_another_gpu_or_dtype_is_scored_against_live_peers_only():
    run = replay("fa3")
    result = run.results[1]
    assert run.best(result) == ("fa4*", 816.1)
    elsewhere = replace(run, machine=replace(H100, architecture="sm80"))
    assert elsewhere.best(result) == ("cudnn", 1005.5)
    assert run.best(replace(result, cell=result.cell.in_dtype("float16"))) == ("cudnn", 1005.5)


@pytest.mark.parametrize("architecture", ["sm90", "sm80"])
def test_awkward_cells_are_scored_apart(architecture):
    run = replace(replay("fa3"), machine=replace(H100, architecture=architecture))
    for title, score in (("Geometric means", "2.000"), ("Against FA2", "4.000")):
        rows = summary(with_awkward_cells(run), title)
        for group in ("awkward-fwd", "awkward-bwd"):
            assert rows.pop(group)[:4] == ["10", "of", "10", score]
        assert rows == summary(run, title)


@pytest.mark.parametrize("cell", cells.awkward_cells(), ids=lambda c: f"{c.name}-{c.group}")
def test_an_awkward_cell_is_ragged_and_suits_both_of_torchs_peers(cell):
    assert cell.seqlen_k % 16 and not cell.recorded_us
    work = make_workload(cell, torch.device("meta"))
    assert contenders.peer("cudnn", work) and contenders.peer("fa2", work)

    queries, keys = (32 + length % 32 for length in (cell.seqlen_q, cell.seqlen_k))
    short = replace(cell, batch=1, seqlen_q=queries, seqlen_k=keys)
    result = measure.measure(short.in_dtype("float32"), "rested", ON_CPU)
    assert result.failures == {}
    assert result.against("sdpa") > 0


def test_the_score_against_fa2_covers_the_cells_that_it_ran():
    def result(name, backward=False, **times):
        return Result(replace(SMALL, name=name, backward=backward), "rested", "sm80", times)

    results = [
        result("fast", ours=1.0, fa2=8.0, cudnn=0.1),
        result("slow", ours=2.0, fa2=1.0),
        result("without-fa2", ours=9.0, cudnn=1.0),
        result("ours-failed", fa2=1.0),
        result("back", backward=True, ours=4.0, fa2=3.0),
    ]
    assert summary(Run(H100, results, ""), "Against FA2") == {
        "fwd": ["2", "of", "3", "2.000", "slow", "0.50"],
        "bwd": ["1", "of", "1", "0.750", "back", "0.75"],
    }
    assert "Against FA2" not in report.render(Run(H100, results[2:3], ""))


def test_a_sustained_sample_leaves_out_the_first_second(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)

    def throttling_call():
        clock.seconds += 0.001 if clock.seconds < 1 else 0.002

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    sample_us = timing.stopwatch("sustained", throttling_call, torch.device("cpu"))()
    assert sample_us == pytest.approx(2000)


def test_sustained_load_is_scored_against_fa3s_sustained_rate():
    forward, backward = (cell for cell in cells.recorded_cells() if cell.name == "llama-gqa-8k")
    unrecorded = cells.recorded_cells()[0]
    results = [
        Result(forward, "sustained", "sm90", {OURS: forward.flops() / 641e6}),
        Result(backward, "sustained", "sm90", {OURS: 2 * backward.flops() / 536e6}),
        Result(unrecorded, "sustained", "sm90", {OURS: 1.0, "cudnn": 3.0}),
    ]
    run = Run(H100, results, "")
    assert [run.score(result) for result in results] == pytest.approx([1, 0.5, 3])


def test_a_whole_gpu_run_can_be_plotted(tmp_path):
    write_plot(with_awkward_cells(replay("fa3")), tmp_path / "sm90.png")
    assert (tmp_path / "sm90.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window_left": 20},
        {"seqlen_k": 40},
        {"extra": "packed", "batch": 1, "lengths": (50, 1, 45)},
        {"extra": "segments", "batch": 1, "lengths": (50, 1, 45)},
        {"extra": "dropout"},
        {"extra": "bias", "causal": False},
        {"extra": "deterministic"},
    ],
    ids=str,
)
@pytest.mark.parametrize("backward", [False, True])
def test_right_results_are_timed(changes, backward):
    result = measure.measure(replace(SMALL, backward=backward, **changes), "rested", ON_CPU)
    assert result.failures == {}
    assert result.backend == (
        "tiled" if changes.get("extra") in ("segments", "dropout") else "aten"
    )
    assert result.times_us[OURS] > 0


@pytest.mark.parametrize(
    "changes", [{"extra": "decode"}, {"extra": "paged", "cache_lengths": (96, 32)}], ids=str
)
def test_right_decodes_are_timed(changes):
    result = measure.measure(replace(SMALL, seqlen_q=1, **changes), "rested", ON_CPU)
    assert result.failures == {}
    assert result.times_us[OURS] > 0


@pytest.mark.parametrize("fault", [{"window_size": (70, -1)}, {"softmax_scale": 0.27}], ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_a_wrong_result_is_not_timed_but_its_peer_is(monkeypatch, fault, backward):
    right = flash_attn.flash_attn_func
    monkeypatch.setattr(flash_attn, "flash_attn_func", lambda *a, **kw: right(*a, **kw | fault))
    result = measure.measure(replace(SMALL, backward=backward), "rested", ON_CPU)
    assert "is off by" in result.failures[OURS]
    assert list(result.times_us) == ["sdpa"]
    assert "FAILED" in report.render(Run(H100, [result], ""))


def test_a_peer_that_fails_costs_only_its_own_time(monkeypatch):
    zeros = contenders.Attention(lambda: torch.zeros(2, 96, 4, 16))
    monkeypatch.setattr(contenders, "peer", lambda name, work: [zeros])
    result = measure.measure(replace(SMALL, extra="dropout"), "rested", ON_CPU)
    assert list(result.failures) == ["sdpa"]
    assert list(result.times_us) == [OURS]


@pytest.mark.slow
def test_a_crash_costs_one_cell():
    others = set(multiprocessing.active_children())
    measurer = runner.Runner()
    measurer.describe("cpu", None)
    (child,) = set(multiprocessing.active_children()) - others
    child.kill()
    assert "died" in measurer.measure(SMALL, "rested", ON_CPU).failures[OURS]
    assert measurer.measure(SMALL, "rested", ON_CPU).failures == {}
    measurer.close()


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(
        runner.Runner, "_call", lambda self, *call: runner._in_child(self._module, *call)
    )


@pytest.mark.slow
def test_the_command_writes_files_named_after_the_architecture(in_this_process, tmp_path, capsys):
    options = ["--device", "cpu", "--measure", "rested", "host", "--rounds", "1"]
    assert main(["bench", "--shape", SHAPE, "--pass", "bwd", *options, "--out", str(tmp_path)]) == 0
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == ["cpu.csv", "cpu.md", "cpu.png", "cpu.scores.png"]
    rested, *host = csv.DictReader((tmp_path / "cpu.csv").read_text().splitlines())
    assert (rested["pass"], rested["backend"]) == ("bwd", "aten")
    assert [(row["cell"], row["method"]) for row in host] == [
        ("small-call", "host"),
        ("small-packed-call", "host"),
        ("small-cache-call", "host"),
        ("small-append-call", "host"),
        ("small-call-with-gradients", "host"),
        ("small-forward-and-backward", "host"),
    ]
    assert all(float(row["ours_us"]) > 0 for row in host)
    ratio = float(rested["sdpa_us"]) / float(rested["ours_us"])
    assert float(rested["score"]) == pytest.approx(ratio, rel=0.01)
    assert "[7/7]" in capsys.readouterr().err


@pytest.mark.parametrize("trains", [False, True])
def test_a_small_call_is_a_forward_that_autograd_sees_only_if_it_trains(trains):
    work = make_workload(
        replace(cells.small_calls("float32")[0], trains=trains), torch.device("cpu")
    )
    for attention in (contenders.ours(work, None), *contenders.peer("sdpa", work)):
        call, _ = measure.first_call(work, attention)
        assert call().requires_grad == trains


def test_a_named_cell_is_timed_under_sustained_load(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(timing, "SUSTAIN_SECONDS", 0.01)
    options = ["--pass", "fwd", "--device", "cpu", "--measure", "sustained"]
    assert main(["bench", "packed-1k", *options]) == 0
    table = capsys.readouterr().out.partition("under sustained load:")[2]
    assert re.search(r"packed-1k +fwd +aten +\d", table)


def test_a_refused_backend_is_a_failure(in_this_process, capsys):
    assert main(["bench", "--shape", SHAPE, "--device", "cpu", "--backend", "sm90"]) == 1
    assert "'sm90' was forced" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("", 169),
        ("--pass decode", 38),
        ("^d128 bias --pass fwd", 13),
        ("awkward", 26),
        ("^serve --measure rested", 16),
        ("--random 5 --seed 3", 20),
        ("serving- --random 5 --kind serving --pairs", 20),
        ("--measure busy", 39),
        ("--measure sustained", 3),
        ("awkward --pass bwd --measure sustained", 10),
    ],
)
def test_cells_are_chosen_by_name_and_pass(monkeypatch, capsys, arguments, count):
    monkeypatch.setattr(runner.Runner, "describe", lambda *_: H100)
    assert main(["bench", *arguments.split(), "--list"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "matches none of"),
        ("(", "no regular expression"),
        ("--shape seqlen=8", "lacks heads, head_dim"),
        (f"--shape {SHAPE},width=3", "takes only batch=N"),
        (f"--shape {SHAPE},batch=0", "integer from 1 up"),
        (f"--shape {SHAPE},kv_heads=3", "no multiple of 3"),
        (f"--shape {SHAPE},bias,dropout", "not bias and dropout"),
        (f"--shape {SHAPE} --pass decode", "has the pass decode"),
        (f"--shape {SHAPE},bias,page=16", "so it cannot be bias"),
        ("--random 0", "--random is 0"),
        ("--seed 1", "they need --random"),
        ("--rest nan", "--rest is nan"),
        ("--pairs --jax", "cannot go with --jax"),
        ("--measure busy --device cpu", "needs an NVIDIA GPU"),
        ("--peers fa9", "--peers names fa9"),
        ("--backend fast", "must be one of"),
        ("--device abacus", "--device abacus cannot be used"),
        ("--rounds 0", "at least 1"),
        ("--rounds 99999999999 --list", "--rounds is 99999999999"),
        ("--device meta", "--device meta cannot be used"),
        ("a{99999999999999999999}", "no regular expression"),
        pytest.param("(" * 3000 + ")" * 3000, "no regular expression", id="deep filter"),
        (f"--shape {SHAPE},window_left={10**30}", "--shape has 1000"),
        pytest.param(f"--shape {SHAPE},batch={'9' * 5000}", "--shape has 999", id="long number"),
        (f"--shape {SHAPE},batch=99999999,heads=99999999", "which no device holds"),
        (f"--out {os.devnull}/results", "--out cannot be made"),
        ("--quick --measure sustained", "sustained takes --shape"),
    ],
)
def test_bad_arguments_are_named(in_this_process, capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_gpu_time_leaves_the_host_out(backward):
    cell = replace(cells.small_calls("bfloat16")[0], backward=backward)
    rested, host = (
        measure.measure(cell, method, Settings("cuda:0", ("fa2",), rounds=3))
        for method in ("rested", "host")
    )
    assert rested.failures == host.failures == {}
    assert 1 < rested.times_us["fa2"] < host.times_us["fa2"]


def test_our_own_module_is_not_timed_as_fa3(monkeypatch):
    ours, theirs = ModuleType("flash_attn_interface"), ModuleType("flash_attn_interface")
    ours.flash_attn_func = flash_attn.flash_attn_func
    theirs.flash_attn_func = lambda: None
    for module, expected in ((ours, None), (theirs, theirs)):
        monkeypatch.setattr(contenders, "_import", {"flash_attn_interface": module}.get)
        assert contenders._fa3_module(backward=True) is expected
