"""Views, in-place changes and shared parameters against PyTorch's."""

import copy
import os
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, noise

import blockdnn as bd
from blockdnn import nn

SEED_COUNT = int(os.environ.get("BLOCKDNN_TEST_SEEDS", "25"))
SHAPE = (2, 4, 3, 6)


def draw_index(rng, shape, advanced=False):
    items = []
    for size in shape[: rng.randint(1, len(shape))]:
        start = rng.randrange(size)
        choices = [":", ":", f"{start}:", f":{start + 1}", f"{start}::2", str(start - rng.choice([0, size]))]
        items.append(rng.choice(choices))
    if advanced:
        size = shape[axis := rng.randrange(len(items))]
        mask = [rng.random() < 0.5 for _ in range(size - 1)] + [True]
        items[axis] = rng.choice([str(rng.sample(range(size), rng.randint(1, size))), f"lib.tensor({mask})"])
    elif rng.random() < 0.2:
        items.insert(rng.randrange(len(items) + 1), "None")
    return ", ".join(items)


def draw_statement(rng, tensors, is_eager):
    """A line that defines a new tensor or changes one, given PyTorch's tensors so far."""
    name, other = rng.choice(list(tensors)), rng.choice(list(tensors))
    shape, new = tuple(tensors[name].shape), f"t{len(tensors)}"
    if not shape:
        return rng.choice([f"{new} = {name}.view(1, 1)", f"{name}.add_({other}.sum())"])
    axis, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
    index, array_index = draw_index(rng, shape), draw_index(rng, shape, advanced=True)
    views = [
        *[f"[{index}]"] * 4,
        *(f".permute({order})", f".transpose({axis}, -1)", f".flatten({axis})", f".flatten(0, {axis})"),
        *(f".reshape({[shape[axis] for axis in order]})", ".reshape(2, -1)", ".view(-1)", ".contiguous()"),
        *(f".unsqueeze({axis})", ".squeeze()", f".expand(2, *{shape})"),
        *(".contiguous().clone()", f"[{array_index}].contiguous()"),
    ]
    changes = [
        *(".mul_(2)", f".add_({other}.mean())", ".fill_(3)", f".copy_(ramp({name}) * {other}.mean())"),
        *(f"[{index}] = 5", f"[{index}] += 1", f"[{index}] = ramp({name}[{index}]) + {other}.mean()"),
        *(f"[{array_index}] = ramp({name}[{array_index}]) * {other}.mean()", f"[{array_index}] *= 2"),
    ]
    if not tensors["t0"].requires_grad:  # PyTorch refuses to differentiate these after a change
        views += [f".chunk(2, {axis})[-1]", f".unbind({axis})[0]"]
    if is_eager:  # a graph cannot change a tensor without telling its gradient
        views += [".detach()", ".data"]
    if rng.random() < 0.6 or 0 in tensors[name].stride():
        return f"{new} = {name}{rng.choice(views)}"
    return name + rng.choice(changes)


def make_scope(library, x):
    def ramp(like):
        return library.linspace(-1, 1, like.numel()).view(like.shape)

    return {"lib": library, "ramp": ramp, "t0": x}


def list_tensors(scope):
    return {name: x for name, x in scope.items() if name[0] == "t"}


def generate_program(seed, x, is_eager):
    """Lines that PyTorch accepts, and the tensors that it gets from them."""
    rng, scope, lines = random.Random(seed), make_scope(torch, x), []
    while len(lines) < 16:
        line = draw_statement(rng, list_tensors(scope), is_eager)
        try:
            exec(line, scope)
        except RuntimeError:
            continue
        lines.append(line)
    return "\n".join(lines), list(list_tensors(scope).values())


def run_program(source, x):
    exec(source, scope := make_scope(bd, x))
    return list(list_tensors(scope).values())


