"""Arguments that several commands share."""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..engine.errors import ArgumentError
from ..engine.ir import Port
from ..engine.memory import check_available

DEFAULT_SIDE = 224


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text!r}")
    return float(text)


def sizes(text: str) -> list[int]:
    return [positive_int(size.strip()) for size in re.split("[,x]", text)]


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive_int, help="default: as many as `blockdnn info` shows")


def add_shaped_model(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "--shape",
        type=sizes,
        nargs="+",
        action="append",
        default=[],
        help=f"such as 1,3,224,224; once for each input (default: {default}, {DEFAULT_SIDE} on each open side)",
    )


def add_timed_model(parser: argparse.ArgumentParser) -> None:
    add_shaped_model(parser, "one image")
    parser.add_argument("--seconds", type=seconds, default=2.0, help="how long to measure (default: %(default)s)")


def input_shapes(ports: Sequence[Port], shapes: list[list[list[int]]]) -> list[list[int]]:
    """Those from `--shape`, if there are any."""
    if shapes and len(shapes) != len(ports):
        names = ", ".join(repr(port.name) for port in ports)
        raise ArgumentError(f"give --shape once for each input ({names}); it was given {len(shapes)} times")
    return [[size for word in words for size in word] for words in shapes] or list(map(_default_shape, ports))


def random_inputs(ports: Sequence[Port], shapes: list[list[list[int]]]) -> dict[str, np.ndarray]:
    generator, inputs = np.random.default_rng(0), {}
    for port, shape in zip(ports, input_shapes(ports, shapes)):
        check_available(8 * math.prod(shape))
        dtype = np.dtype(port.dtype or np.float32)
        values = generator.random(shape, np.float32) * (255 if dtype == np.uint8 else 1)
        inputs[port.name] = np.asarray(values, dtype)
    return inputs


def _default_shape(port: Port) -> list[int]:
    if port.shape is not None:
        channels_last = len(port.shape) == 4 and port.shape[3] in (1, 3) and not isinstance(port.shape[1], int)
        image = (1, DEFAULT_SIDE, DEFAULT_SIDE, 3) if channels_last else (1, 3, DEFAULT_SIDE, DEFAULT_SIDE)
        defaults = image if len(port.shape) == 4 else (1,) + (None,) * len(port.shape)
        shape = [size if isinstance(size, int) else default for size, default in zip(port.shape, defaults)]
        if None not in shape:
            return [size for size in shape if size is not None]
    raise ArgumentError(f"input {port.name!r} has open axes: give its shape with --shape")
