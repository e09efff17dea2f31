"""ONNX's element types and tensors as NumPy's. 16-bit floats are widened to float32, and 4-bit integers to 8 bits."""

import io
import os
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..engine.errors import FileError, ModelError, ShapeError, UnsupportedError
from ..engine.memory import check_available
from ..engine.ops.base import FLOAT32, checked_shape
from ..raw_data import widen_bfloat16
from .proto import Message, classes, text

FLOAT16, BFLOAT16 = 10, 16
FOUR_BIT_TYPES = {21: np.dtype(np.uint8), 22: np.dtype(np.int8)}  # with the types that they are widened to
UINT8 = 2
EXTERNAL = 1  # of a tensor's data_location


class ElementType(NamedTuple):
    name: str  # as in "tensor(float)"
    dtype: np.dtype
    field: str  # where a tensor without raw data keeps its elements


ELEMENT_TYPES = {
    code: ElementType(name, np.dtype(dtype), field)
    for code, name, dtype, field in [
        (1, "float", "float32", "float_data"),
        (2, "uint8", "uint8", "int32_data"),
        (3, "int8", "int8", "int32_data"),
        (4, "uint16", "uint16", "int32_data"),
        (5, "int16", "int16", "int32_data"),
        (6, "int32", "int32", "int32_data"),
        (7, "int64", "int64", "int64_data"),
        (9, "bool", "bool", "int32_data"),
        (FLOAT16, "float16", "float16", "int32_data"),
        (11, "double", "float64", "double_data"),
        (12, "uint32", "uint32", "uint64_data"),
        (13, "uint64", "uint64", "uint64_data"),
    ]
}


def element_type(code: int) -> ElementType:
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    known = classes().TensorProto.DataType
    if code and code in known.values():
        raise UnsupportedError(f"tensors of type {known.Name(code).lower()} are not supported")
    raise ModelError(f"{code} is not an element type")


def working_dtype(code: int) -> np.dtype:
    """The type in which values of this ONNX type are computed."""
    return FLOAT32 if code in (FLOAT16, BFLOAT16) else element_type(code).dtype


class Span(NamedTuple):
    """A run of bytes in an open file."""

    stream: BinaryIO
    start: int
    length: int


class TensorReader:
    """Decodes the tensors of the model at `path`, which is None for a model given as bytes.

    `data_directory` replaces the model's own directory in the search for external data.
    """

    def __init__(self, path: Path | None, data_directory: Path | None = None) -> None:
        self.four_bit_names: set[str] = set()  # of the tensors read so far
        directories = [data_directory] if data_directory else [path.parent] if path else []
        self._search_directories = [Path(os.path.realpath(directory)) for directory in directories]
        if path and not data_directory:
            self._search_directories.append(Path(os.path.realpath(path)).parent)

    def read(self, tensor: Message, raw: Span | None = None) -> np.ndarray:
        """A new array. `raw` stands for raw data that was left in the file."""
        try:
            return self._decode(tensor, raw)
        except (ModelError, ShapeError) as error:
            raise ModelError(f"tensor {text(tensor.name)!r}: {error}") from None

    def _decode(self, tensor: Message, raw: Span | None) -> np.ndarray:
        code, shape = tensor.data_type, checked_shape(tensor.dims)
        _, stored, field = element_type(FLOAT16 if code == BFLOAT16 else UINT8 if code in FOUR_BIT_TYPES else code)
        count = -(-prod(shape) // 2) if code in FOUR_BIT_TYPES else prod(shape)  # of stored elements
        if code in (FLOAT16, BFLOAT16):
            stored = np.dtype(np.uint16)  # the bits
        if tensor.data_location == EXTERNAL:
            flat = self._read_external(tensor, stored, count)
        elif raw or tensor.HasField("raw_data"):
            data = b"" if raw else tensor.raw_data
            flat = _read_span(raw or Span(io.BytesIO(data), 0, len(data)), stored, count)
        else:
            flat = np.array(getattr(tensor, field), field.removesuffix("_data").replace("float", "float32"))
            if flat.size != count:
                raise ModelError(f"shape {shape} needs {count} elements, but there are {flat.size}")
            flat = flat.astype(stored, copy=False)
        if code == FLOAT16:
            flat = flat.view(np.float16).astype(FLOAT32)
        elif code == BFLOAT16:
            flat = widen_bfloat16(flat)
        elif code in FOUR_BIT_TYPES:  # the low half of a byte comes first; the right shift extends the sign
            flat = (np.stack([flat << 4, flat], -1).view(FOUR_BIT_TYPES[code]) >> 4).ravel()[: prod(shape)]
            self.four_bit_names.add(tensor.name)
        return flat.reshape(shape)

    def _read_external(self, tensor: Message, dtype: np.dtype, count: int) -> np.ndarray:
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        path = self._data_path(entries.get("location", ""))
        numbers = entries.get("offset", "0"), entries.get("length", "0")
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise ModelError(f"offset and length in {path} must be numbers, got {numbers}")
        start, length = int(numbers[0]), int(numbers[1]) or count * dtype.itemsize  # 0 stands for the tensor's size
        try:
            with open(path, "rb") as stream:
                if (size := stream.seek(0, os.SEEK_END)) < start + length:
                    raise ModelError(f"the data file {path} is too short: it has {size} bytes of {start + length}")
                return _read_span(Span(stream, start, length), dtype, count)
        except OSError as error:
            raise FileError(f"cannot read the model's data file {path}: {error.strerror}") from None

    def _data_path(self, location: str) -> Path:
        if not self._search_directories:
            raise ModelError(f"its data is in the file {location!r}, so the model must be loaded by its path")
        if "\0" in location or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise ModelError(f"the data path {location!r} leaves the model's folder")
        allowed = [*self._search_directories, *_list_hub_blob_stores(self._search_directories[0])]
        for directory in self._search_directories:
            path = directory / location
            if not any(map(Path(os.path.realpath(path)).is_relative_to, allowed)):
                raise ModelError(f"the data path {location!r} is a link that leaves the model's folder")
            if os.path.isfile(path):
                return path
        raise FileError(f"the model's data file {self._search_directories[0] / location} is missing")


def _list_hub_blob_stores(directory: Path) -> list[Path]:
    """Return the directories that files link into, if `directory` is in a snapshot of the Hugging Face cache.

    A snapshot is CACHE/models--OWNER--NAME/snapshots/REVISION. A file's contents are in its repository's `blobs`, or
    under CACHE/blobs, which all repositories share. The stores are not resolved, so a link by that name allows nothing.
    """
    repositories = [path.parent for path in directory.parents if path.match("*--*/snapshots")]
    return [root / "blobs" for repository in repositories for root in (repository, repository.parent)]


def _read_span(span: Span, dtype: np.dtype, count: int) -> np.ndarray:
    if span.length != count * dtype.itemsize:
        raise ModelError(f"{count} elements need {count * dtype.itemsize} bytes, but there are {span.length}")
    check_available(span.length)
    data = np.empty(span.length, np.uint8)
    span.stream.seek(span.start)
    if span.stream.readinto(data) != span.length:  # type: ignore[attr-defined]
        raise ModelError("the file was truncated while it was read")
    return data != 0 if dtype.kind == "b" else data.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