def compute_gradient(library, results, leaf):
    loss = sum((y * library.tensor(noise(*y.shape, seed=seed))).sum() for seed, y in enumerate(results))
    return library.autograd.grad(loss + leaf.sum(), leaf)[0]  # the program may overwrite every element


def check_random_program(seed, prepare, has_gradient, compiled=False, device="cpu"):
    expected_leaf = torch.tensor(noise(*SHAPE), requires_grad=has_gradient)
    source, expected = generate_program(seed, prepare(torch, expected_leaf), not compiled)
    print(source)
    leaf = bd.tensor(noise(*SHAPE), device=device, requires_grad=has_gradient)
    if compiled:
        source = source.replace("lib.tensor(", "(")  # a graph takes a mask only as a constant
        results = bd.compile(Call(lambda x: run_program(source, prepare(bd, x))).train(has_gradient))(leaf)
    else:
        results = run_program(source, prepare(bd, leaf))
        assert [(y.is_contiguous(), y.device) for y in results] == [(y.is_contiguous(), device) for y in expected]
    assert_close(results, expected)
    if has_gradient:
        assert_close(compute_gradient(bd, results, leaf), compute_gradient(torch, expected, expected_leaf))


SOURCES = {
    "plain": lambda library, x: x.clone(),
    "blocked": lambda library, x: library.nn.functional.avg_pool2d(x, 1),
    "parameter": lambda library, x: library.nn.Parameter(x.clone(), requires_grad=False),
}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize(("source", "has_gradient"), [*((name, False) for name in SOURCES), ("plain", True)])
def test_random_program(seed, source, has_gradient):
    check_random_program(f"{source} {has_gradient} {seed}", SOURCES[source], has_gradient)


