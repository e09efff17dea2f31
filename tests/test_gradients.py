"""Gradients of every layer, tensor method and loss against PyTorch's, eager and compiled."""

import numpy as np
import pytest
from against_torch import assert_layers_train_alike, assert_same_gradients, evaluate, noise, twins
from test_layers import FUNCTIONS, IMAGE, LAYERS
from test_tensors import EXPRESSIONS, STATEMENTS, X, Y

MORE_EXPRESSIONS = [
    *("x * x + x", "x.abs() ** y", "x ** 3", "x.relu() ** 0", "x % (y.abs() + 1)", "x.sin() * y.cos()", "x.erf()"),
    *("x.abs().log1p()", "x.expm1()", "x.floor() + x.sign()", "x.relu().clamp(0, 1)", "x.round().clamp(-1, 1) * x"),
    *("(x * 0).clamp(0, 1)", "lib.max(x * 0, y * 0)", "lib.min(x, y)", "(x * 0).amax(1)", "(x * 0).max(1)", "x.amin()"),
    *("x.norm()", "x.norm(1, 1)", "x.norm(3, (2, 3), True)", "(x * 0).norm()", "x.logsumexp(1)", "x.log_softmax(2)"),
    *("y @ y", "y @ x.transpose(2, 3)", "x @ x[0, 0].t()", "x.gather(1, x.argmax(1, keepdim=True))", "x[:, [0, 0, 1]]"),
    *("x * x.detach()", "(x, x, y)", "x.chunk(2, 3)[1]", "lib.cat([x])", "x.split(9)", "x[:0].sum() + y"),
]
MORE_STATEMENTS = [
    "x = x * 2; x *= x.tanh()",
    "x.mul_(x.clone())",
    "F.silu(x, True); x += 1; F.hardswish(x, True)",
    "x = F.relu6(x); x += 1",
    "z = x.view(-1); x.mul_(y); x = z * 2",
    "z = x[0]; x[:, 1].mul_(y); x = z",
    "z = lib.zeros(2, 5); w = z[1]; z += y; x = w * x",
    "z = x.detach() * 2; z += x; x = z",
    "z = (x * 2).detach(); z += y; x = z",
    "z = x * 1; z.zero_(); x = z + x",
    "x[0, 1] = 3",
    "with lib.no_grad():\n z = x * 2; z.relu_()\nx = x * z",
    "with lib.no_grad():\n z = x.clone()\nx = x * z",
]
# A graph cannot hold these: they change a tensor without telling its gradient, or index by values.
EAGER_STATEMENTS = [
    "z = x.detach(); z.zero_()",
    "x.data.clamp_(-0.5, 0.5)",
    "with lib.no_grad():\n x.mul_(2)\nx = x * x",
    "x[x < 0] = 0",
    "x = x[x > 1]",
]
LOSSES = [
    "F.cross_entropy(x, c)",
    "F.cross_entropy(x[:, :, 0, 0], c[:, 0, 0], label_smoothing=0.2)",
    "F.cross_entropy(x[0, :, 0, 0], c[0, 0, 0])",
    "nn.CrossEntropyLoss(w, ignore_index=1, label_smoothing=0.1)(x, c)",
    "nn.CrossEntropyLoss(w, reduction='none')(x, lib.where(c == 2, -100, c))",
    "nn.CrossEntropyLoss(w, label_smoothing=0.3)(x, t.softmax(1))",
    "nn.NLLLoss(reduction='sum')(x, c)",
    *(f"nn.{name}(x, t)" for name in ("MSELoss()", "L1Loss(reduction='sum')", "SmoothL1Loss(beta=0.5)")),
    *(f"nn.{name}(x, t)" for name in ("SmoothL1Loss(beta=0.0)", "HuberLoss('none', 2.0)")),
    "nn.BCELoss(w.view(3, 1, 1))(x.sigmoid(), t.sigmoid())",
    "nn.BCEWithLogitsLoss(pos_weight=w.view(3, 1, 1))(x * 40, t.sigmoid())",
    "nn.KLDivLoss(reduction='batchmean')(x.log_softmax(1), t.softmax(1))",
    "F.kl_div(x, t, reduction='sum', log_target=True)",
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("source", "shape"), LAYERS)
@pytest.mark.parametrize("training", [True, False])
def test_layer(source, shape, training):
    ours, theirs = twins(lambda library: evaluate(f"nn.{source}", library).train(training))
    assert_layers_train_alike(ours, theirs, noise(*shape) * 3 + 1)


@pytest.mark.parametrize("source", FUNCTIONS)
def test_function(source):
    assert_same_gradients(lambda library, x: evaluate(source, library, x=x), noise(*IMAGE))


@pytest.mark.parametrize("source", EXPRESSIONS + MORE_EXPRESSIONS)
def test_expression(source):
    assert_same_gradients(lambda library, x, y: evaluate(source, library, x=x, y=y), X, Y)


@pytest.mark.parametrize("source", dict.fromkeys(STATEMENTS + MORE_STATEMENTS + EAGER_STATEMENTS))
def test_in_place_change(source):
    def execute(library, x, y):
        names = {"lib": library, "F": library.nn.functional, "x": x, "y": y}
        exec(source.replace("x.chunk(2, 3)", "x[..., :3], x[..., 3:]"), names)  # PyTorch refuses to change a chunk
        return names["x"]

    assert_same_gradients(execute, X, Y, compiled=source not in EAGER_STATEMENTS)


@pytest.mark.parametrize("source", LOSSES)
def test_loss(source):
    def loss(library, x, t, c):
        return evaluate(source, library, x=x, t=t, c=c, w=library.tensor([0.5, 2.0, 1.0]))

    assert_same_gradients(loss, X, noise(*X.shape, seed=2), np.random.default_rng(0).integers(3, size=(2, 4, 5)))
