"""Damaged models: a result or an error of the library's own, never a crash, a hang or another exception."""

import random
import re
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_cases import CASES
from onnx_support import load, make_model, noise
from test_idioms import CASES as IDIOM_CASES
from test_idioms import CONSTANTS, X

import blockdnn as bd
from blockdnn.engine import errors
from blockdnn.onnx.handlers import HANDLERS

IDIOMS = [
    (body, {name: data for name, data in ({"x": X} | CONSTANTS).items() if name in re.findall(r"\w+", body)}, 20)
    for body, _ in IDIOM_CASES
]
INTEGERS = (-(2**63), -(2**40), -9, -2, -1, 0, 1, 2, 3, 5, 17, 2**40, 2**63 - 1)
FLOATS = (-np.inf, -1e30, -1.0, 0.0, 1e-30, 0.5, 3.0, 1e30, np.inf, np.nan)
DTYPES = ("float32", "float64", "float16", "int64", "int32", "uint8", "uint64", "bool")


def damaged_array(rng, array):
    match rng.randrange(4):
        case 0:
            with np.errstate(all="ignore"):
                return array.astype(rng.choice(DTYPES))
        case 1:
            return np.ones([rng.choice((0, 1, 2, 3, 5)) for _ in range(rng.randrange(6))], array.dtype)
        case 2 if array.ndim:
            return array.take(np.zeros(rng.randrange(4) if array.size else 0, int), rng.randrange(array.ndim))
    array = array.copy()
    if array.size and array.dtype in ("float32", "int64"):
        array.flat[rng.randrange(array.size)] = rng.choice(FLOATS if array.dtype == "float32" else INTEGERS)
    return array


def damage_attribute(rng, attribute):
    attribute.i, attribute.f, attribute.s = rng.choice(INTEGERS), rng.choice(FLOATS), attribute.s[: rng.randrange(12)]
    if attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(INTEGERS)
    elif rng.random() < 0.5:
        attribute.ints.append(1)
    else:
        del attribute.ints[-1:]


def damage(rng, model, feed):
    graph = model.graph
    node = rng.choice(graph.node)
    names = [
        "",
        *feed,
        *(tensor.name for tensor in graph.initializer),
        *(name for n in graph.node for name in n.output),
    ]
    match rng.randrange(9):
        case 0 | 1 if node.attribute:
            damage_attribute(rng, rng.choice(node.attribute))
        case 2 | 3 if graph.initializer:
            tensor = rng.choice(graph.initializer)
            tensor.CopyFrom(numpy_helper.from_array(damaged_array(rng, numpy_helper.to_array(tensor)), tensor.name))
        case 4:
            start = rng.randrange(len(node.input) + 1)
            node.input[start : start + rng.randrange(2)] = rng.choices(names, k=rng.randrange(2))
        case 5:
            node.op_type = rng.choice(sorted(HANDLERS))
            del node.attribute[:]
        case 6:
            model.opset_import[0].version = rng.randrange(5, 30)
        case _:
            port = rng.choice(graph.input)
            feed[port.name] = damaged_array(rng, feed[port.name])
            port.type.tensor_type.ClearField("shape")
            port.type.tensor_type.elem_type = numpy_helper.from_array(feed[port.name]).data_type


def mutant(seed):
    rng = random.Random(seed)
    body, operands, opset = rng.choice(CASES if rng.random() < 0.8 else IDIOMS)
    model, feed = make_model(body, opset, **operands)
    for _ in range(rng.randint(1, 2)):
        damage(rng, model, feed)
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.15:
        data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
    return bytes(data), feed


@pytest.mark.parametrize("first_seed", range(0, 4000, 500))
def test_mutants_run_or_are_refused(first_seed, monkeypatch):
    monkeypatch.setattr("blockdnn.engine.memory.available_memory", lambda: 2**27)  # some ask for gigabytes, validly
    ran = 0
    for seed in range(first_seed, first_seed + 500):
        data, feed = mutant(seed)
        with suppress(bd.Error):
            bd.load(data).run(feed)
            ran += 1
    assert 50 < ran < 450


def test_every_truncation_is_refused():
    data = make_model("y = Conv(x, w)", x=(1, 1, 3, 3), w=(2, 1, 2, 2))[0].SerializeToString()
    for length in range(2, len(data)):
        with pytest.raises(errors.ModelError, match="truncated"):
            bd.load(data[:length])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b); b = Relu(a); y = Relu(b)", "cycle"),
        ("y = Add(x, nowhere)", "'nowhere' is used, but nothing defines it"),
        ("y = Relu(x); y = Neg(x)", "'y' is computed twice"),
        ("y = Conv(x)", r"y \(Conv\): input 1 \(weight\) is missing"),
        ("y = Conv<strides=[0, 1]>(x, w)", "strides must be integers from 1"),
        ('y = Conv<group="two">(x, w)', "'group' must be of type INT"),
        ("y = Conv<shuffle=1>(x, w)", "'shuffle' is not supported"),
        ("y = Conv<kernel_shape=[2, 2]>(x, w)", "does not fit weights"),
        ("f = Flatten(x); y = Conv(f, w)", "expected an input with 4 axes"),
        ("y = MaxPool(x)", "'kernel_shape' is missing"),
        ("y = Softmax<axis=4>(x)", "axis 4 is out of range"),
        ("y = Gather(x, huge)", "index 1099511627776 is out of range"),
        ("y = Tile(x, huge)", "no tensor can have shape"),
        ("y = Tile(x, large)", "memory|bytes|GB"),
    ],
)
def test_errors_name_the_cause(body, message):
    model, _ = make_model(body, x=(1, 3, 4, 4), w=(2, 3, 3, 3), huge=[2**40] * 4, large=[2**10] * 4)
    with pytest.raises(bd.Error, match=message):
        load(model)(noise(1, 3, 4, 4))


def test_absurd_tensor_sizes_are_refused_before_any_allocation():
    model, _ = make_model("y = Add(x, w)", x=(2,), w=(2,))
    for dims in ([2**40], [2**62, 2**62], [-2], [0, 2**62], [1] * 99):
        model.graph.initializer[0].dims[:] = dims
        with pytest.raises(errors.ModelError, match="tensor 'w'"):
            load(model)


@pytest.mark.parametrize(("calls_itself", "message"), [(True, "recursive"), (False, "at most 1000000")])
def test_functions_cannot_expand_without_bound(calls_itself, message):
    model, _ = make_model("y = local.F0(x)", x=(2,))
    for level in range(40):
        callee = "local.F0" if calls_itself else f"local.F{level + 1}" if level < 39 else "Relu"
        text = f'<domain: "local", opset_import: ["": 18]> F{level} (x) => (y) {{ t = {callee}(x) y = {callee}(t) }}'
        model.functions.append(onnx.parser.parse_function(text))
    with pytest.raises(bd.Error, match=message):
        load(model)
