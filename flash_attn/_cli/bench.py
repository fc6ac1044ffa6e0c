"""`flash-attn bench`: turns its arguments into cells, and a run into files. Internal."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from contextlib import closing
from pathlib import Path

from flash_attn._cli import flags
from flash_attn._core.checks import MAX_ROWS
from flash_attn.bench import cells, pairs, random_cells, report
from flash_attn.bench.cell import BYTES_PER_ELEMENT, GROUPS, Cell
from flash_attn.bench.results import METHODS, REST_SECONDS, Machine, Result, Run, Settings, is_peer
from flash_attn.bench.runner import Runner

SUMMARY = "Verify and time attention beside every peer that imports."
MOST_ROUNDS = 1_000_000
MOST_RANDOM_SHAPES = 10_000
MOST_REST_SECONDS = 60
# Shorter calls leave multiprocessors idle, so that holding one shows little.
LEAST_BUSY_TOKENS = 4096
# More than any device holds. A smaller cell that does not fit is reported as failed.
MOST_INPUT_BYTES = 1 << 40
# They compile their kernels on first use, which would not fit in a quick run.
COMPILING_PEERS = ("fa4", "flex", "flexfa4", "aiter", "aiter-triton")
JAX_EXTRAS = {"packed", "dropout", "bias", "deterministic", "fp32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "filter",
        nargs="*",
        help="regular expressions; a cell runs if one is found in its name. On a GPU, "
        "'^serve' gives what serving engines call, '^model' what models do, '^mask' custom "
        "masks, and 'awkward' the shapes with awkward lengths and group sizes",
    )
    add("--pass", dest="groups", nargs="+", choices=GROUPS, default=GROUPS)
    add(
        "--shape",
        action="append",
        help="time this instead of the standard cells, and repeat for more: "
        "batch=2,seqlen=4096,heads=16,head_dim=128 with any of seqlen_k=N, kv_heads=N, "
        f"window_left=N, page=N, causal, and one of {', '.join(cells.EXTRAS)}",
    )
    add(
        "--random",
        type=int,
        metavar="N",
        help="time N random shapes of each kind instead of the standard cells",
    )
    add("--seed", type=int, help="draws the random shapes (default: 0)")
    add("--kind", nargs="+", choices=random_cells.KINDS, help="of random shapes (default: all)")
    add(
        "--pairs",
        action="store_true",
        help="time pairs of calls that should cost the same, instead of the standard cells",
    )
    add("--quick", action="store_true", help="a few cells, within a minute")
    add("--dtype", choices=BYTES_PER_ELEMENT, help="default: bfloat16 on a GPU, else float32")
    add("--device", help="default: the GPU if there is one, else the CPU")
    add("--backend", help="force this backend")
    add(
        "--backends",
        action="store_true",
        help="also time every backend that takes each cell, and recommend an order",
    )
    add(
        "--jax",
        action="store_true",
        help="time the JAX front end, in the cells whose calls it has",
    )
    add("--peers", nargs="*", metavar="PEER", help="default: all that import; empty for none")
    add("--rounds", type=int, default=5, help="samples whose median counts (default: 5)")
    add(
        "--rest",
        type=float,
        default=REST_SECONDS,
        metavar="SECONDS",
        help=f"before each burst on a GPU; less is quicker and noisier (default: {REST_SECONDS})",
    )
    add(
        "--measure",
        nargs="+",
        choices=METHODS,
        help="rested: short bursts; sustained: after a second of load, for the chosen cells, "
        "or else those with such a record; host: the host's time for small calls; "
        "busy: while another stream holds one multiprocessor, over the time alone "
        "(default: rested, and on a GPU host, unless with --random or --pairs)",
    )
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="write ARCHITECTURE.csv, .md, .png and .scores.png there",
    )
    add("--list", action="store_true", help="print the chosen cells and time nothing")


def run(arguments: argparse.Namespace) -> int:
    check_arguments(arguments)
    if arguments.out:
        if importlib.util.find_spec("matplotlib") is None:
            raise ModuleNotFoundError(name="matplotlib")
        try:
            arguments.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--out cannot be made a folder: {error}") from None

    with closing(Runner(arguments.jax)) as runner:
        machine = runner.describe(arguments.device, arguments.backend)
        peers = choose_peers(arguments, machine)
        settings = Settings(
            machine.device,
            peers,
            arguments.rounds,
            arguments.backend,
            arguments.backends,
            arguments.rest,
        )
        jobs = choose_jobs(arguments, machine)
        if arguments.list:
            print("\n".join(f"{cell.name} {cell.group} {method}" for cell, method in jobs))
            return 0
        results: list[Result] = []
        for number, (cell, method) in enumerate(jobs, 1):
            label = f"[{number}/{len(jobs)}] {cell.name} {cell.group}:"
            print(label, end=" ", file=sys.stderr, flush=True)
            results.append(runner.measure(cell, method, settings))
            print(report.progress_line(results[-1]), file=sys.stderr, flush=True)

    finished = Run(machine, results, arguments.command)
    print(report.render(finished), end="", flush=True)
    if arguments.out:
        write_files(finished, arguments.out)
    return int(any(not is_peer(name) for result in results for name in result.failures))


def check_arguments(arguments: argparse.Namespace) -> None:
    flags.check_count("--rounds", arguments.rounds, MOST_ROUNDS)
    flags.check_device_holds_data(arguments.device)
    if not 0 <= arguments.rest <= MOST_REST_SECONDS:
        raise ValueError(f"--rest is {arguments.rest}, but must be from 0 to {MOST_REST_SECONDS}")
    if arguments.random is not None:
        flags.check_count("--random", arguments.random, MOST_RANDOM_SHAPES)
    elif arguments.seed is not None or arguments.kind:
        raise ValueError("--seed and --kind choose random shapes, so they need --random")
    if arguments.backends and arguments.backend:
        raise ValueError("--backends times every backend, so it cannot go with --backend")
    torch_only = {
        "--backends": arguments.backends,
        "--pairs": arguments.pairs,
        "--measure busy": "busy" in (arguments.measure or ()),
    }
    for flag, given in torch_only.items():
        if given and arguments.jax:
            raise ValueError(f"{flag} times the PyTorch front end, so it cannot go with --jax")


def choose_peers(arguments: argparse.Namespace, machine: Machine) -> tuple[str, ...]:
    if arguments.peers is None:
        left_out = COMPILING_PEERS if arguments.quick else ()
        return tuple(peer for peer in machine.peers if peer not in left_out)
    if absent := [peer for peer in arguments.peers if peer not in machine.peers]:
        raise ValueError(f"--peers names {absent[0]}, but here are only {', '.join(machine.peers)}")
    return tuple(dict.fromkeys(arguments.peers))


def choose_jobs(arguments: argparse.Namespace, machine: Machine) -> list[tuple[Cell, str]]:
    dtype = arguments.dtype or ("bfloat16" if machine.is_gpu else "float32")
    chosen = choose_cells(arguments, machine, dtype)
    jobs: list[tuple[Cell, str]] = []
    with_host = machine.is_gpu and not (arguments.random or arguments.pairs)
    picked = arguments.shape or arguments.filter or arguments.random or arguments.pairs
    for method in arguments.measure or (("rested", "host") if with_host else ("rested",)):
        timed = chosen
        if method == "busy":
            if not machine.architecture.startswith("sm"):
                raise ValueError(f"--measure busy needs an NVIDIA GPU, and this is {machine.name}")
            timed = chosen if picked else list(filter(is_long_training_call, chosen))
            if not timed:
                raise ValueError("--measure busy takes --shape or a filter for a decode")
        if method == "host":
            timed = cells.small_calls(dtype)[: 1 if arguments.jax else None]
        if method == "sustained" and not picked:
            timed = [cell for cell in chosen if (cell.name, cell.group) in cells.SUSTAINED_FA3]
            if not timed:
                names = " and ".join(sorted({name for name, _ in cells.SUSTAINED_FA3}))
                raise ValueError(
                    f"--measure sustained takes --shape or a filter here, since its default "
                    f"cells, {names}, are not among the chosen ones"
                )
        jobs += [(cell, method) for cell in timed]
    return jobs


def is_long_training_call(cell: Cell) -> bool:
    return cell.score_group in ("fwd", "bwd") and cell.seqlen_q >= LEAST_BUSY_TOKENS


def choose_cells(arguments: argparse.Namespace, machine: Machine, dtype: str) -> list[Cell]:
    shapes = [cell for text in arguments.shape or () for cell in cells_of_shape(text, dtype)]
    pool = [*pairs.serving_pairs(), *pairs.training_pairs()] if arguments.pairs else []
    for kind in dict.fromkeys(arguments.kind or random_cells.KINDS):
        pool += random_cells.draw(kind, arguments.random or 0, arguments.seed or 0)
    if not (shapes or pool):
        pool = standard_cells(machine, arguments.quick)
    if arguments.jax:
        pool = [cell for cell in pool if cell.extras <= JAX_EXTRAS and not cell.fp8]
    pool = [cell.in_dtype(dtype) for cell in shapes + pool if cell.group in arguments.groups]
    if not pool:
        raise ValueError(f"none of these cells has the pass {' or '.join(arguments.groups)}")

    names = list(dict.fromkeys(cell.name for cell in pool))
    wanted = set() if arguments.filter else set(names)
    for pattern in arguments.filter:
        try:
            found = set(filter(re.compile(pattern).search, names))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the filter {pattern!r} is no regular expression: {error}") from None
        if not found:
            raise ValueError(f"the filter {pattern!r} matches none of {', '.join(names)}")
        wanted |= found
    return [cell for cell in pool if cell.name in wanted]


def standard_cells(machine: Machine, quick: bool) -> list[Cell]:
    if not machine.is_gpu:
        return cells.cpu_cells(quick)
    return [cell for cell in cells.gpu_cells() if cell.name in cells.QUICK_NAMES or not quick]


def cells_of_shape(text: str, dtype: str) -> list[Cell]:
    for digits in re.findall(r"\d+", text):
        if float(digits) > MAX_ROWS:  # `int` refuses thousands of digits
            raise ValueError(f"--shape has {digits}, but no size may exceed {MAX_ROWS}")
    found = cells.parse_shape(text, dtype)
    cell = found[0]
    slots = max(cell.seqlen_k, cell.page_size)
    rows = cell.batch * (cell.seqlen_q * cell.heads + 2 * slots * cell.kv_heads)
    if (size := rows * cell.head_dim * BYTES_PER_ELEMENT[dtype]) > MOST_INPUT_BYTES:
        raise ValueError(f"--shape {text} needs {size >> 30} GiB of inputs, which no device holds")
    return found


def write_files(finished: Run, folder: Path) -> None:
    stem = folder / finished.machine.architecture
    report.write_csv(finished, stem.with_suffix(".csv"))
    stem.with_suffix(".md").write_text(report.render(finished, markdown=True))
    if finished.against_peers("rested"):
        from flash_attn.bench.plot import write_plot, write_scores

        write_plot(finished, stem.with_suffix(".png"))
        if any(map(finished.score, finished.of("rested"))):
            write_scores(finished, stem.with_suffix(".scores.png"))
    print(f"Wrote {stem}.*", file=sys.stderr)
