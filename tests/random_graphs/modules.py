"""Random modules that both PyTorch and blockdnn can build.

A step is a Python expression in the values `v[i]`, the layers `m[i]`, `F` and the library `lib`.
"""

import torch

from .common import CHANNEL_COUNTS, MAX_ELEMENTS


def sample_upsampling(choose):
    scale_factor, mode = choose([2, 2, 1.5, 0.5, 0.7, 1.1]), choose(["nearest", "bilinear", "bicubic"])
    if (scale_factor, mode) == (1.1, "bicubic"):  # PyTorch fails its own gradcheck where this leaves the size unchanged
        scale_factor = 1.5
    return f"Upsample({scale_factor=}, {mode=})"


def sample_layer(choose, channels):
    """The source text of a random layer for an image with `channels` channels."""
    filters = choose([channels, channels, choose(CHANNEL_COUNTS)])
    groups = choose([g for g in range(1, channels + 1) if channels % g == 0])
    kernel, stride, bias = choose([3, 3, 3, 5, 7, 2]), choose([1, 1, 2]), choose([True, False])
    general = (
        f"({choose([1, 2, 3, 4])}, {choose([1, 3, 5, 7])}), ({choose([1, 2, 3])}, {choose([1, 2])}), "
        f"({choose([0, 1, 2])}, {choose([0, 1, 3])})"
    )
    activation = choose(
        [
            "ReLU()",
            "ReLU(True)",
            "ReLU6(True)",
            "SiLU()",
            "SiLU(True)",
            "GELU()",
            "Hardswish(True)",
            "LeakyReLU(0.1, True)",
            "Mish()",
            "ELU()",
            "Tanh()",
            "Sigmoid()",
            "Hardsigmoid()",
            "Softplus()",
        ]
    )
    return "nn." + choose(
        [f"Conv2d({channels}, {filters}, 1, {choose([1, 1, 1, 2])}, bias={bias})"] * 3
        + [f"Conv2d({channels}, {filters}, {kernel}, {stride}, {kernel // 2}, bias={bias})"] * 3
        + [
            f"Conv2d({channels}, {channels * choose([1, 1, 2])}, {kernel}, {stride}, {kernel // 2}, "
            f"groups={channels}, bias={bias})"
        ]
        * 2
        + [f"BatchNorm2d({channels}, eps=1e-2, affine={choose([True, True, False])})"] * 3
        + [activation] * 4
        + [
            f"Sequential(nn.Conv2d({channels}, {choose([filters, 64, 96])}, 1, bias={bias}), nn.LazyNorm, "
            f"nn.{activation})",
            f"Sequential(nn.Conv2d({channels}, {filters}, 3, padding=1, bias={bias}), nn.LazyNorm)",
            f"Conv2d({channels}, {groups * choose([1, 2, 3, 8])}, {general}, {choose([1, 2])}, {groups}, "
            f"padding_mode={choose(['zeros', 'zeros', 'reflect', 'replicate', 'circular'])!r})",
            f"ConvTranspose2d({channels}, {groups * choose([1, 2, 3, 8])}, {choose([2, 3, 4])}, 2, {choose([0, 1])}, "
            f"{choose([0, 1])}, {groups})",
            f"ConvTranspose2d({channels}, {filters}, {general})",
            f"GroupNorm({groups}, {channels}, eps=1e-2)",
            f"InstanceNorm2d({channels}, eps=1e-2, affine={bias})",
            f"PReLU({choose([1, channels])})",
            "MaxPool2d(2)",
            f"MaxPool2d(3, {stride}, 1, ceil_mode={bias})",
            "AvgPool2d(2)",
            f"AvgPool2d(3, {stride}, 1, ceil_mode={bias}, count_include_pad={choose([True, False])})",
            f"Adaptive{choose(['Avg', 'Avg', 'Max'])}Pool2d({choose([1, 1, 2, (3, 5)])})",
            sample_upsampling(choose),
            choose(
                [
                    "PixelShuffle(2)",
                    "PixelUnshuffle(2)",
                    "ZeroPad2d((1, 0, 2, 1))",
                    "ReflectionPad2d(1)",
                    "Softmax(1)",
                    "LogSoftmax(1)",
                    "LocalResponseNorm(3)",
                ]
            ),
        ]
    )


