"""Every layer against PyTorch's: eager, compiled and in training mode."""

import inspect
import math

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, evaluate, noise, twins

import blockdnn as bd
from blockdnn import nn
from blockdnn.nn import functional as F

LINE, IMAGE, VOLUME = (2, 6, 11), (2, 6, 9, 10), (2, 6, 5, 6, 7)
LAYERS = [
    ("Conv1d(6, 5, 3, 2, 1)", LINE),
    ("Conv1d(6, 4, 4, padding='same', dilation=3, groups=2)", LINE),
    ("Conv1d(6, 4, 3, padding=2, padding_mode='circular')", LINE[1:]),
    ("Conv2d(6, 17, 3, padding=1)", IMAGE),
    ("Conv2d(6, 17, 3, padding=1)", (1, 6, 1, 1)),
    ("Conv2d(6, 8, 1, bias=False)", IMAGE[1:]),
    ("Conv2d(6, 6, [5, 3], [2, 1], [2, 0], groups=6)", IMAGE),
    ("Conv2d(6, 9, (2, 4), padding='same', groups=3)", IMAGE),
    ("Conv2d(6, 4, 3, 2, 'valid', 2)", IMAGE),
    ("Conv2d(6, 4, 3, padding=(1, 2), padding_mode='reflect')", IMAGE),
    ("Conv2d(6, 4, (2, 3), padding='same', dilation=(1, 2), padding_mode='replicate')", IMAGE),
    ("Conv3d(6, 4, (2, 3, 3), (1, 2, 1), 1)", VOLUME),
    ("ConvTranspose1d(6, 4, 3, 2, 1, 1)", LINE),
    ("ConvTranspose2d(6, 4, 2, 2)", IMAGE),
    ("ConvTranspose2d(6, 9, (3, 4), (2, 3), (1, 0), (1, 2), 3, False, 2)", IMAGE[1:]),
    ("ConvTranspose3d(6, 2, 2, 2)", VOLUME),
    ("Linear(10, 7)", IMAGE),
    ("Linear(10, 7, bias=False)", (10,)),
    ("MaxPool1d(2, 2, 1, ceil_mode=True)", LINE),
    ("MaxPool2d(3, 2, 1)", IMAGE),
    ("MaxPool2d((2, 3), dilation=2, ceil_mode=True)", IMAGE[1:]),
    ("MaxPool2d(3, 2, 1, return_indices=True)", IMAGE),
    ("MaxPool3d(2)", VOLUME),
    ("AvgPool1d(3, 2, 1, True)", LINE),
    ("AvgPool2d(3, 2, 1, True, False)", IMAGE),
    ("AvgPool2d(3, padding=1, count_include_pad=False, divisor_override=2)", IMAGE),
    ("AvgPool3d(2)", VOLUME[1:]),
    ("AdaptiveAvgPool1d(4)", LINE),
    ("AdaptiveAvgPool2d(1)", IMAGE),
    ("AdaptiveAvgPool2d((None, 4))", IMAGE[1:]),
    ("AdaptiveAvgPool3d([2, 7, 3])", VOLUME),
    ("AdaptiveMaxPool1d(1)", LINE),
    ("AdaptiveMaxPool2d((4, 3))", IMAGE),
    ("AdaptiveMaxPool3d(2)", VOLUME),
    ("BatchNorm1d(6)", (5, 6)),
    ("BatchNorm1d(6, momentum=None)", LINE),
    ("BatchNorm2d(6, 1e-2, 0.3)", IMAGE),
    ("BatchNorm2d(6, affine=False)", IMAGE),
    ("BatchNorm2d(6, track_running_stats=False)", IMAGE),
    ("BatchNorm3d(6)", VOLUME),
    ("InstanceNorm1d(6)", LINE[1:]),
    ("InstanceNorm2d(6, affine=True)", IMAGE),
    ("InstanceNorm2d(6, track_running_stats=True)", IMAGE),
    ("InstanceNorm3d(6)", VOLUME),
    ("GroupNorm(3, 6)", IMAGE),
    ("GroupNorm(1, 6, affine=False)", LINE),
    ("LayerNorm(10)", IMAGE),
    ("LayerNorm([9, 10], bias=False)", IMAGE),
    ("LayerNorm(10, elementwise_affine=False)", IMAGE),
    ("LocalResponseNorm(3, 0.5)", IMAGE),
    ("LocalResponseNorm(2, 0.5)", IMAGE),
    ("Upsample(scale_factor=2)", IMAGE),
    ("Upsample(scale_factor=(1.7, 0.7))", IMAGE),
    ("Upsample((13, 4), mode='nearest-exact')", IMAGE),
    ("Upsample(20, mode='linear')", LINE),
    ("Upsample(scale_factor=1.5, mode='bilinear')", IMAGE),
    ("Upsample(scale_factor=1.5, mode='bilinear', recompute_scale_factor=True)", IMAGE),
    ("Upsample((1, 17), mode='bilinear')", IMAGE),
    ("Upsample(scale_factor=2, mode='bilinear', align_corners=True)", IMAGE),
    ("Upsample((14, 7), mode='bicubic')", IMAGE),
    ("Upsample(scale_factor=2, mode='trilinear')", VOLUME),
    ("Upsample(scale_factor=0.5, mode='area')", IMAGE),
    ("PixelShuffle(2)", (2, 8, 3, 5)),
    ("PixelShuffle(3)", (9, 3, 5)),
    ("PixelUnshuffle(2)", (2, 3, 2, 4, 6)),
    ("ZeroPad1d(2)", LINE),
    ("ZeroPad2d((1, 2, -1, 0))", IMAGE),
    ("ReflectionPad1d((3, 1))", LINE),
    ("ReflectionPad2d(2)", IMAGE),
    ("ReplicationPad1d(1)", LINE),
    ("ReplicationPad2d((0, 1, 2, 3))", IMAGE),
    ("Flatten()", IMAGE),
    ("Flatten(1, 2)", IMAGE),
    *((f"{name}()", IMAGE) for name in ("Identity", "ReLU", "ReLU6", "SELU", "GELU", "SiLU", "Mish", "Sigmoid")),
    *((f"{name}()", IMAGE) for name in ("Tanh", "Hardsigmoid", "Hardswish", "Softplus", "Softsign", "PReLU")),
    *((source, IMAGE) for source in ("ReLU(True)", "LeakyReLU(0.2, inplace=True)", "Hardtanh(-2, 0.5)", "ELU(0.7)")),
    *((source, IMAGE) for source in ("CELU(0.7)", "GELU('tanh')", "Softplus(2, 1)", "PReLU(6)", "Softmax(1)")),
    *((source, IMAGE) for source in ("LogSoftmax(dim=-1)", "Dropout(0)", "Dropout2d(1.0)")),
]
FUNCTIONS = [
    "F.conv2d(x, x[:, :, :3, :3], x[:, 0, 0, 0], stride=2)",
    "F.conv_transpose2d(x, x.transpose(0, 1)[..., :2, :2], stride=2)",
    "F.avg_pool2d(x, x.size()[2:])",
    "F.max_pool2d(x, kernel_size=[2, 2], stride=[])",
    "F.interpolate(x, (4, 5), mode='bilinear', antialias=True)",
    "F.interpolate(x, (4, 15), mode='bicubic', antialias=True)",
    "F.pad(x, [1, 2, 0, 1, 1, 0], value=2.5)",
    "F.normalize(x)",
    "F.normalize(x, 1, -1)",
    "nn.ReLU()(x)",
]
MISTAKES = [
    ("nn.Conv2d(3, 4, 3)(x)", r"\(Conv2d\): .*expected 3 channels.*\(2, 6, 9, 10\)"),
    ("nn.Conv2d(6, 4, 11)(x)", "window"),
    ("nn.Conv2d(6, 4, 3)(x[0, 0])", "4 axes, or 3 without a batch"),
    ("nn.Conv2d(6, 4, 3)('photo.jpg')", "real numbers"),
    ("nn.Conv2d(6, 4, 3, groups=4)", "4 groups"),
    ("nn.Conv2d(6, 4, 0)", "kernel_size"),
    ("nn.Conv2d(6, 4, 3, stride=1.5)", "stride must be an integer"),
    ("nn.Conv2d(6, 4, (3, 3, 3))", "kernel_size must be an integer or 2"),
    ("nn.Conv2d(6, 4, 3, 2, 'same')", "stride of 1"),
    ("nn.Conv2d(6, 4, 3, algorithm='fft')", "algorithm"),
    ("nn.Conv2d(6, 4, 3, device='tpu')", "a device is"),
    ("nn.ConvTranspose2d(6, 4, 3, 2, output_padding=2)", "output_padding"),
    ("nn.ConvTranspose2d(6, 4, 3, 2)(x, output_size=(30, 30))", r"\(19, 21\)"),
    ("nn.MaxPool2d(2, padding=2)(x)", "half of the kernel"),
    ("nn.BatchNorm2d(6)(x[:1, :, :1, :1])", "more than one value"),
    ("nn.BatchNorm2d(5).eval()(x)", r"\(5,\)"),
    ("nn.BatchNorm2d(6)(x[0])", "4 axes"),
    ("nn.LayerNorm(9, elementwise_affine=False)(x)", r"last axes are \(9,\)"),
    ("nn.Upsample(4, 2)(x)", "either size or scale_factor"),
    ("nn.Upsample(4, mode='linear')(x)", "3 axes"),
    ("nn.Dropout(1.5)", "from 0 to 1"),
    ("nn.ReLU(slope=1)", "slope"),
    ("nn.Sequential(nn.ReLU(), nn.Sequential(nn.Flatten(), nn.Linear(5, 2)))(x)", r"^layer 1\.1 \(Linear\): "),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("source", "shape"), LAYERS)
