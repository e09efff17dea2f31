"""List the nodes of an ONNX model, with their shapes, parameters and operations."""

import argparse
from pathlib import Path

from .. import load
from ..writing import open_output
from .arguments import add_shaped_model, input_shapes


def configure(parser: argparse.ArgumentParser) -> None:
    add_shaped_model(parser, "as declared; with --optimized, one image")
    parser.add_argument("--optimized", action="store_true", help="list the steps that a call runs instead")
    parser.add_argument("--svg", type=Path, metavar="OUT.svg", help="also draw the nodes")


def execute(arguments: argparse.Namespace) -> None:
    graph = load(arguments.model)
    shapes = input_shapes(graph.net.inputs, arguments.shape) if arguments.shape or arguments.optimized else None
    graph.print_summary(shapes or None, arguments.optimized)
    if arguments.svg:
        with open_output(arguments.svg) as stream:
            stream.write(graph.to_svg(shapes or None).encode())
