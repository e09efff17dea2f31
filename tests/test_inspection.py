"""Summaries, pictures and planning ahead."""

from xml.etree import ElementTree

import pytest
from onnx_cases import CASES
from onnx_support import load, make_model, noise

import blockdnn as bd
from blockdnn import nn
from blockdnn.cli import main
from blockdnn.engine import program

SHAPE = (2, 3, 10, 10)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, 2)).eval()


def recorded(**options):
    with bd.Graph(**options) as graph:
        graph.output(network()(bd.input("x", (None, 3, None, None))))
    return graph


@pytest.mark.parametrize("make", [recorded, lambda: bd.compile(network()), lambda: load(recorded().to_proto())])
def test_summaries_before_and_after_optimisation(make):
    rows, steps = make().summary(SHAPE), make().summary(SHAPE, optimized=True)
    assert rows[0] == ("0", "Conv", (), ("1",), ((2, 8, 8, 8),), "float32", "plain", 224, 2 * 2 * 8 * 64 * 27)
    assert [row.operator for row in rows] == ["Conv", "BatchNorm", "Relu", "Conv"]
    assert sum(step.operations for step in steps) == sum(row.operations for row in rows)
    assert not {"1", "2"} & {step.name for step in steps} and steps[-1].shapes == rows[-1].shapes


def test_steps_know_their_neighbours():
    with bd.Graph() as graph:
        x = bd.input("x", (1, 16, 6, 6))
        a, b = (graph.add_node("Conv", [x, noise(16, 16, 1, 1, seed=ord(name))], name=name) for name in "ab")
        graph.output(graph.add_node("MaxPool", [bd.cat([a, b], 1)], name="pool", kernel=[2, 2]))
    steps = [step for step in graph.summary(optimized=True) if step.name == "pool"]
    assert sorted(steps[0].parents) == ["a", "b"] and steps[0].children and steps[0].dtype == "float32"


def test_options_show_in_the_steps():
    def steps(**options):
        return recorded(**options).summary(SHAPE, optimized=True)

    assert {"1", "2"} <= {step.name for step in steps(fuse=False)}
    assert len(steps(layout_transform=False)) > len(steps())
    assert {step.layout for step in steps(backend="reference")} == {"plain"} != {step.layout for step in steps()}


def test_summaries_with_open_axes_agree_with_every_operator():
    for body, operands, opset in CASES:
        model, feed = make_model(body, opset, **operands)
        graph = load(model, backend="reference")
        results = graph.run(feed)
        for shapes in (None, [x.shape for x in feed.values()]):
            described = {
                value: shape
                for node, row in zip(graph.net.nodes, graph.summary(shapes))
                for value, shape in zip(node.outputs, row.shapes)
            }
            for port in graph.net.outputs:
                if (shape := described.get(port.value)) is not None:
                    sides = zip(shape, results[port.name].shape, strict=True)
                    assert all(size in (None, actual) for size, actual in sides), body


@pytest.mark.parametrize("make", [recorded, lambda **options: bd.compile(network(), **options)])
def test_build_leaves_nothing_to_plan(make, monkeypatch):
    graph = make(input_formats="nhwc").build([(2, 10, 10, 3)])
    monkeypatch.setattr(program, "make_plan", None)
    assert graph(noise(2, 10, 10, 3)).shape == (2, 4, 3, 3)
    for shapes in (None, (None, 9, 9, 3), [SHAPE, SHAPE], {"y": SHAPE}, "big"):
        with pytest.raises(ValueError):
            graph.build(shapes)


def test_names_stay_text(capsys):
    with bd.Graph() as graph:
        x = bd.input("x", (None,)).exp()
        graph.output(graph.add_node("neg", [x], name="</text><script>\x1b[2J") + x)
    graph.print_summary()
    assert "<script>\\x1b" in capsys.readouterr().out
    tags = [element.tag.split("}")[1] for element in ElementTree.fromstring(graph._repr_svg_()).iter()]
    assert (tags.count("rect"), tags.count("path"), tags.count("script")) == (3, 3, 0)


def test_summary_command(tmp_path, capsys):
    recorded().save(path := tmp_path / "net.onnx")
    assert main(["summary", str(path), "--svg", str(tmp_path / "net.svg")]) == 0
    assert "[?, 8, ?, ?]" in capsys.readouterr().out and "<svg" in (tmp_path / "net.svg").read_text()
    assert main(["summary", str(path), "--optimized"]) == 0
    assert "[1, 4, 110, 110]" in capsys.readouterr().out
    assert main(["summary", str(path), "--shape", "1,4,8,8"]) == 1
    assert "expected shape" in capsys.readouterr().err
