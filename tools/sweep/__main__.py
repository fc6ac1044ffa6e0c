"""The command line. docs/tuning.md shows how to use it."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from build_tools.errors import BuildError
from build_tools.kernel_table import PASSES
from tools import sweep
from tools.sweep import variants


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=sweep.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("build", help="needs nvcc, and no GPU or torch").add_argument
    add("folder", type=Path, help="where the modules go")
    add("backend", choices=("sm80", "sm90"))
    add("kernels", help="a regular expression for the kernels to compile, such as bf16_d128_plain")
    add("--pass", dest="computes", choices=PASSES, help="the kernel whose tiling --set changes")
    add(
        "--set",
        nargs="+",
        default=[],
        metavar="FIELD=A,B",
        help="values for fields of Tiling; every combination is a variant",
    )
    add("--patch", nargs="+", default=[], type=Path, help="diffs of csrc/; each is a variant")

    add = commands.add_parser("time", help="verifies and times each variant").add_argument
    add("folder", type=Path)
    add("filter", nargs="*", help="regular expressions for the names of benchmark cells")
    add("--shape", action="append", default=[], help="as for `flash-attn bench`")
    add("--pass", dest="groups", nargs="+", choices=("fwd", "bwd"), default=("fwd", "bwd"))
    add("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    add("--peers", nargs="*", default=[], choices=("cudnn", "fa2", "fa3", "fa4"))
    add("--rounds", type=int, default=3)
    add("--device", default="cuda:0")
    return parser.parse_args(words)


def main(words: list[str]) -> int:
    arguments = parse(words)
    try:
        if arguments.command == "build":
            listed = variants.listed(arguments.computes, arguments.set, arguments.patch)
            variants.build(arguments.folder, arguments.backend, arguments.kernels, listed)
            return 0
        from tools.sweep import race  # which needs torch

        return race.run(arguments)
    except (BuildError, ValueError, OSError) as error:
        print(f"sweep: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
