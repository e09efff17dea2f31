"""Adapts a graph's inputs and outputs to the arrays that its caller has."""

from dataclasses import replace

import numpy as np

from ..errors import ArgumentError, ShapeError
from ..ir import Net, Node, Port, Value
from ..ops import Cast, Op, Spec, Transpose
from ..ops.base import FLOAT32, Shape

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class ImageTranspose(Transpose):
    """Unless `required`, it leaves tensors alone that do not have four axes."""

    required: bool = False

    def order(self, rank: int) -> Shape:
        return self.perm if rank == 4 else tuple(range(rank))

    def infer(self, x: Spec) -> Spec:
        if len(x.shape) != 4 and self.required:
            raise ShapeError(f'the format "nhwc" needs four axes, got shape {x.shape}')
        return super().infer(x) if len(x.shape) == 4 else Spec(x.shape, x.dtype)


def channels_last(ports: tuple[Port, ...], formats: str | tuple[str, ...], option: str) -> list[bool]:
    if isinstance(formats, str):
        return [formats == "nhwc"] * len(ports)
    if len(formats) != len(ports):
        raise ArgumentError(f"{option} needs one entry for each of {[port.name for port in ports]}, got {formats}")
    return [entry == "nhwc" for entry in formats]


def _as_seen(port: Port, value: Value) -> Port:
    shape = port.shape and (tuple(port.shape[axis] for axis in TO_NHWC) if len(port.shape) == 4 else port.shape)
    return replace(port, value=value, shape=shape)


def adapt_ports(
    net: Net, input_formats: str | tuple[str, ...], output_formats: str | tuple[str, ...], io_dtype: str = "float32"
) -> Net:
    """Transposes for channels-last ports, and a cast so that uint8 images can feed float32 inputs as they are.

    Ports that are float32 inside are `io_dtype` outside.
    """
    outer = np.dtype(io_dtype)
    before: list[Node] = []
    inputs, outputs, after = [], [], []

    def feed(op: Op, port: Port) -> Value:
        before.insert(0, Node(op, (source := Value(port.name),), (port.value,), f"input {port.name!r}"))
        return source

    for port, last in zip(net.inputs, channels_last(net.inputs, input_formats, "input_formats")):
        if port.dtype == FLOAT32:
            port = replace(port, value=feed(Cast(FLOAT32), port), dtype=outer)
        if last:
            port = _as_seen(port, feed(ImageTranspose(TO_NCHW, not isinstance(input_formats, str)), port))
        inputs.append(port)
    for port, last in zip(net.outputs, channels_last(net.outputs, output_formats, "output_formats")):
        if last:
            op, value = ImageTranspose(TO_NHWC, not isinstance(output_formats, str)), Value(port.name)
            after.append(Node(op, (port.value,), (value,), f"output {port.name!r}"))
            port = _as_seen(port, value)
        if port.dtype == FLOAT32 != outer:
            after.append(Node(Cast(outer), (port.value,), (value := Value(port.name),), f"output {port.name!r}"))
            port = replace(port, value=value, dtype=outer)
        outputs.append(port)
    return replace(net, inputs=tuple(inputs), outputs=tuple(outputs), nodes=(*before, *net.nodes, *after))