def sample_expression(choose, x, y, channels):
    start = choose([0, 1, 3, 8, channels // 2])
    return choose(
        [f"{x} + {y}"] * 5
        + [f"lib.cat([{x}, {y}], 1)"] * 3
        + [f"{x} * {y}"] * 2
        + [f"{x}.add_({y})", f"iadd({x}, {y})"] * 2
        + [
            f"{x} - {y}",
            f"{x}.mul_({y})",
            f"{x}.relu_()",
            f"{x}.mul_(0.5)",
            f"{x} / ({y} * {y} + 1)",
            f"{x} * 2 + 1",
            f"{x}.clamp(-0.5, 1)",
            f"{x}.clone()",
            f"{x} * {y}.mean((2, 3), keepdim=True).sigmoid()",
            f"{x} - {x}.mean(1, keepdim=True)",
            f"{x} * {y}.detach()",
            f"{x}[:, {start}:]",
            f"{x}[:, :{start}]",
            f"{x}[:, :, 1:, ::2]",
            f"{x}.chunk(2, 1)[{choose([0, 1])}]",
            f"{x}[:, [0, {start}, 0]]",
            f"lib.cat([{x}, {y}, {x}], {choose([0, 1, 2, 3])})",
            f"{x}.transpose(2, 3)",
            f"{x}.permute(0, 3, 1, 2)",
            f"{x}.flip({choose([1, 3])})",
            f"{x}.roll(1, {choose([1, 2])})",
            f"{x}.amax({choose([1, (2, 3)])}, keepdim=True)",
            f"{x}.sum({choose([0, 1, 2])}, keepdim=True)",
            f"{x}.var((2, 3), keepdim=True)",
            f"{x}.cumsum({choose([1, 3])})",
            f"{x}.expand_as({y})",
            f"{x}.repeat(1, 2, 1, 1)",
            f"{x}.reshape({x}.size(0), 2, -1, *{x}.shape[2:]).transpose(1, 2).reshape({x}.shape)",
            f"F.layer_norm({x}.permute(0, 2, 3, 1), ({channels},), eps=1e-2).permute(0, 3, 1, 2)",
            f"F.interpolate({x}, size={y}.shape[2:], mode='bilinear')",
            f"({x} @ {y}.transpose(2, 3)) * 0.1",
            f"assign({x}, (slice(None), slice(0, {start})), {y}[:, :{start}] * 2)",
            f"F.pad({x}, (1, -1, 0, 2))",
        ]
    )


def add_in_place(x, y):
    x += y
    return x


def assign_slice(x, index, y):
    x[index] = y
    return x


def evaluate_step(library, expression, values, layers):
    scope = {
        "lib": library,
        "F": library.nn.functional,
        "v": values,
        "m": layers,
        "iadd": add_in_place,
        "assign": assign_slice,
    }
    return eval(expression, scope)


def create_module(library, layer_sources, expressions, output_indices):
    class RandomModule(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = library.nn.ModuleList([eval(source, {"nn": library.nn}) for source in layer_sources])

        def forward(self, x):
            values = [x * 1]
            for expression in expressions:
                values.append(evaluate_step(library, expression, values, self.layers))
            return tuple(values[index] for index in output_indices)

    return RandomModule()


def generate_module(generator):
    """Layer sources, expressions, output indices and an input shape that PyTorch can differentiate."""
    choose, max_size = generator.choice, generator.choice([6, 12, 20, 20, 36, 64])
    shape = (
        choose([1, 2, 2, 3, 4]),
        choose(CHANNEL_COUNTS[:19]),
        *(generator.randint(max_size * 2 // 3, max_size) for _ in range(2)),
    )
    layer_sources, layers, expressions, step_count = [], [], [], generator.randint(3, 14)
    values = [torch.zeros(shape)]
    for _ in range(10 * step_count):
        index = len(values) - 1 if generator.random() < 0.75 else generator.randrange(len(values))
        channels, source = values[index].shape[1], None
        if generator.random() < 0.55:
            source, expression = sample_layer(choose, channels), f"m[{len(layers)}](v[{index}])"
            if "LazyNorm" in source:
                source = source.replace("LazyNorm", f"BatchNorm2d({source.split(', ')[1]}, eps=1e-2)")
        else:
            similar = [i for i, y in enumerate(values) if y.shape[2:] in (values[index].shape[2:], (1, 1))]
            expression = sample_expression(choose, f"v[{index}]", f"v[{choose(similar)}]", channels)
        try:
            layer = [eval(source, {"nn": torch.nn})] if source else []
            with torch.no_grad():
                y = evaluate_step(torch, expression, values, layers + layer)
        except (RuntimeError, ValueError, IndexError):
            continue
        if 0 < y.numel() <= 3 * MAX_ELEMENTS and y.shape[1] <= 200:
            values.append(y), expressions.append(expression)
            layers, layer_sources = layers + layer, layer_sources + [source] * len(layer)
        if len(expressions) == step_count:
            break
    unused = [
        i
        for i in range(len(values))
        if not any(f"v[{i}]" in expression for expression in expressions) or generator.random() < 0.05
    ]
    return layer_sources, expressions, unused, shape
