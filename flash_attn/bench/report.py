"""A run as text, Markdown and CSV. Internal, and free of torch."""

from __future__ import annotations

import csv
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

from flash_attn.bench import ordering
from flash_attn.bench.cell import SCORE_GROUPS, floor_us
from flash_attn.bench.results import DRIFT_LIMIT, OURS, Result, Run, forced, is_peer

Table = list[list[str]]
SUMMARY_HEADER = ("group", "cells", "score", "lowest")
TITLES = {
    "rested": "Time per call",
    "sustained": "Time per call under sustained load",
    "host": "Host time per small call",
}
RATIO_HEADER = ("group", "cells", "mean", "lowest", "highest")


def progress_line(result: Result) -> str:
    times = [f"{name} {time:.1f} us" for name, time in result.times_us.items()]
    times += [f"{name} alone {time:.1f} us" for name, time in result.alone_us.items()]
    return ", ".join(times + [f"{name} FAILED: {why}" for name, why in result.failures.items()])


def render(run: Run, markdown: bool = False) -> str:
    sections = [f"`{run.command}` on {run.machine.name} ({run.machine.software})"]
    for method in TITLES:
        if results := run.against_peers(method):
            sections += [f"{TITLES[method]}:", _layout(_cell_table(run, results), markdown)]
            if method == "rested" and len(groups := _group_table(run)) > 1:
                sections += ["Geometric means:", _layout(groups, markdown)]
            if method == "rested" and len(groups := _fa2_table(run)) > 1:
                sections += ["Against FA2 alone, in the cells it ran:", _layout(groups, markdown)]
            if ordering.backends_of(results):
                title = f"{TITLES[method]}, on each backend that takes the cell, in us:"
                sections += [title, _layout(_backend_table(results), markdown)]
        if results := [result for result in run.of(method) if result.cell.neighbours]:
            title = f"{TITLES[method]} over its neighbour's, each for the work that it does:"
            tables = _neighbour_table(results), _ratio_table(results, Result.over_neighbour)
            sections += [title, *(_layout(table, markdown) for table in tables)]
    if results := run.of("busy"):
        title = "Time per call beside one busy block, over the time alone:"
        tables = _busy_table(results), _ratio_table(results, Result.over_alone)
        sections += [title, *(_layout(table, markdown) for table in tables)]
    return "\n\n".join(sections + _notes(run) + _recommendation(run)) + "\n"


