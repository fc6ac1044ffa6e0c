"""The survey's cells, the random shapes and the pairs: what they hold, and how they are counted."""

import csv
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

import flash_attn
from flash_attn._cli.main import main
from flash_attn.bench import cells, mask_rules, measure, pairs, random_cells, report, runner
from flash_attn.bench.cell import Cell, floor_us
from flash_attn.bench.plot import write_plot
from flash_attn.bench.results import NEIGHBOUR, OURS, Machine, Result, Run, Settings
from flash_attn.bench.workload import make_workload

pytestmark = pytest.mark.sampled(4)

H100 = Machine("cuda:0", "H100", "sm90", "torch", ("cudnn", "fa2"))
ON_CPU = Settings("cpu", ("sdpa",), rounds=1)
PAIRS = {(c.name, c.group): c for c in (*pairs.serving_pairs(), *pairs.training_pairs())}
SMALL = Cell("small", False, 3, 24, 24, 4, 2, 16, dtype="float32")


@pytest.fixture(autouse=True)
def one_call_a_sample(monkeypatch):
    monkeypatch.setattr(measure.timing, "BURST_US", 0)


def shrunk(cell):
    """The same kind of call on a few short sequences."""

    def short(length):
        return length if length < 24 else 24 + length % 8

    neighbours = tuple(map(shrunk, cell.neighbours))
    cell = replace(cell, heads=4, kv_heads=2, head_dim=16, dtype="float32", neighbours=neighbours)
    if cell.lengths:
        return replace(cell, lengths=(4,) * 3, seqlen_q=12, seqlen_k=12)
    if cell.extra == "paged":
        sequences = [(short(q), 8 + short(k)) for q, k in sorted(cell.sequences())[-3:]]
        return replace(cell.with_sequences(sequences), pool_pages=min(cell.pool_pages, 9))
    batch, keys = min(cell.batch, 3), short(cell.seqlen_k)
    used = (keys - 5, 9, keys)[:batch] if cell.cache_lengths else ()
    queries = short(cell.seqlen_q)
    return replace(cell, batch=batch, seqlen_q=queries, seqlen_k=keys, cache_lengths=used)


def test_the_work_of_each_survey_cell_gives_its_recorded_floor():
    survey = cells.survey_cells()
    assert Counter(c.score_group for c in survey) == {
        "serve": 16,
        "model": 36,
        "model-fp32": 2,
        "mask": 10,
        "wide-mla": 4,
        "wide-d512": 5,
        "kv8": 3,
        "fp8": 4,
    }
    for cell, row in zip(survey, cells.table("h100_survey.csv"), strict=True):
        in_bf16 = replace(cell, dtype="bfloat16")
        assert floor_us(in_bf16) == pytest.approx(float(row["floor_us"]), rel=0.006), cell.name


def test_the_survey_is_scored_apart_and_as_a_whole(tmp_path):
    """Half of the best peers ran, and their times say nothing of the other records' drift."""
    results = []
    for number, cell in enumerate(c for c in cells.survey_cells() if c.surveyed_us):
        ((peer, time),) = cell.surveyed_us.items()
        times = {OURS: time, peer: 2 * time} if number % 2 else {OURS: time / 2}
        results.append(Result(cell, "rested", "sm90", times))
    run = Run(H100, results, "")
    table = report.render(run).partition("Geometric means:")[2].split("\n\n")[1]
    assert [line.split()[:5] for line in table.splitlines()[1:]] == [
        ["serve", "16", "of", "16", "2.000"],
        ["model", "36", "of", "36", "2.000"],
        ["model-fp32", "2", "of", "2", "2.000"],
        ["mask", "10", "of", "10", "2.000"],
        ["wide-mla", "4", "of", "4", "2.000"],
        ["wide-d512", "4", "of", "4", "2.000"],
        ["kv8", "3", "of", "3", "2.000"],
        ["fp8", "4", "of", "4", "2.000"],
    ]
    write_plot(run, tmp_path / "sm90.png")
    assert (tmp_path / "sm90.png").stat().st_size


