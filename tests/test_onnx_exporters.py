"""Files from both of PyTorch's exporters."""

import pytest
import torch
from onnx_support import assert_close, noise
from torch import nn
from torch.nn import functional as F

import blockdnn as bd


class Medley(nn.Module):
    """Layers of many families, with two inputs and two outputs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.Hardswish())
        self.branch = nn.Sequential(
            nn.ZeroPad2d((0, 1, 1, 0)), nn.Conv2d(8, 8, 2, groups=8), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2), nn.PReLU(8), nn.PixelShuffle(2), nn.Mish())
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 5), nn.GELU("tanh"))

    def forward(self, image, gain):
        left, right = self.stem(image).chunk(2, 1)
        x = torch.cat([left, self.branch(right) * gain], 1)
        n, c, h, w = x.shape
        x = x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
        mask = F.interpolate(self.up(x), size=image.shape[2:], mode="bilinear")
        tokens = F.max_pool2d(x, 3, 2, 1).flatten(2).transpose(1, 2)
        attended = (tokens @ tokens.transpose(1, 2) / 4).softmax(-1) @ tokens
        return mask, self.head(attended).mean(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 13), (False, 17), (False, 20), (True, None)])
def test_exported_network_matches_pytorch(tmp_path, dynamo, opset):
    torch.manual_seed(0)
    network, path = Medley().eval(), tmp_path / "net.onnx"
    example = torch.randn(2, 3, 20, 24), torch.randn(8, 1, 1)
    if dynamo:
        axes = {"dynamic_shapes": (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), None), "verbose": False}
    else:
        axes = {"dynamic_axes": {"image": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(network, example, path, dynamo=dynamo, opset_version=opset, input_names=["image", "gain"], **axes)
    graph = bd.load(path)
    for shape in ((1, 3, 17, 23), (3, 3, 32, 12)):
        inputs = noise(*shape), noise(8, 1, 1)
        with torch.no_grad():
            assert_close(graph(*inputs), [y.numpy() for y in network(*map(torch.from_numpy, inputs))])
