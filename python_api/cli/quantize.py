"""Calibrate an ONNX model on typical inputs and save it in int8."""

import argparse
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import Graph, get_num_threads, load, quantize, threads
from ..engine.errors import ArgumentError, FileError, UnsupportedError
from ..quantization import DEFAULT_TOLERANCE
from .arguments import add_threads, positive_int, sizes

DEFAULT_PHOTOS = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="a folder of images, a .npy batch, or a .npz with one for each input"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="the ONNX file to write")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        help="the outputs' RMS error over their standard deviation that is allowed (default: %(default)s)",
    )
    parser.add_argument("--keep-float", nargs="+", default=[], metavar="LAYER", help="layers to leave in float")
    add_threads(parser)
    images = parser.add_argument_group("for a folder of images")
    images.add_argument(
        "--count", type=positive_int, default=DEFAULT_PHOTOS, help="how many to use at most (default: %(default)s)"
    )
    images.add_argument("--size", type=sizes, help="SIDE or HEIGHTxWIDTH (default: as the model declares, or 224)")
    images.add_argument("--crop", type=float, help="the central share of each side to keep (default: 0.875)")
    images.add_argument("--mean", type=float, nargs="+", help="of pixels from 0 to 1 (default: 0.485 0.456 0.406)")
    images.add_argument("--std", type=float, nargs="+", help="default: 0.229 0.224 0.225")
    images.add_argument("--bgr", action="store_true", help="reverse the channels, before --mean and --std apply")


def execute(arguments: argparse.Namespace) -> None:
    if not arguments.output.parent.is_dir():  # before the work, not after
        raise FileError(f"cannot write {arguments.output}: its folder does not exist")
    with threads(arguments.threads or get_num_threads()):
        graph = load(arguments.model)
        batches = _photos(graph, arguments) if arguments.data.is_dir() else [_arrays(arguments.data, graph.input_names)]
        small = quantize(graph, batches, tolerance=arguments.tolerance, keep_float=arguments.keep_float)
    small.save(arguments.output)
    print(small.report)


def _photos(graph: Graph, arguments: argparse.Namespace) -> Sequence[np.ndarray]:
    try:
        from ..vision.folders import PhotoBatches, photos_in
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'images need {error.name}: install the extra "blockdnn[vision]"') from None
    if len(ports := graph.net.inputs) != 1:
        raise ArgumentError(f"the model has the inputs {graph.input_names}; give them in a .npz file")
    settings = {name: getattr(arguments, name) for name in ("size", "crop", "mean", "std", "bgr")}
    return PhotoBatches(photos_in(arguments.data, arguments.count), ports[0], **settings)


def _arrays(path: Path, names: list[str]) -> Any:
    try:
        data = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(data, np.ndarray):
            return data
        with data:
            return data[data.files[0]] if len(data.files) == len(names) == 1 else dict(data)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FileError(f"{path} is neither a folder nor a whole .npy or .npz file of numbers") from None
