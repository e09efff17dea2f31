"""torch.compile with our backend, against eager PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from against_torch import assert_close
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import blockdnn as bd
from blockdnn.engine import program
from blockdnn.pytorch import weights


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def plans(monkeypatch):
    """The graph of each plan that is made."""
    made, make_plan = [], program.make_plan
    monkeypatch.setattr(program, "make_plan", lambda net, *rest: made.append(net) or make_plan(net, *rest))
    return made


class Residual(nn.Module):
    def __init__(self, dropout=0.0, momentum=0.1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 20, 3, 2), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(20, 20, 3, padding=1, bias=False), nn.BatchNorm2d(20, momentum=momentum))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(20, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        y = F.adaptive_avg_pool2d(y.relu_(), 1)
        return self.head(y.view(y.size(0), -1))


class Around(nn.Module):
    """`function(x, a, b)`, where a and b are convolutions."""

    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.function(x, self.a, self.b)


def twins(module, **options):
    return torch.compile(copy.deepcopy(module), backend="blockdnn", **options), module


def convolutions_in_pytorch(call):
    call()
    with torch.profiler.profile() as profile:
        call()
    return sum(event.name in ("aten::convolution", "aten::convolution_backward") for event in profile.events())


def assert_same_state(ours, theirs):
    assert_close([x.detach() for x in ours.state_dict().values()], list(theirs.state_dict().values()))
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None)
        if b.grad is not None:
            assert_close(a.grad, b.grad)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_at_changing_shapes(dynamic, mode):
    ours, theirs = twins(Residual(0.5).eval(), dynamic=dynamic)
    with mode():
        for shape in [(2, 3, 16, 16), (3, 3, 16, 16), (5, 3, 21, 18), (1, 3, 16, 30)]:
            x = torch.randn(shape)
            assert_close(ours(x), theirs(x))
        assert convolutions_in_pytorch(lambda: ours(x)) == 0
        assert convolutions_in_pytorch(lambda: theirs(x)) == 2


@pytest.mark.parametrize(
    ("layout", "fused", "arguments"),
    [
        (torch.contiguous_format, False, ()),
        (torch.channels_last, True, (0.3,)),
        (torch.contiguous_format, True, (0, None)),
    ],
)
def test_training_tracks_pytorch(layout, fused, arguments):
    ours, theirs = twins(Residual(*arguments).to(memory_format=layout))
    for module in (ours, theirs):
        optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, fused=fused)
        torch.manual_seed(1)
        for batch in (4, 4, 3, 5):
            x = torch.randn(batch, 3, 16, 16).contiguous(memory_format=layout)
            optimizer.zero_grad()
            F.cross_entropy(module(x), torch.arange(batch)).backward()
            optimizer.step()
    assert_same_state(ours, theirs)


def drop_path(x, a, b):
    y = a(x)
    return b(x + y * y.new_empty((len(x), 1, 1, 1)).bernoulli_(0.5).div_(0.5))


@pytest.mark.parametrize(("build", "channels"), [(Residual, 3), (lambda: Around(drop_path), 4)])
def test_counters_and_noise_do_not_cut_the_graph(build, channels, plans):
    ours, _ = twins(build())
    x = torch.randn(2, channels, 16, 16)
    assert convolutions_in_pytorch(lambda: ours(x).sum().backward()) == 0
    assert len(plans) == 2  # forward and backward


def test_statistics_change_without_gradients():
    ours, theirs = twins(Residual())
    with torch.no_grad():
        for x in torch.randn(3, 4, 3, 16, 16):
            assert_close(ours(x), theirs(x))
    assert_same_state(ours, theirs)


def test_frozen_layers_and_accumulated_gradients():
    module = Residual().eval()
    module.stem.requires_grad_(False)
    ours, theirs = twins(module)
    x, z = torch.randn(2, 2, 3, 16, 16)
    for module in (ours, theirs):
        loss = module(x).sum() + module(z).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_state(ours, theirs)


def fused_step(module):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(module.parameters(), 0.01, fused=True).step()


CHANGES = {
    "data": lambda module: module.body[0].weight.data[7, 3, 1, 1].add_(5),
    "numpy": lambda module: module.body[1].running_var.numpy().fill(3),
    "new data": lambda module: setattr(module.head[1].bias, "data", torch.ones(5)),
    "new parameter": lambda module: setattr(module.stem[0], "weight", nn.Parameter(torch.ones(20, 3, 3, 3))),
    "shared memory": lambda module: module.share_memory().head[1].bias.data.add_(1),
    "fused optimiser": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights_are_seen(change):
    module, x = Residual().eval().to(memory_format=torch.channels_last), torch.randn(2, 3, 16, 16)
    compiled = torch.compile(module, backend="blockdnn")
    before = compiled(x)
    CHANGES[change](module)
    assert not torch.allclose(before, module(x), atol=1e-3)
    for _ in range(weights.PATIENCE + 2):
        assert_close(compiled(x), module(x))


@torch.no_grad()
def test_weights_are_packed_only_when_they_last(plans):
    module, x = Residual().eval(), torch.randn(2, 3, 16, 16)
    compiled = torch.compile(module, backend="blockdnn")
    for _ in range(10):
        compiled(x)
        CHANGES["data"](module)
    for _ in range(10):
        compiled(x)
    assert [len(net.inputs) > 1 for net in plans] == [False, True, False]  # whether the weights are inputs


@torch.no_grad()
def test_modules_of_one_class_keep_their_own_weights(plans):
    modules, x = [Residual().eval(), Residual().eval()], torch.randn(2, 3, 16, 16)
    for module in modules * 3:
        assert_close(torch.compile(module, backend="blockdnn")(x), module(x))
    assert [len(net.inputs) for net in plans] == [1, 1]
    packed = weakref.ref(plans.pop())
    del module, modules
    gc.collect()
    assert packed() is None


def through_view(x, a, b):
    y = a(x)
    y[:, :2].mul_(3)
    y[:, 3] = 1
    return b(y), y


def view_sees_change(x, a, b):
    y = a(x)
    view = y.flatten(1)
    y.relu_()
    return view, b(y)


def changed_by_pytorch(x, a, b):
    y = a(x)
    view = y.transpose(2, 3)
    y.cumsum_(1)
    return b(view)


def changed_input(x, a, b):
    y = a(x.detach().clone()) + b(x.mul_(2))
    return y, x


def changed_unrecorded(x, a, b):
    y = a(x)
    with torch.no_grad():
        y.mul_(2)
        z = b(y)
    return b(y) * z


def broken_graph(x, a, b):
    y = a(x)
    view = y.view(-1) if y.is_contiguous() else y.permute(0, 2, 3, 1).view(-1)
    torch._dynamo.graph_break()
    y.relu_()
    return b(y), view


def autocast(x, a, b):
    with torch.autocast("cpu"):
        y = a(x.detach())
    return b(y.float().detach())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


FUNCTIONS = {
    "own gradient": lambda x, a, b: b(Reversed.apply(a(x))),
    "checkpoint": lambda x, a, b: b(checkpoint(a, b(x), use_reentrant=False)),
    "changed axes": lambda x, a, b: b(a(x).transpose_(2, 3).unsqueeze_(0)[0]),
    **{f.__name__: f for f in (through_view, view_sees_change, changed_by_pytorch, changed_input)},
    **{f.__name__: f for f in (changed_unrecorded, broken_graph, autocast, drop_path)},
    "missing operator": lambda x, a, b: b(torch.fft.fft2(a(x)).real.lgamma().isfinite() * x),
    "missing argument": lambda x, a, b: b(torch.div(a(x), 1e3, rounding_mode="floor").detach() + x),
    "other types": lambda x, a, b: (b(a(x).double().sin().float()), a(x).argmax(1), a(x) > 0),
    "equal results": lambda x, a, b: (y := a(x), y.clone(), x.clone(), y.sigmoid()),
    "equal gradients": lambda x, a, b: a(x) + (a.bias + b.bias)[:, None, None],
    "detached": lambda x, a, b: (a(x).detach() * b(x), a(x.detach()).detach()),
    "parts": lambda x, a, b: (*a(x).chunk(2, 1), b(torch.cat(x.split([1, 3], 1)[::-1], 1))),
    "padding": lambda x, a, b: b(F.interpolate(F.pad(a(x), (1, 0, 2, 1), "reflect"), scale_factor=2)),
    "noise": lambda x, a, b: b(a(x) * torch.empty(2, 1, 1, 1).bernoulli_(0.5).div_(0.5) + torch.randn_like(x)),
    "unused result": lambda x, a, b: (a(x), b(x).detach()),
    "scalar": lambda x, a, b: F.mse_loss(a(x), x) + b(x).softmax(1).amax(),
    "expanded": lambda x, a, b: b(a(x.lgamma().isnan()[:1].float().expand(2, -1, -1, -1)) + x),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_mixed_with_pytorch(name, layout):
    ours, theirs = twins(Around(FUNCTIONS[name]).to(memory_format=layout))
    leaf = torch.randn(2, 4, 6, 5).contiguous(memory_format=layout).requires_grad_()

    def observe(module):
        torch.manual_seed(1)
        leaf.grad = None
        results = module(leaf.clone())
        results = results if isinstance(results, tuple) else (results,)
        sum(y.sum() * weight for weight, y in enumerate(results, 1) if y.requires_grad).backward()  # zero strides
        seen = [y.detach().clone() for y in results] + ([] if leaf.grad is None else [leaf.grad])
        for y in [*results, *(x.grad for x in module.parameters() if x.grad is not None)]:
            y.detach().add_(True)  # tells what shares memory
        return seen + [y.detach() for y in results], [(y.requires_grad, y.is_contiguous()) for y in results]

    (actual, flags), (expected, expected_flags) = observe(ours), observe(theirs)
    assert_close(actual, expected)
    assert flags == expected_flags
    assert_same_state(ours, theirs)


def test_result_may_change_before_backward():
    ours, theirs = twins(Around(lambda x, a, b: (y := a(x), b(y.clone()))))
    x = torch.randn(2, 4, 6, 5)
    for module in (ours, theirs):
        y, z = module(x)
        (y.zero_().sum() + z.sum()).backward()
    assert_same_state(ours, theirs)


def test_inside_a_checkpoint():
    ours, theirs = twins(Residual().eval())
    x = torch.randn(2, 3, 16, 16)
    for module in (ours, theirs):
        checkpoint(module, x, use_reentrant=False).sum().backward()
    assert_same_state(ours, theirs)


@torch.no_grad()
def test_empty_and_resized_inputs():
    ours, theirs = twins(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()))
    x = torch.empty(0)
    for batch in (0, 1, 4):
        assert_close(ours(x.resize_(batch, 3, 8, 8).normal_()), theirs(x))


def test_misuse_of_autograd_is_an_error():
    ours, _ = twins(Residual())
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    with pytest.raises(bd.Error, match="second derivatives"):
        torch.autograd.grad(ours(x).sum(), x, create_graph=True)
    loss = ours(x).sum()
    with torch.no_grad():
        ours.body[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_volumes_train_in_pytorch():
    ours, _ = twins(nn.Sequential(nn.Conv3d(2, 4, 3), nn.ReLU()))
    x = torch.randn(1, 2, 5, 5, 5)
    assert convolutions_in_pytorch(lambda: ours(x)) == 1
    assert convolutions_in_pytorch(torch.no_grad()(lambda: ours(x))) == 0


def test_doubles_stay_in_pytorch():
    ours, theirs = twins(Residual().double())
    x = torch.randn(2, 3, 16, 16, dtype=torch.float64)
    assert torch.equal(ours(x), theirs(x))


@torch.no_grad()
def test_options():
    x = torch.randn(2, 3, 16, 16)
    ours, theirs = twins(Residual().eval(), options={"algorithm": "direct"})
    assert_close(ours(x), theirs(x))
    with pytest.raises(RuntimeError, match="unknown option speed"):
        twins(theirs, options={"speed": 11})[0](x)