def test_the_fp32_cells_keep_their_type():
    types = {(cell.extra == "fp32", cell.in_dtype("float16").dtype) for cell in cells.gpu_cells()}
    assert types == {(True, "float32"), (False, "float16")}


MODELS = {
    f"{cell.extra or 'other-value-size'}-{cell.group}": cell
    for cell in cells.survey_cells()
    if not cell.serves and (cell.extra or cell.value_dim != cell.head_dim)
}


MODELS |= {
    cell.name: replace(cell, head_dim_v=8, chosen=min(cell.chosen, 5))
    for cell in cells.gpu_cells()
    if cell.name in ("wide-mla-h16", "wide-sparse-prefill", "kv8-draft4", "fp8-llama-8k")
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_cell_is_verified_and_timed(name):
    result = measure.measure(shrunk(MODELS[name]), "rested", ON_CPU)
    assert result.failures == {} and result.times_us[OURS] > 0


@pytest.mark.parametrize(
    ("changes", "dropped"),
    [
        ({"extra": "alibi"}, "alibi_slopes"),
        ({"extra": "sink"}, "learnable_sink"),
        ({"extra": "softcap"}, "softcap"),
        ({"extra": "padding", "cache_lengths": (24, 9, 20)}, "bias"),
        ({"extra": "bias-bool"}, "bias"),
        ({"extra": "mask-causal"}, "mask"),
    ],
    ids=str,
)
def test_a_call_that_ignores_an_option_is_not_timed(monkeypatch, changes, dropped):
    def ignoring(*arguments, **options):
        del options[dropped]
        return right(*arguments, **options)

    right = flash_attn.flash_attn_func
    monkeypatch.setattr(flash_attn, "flash_attn_func", ignoring)
    assert (
        "is off by" in measure.measure(replace(SMALL, **changes), "rested", ON_CPU).failures[OURS]
    )


@pytest.mark.parametrize("name", mask_rules.RULES)
def test_a_mask_rule_keeps_as_many_keys_as_it_counts(name):
    rule, keys = mask_rules.RULES[name], torch.arange(16384)
    counted = [rule.seen(query, len(keys)) for query in range(0, len(keys), 211)]
    assert rule.keeps(keys[::211, None], keys).sum(1).tolist() == counted


def test_flex_attention_is_a_peer_in_the_mask_cells_alone(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    cell = replace(SMALL, seqlen_q=256, seqlen_k=256, kv_heads=4, extra="mask-blocks128")
    settings = replace(ON_CPU, peers=("sdpa", "flex"))
    for extra, peer in ((cell.extra, "flex"), ("", "sdpa")):
        result = measure.measure(replace(cell, extra=extra), "rested", settings)
        assert result.failures == {} and result.times_us.keys() == {OURS, peer}


def test_a_wrong_bias_gradient_is_not_timed(monkeypatch):
    def doubling(*arguments, bias, **options):
        return right(*arguments, bias=2 * bias - bias.detach(), **options)

    right = flash_attn.flash_attn_func
    monkeypatch.setattr(flash_attn, "flash_attn_func", doubling)
    result = measure.measure(replace(SMALL, extra="bias-grad", backward=True), "rested", ON_CPU)
    assert "dbias is off by" in result.failures[OURS]


@pytest.mark.parametrize("kind", random_cells.KINDS)
def test_a_seed_fixes_the_random_shapes(kind):
    few = random_cells.draw(kind, 3, seed=5)
    assert few == random_cells.draw(kind, 9, seed=5)[: len(few)]
    assert few != random_cells.draw(kind, 3, seed=6)


def test_random_training_shapes_follow_their_rules():
    drawn = random_cells.draw("training", 1000, seed=0)
    forwards = drawn[::2]
    assert drawn[1::2] == [replace(c, backward=True, family="random-bwd") for c in forwards]
    for cell in forwards:
        assert cell.heads // cell.kv_heads in (1, 2, 4, 5, 7, 8, 16) and cell.heads <= 48
        assert 32 <= cell.seqlen_q <= 24_000 and cell.batch * cell.seqlen_q <= 40_000
        assert cell.kv_bytes() <= 4 << 30
    shares = Counter((cell.seqlen_q != cell.seqlen_k, cell.causal) for cell in forwards)
    assert shares == pytest.approx(
        {(True, False): 200, (False, True): 400, (False, False): 400}, 0.15
    )


def test_random_serving_shapes_follow_their_rules():
    for cell in random_cells.draw("serving", 300, seed=0):
        assert cell.serves and cell.causal and not cell.query_lengths
        assert cell.batch <= 160 and cell.batch * cell.seqlen_k <= 500_000
        assert 1000 <= cell.seqlen_k <= 60_000 and cell.page_size in (16, 64, 256)
        assert all(keys >= max(cell.seqlen_k // 6, queries) for queries, keys in cell.sequences())


def test_a_mixed_batch_holds_just_what_its_parts_do():
    for cell in random_cells.draw("mixed", 100, seed=0):
        prefill, decode = cell.neighbours
        assert sorted(cell.sequences()) == sorted(prefill.sequences() + decode.sequences())
        assert decode.seqlen_q <= 6 and min(prefill.sequences())[0] >= 64
        assert cell.query_lengths and not decode.query_lengths


@pytest.mark.parametrize("name", PAIRS, ids="-".join)
def test_both_calls_of_each_pair_are_verified_and_timed(name):
    cell = PAIRS[name]
    assert replace(cell, name="", family="", neighbours=()) not in cell.neighbours
    result = measure.measure(shrunk(cell), "rested", ON_CPU)
    assert result.failures == {}
    caller = cell.neighbours[0].called_by or NEIGHBOUR
    assert result.times_us.keys() == {OURS, caller} - {"fa3", "fa4"}


@pytest.mark.parametrize(
    ("name", "times", "ratio"),
    [
        (("serving-pair-queries-17", "decode"), (610, 105), 5.81),  # by bytes
        (("serving-pair-queries-128", "decode"), (1260, 725), 1.72),  # by FLOPs
        (("serving-pair-2k-with-63", "decode"), (1750, 941), 1.86),  # the same work
        (("training-pair-d16", "fwd"), (433, 433), 2.0),
    ],
)
def test_a_pairs_times_are_divided_by_their_work(tmp_path, name, times, ratio):
    result = Result(PAIRS[name], "rested", "sm90", dict(zip((OURS, NEIGHBOUR), times, strict=True)))
    run = Run(H100, [result], "")
    assert f"{name[0]} {result.over_neighbour():.3f}" in report.render(run)
    report.write_csv(run, tmp_path / "run.csv")
    (row,) = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert float(row["ratio"]) == pytest.approx(ratio, abs=0.01) and not row["score"]


def test_a_wrong_neighbour_fails_the_command(monkeypatch, capsys):
    right = flash_attn.flash_attn_with_kvcache
    monkeypatch.setattr(flash_attn, "flash_attn_with_kvcache", lambda *a, **kw: -right(*a, **kw))
    monkeypatch.setitem(
        random_cells.KINDS, "mixed", lambda *_: [shrunk(PAIRS["serving-pair-2k-with-63", "decode"])]
    )
    monkeypatch.setattr(
        runner.Runner, "_call", lambda self, *call: runner._in_child(self._module, *call)
    )
    assert main(["bench", "--random", "1", "--kind", "mixed", "--device", "cpu"]) == 1
    assert "neighbour failed: AssertionError" in capsys.readouterr().out


@pytest.mark.parametrize(("extra", "sign"), [("rising", 1), ("falling", -1)])
def test_tilted_scores_move_a_rows_maximum_in_every_block(extra, sign):
    cell = Cell("tilted", False, 1, 1, 8192, 1, 1, 128, extra=extra)
    work = make_workload(cell, torch.device("cpu"))
    scores = work.k.flatten(0, 2).float() @ work.q.flatten().float() / 128**0.5
    assert (sign * scores.view(-1, 128).amax(1).diff()).min() > 3
