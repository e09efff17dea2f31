"""Checkpoints: nested dicts of tensors and plain values, in one safetensors file.

Each tensor is stored under its dotted path, so a bare state_dict is an ordinary weights file. The nesting and the
plain values are JSON in the file's metadata. Loading runs no code.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .engine.arrays import packed_array
from .engine.errors import DTypeError, FileError, ModelError
from .engine.resident import is_on_gpu
from .safetensors_io import METADATA_KEY, read_safetensors, write_safetensors
from .tensors import as_tensor, to_array
from .writing import replacing

STRUCTURE = "structure"  # the key in the metadata
STRUCTURE_PREFIXES = ('{"dict": [', '{"list": [', '{"tuple": [', '{"tensor": "')  # of those that can hold tensors


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, strings and None, in dicts, lists and tuples. A failure leaves `path` as it was."""
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encoded(obj, "", arrays))
    with replacing(Path(path)) as stream:
        write_safetensors(stream, arrays, {STRUCTURE: structure, "format": "pt"})


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote. Any other safetensors file gives a dict of its tensors.

    Tensors cannot hold float64, so those values come back as NumPy arrays.
    """
    from safetensors import SafetensorError

    try:
        arrays, metadata = read_safetensors(path)
        tensors = {name: x if x.dtype == np.float64 else as_tensor(x) for name, x in arrays.items()}
        return _restore_structure(tensors, metadata)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(
            f"{path} is damaged or is not a safetensors checkpoint ({error}). "
            "Read a PyTorch checkpoint with torch.load, and pass its state_dict on"
        ) from None


def _restore_structure(tensors: dict[str, Any], metadata: Mapping[str, str]) -> Any:
    """Other programs may use the same metadata key, or add tensors to a checkpoint. Then `tensors` is the result."""
    structure = metadata.get(STRUCTURE)
    if structure is None or (tensors and not structure.startswith(STRUCTURE_PREFIXES)):
        return tensors
    unused = dict(tensors)
    restored = _decoded(json.loads(structure), unused)
    return tensors if unused else restored


def _encoded(item: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    def inner(key: Any, value: Any) -> Any:
        return _encoded(value, f"{path}.{key}" if path else str(key), arrays)

    if isinstance(item, np.generic):
        item = item.item()
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
        return {"dict": [[key, inner(key, value)] for key, value in item.items()]}
    if isinstance(item, list | tuple):
        return {"list" if isinstance(item, list) else "tuple": [inner(*entry) for entry in enumerate(item)]}
    if not hasattr(item, "__array__"):
        hint = "; save its state_dict()" if hasattr(item, "state_dict") else ""
        raise DTypeError(f"a checkpoint cannot hold the {type(item).__name__} at {path or 'its top'}{hint}")
    while path in arrays or path in ("", METADATA_KEY):
        path += "_"
    arrays[path] = _convert_losslessly(item, path)
    return {"tensor": path}


def _convert_losslessly(item: Any, path: str) -> np.ndarray:
    """Return a host array with the exact values of `item`. `to_array` alone would narrow float64."""
    if hasattr(item, "is_floating_point") or is_on_gpu(item):
        if not str(item.dtype).endswith("float64"):
            return to_array(item, what=path)
        item = item.detach().cpu() if hasattr(item, "detach") else item.get()  # PyTorch or CuPy
    if (array := packed_array(item, None, path)).itemsize > 8:
        raise DTypeError(f"a checkpoint cannot hold the {array.dtype} array at {path}; convert it to float64")
    return array


def _decoded(item: Any, tensors: dict[str, Any]) -> Any:
    """Each tensor that `item` names is removed from `tensors`."""
    if not isinstance(item, dict):
        return item
    ((kind, contents),) = item.items()
    if kind == "tensor":
        return tensors.pop(contents)
    if kind == "dict":
        return {key: _decoded(value, tensors) for key, value in contents}
    return {"list": list, "tuple": tuple}[kind](_decoded(value, tensors) for value in contents)
