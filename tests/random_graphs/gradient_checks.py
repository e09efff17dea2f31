"""Compares the outputs, gradients and buffers of a random module, eager and compiled, with PyTorch in float64."""

import random

import numpy as np
import torch

import blockdnn as bd
import blockdnn.nn.functional

from .common import RELATIVE_TOLERANCE, THREAD_COUNTS, InvalidCaseError, MismatchError, assert_close, require
from .modules import create_module, generate_module


def compute_gradients(module, function, x, convert):
    """Outputs, gradients and buffers after one backward pass of a fixed random projection of the outputs."""
    module.zero_grad()
    x = convert(x).requires_grad_()
    outputs, projections = function(x), np.random.default_rng(1)
    outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
    sum((y * convert(projections.standard_normal(tuple(y.shape), np.float32))).sum() for y in outputs).backward()
    results = {f"output {index}": y for index, y in enumerate(outputs)} | dict(module.named_buffers())
    results |= {
        f"gradient of {name}": p.detach() * 0 if p.grad is None else p.grad
        for name, p in [("input", x), *module.named_parameters()]
    }
    return {name: np.array(tensor.detach().numpy(), float) for name, tensor in results.items()}


def record_norm_inputs(module):
    """Return a list that collects the inputs of group and instance norms, with their versions.

    Overwriting one is an error, which PyTorch misses if the input is not contiguous: it then saves a copy.
    """
    records = []
    for layer in module.modules():
        if isinstance(layer, torch.nn.GroupNorm | torch.nn.InstanceNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: records.append((inputs[0], inputs[0]._version)))
    return records


def check_gradients(seed, data_seed):
    torch.manual_seed(seed)
    *definition, shape = generate_module(generator := random.Random(seed))
    reference, noise = create_module(torch, *definition), np.random.default_rng(data_seed)
    state = {
        name: tensor + 0.1 * torch.rand(tensor.shape) if tensor.is_floating_point() else tensor.clone()
        for name, tensor in reference.state_dict().items()
    }
    frozen = {name for name, _ in reference.named_parameters() if generator.random() < 0.1}
    eval_layers = [index for index in range(len(reference.layers)) if generator.random() < 0.1]
    x = noise.standard_normal(shape, np.float32)

    norm_inputs = record_norm_inputs(reference)

    def prepare_module(module):
        module.load_state_dict(state)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for index in eval_layers:
            module.layers[index].eval()
        return module

    try:
        single = compute_gradients(
            prepare_module(reference),
            reference,
            x + np.float32(1e-6) * noise.standard_normal(shape, np.float32),
            torch.tensor,
        )
        expected = compute_gradients(
            prepare_module(reference.double()), reference, x, lambda array: torch.tensor(array).double()
        )
    except (RuntimeError, ValueError) as error:
        raise InvalidCaseError(str(error)[:100]) from None
    require(all(tensor._version == version for tensor, version in norm_inputs))
    require(all(np.isfinite(y).all() for y in expected.values()))
    for variant in ("eager", "compiled"):
        results = []
        for thread_count in (1, generator.choice(THREAD_COUNTS[1:])):
            module = prepare_module(create_module(bd, *definition))
            with bd.threads(thread_count):
                results.append(
                    compute_gradients(module, module if variant == "eager" else bd.compile(module), x, bd.tensor)
                )
        assert_close(f"{variant} thread bit equality", *results)
        for name, y in expected.items():
            if results[0][name].shape != y.shape:
                raise MismatchError(variant, f"{name} has shape {results[0][name].shape}, expected {y.shape}")
            error, reference_error, scale = (
                np.sqrt(np.mean(np.square(e))) for e in (results[0][name] - y, single[name] - y, y)
            )
            if (
                not error
                <= (3e-3 if "gradient" in name else RELATIVE_TOLERANCE) * max(scale, 0.05) + 30 * reference_error
            ):
                raise MismatchError(
                    variant,
                    f"{name} RMS error {error:.3g}, RMS {scale:.3g}, PyTorch float32 error {reference_error:.3g}",
                )
