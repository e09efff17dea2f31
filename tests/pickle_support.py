"""The archive of pickles that version 0.1.0 wrote, and how each kind of object in it is exercised.

Each runner takes the unpickled objects and returns a list of array-likes. The expected values in the archive came from
these runners, so a runner's computation must not change.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np

import blockdnn as bd
from blockdnn import optim
from blockdnn.nn import functional as F

ARCHIVE_PATH = Path(__file__).parent / "fixtures" / "pickles-0.1.0.xz"


def read_archive():
    """Return {name: (runner name, pickle of its arguments, pickle of the expected arrays)}."""
    return pickle.loads(lzma.decompress(ARCHIVE_PATH.read_bytes()))


def run_pickle(runner_name, pickled_arguments):
    """Return the shape of each result, and about 100 of its elements at even intervals, to keep the archive small."""
    results = map(np.array, globals()[runner_name](*pickle.loads(pickled_arguments)))
    return [part for y in results for part in (np.array(y.shape, np.int64), y.flatten()[:: y.size // 100 | 1].copy())]


def call_model(model, *inputs):
    outputs = model(*inputs)
    return [*(outputs if isinstance(outputs, tuple) else [outputs])]


def call_module(module, *inputs):
    is_training = module.training
    outputs = call_model(module.eval(), *map(bd.tensor, inputs))
    return [*outputs, is_training, *module.state_dict().values(), *get_gradient_flags(module)]


def get_gradient_flags(model):
    return [parameter.requires_grad for parameter in model.parameters()]


def call_repeatedly(graph, variable, *inputs):
    return [result for _ in range(3) for result in (*call_model(graph, *inputs), bd.fetch(variable))]


def run_session(session, feed):
    return [*session.run(None, feed), session.get_session_options().intra_op_num_threads]


def switch_quantization(graph, x):
    is_quantized = graph.is_quantized
    report = [graph.report.error, graph.report.float_share, graph.report.samples]
    return [is_quantized, graph(x), graph.set_quantize(not is_quantized)(x), *report]


def replace_parameters(graph, x):
    """The parameters must still be those that the graph reads."""
    before = graph(x)
    graph.load_state_dict({name: tensor.numpy() * 2 for name, tensor in graph.state_dict().items()})
    return [before, graph(x), *get_gradient_flags(graph)]


def train_model(model, optimizer, x, labels):
    is_training, losses = model.training, []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(loss := F.cross_entropy(model(x), labels))
        loss.backward()
        optimizer.step()
    return [is_training, *(loss.detach() for loss in losses), model.eval()(x), *model.state_dict().values()]


def step_scheduler(scheduler):
    rates = []
    for _ in range(6):
        scheduler.step(*[1.0] * isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau))
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
    return [rates]


def inspect_tensor(tensor):
    gradients = bd.autograd.grad((tensor * tensor).sum(), tensor) if tensor.requires_grad else ()
    return [tensor, bd.stack([tensor, tensor]), tensor.requires_grad, type(tensor).__name__, *gradients]


def feed_variable(variable):
    before = bd.fetch(variable)
    bd.feed(variable, before + 1)
    return [before, bd.fetch(variable), str(variable.name)]


def call_function(function, *inputs):
    return [function(*inputs)]


def describe_device(device):
    return [str(device), str(device.engine)]


def inspect_container(module):
    first, second = module.branches["layers"]
    return [list(module.state_dict()), *module.state_dict().values(), module.scratch, first.weight is second.weight]