def test_layer(source, shape):
    ours, theirs = twins(lambda library: evaluate(f"nn.{source}", library))
    for step, training in enumerate([True, True, False]):
        x = noise(*shape, seed=step) * 3 + step
        expected = theirs.train(training)(torch.tensor(x))
        assert_close(ours.train(training)(x), expected)
        assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))
    assert_close(bd.compile(ours)(x), expected)


@pytest.mark.parametrize("source", FUNCTIONS)
def test_function(source):
    x = noise(*IMAGE)
    expected = evaluate(source, torch, x=torch.tensor(x))
    assert_close(evaluate(source, bd, x=bd.tensor(x)), expected)
    assert_close(bd.compile(Call(lambda x: evaluate(source, bd, x=x)))(x), expected)


@pytest.mark.parametrize(("source", "message"), MISTAKES)
def test_mistake_is_named(source, message):
    with pytest.raises(bd.Error, match=message):
        evaluate(source, bd, x=bd.randn(IMAGE))


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name[0].isupper() and name != "Parameter"])
def test_constructor_has_pytorchs_arguments_and_defaults(name):
    def arguments(signature):
        listed = signature.parameters.values()
        return [(p.name, p.default) for p in listed if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"]

    layer = getattr(nn, name)
    ours = arguments(getattr(layer, "_signature", None) or inspect.signature(layer.__init__))
    theirs = arguments(inspect.signature(getattr(torch.nn, name).__init__))
    extra = [("divisor_override", None)] if name == "AvgPool1d" else []
    assert ours == [entry for entry in theirs if entry[0] not in ("min_value", "max_value")] + extra


def test_transposed_convolution_reaches_a_wanted_size():
    (ours, theirs), x = twins(lambda library: library.nn.ConvTranspose2d(6, 2, 3, 2, 1)), noise(*IMAGE)
    assert_close(ours(x, output_size=(2, 2, 18, 19)), theirs(torch.tensor(x), output_size=(2, 2, 18, 19)))


def test_direct_algorithm_gives_the_same_result():
    x, weight = noise(1, 32, 20, 20), noise(32, 32, 3, 3, seed=1)
    expected = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(weight))
    assert_close([F.conv2d(x, weight, algorithm=name) for name in ("direct", "auto")], [expected] * 2)


