"""torchvision's own classes, defined on either library. It imports neither torchvision nor PyTorch."""

import ast
import functools
import importlib.util
import warnings
from pathlib import Path

FILES = ("models/_utils.py", "ops/misc.py", "models/resnet.py", "models/mobilenetv2.py", "models/mobilenetv3.py")


def torchvision_on(library):
    """The files' classes and plain functions by name. Only what they import is replaced."""
    package = importlib.util.find_spec("torchvision")
    names = {"torch": library, "nn": library.nn, "partial": functools.partial, "warnings": warnings}
    names["_log_api_usage_once"] = lambda module: None
    found = {}
    for file in FILES:
        path = Path(package.origin).parent / file
        definitions = [
            node
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
            and not node.decorator_list
            and "Weights" not in node.name
        ]
        own = names | found | {"SElayer": found.get("SqueezeExcitation"), "Sequence": (list, tuple)}
        lazy_annotations = ast.parse("from __future__ import annotations").body
        exec(compile(ast.Module(lazy_annotations + definitions, []), path, "exec"), own)
        found |= {node.name: own[node.name] for node in definitions}
    return found
