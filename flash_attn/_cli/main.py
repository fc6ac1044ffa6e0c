"""Parses the command line and runs a subcommand. Internal."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Sequence

from flash_attn._cli import bench, check, info

SUBCOMMANDS = {"info": info, "check": check, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a wrong or failed result, or 2 for a request that cannot be met."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="flash-attn", description="Exact attention, anywhere.")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        )
    arguments = parser.parse_args(argv)
    arguments.command = shlex.join([parser.prog, *argv])
    try:
        return SUBCOMMANDS[arguments.subcommand].run(arguments)
    except ModuleNotFoundError as error:
        problem = f"this needs {error.name}, which is not installed: pip install {error.name}"
    except (ValueError, OSError) as error:
        problem = str(error)
    print(f"flash-attn {arguments.subcommand}: {problem}", file=sys.stderr)
    return 2
