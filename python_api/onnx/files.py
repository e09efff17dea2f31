"""Read a model file. Weights go straight from the file into their arrays, so they are in memory only once."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from ..engine.errors import ArgumentError, Error, FileError, ModelError, UnsupportedError
from .loading import Source
from .proto import Message, classes, text
from .tensors import Span, TensorReader

GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9  # of a model, a graph and a tensor
MOST_FIELDS_SCANNED = 100_000  # per message; protobuf parses whatever follows
LARGEST_MESSAGE = 2**31 - 1
OTHER_MODEL_KEYS = rb"[\x12\x1a\x22\x28\x32\x3a\x42\x72]|[\xa2\xca\xd2]\x01"  # of the fields besides the IR version

# How other files begin, and what to say of them.
OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    rb"PK\x03\x04": "a zip archive such as a PyTorch checkpoint; export the network with torch.onnx.export",
    rb'.{4}\0{4}\{"': "a safetensors file, which holds weights but no network; read it with bd.load_checkpoint",
    rb"\x80[\x02-\x05]": "a pickle such as a PyTorch checkpoint; export the network with torch.onnx.export",
    rb"(?i)\s*<(!doctype|html)": "a web page, not a model; download the raw file",
    rb"\x89HDF": "an HDF5 file such as a Keras model; convert it to ONNX",
    rb"\x1f\x8b": "gzip-compressed; unpack it first",
    rb".\0{3}TFL3": "a TensorFlow Lite model; convert it to ONNX",
    rb".\0{3}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"\Z": "empty",
}


def read_model(
    source: Source, data_directory: Path | None = None, make_reader: Callable[..., TensorReader] = TensorReader
) -> tuple[Message, dict[str, np.ndarray], TensorReader]:
    """The model, the initialisers that were taken out of its graph, and a reader for its other tensors."""
    with _opened(source) as (stream, path):
        tensors, name = make_reader(path, data_directory), "the model" if path is None else str(path)
        if not (is_text := (head := stream.read(32)).lstrip().startswith(b"ir_version")):
            _check_kind(head, name)
        try:
            model, weights = (_parse_text(stream, name), {}) if is_text else _parse(stream, tensors)
        except EOFError:
            raise ModelError(f"{name} is truncated: it ends before its contents do") from None
        except DecodeError:
            raise ModelError(f"{name} is damaged, or is not an ONNX model") from None
    if not model.HasField("graph"):
        raise ModelError(f"{name} holds no graph: it is truncated, or is not an ONNX model")
    return model, weights, tensors


@contextmanager
def _opened(source: Source) -> Iterator[tuple[BinaryIO, Path | None]]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source), None
        return
    if not isinstance(source, str | os.PathLike) or "\0" in str(source):
        raise ArgumentError(f"expected the path or the bytes of an ONNX model, got {type(source).__name__}")
    try:
        with open(source, "rb") as stream:
            yield stream, Path(source)
    except Error:
        raise
    except OSError as error:
        raise FileError(f"cannot read {source}: {error.strerror or error}") from None


def _check_kind(head: bytes, name: str) -> None:
    if re.match(rb"\x08[\x01-\x7f]", head):  # the IR version, which is usually the first field
        return
    kind = next((kind for pattern, kind in OTHER_FILES.items() if re.match(pattern, head, re.DOTALL)), None)
    if kind or not re.match(OTHER_MODEL_KEYS, head):
        raise ModelError(f"{name} is {kind or 'not an ONNX model'}")


def _parse_text(stream: BinaryIO, name: str) -> Message:
    from google.protobuf import text_format

    stream.seek(0)
    try:
        return text_format.Parse(stream.read(), classes().ModelProto())
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise ModelError(f"{name} is damaged ONNX text: {str(error)[:200]}") from None


def _parse(stream: BinaryIO, tensors: TensorReader) -> tuple[Message, dict[str, np.ndarray]]:
    model, weights = classes().ModelProto(), {}
    for graph in _merge_except(model, GRAPH_FIELD, Span(stream, 0, stream.seek(0, os.SEEK_END))):
        for initializer in _merge_except(model.graph, INITIALIZER_FIELD, graph):
            tensor = classes().TensorProto()
            raw = _merge_except(tensor, RAW_DATA_FIELD, initializer)
            weights[text(tensor.name)] = tensors.read(tensor, raw[-1] if raw else None)
    return model, weights


def _merge_except(message: Message, number: int, span: Span) -> list[Span]:
    """Parse `span` into `message`, leaving out the field with this number. Returns where its contents lie."""
    stream, position, end = span.stream, span.start, span.start + span.length
    left_out, kept, run_start = [], [], position
    for _ in range(MOST_FIELDS_SCANNED):
        if position == end:
            break
        field_start = stream.seek(position)
        key = _varint(stream)
        length = _payload_length(stream, key)
        position = stream.tell() + length
        if position > end:
            raise EOFError if span.start == 0 else DecodeError
        if key == number << 3 | 2:
            left_out.append(Span(stream, position - length, length))
            kept.append((run_start, field_start))
            run_start = position
    for start, stop in [*kept, (run_start, end)]:
        if stop - start > LARGEST_MESSAGE:
            raise UnsupportedError("the model holds over 2 GB outside its initialisers")
        stream.seek(start)
        message.MergeFromString(stream.read(stop - start))
    return left_out


def _payload_length(stream: BinaryIO, key: int) -> int:
    """The bytes that remain of the field that `key` began."""
    wire_type = key & 7
    if key < 8 or wire_type not in (0, 1, 2, 5):
        raise DecodeError
    if wire_type in (1, 5):
        return 8 if wire_type == 1 else 4
    number = _varint(stream)
    return number if wire_type == 2 else 0


def _varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError
