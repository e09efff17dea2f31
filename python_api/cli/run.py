"""Run an ONNX model on .npy files and save its outputs."""

import argparse
import zipfile
from pathlib import Path

import numpy as np

from .. import get_num_threads, load, threads
from ..engine.errors import ArgumentError, FileError
from ..text import table
from ..writing import open_output
from .arguments import add_threads


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("inputs", type=Path, nargs="*", metavar="INPUT.npy", help="one for each input, in order")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.npz", help="gets each output by name")
    add_threads(parser)


def execute(arguments: argparse.Namespace) -> None:
    with threads(arguments.threads or get_num_threads()):
        graph = load(arguments.model)
        names = graph.input_names
        if len(names) != len(arguments.inputs):
            raise ArgumentError(f"expected one file for each of the inputs {names}, got {len(arguments.inputs)}")
        outputs = graph.run(dict(zip(names, map(_read_array, arguments.inputs))))
    # np.savez takes the names as keywords, so it cannot store an output called "file".
    with open_output(arguments.output) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    print(table([(name, array.dtype, array.shape) for name, array in outputs.items()], text_columns=3))


def _read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise FileError(f"{path} is not a whole .npy file of numbers: {error}") from None
