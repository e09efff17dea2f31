"""safetensors files as NumPy arrays. The library validates files; this adds bfloat16 and writing to an open file."""

import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from .engine.errors import UnsupportedError
from .raw_data import raw_bytes, widen_bfloat16

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8  # a file is the length of its JSON header, that header, and the tensors' bytes without gaps
MAX_HEADER_BYTES = 100_000_000  # the library reads no more
NUMPY_TYPES = {"BOOL", "F16", "F32", "F64", *(f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64))}


def read_safetensors(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and the metadata. bfloat16 is widened to float32, which is exact."""
    from safetensors import safe_open

    with open(path, "rb") as stream, safe_open(path, "np") as file:
        header = json.loads(stream.read(int.from_bytes(stream.read(LENGTH_BYTES), "little")))
        metadata, data_start, arrays = header.pop(METADATA_KEY, None) or {}, stream.tell(), {}
        for name, entry in sorted(header.items()):
            if entry["dtype"] in NUMPY_TYPES:
                arrays[name] = file.get_tensor(name)
            elif entry["dtype"] == "BF16":
                start, end = entry["data_offsets"]
                stream.seek(data_start + start)
                arrays[name] = widen_bfloat16(np.frombuffer(stream.read(end - start), "<u2")).reshape(entry["shape"])
            else:
                raise UnsupportedError(f"{path}: tensor {name!r} has the unsupported dtype {entry['dtype']}")
    return arrays, metadata


def write_safetensors(stream: BinaryIO, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """The library would copy all arrays into memory, or write a temporary file that a killed process leaves behind."""
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {METADATA_KEY: metadata}
    offset = 0
    for name, array in ordered:
        dtype = "BOOL" if array.dtype.kind == "b" else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (offset, offset := offset + array.nbytes)}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(
            f"a safetensors header holds at most {MAX_HEADER_BYTES} bytes, got {len(text)}; save long lists as arrays"
        )
    stream.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    stream.writelines(raw_bytes(array).data for _, array in ordered)