def test_changed_attributes_are_obeyed():
    (ours, theirs), x = twins(lambda library: library.nn.Conv2d(6, 4, 3)), noise(*IMAGE)
    graph = bd.compile(ours)
    for name, value in [("stride", (1, 1)), ("stride", (2, 1)), ("padding", [1, 2]), ("bias", None)]:
        setattr(ours, name, value)
        setattr(theirs, name, value)
        assert_close([ours(x), graph(x)], [theirs(torch.tensor(x))] * 2)


def test_any_array_gives_the_result_of_its_packed_copy():
    layer, x = nn.Conv2d(6, 4, 3), np.abs(noise(*IMAGE) * 9).astype(np.uint8)
    expected, graph = layer(x.astype(np.float32)).numpy(), bd.compile(layer.eval())
    for variant in (x, x.tolist(), x.astype(">f8"), np.asfortranarray(x), x[::-1].copy()[::-1], torch.tensor(x)):
        assert_close([layer(variant), graph(variant)], [expected] * 2)


def test_batch_of_zero_leaves_statistics_untouched():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True), nn.Flatten()
    )
    before = [value.numpy() for value in net.state_dict().values()]
    assert net(np.zeros((0, 3, 5, 5))).shape == (0, 36)
    assert_close(list(net.state_dict().values()), before)