def write_csv(run: Run, path: Path) -> None:
    shape = ("batch", "seqlen_q", "seqlen_k", "heads", "kv_heads", "head_dim", "causal")
    shape_fields = (*shape, "window_left", "extra", "dtype")
    names = [OURS, *map(forced, ordering.backends_of(run.results)), *_peers(run.results)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        header = ["cell", "pass", "method", *shape_fields, "backend"]
        header += [f"{name}_us" for name in names]
        header += ["rate", "unit", "best", "best_us", "score", "failures"]
        writer.writerow([*header, "floor_us", "compared_us", "ratio"])
        for result in run.results:
            cell, time = result.cell, result.times_us.get(OURS)
            best, best_us = run.best(result) or ("", None)
            row = [cell.name, cell.group, result.method]
            row += [*(getattr(cell, field) for field in shape_fields), result.backend]
            row += [_number(result.times_us.get(name), ".2f") for name in names]
            row += [_number(time and cell.rate(time), ".5g"), cell.unit]
            row += [best, _number(best_us, ".2f"), _number(run.score(result), ".4f")]
            row.append("; ".join(f"{name}: {why}" for name, why in result.failures.items()))
            row.append(_number(floor_us(cell) if run.uses_records else None, ".2f"))
            row.append(_number(result.alone_us.get(OURS) or result.neighbour_us(), ".2f"))
            writer.writerow([*row, _number(result.over_alone() or result.over_neighbour(), ".4f")])


def _cell_table(run: Run, results: list[Result]) -> Table:
    peers = _peers(results)
    rate = "of the first" if results[0].method == "host" else "rate"
    floors = ["of floor"] if run.uses_records and results[0].method != "host" else []
    table = [["cell", "pass", "backend", "ours us", rate, *floors, *peers, "best us", "score"]]
    for result in results:
        cell, time = result.cell, result.times_us.get(OURS)
        row = [cell.name, cell.group, result.backend, _number(time, ".1f") or "FAILED"]
        if result.method != "host":
            row.append(_rate(cell.rate(time), cell.unit) if time else "")
        else:
            dense = results[0].times_us.get(OURS)
            row.append(f"{time / dense:.2f}x" if time and dense else "")
        if floors:
            row.append(f"{time / floor_us(cell):.2f}x" if time else "")
        for peer in peers:
            peer_time = result.times_us.get(peer)
            ratio = f" ({peer_time / time:.2f}x)" if peer_time and time else ""
            row.append("failed" if peer in result.failures else _number(peer_time, ".1f") + ratio)
        best = run.best(result)
        row += [f"{best[0]} {best[1]:.1f}" if best else "", _number(run.score(result), ".2f")]
        table.append(row)
    return table


def _neighbour_table(results: list[Result]) -> Table:
    table = [["cell", "pass", "ours us", "neighbour us", "ratio"]]
    for result in results:
        cell, time = result.cell, result.times_us.get(OURS)
        neighbour = f"{cell.neighbours[0].called_by} {_number(result.neighbour_us(), '.1f')}"
        row = [cell.name, cell.group, _number(time, ".1f") or "FAILED", neighbour.strip()]
        table.append([*row, _number(result.over_neighbour(), ".3f")])
    return table


def _busy_table(results: list[Result]) -> Table:
    others = sorted({name for result in results for name in result.times_us} - {OURS})
    table = [["cell", "pass", "backend", "alone us", "beside us", "ratio", *others]]
    for result in results:
        row = [result.cell.name, result.cell.group, result.backend]
        row += [_number(result.alone_us.get(OURS), ".1f")]
        row += [_number(result.times_us.get(OURS), ".1f") or "FAILED"]
        row += [_number(result.over_alone(), ".3f")]
        for name in others:
            ratio = result.over_alone(name)
            row.append(f"{result.times_us[name]:.1f} ({ratio:.2f}x)" if ratio else "")
        table.append(row)
    return table


def _ratio_table(results: list[Result], ratio_of: Callable[[Result], float | None]) -> Table:
    table = [list(RATIO_HEADER)]
    for group in dict.fromkeys(result.cell.score_group for result in results):
        members = [result for result in results if result.cell.score_group == group]
        if ratios := sorted((ratio, r.cell.name) for r in members if (ratio := ratio_of(r))):
            mean = geometric_mean(ratio for ratio, _ in ratios)
            ends = [f"{name} {ratio:.3f}" for ratio, name in (ratios[0], ratios[-1])]
            table.append([group, f"{len(ratios)} of {len(members)}", f"{mean:.3f}", *ends])
    return table


def _group_table(run: Run) -> Table:
    peers = _peers(run.against_peers("rested"))
    table = [[*SUMMARY_HEADER, *(f"vs {peer}" for peer in peers)]]
    for group in SCORE_GROUPS:
        results = run.scored(group)
        if row := _summary(group, results, run.score):
            for peer in peers:
                ratios = [ratio for r in results if (ratio := r.against(peer)) is not None]
                row.append(f"{geometric_mean(ratios):.2f}x" if ratios else "")
            table.append(row)
    return table


def _fa2_table(run: Run) -> Table:
    """The measure of kernels without Hopper's instructions, which FA2 lacks as well."""
    table = [list(SUMMARY_HEADER)]
    for group in SCORE_GROUPS:
        results = [result for result in run.of("rested", group) if "fa2" in result.times_us]
        if row := _summary(group, results, lambda result: result.against("fa2")):
            table.append(row)
    return table


def _backend_table(results: list[Result]) -> Table:
    backends = ordering.backends_of(results)
    table = [["cell", "pass", *backends, "chosen now", "fastest"]]
    for result in results:
        times = {backend: result.times_us.get(forced(backend)) for backend in backends}
        row = [result.cell.name, result.cell.group]
        for backend, time in times.items():
            row.append("FAILED" if forced(backend) in result.failures else _number(time, ".1f"))
        _, fastest = min(((time, name) for name, time in times.items() if time), default=(0, ""))
        table.append([*row, result.backend, fastest])
    return table


def _recommendation(run: Run) -> list[str]:
    results = next(filter(None, map(run.of, TITLES)), [])
    order = ordering.recommend(results)
    if not order:
        return []
    title = f"Recommended order for these cells on this device: {', '.join(order)}."
    if failed := ordering.failing(results):
        title += f" Last, for a failure above: {', '.join(failed)}."
    if len(order) == 1:
        # One name alone would force that backend on every call.
        return [f"{title} No other backend takes them, so there is nothing to set."]
    sections = [f"{title} This selects it:", f"    FLASH_ATTN_BACKEND={','.join(order)}"]
    if gains := ordering.gains(results, order):
        mean = geometric_mean(gain for gain, _ in gains)
        lowest, result = min(gains, key=lambda pair: pair[0])
        verdict = (
            f"It runs {len(gains)} cell(s) {mean:.2f}x as fast as the backends chosen now "
            f"(geometric mean; lowest {result.cell.name} {result.cell.group} {lowest:.2f}x)."
        )
        if mean < 1 + ordering.LEAST_GAIN and not failed:
            verdict += f" That is no gain of {ordering.LEAST_GAIN:.0%}, so keep the present choice."
        sections.append(verdict)
    return sections


def _summary(
    group: str, results: list[Result], score_of: Callable[[Result], float | None]
) -> list[str]:
    """A row under `SUMMARY_HEADER`, or nothing if no result has a score."""
    scores = [(score, r.cell.name) for r in results if (score := score_of(r)) is not None]
    if not scores:
        return []
    lowest, name = min(scores)
    mean = geometric_mean(score for score, _ in scores)
    return [group, f"{len(scores)} of {len(results)}", f"{mean:.3f}", f"{name} {lowest:.2f}"]


def _notes(run: Run) -> list[str]:
    notes = []
    if any(map(run.against_peers, TITLES)):
        notes.append("A score or a peer's ratio is its time over ours: above 1, ours is faster.")
    if any(run.recorded_us(result) for result in run.results):
        drift = run.drift()
        note = "Starred times were recorded on an H100 80GB HBM3. "
        if drift is None:
            note += "They are unscaled: no rested cuDNN or FA2 time in this run checks them."
        else:
            note += f"cuDNN and FA2 took {drift:.3f} of their recorded times in this run, "
            if run.record_scale() == 1:
                note += f"within {DRIFT_LIMIT:.0%}, so the records are unscaled."
            else:
                note += "so the rested records are scaled by that factor."
        notes.append(note)
    places: dict[str, list[str]] = {}
    for result in run.results:
        for name, why in (result.failures | result.lost_forms).items():
            place = f"{result.cell.name} {result.cell.group}"
            places.setdefault(f"{name} failed: {why}", []).append(place)
    return notes + [f"{', '.join(cells)}: {failure}" for failure, cells in places.items()]


def _peers(results: list[Result]) -> list[str]:
    return sorted({n for r in results for n in (*r.times_us, *r.failures) if is_peer(n)})


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _rate(value: float, unit: str) -> str:
    if value < 1 and unit == "TFLOP/s":
        value, unit = value * 1e3, "GFLOP/s"
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _layout(table: Table, markdown: bool) -> str:
    if markdown:
        rule = ["---", *["---:"] * (len(table[0]) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (table[0], rule, *table[1:])]
        return "\n".join(lines).replace("*", r"\*")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    )
