"""The options that every way of making a graph takes."""

import os
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Real
from typing import Any

from .devices import BACKENDS, GPU_BACKENDS, Device, current_device, usable
from .errors import ArgumentError

CHOICES = {
    "algorithm": ("auto", "direct"),
    "backend": BACKENDS,
    "io_dtype": ("float32", "float16"),
    "mem_policy": ("keep", "free"),
    "precision": ("full", "tf32", "half"),
    "prefer": ("fastest", "limited_workspace", "no_workspace", "autotune"),
}
FORMATS = ("nchw", "nhwc")
SWITCHES = ("fuse", "layout_transform")
SWITCH_WORDS = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
VARIABLE = "BLOCKDNN_GRAPH_OPTIONS"


@dataclass(frozen=True)
class Options:
    """algorithm: "direct" turns Winograd off, and in training the folding of batch norms into weights.

    backend: "reference" runs every operator on plain NumPy or CuPy, unfused. "cudnn" and "cupy" are for a GPU,
        where "native" is the first of them that is installed.
    device: where the graph runs. With None it follows its inputs and parameters, or else the current device.
    fuse: False gives every operator a step of its own.
    layout_transform: False takes every result back to the plain layout.
    mem_policy: whether scratch memory is kept for the next call or freed after each.
    precision: "half" multiplies in 16 bits wherever that is faster. "tf32" lets a GPU multiply in TF32.
    prefer, workspace_mb_limit: how a GPU's convolutions are chosen, and the most scratch memory that one may use.
    io_dtype: "float16" gives float16 outputs, and float16 inputs and weights in saved files.
    input_formats, output_formats: the axis order of the caller's arrays, for a model that is NCHW inside.
        One format applies to every port with four axes; a sequence has one per port.
    """

    algorithm: str = "auto"
    backend: str = "native"
    device: str | None = None
    fuse: bool = True
    layout_transform: bool = True
    mem_policy: str = "keep"
    precision: str = "full"
    prefer: str = "fastest"
    workspace_mb_limit: float | None = None
    io_dtype: str = "float32"
    input_formats: str | tuple[str, ...] = "nchw"
    output_formats: str | tuple[str, ...] = "nchw"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            _check_choice(name, getattr(self, name), choices)
        if self.device is not None:
            object.__setattr__(self, "device", str(Device(self.device)))
        if (limit := self.workspace_mb_limit) is not None and not (isinstance(limit, Real) and limit >= 0):
            raise ArgumentError(f"workspace_mb_limit must be a number from 0 up, or None, got {limit!r}")
        for name in SWITCHES:
            if not isinstance(switch := getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, got {switch!r}")
        for name in ("input_formats", "output_formats"):
            if isinstance(formats := getattr(self, name), list | tuple):
                object.__setattr__(self, name, tuple(formats))
            else:
                formats = [formats]
            for entry in formats:
                _check_choice(name, entry, FORMATS)

    @property
    def alignment(self) -> int:
        """The number of channels in one block of the backend's layout."""
        from .cpu.isa import LANES  # the engine imports this module first

        return LANES if self.backend == "native" and self.device in (None, "cpu") else 1

    def behind_ports(self) -> "Options":
        """For a net whose ports have been adapted already."""
        return replace(self, input_formats="nchw", output_formats="nchw", io_dtype="float32")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """What `keywords` leaves out comes from the current device or else the environment, if it is set there."""
        options = _environment_defaults().moved_to(current_device(), pin_cpu=False)
        if keywords.get("device") is not None:
            options = options.moved_to(keywords["device"])
        options = options.changed(keywords)
        if options.backend in GPU_BACKENDS or options.device is not None:
            device = usable(Device(options.device or "cuda", engine=options.backend))
            options = replace(options, device=str(device))
        return options

    def moved_to(self, device: Device | str, pin_cpu: bool = True) -> "Options":
        """On `device`, with its engine if it has one. Without `pin_cpu`, the CPU leaves the device as it is."""
        device = device if isinstance(device, Device) else Device(device)
        if device.kind == "cpu" and not pin_cpu:
            return replace(self, backend=device.engine) if device.engine else self
        unfit = device.kind == "cpu" and self.backend in GPU_BACKENDS
        return replace(self, device=str(device), backend=device.engine or ("native" if unfit else self.backend))

    @lru_cache(64)  # noqa: B019  (every eager call on a GPU asks)
    def following(self, device: str, engine: str | None) -> "Options":
        """For work that names no device and finds itself on `device`, in a scope with this `engine`."""
        if self.device is not None:
            return self
        inherits = engine is not None and device != "cpu" and self.backend == "native"
        return replace(self, device=device, backend=str(engine) if inherits else self.backend)

    def changed(self, keywords: dict[str, Any]) -> "Options":
        names = [field.name for field in fields(self)]
        if "alignment" in keywords:
            raise ArgumentError("alignment follows from the backend and cannot be set")
        if unknown := keywords.keys() - names:
            raise ArgumentError(f"unknown option {', '.join(sorted(unknown))}; the options are {', '.join(names)}")
        return replace(self, **keywords)


def _environment_defaults() -> Options:
    """From text such as "backend=reference,fuse=false"."""
    keywords: dict[str, Any] = {}
    for entry in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
        name, _, word = map(str.strip, entry.partition("="))
        keywords[name] = SWITCH_WORDS.get(word.lower(), word) if name in SWITCHES else word
        if name == "workspace_mb_limit" and word.replace(".", "", 1).isdecimal():
            keywords[name] = float(word)
    try:
        return Options().changed(keywords)
    except ArgumentError as error:
        raise ArgumentError(f"{VARIABLE} must be name=value pairs with commas between them: {error}") from None


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