@pytest.mark.parametrize("seed", range(SEED_COUNT // 3))
@pytest.mark.parametrize("has_gradient", [False, True])
def test_compiled_random_program(seed, has_gradient):
    check_random_program(f"{has_gradient} {seed}", SOURCES["plain"], has_gradient, compiled=True)


@pytest.mark.parametrize("seed", range(SEED_COUNT // 5))
@pytest.mark.parametrize(("source", "has_gradient"), [("plain", True), ("parameter", False)])
def test_random_program_on_gpu(cupy, seed, source, has_gradient):
    check_random_program(seed, SOURCES[source], has_gradient, device="cuda:0")


# Each starts with a parameter `p` of shape (2, 3) and a tensor `x` of that shape, and leaves its answer in `result`.
SHARING_PROGRAMS = [
    "backup, p.data = p.data, x; x.add_(1); seen = p.clone(); p.data = backup; result = [p, seen, x]",
    "row = p.data[0]; p.data = x; p.data.zero_(); result = [row, p, x]",
    "p.data -= x; result = [p, x]",
    "p.data = p.data[:, :2]; (p * p).sum().backward(); result = [p, p.grad]",
    "y = x[1]; y.data = p.data[0]; y.add_(1); result = [x, y, p]",
    "q = nn.Parameter(p.t()); p.data.add_(x); q.data[0] = 7; result = [p, q]",
    "q = nn.Parameter(x); x[1] = 4; result = q",
    "q = nn.Parameter(p.t()); (p @ q).sum().backward(); result = [p.grad, q.grad]",
    "flat = lib.zeros(9); p.data = flat[3:].view(2, 3); flat += lib.arange(9); p.data[0] *= 2; result = [p, flat]",
    "flat = lib.ones(12); q = nn.Parameter(flat[:6]); p.data = flat[6:].view(2, 3); loss = (p * p).sum()\n"
    "q.data.mul_(3); loss.backward(); result = [flat, p.grad]",
    "flat = lib.zeros(7); p.grad = flat[1:].view(2, 3); (p * x).sum().backward(); result = flat",
    "m = nn.Module(); m.register_buffer('b', x[0]); x += 1; m.b.mul_(2); result = [x, m.b]",
    "m = nn.Linear(3, 2); m.weight = p; state = m.state_dict(); p.data = x; p.data += 1; result = state['weight']",
    "p, q = pickle.loads(pickle.dumps((p, nn.Parameter(p.t())))); q.data[0] = 1; result = p.t() - q",
    "x[0] = x[1]; y = x.clone(); x[1] = 0; y[0, 0] = 9; result = [x, y]",
    "result = x[:, lib.tensor([1, 1, 0], dtype=lib.uint8)]",
    "y = x.t()[1:]; result = [y.stride(), y.stride(0), y.storage_offset(), y.is_contiguous()]",
    "y = nn.functional.avg_pool1d(x[None], 1); z = y.data; z += 1; y[[0]]; result = z[lib.tensor([True])]",
    "x[:1].expand(3, 3).fill_(2); result = x",
    "y = p * 1; y.zero_(); y.sum().backward(); result = p.grad",
    "y = x[0]; y.requires_grad_(); x.add_(1); (y * y).sum().backward(); result = y.grad",
    "y = x.t().detach()[1:]; row = y[0]; y += p.t()[:2]; (row * row).sum().backward(); result = [x, p.grad]",
]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("source", SHARING_PROGRAMS)
def test_sharing_matches_pytorch(source):
    def execute(library):
        p, x = library.nn.Parameter(library.tensor(noise(2, 3))), library.tensor(noise(2, 3, seed=1))
        exec(source, scope := {"lib": library, "nn": library.nn, "pickle": pickle, "p": p, "x": x})
        return scope["result"]

    # PyTorch's plain pickle separates aliases; its own serialisation keeps them.
    assert_close(execute(bd), torch.zeros(3, 2) if "pickle" in source else execute(torch))


def make_autoencoder(library):
    encoder, decoder = library.nn.Linear(3, 2, bias=False), library.nn.Linear(2, 3, bias=False)
    encoder.weight.data = library.tensor(noise(2, 3))
    decoder.weight = library.nn.Parameter(encoder.weight.t())
    return library.nn.Sequential(encoder, decoder)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_graphs_follow_tied_and_rebound_weights(device, request):
    if device == "cuda":
        request.getfixturevalue("stand_in")
    ours, theirs, x = make_autoencoder(bd).eval().to(device), make_autoencoder(torch), noise(4, 3)
    with bd.Graph() as recorded:
        recorded.output(ours(bd.input("x", (None, 3))))
    duplicate, compiled = copy.deepcopy(ours), bd.compile(ours)
    for source in ("pass", "net[0].weight.data[1] = 2", "net[1].weight.data.mul_(3)", "net[0].weight.data = ones"):
        for net, library in ((ours, bd), (duplicate, bd), (theirs, torch)):
            exec(source, {"net": net, "ones": library.ones(2, 3)})
        assert_close([ours(x), duplicate(x), compiled(x), recorded(x)], [theirs(torch.tensor(x))] * 4)


def test_from_torch_keeps_weights_tied():
    graph = bd.from_torch(module := make_autoencoder(torch), torch.zeros(1, 3))
    for net in (graph, module):
        next(net.parameters()).data[0] = 2
    assert_close(graph(noise(4, 3)), module(torch.tensor(noise(4, 3))))


def test_compiled_module_follows_weight_of_new_shape():
    weight = nn.Parameter(bd.ones(4))
    graph = bd.compile(Call(lambda x: x * weight.sum() * weight.shape[0]))
    assert graph([1.0]).tolist() == [16]
    weight.data = weight.data[:3]
    assert graph([1.0]).tolist() == [9]


@pytest.mark.parametrize("make", [lambda x: x, lambda x: nn.Parameter(x).data, lambda x: x.t()])
def test_assigning_rows_allocates_no_copy_of_the_tensor(make):
    x, rows = make(bd.zeros(1024, 1024)), bd.ones(32, 1024)
    x[:32] = rows
    tracemalloc.start()
    try:
        for start in (32, 64):
            x[start : start + 32] = rows
            x[start : start + 32] += rows
            x[start].mul_(2)
            x[[1000, 1001]] = 1
            assert x[start, 0].item() == 4
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20 and x.sum().item() == (32 + 2 * 66 + 2) * 1024


def test_write_leaves_earlier_readers_their_values():
    x, weight = bd.ones(256, 256), nn.Parameter(bd.ones(256, 256))
    loss, duplicate, array = (x * weight).sum(), x.clone(), weight.numpy()[:1]
    x[0], weight.data[0] = 5, 7
    assert duplicate.sum().item() == 256 * 256 and (array == 1).all()
    loss.backward()
    assert (weight.grad.numpy() == 1).all()


def test_running_calls_see_whole_versions_of_weights():
    layer, is_done = nn.Linear(256, 128, bias=False).eval(), threading.Event()
    layer.weight.data[:] = 0
    graph, x = bd.compile(layer), np.ones((1, 256), np.float32)

    def write_rows():
        value = 0
        while not is_done.wait(1e-4):
            layer.weight.data[1:] = value = (value + 1) % 100

    (writer := threading.Thread(target=write_rows)).start()
    try:
        assert all(np.ptp(np.asarray(call(x))[0, 1:]) == 0 for call in (graph, layer) * 40)
    finally:
        is_done.set()
        writer.join()


def test_views_of_an_array_neither_write_it_nor_follow_it():
    array = np.ones((2, 3), np.float32)
    x = bd.as_tensor(array)
    kept, weight = [x.flatten(), x[0], x.t(), x.clone()], nn.Parameter(bd.as_tensor(array))
    bd.as_tensor(array)[0].zero_()
    assert array.all()
    array[:] = 2
    assert all((y.numpy() == 1).all() for y in (*kept, weight))


def test_view_without_strides_still_writes_through():
    x = bd.zeros(2, 3)
    x.t().view(-1)[1:3] = 1
    assert x.tolist() == [[0, 1, 0], [1, 0, 0]]


def test_pickled_slice_holds_only_its_elements():
    assert len(pickle.dumps(bd.zeros(1000, 100)[3])) < 1000


@pytest.mark.parametrize("wrap", [lambda function: function, lambda function: bd.compile(Call(function))])
def test_write_to_expanded_tensor_is_an_error(wrap):
    with pytest.raises(bd.Error, match="share one memory location"):
        wrap(lambda x: x.expand(2, 3).add_(1))(bd.zeros(3))


def test_compiled_reshape_is_a_view_for_the_sizes_at_which_pytorch_gives_one():
    def write_through_reshape(x):
        x[:, :2].reshape(-1).add_(1)
        return x

    graph = bd.compile(Call(write_through_reshape))
    for shape in [(3, 4), (1, 4), (3, 2), (2, 3)]:
        assert_close(graph(np.zeros(shape)), write_through_reshape(torch.zeros(shape)))


def test_change_that_depends_on_dynamic_sizes_is_an_error():
    with bd.Graph():
        x = bd.input("x", (None, 3, None)) * 2
        x.transpose(1, 2).contiguous().add_(1)  # a copy
        x[:, :2].reshape(x.size(0), 2, -1).add_(1)
        with pytest.raises(bd.Error, match="depends on dynamic sizes"):
            x.relu()


def test_compiled_write_to_buffer_reaches_its_views_or_is_an_error():
    def count(x):
        row = counts[0]
        counts.add_(x)
        return row * 1

    counts = bd.zeros(2, 2)
    outer_row = counts[1]
    assert bd.compile(Call(count).train())([1.0, 2.0]).tolist() == outer_row.tolist() == [1, 2]
    with pytest.raises(bd.Error, match="share memory"):
        bd.compile(Call(lambda x: count(x) + outer_row).train())([1.0, 2.0])
