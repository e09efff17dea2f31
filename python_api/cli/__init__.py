"""The `blockdnn` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..engine.errors import Error
from ..text import printable
from . import bench, classify, info, profile, quantize, run, summary

COMMANDS = {
    "classify": classify,
    "run": run,
    "quantize": quantize,
    "bench": bench,
    "profile": profile,
    "summary": summary,
    "info": info,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="blockdnn", description="Run convolutional networks on the CPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].execute(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError, MemoryError) as error:
        print("blockdnn: error:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
