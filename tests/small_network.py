"""A small seeded network for the tests of threads and processes."""

import numpy as np

import blockdnn as bd
from blockdnn import nn


def network(seed=0):
    """Has a stem, a Winograd, a depthwise and a 1x1 convolution, a folded batch norm and pooling."""
    net = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 5, 1),
    )
    random = np.random.default_rng(seed)
    weights = {}
    for name, tensor in net.state_dict().items():
        values = np.asarray(tensor)
        if values.dtype.kind == "f":
            values = random.uniform(*(0.5, 1.5) if "running_var" in name else (-0.2, 0.2), values.shape)
        weights[name] = values
    net.load_state_dict(weights)
    return net.eval()


def small_graph(**options):
    return bd.compile(network(), **options)


def image(side, batch=1):
    return np.random.default_rng(side).standard_normal((batch, 3, side, side + 3), np.float32)


def save_classifier(path):
    """An ONNX file of a model that scores 64x64 images for 8 classes."""
    import onnx  # slow to import, and few tests need it

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        classifier (float[1, 3, 64, 64] x) => (float[1, 8] y) {
            features = Conv(x, first)
            active = Relu(features)
            scores = Conv(active, second)
            pooled = GlobalAveragePool(scores)
            y = Flatten(pooled)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in {"first": (32, 3, 3, 3), "second": (8, 32, 3, 3)}.items():
        weight = random.uniform(-0.2, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
