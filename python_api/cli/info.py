"""Show the version, instruction set, threads and devices in use."""

import argparse

from .. import info
from ..text import table


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def execute(arguments: argparse.Namespace) -> None:
    rows = [(name, ", ".join(value) if isinstance(value, list) else value) for name, value in info().items()]
    print(table(rows, text_columns=2))
