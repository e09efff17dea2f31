"""Models as messages and files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf import text_format

from ...engine.errors import ArgumentError, FileError, UnsupportedError
from ...engine.ir import Net
from ...raw_data import raw_bytes
from ...writing import discard, duplicate, make_hidden_path, remove_hidden_files, replacing
from ..files import GRAPH_FIELD, INITIALIZER_FIELD, LARGEST_MESSAGE, RAW_DATA_FIELD
from ..proto import Message
from .encoding import Weights, encode

FIELD_OVERHEAD = 16  # bytes; at most, for the keys and lengths around one tensor's data
DATA_ALIGNMENT = 64
TOPOLOGY_SUFFIX, PARAMETERS_SUFFIX = "_topo.pbtxt", "_params.pb"
INTERIM_SUFFIX = ".data"

Destination = str | os.PathLike[str]


def to_proto(net: Net) -> Message:
    model, weights = encode(net)
    if not _fits(model, weights):
        raise UnsupportedError("one ModelProto cannot hold over 2 GB; use save(), which writes a separate data file")
    for tensor, array in weights:
        tensor.raw_data = raw_bytes(array).tobytes()
    return model


def save_binary(net: Net, destination: Destination) -> None:
    path, (model, weights) = _path(destination), encode(net)
    if _fits(model, weights):
        with replacing(path) as stream:
            stream.writelines(_pieces(model, weights))
    else:
        _save_pair(path, _locate_data_file(path, "", ".data"), weights, model.SerializeToString)


def save_text(net: Net, name: Destination) -> tuple[Path, Path]:
    """The paths of the topology and of the parameters."""
    topology = Path(f"{_path(name)}{TOPOLOGY_SUFFIX}")
    parameters = _locate_data_file(topology, TOPOLOGY_SUFFIX, PARAMETERS_SUFFIX)
    model, weights = encode(net)
    _save_pair(topology, parameters, weights, lambda: text_format.MessageToString(model).encode())
    return topology, parameters


def _path(destination: Destination) -> Path:
    if not isinstance(destination, str | os.PathLike) or "\0" in str(destination) or not Path(destination).name:
        raise ArgumentError(f"expected the path of a file to write, got {destination!r}")
    return Path(destination)


def _locate_data_file(path: Path, model_suffix: str, data_suffix: str) -> Path:
    """Return the path of the data file. If `path` is a symbolic link, the file belongs to the link's target."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    data_path = target.with_name(target.name.removesuffix(model_suffix) + data_suffix)
    real_data_path, beside_link = Path(os.path.realpath(data_path)), path.with_name(data_path.name)
    if not real_data_path.is_relative_to(os.path.realpath(target.parent)):
        raise FileError(f"cannot write {path}: its data file {data_path} is a link that leaves the model's directory")
    if beside_link.exists() and Path(os.path.realpath(beside_link)) != real_data_path:
        raise FileError(f"cannot write {path}: it would load {beside_link} instead of its data file {data_path}")
    return data_path


def _fits(model: Message, weights: Weights) -> bool:
    return model.ByteSize() + sum(array.nbytes + FIELD_OVERHEAD for _, array in weights) <= LARGEST_MESSAGE


def _pieces(model: Message, weights: Weights) -> list[Any]:
    """The serialised model, whose weights are not copied: protobuf would do so twice. It takes `model` apart."""
    arrays, tensors = {tensor.name: array for tensor, array in weights}, []
    for tensor in model.graph.initializer:
        raw = _field(RAW_DATA_FIELD, [raw_bytes(arrays[tensor.name]).data]) if tensor.name in arrays else []
        tensors += _field(INITIALIZER_FIELD, [tensor.SerializeToString(), *raw])
    model.graph.ClearField("initializer")
    graph = _field(GRAPH_FIELD, [model.graph.SerializeToString(), *tensors])
    model.ClearField("graph")
    return [model.SerializeToString(), *graph]


def _field(number: int, pieces: list[Any]) -> list[Any]:
    """With the key and the length before them. The length is in groups of 7 bits, the lowest first."""
    head, length = bytearray([number << 3 | 2]), sum(map(len, pieces))
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return [head + bytes([length]), *pieces]


def _save_pair(path: Path, data_path: Path, weights: Weights, serialized: Callable[[], bytes]) -> None:
    """Two files cannot be replaced at once, so while `data_path` changes, the model reads a duplicate of the new data.

    Wherever this stops, `path` is a whole model with its own weights: the previous one or the new.
    """

    def write_model(data: Path) -> None:
        for tensor, _ in weights:
            tensor.external_data[0].value = data.name
        with replacing(path) as stream:
            stream.write(serialized())

    interim, previous = make_hidden_path(data_path, INTERIM_SUFFIX), _identity(path)
    try:
        with replacing(data_path) as data_stream:
            _write_external(weights, data_stream)
            if previous is not None:
                duplicate(data_stream, interim)
                write_model(interim)
        write_model(data_path)
    except BaseException:
        if _identity(path) == previous:  # otherwise the model may need the duplicate
            discard(interim)
        raise
    discard(interim)
    remove_hidden_files(data_path, INTERIM_SUFFIX)  # the previous model may have needed one until now


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if os.path.exists(path) else None


def _write_external(weights: Weights, stream: BinaryIO) -> None:
    """Each tensor's first entry is its location, which is left empty."""
    for tensor, array in weights:
        stream.write(bytes(-stream.tell() % DATA_ALIGNMENT))
        tensor.data_location = tensor.EXTERNAL
        for key, value in (("location", ""), ("offset", stream.tell()), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        stream.write(raw_bytes(array).data)