def test_inplace_changes_the_tensor_but_never_an_array():
    array = np.float32([-1, 2])
    x = bd.as_tensor(array)
    assert nn.ReLU(inplace=True)(x) is x
    assert (x.tolist(), nn.ReLU(inplace=True)(array).tolist(), array.tolist()) == ([0, 2], [0, 2], [-1, 2])


@pytest.mark.parametrize(("layer", "shared_axes"), [(nn.Dropout, ()), (nn.Dropout1d, (3,)), (nn.Dropout2d, (2, 3))])
def test_dropout(layer, shared_axes):
    bd.manual_seed(0)
    y = layer(0.2)(bd.ones(50, 40, 3, 3)).numpy()
    assert set(np.unique(y)) == {0, 1.25} and abs(y.mean() - 1) < 0.05
    assert np.array_equal(y.min(shared_axes), y.max(shared_axes))
    bd.manual_seed(0)
    assert np.array_equal(layer(0.2)(bd.ones(50, 40, 3, 3)), y)


@pytest.mark.parametrize(
    "source",
    [
        "nn.Conv2d(32, 64, 5, groups=2).weight",
        "nn.ConvTranspose2d(32, 64, 3).weight",
        "nn.Linear(9, 20000).bias",
        "nn.init.kaiming_normal_(w, mode='fan_out', nonlinearity='relu')",
        "nn.init.kaiming_uniform_(w, 0.3)",
        "nn.init.xavier_normal_(w, nn.init.calculate_gain('tanh'))",
        "nn.init.xavier_uniform_(w)",
        "nn.init.trunc_normal_(w, 0.5, 2.0)",
        "nn.init.normal_(w, 1, 0.1)",
        "nn.init.uniform_(w, -1, 3)",
        "nn.init.constant_(w, 0.3)",
    ],
)
def test_initial_values_are_distributed_like_pytorchs(source):
    quantiles = []
    for library in (bd, torch):
        library.manual_seed(0)
        values = evaluate(source, library, w=library.empty(90, 40, 3, 3)).detach().numpy()
        quantiles.append(np.quantile(values, [0.02, 0.25, 0.5, 0.75, 0.98]))
    assert math.dist(*quantiles) <= 0.05 * np.ptp(quantiles[1])


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample(mode, padding, aligned):
    arrays = noise(2, 5, 6, 7), noise(2, 4, 3, 2, seed=1)
    ours, theirs = (
        library.nn.functional.grid_sample(*map(library.tensor, arrays), mode, padding, aligned)
        for library in (bd, torch)
    )
    assert_close(ours, theirs)
