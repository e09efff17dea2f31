"""Saved files: their forms, what they keep, and failures. Run as a script, this writes the fixtures."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from against_torch import Call
from onnx_support import assert_close, load, make_model, noise, peer_session
from saving_support import assert_round_trip

import blockdnn as bd
from blockdnn import nn
from blockdnn.onnx.export import files

FIXTURES = Path(__file__).parent / "fixtures" / "saved"
IMAGES = noise(2, 3, 12, 10)


def network():
    bd.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.ConvTranspose2d(8, 6, 2, 2, groups=2, bias=False)),
        *(nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(54, 5), nn.BatchNorm1d(5)),
    )
    vectors = [(name, x) for name, x in net.state_dict().items() if x.ndim == 1]
    net.load_state_dict({name: np.abs(noise(len(x), seed=seed)) + 0.5 for seed, (name, x) in enumerate(vectors)}, False)
    return net.eval()


@pytest.fixture
def graph():
    return recorded(network())


def recorded(net, shape=("batch", 3, None, None), **options):
    with bd.Graph("net", **options) as graph:
        graph.output(scores=net(bd.input("image", shape)))
    return graph


def op_types(model):
    return [node.op_type for node in model.graph.node]


def declared(info):
    return [axis.dim_value or axis.dim_param or None for axis in info.type.tensor_type.shape.dim]


def test_a_network_keeps_its_names_and_open_axes(graph):
    model = assert_round_trip(graph, IMAGES)
    assert_round_trip(graph, noise(1, 3, 7, 20))
    assert declared(model.graph.input[0]) == ["batch", 3, None, None] and declared(model.graph.output[0]) == [None, 5]
    assert {"0.weight", "1.running_var", "7.bias"} <= {tensor.name for tensor in model.graph.initializer}


def test_an_epsilon_that_matters_gives_the_same_bits():
    norm = nn.BatchNorm2d(64).eval()
    norm.running_var.data = np.abs(noise(64)) * 1e-5
    assert_round_trip(recorded(norm, (None, 64, 2, 2)), noise(1, 64, 2, 2))


def test_metadata_and_awkward_ports_survive():
    model, feed = make_model("y2 = Relu(xb); y1 = Identity(y2); y0 = Identity(w)", xb=(2,), xa=(3,), w=(2,))
    model.graph.output.append(model.graph.input[0])
    onnx.helper.set_model_props(model, {"alphabet": 'a\n字"<'})
    model.doc_string, model.model_version = "about", 3
    saved = assert_round_trip(load(model), *feed.values())
    again = load(saved)
    assert (again.input_names, again.output_names) == (["xb", "xa"], ["y2", "y1", "y0", "xb"])
    assert (again.metadata, saved.doc_string, saved.model_version) == ({"alphabet": 'a\n字"<'}, "about", 3)


def test_channels_last_formats_are_saved_as_transposes():
    graph = recorded(network()[:3], input_formats="nhwc", output_formats="nhwc")
    model = assert_round_trip(graph, noise(2, 9, 8, 3))
    assert declared(model.graph.input[0]) == ["batch", None, None, 3]


def test_folding(graph):
    assert "BatchNormalization" not in op_types(assert_round_trip(graph, IMAGES, exact=False, optimize=["batch_norm"]))
    assert op_types(graph.to_proto()).count("BatchNormalization") == 3
    with pytest.raises(ValueError, match="unknown optimisation 'fast'"):
        graph.to_proto(["fast"])


@pytest.mark.parametrize(("shape", "shared", "adds"), [((8, 1, 1), False, 0), ((8, 1, 1), True, 1), ((8,), False, 1)])
def test_a_bias_is_folded_only_where_that_is_right(shape, shared, adds):
    conv = nn.Conv2d(3, 8, 3)
    graph = recorded(lambda x: ((y := conv(x)) + noise(*shape)) * (y if shared else 2))
    assert op_types(assert_round_trip(graph, IMAGES, exact=False, optimize="bias")).count("Add") == adds


def test_dump_and_outputs_prune(tmp_path):
    with bd.Graph() as graph:
        a, b = bd.input("a", (None,)), bd.input("b", (None,))
        hidden = graph.add_node("relu", [a], name="hidden")
        graph.output(hidden + b)
    bd.dump(hidden, tmp_path / "part.onnx")
    part = bd.load(tmp_path / "part.onnx")
    assert (part.input_names, part.output_names, part([-1, 2]).tolist()) == (["a"], ["hidden"], [0, 2])
    assert op_types(graph.to_proto(outputs=["hidden"])) == ["Relu"]


def test_a_compiled_module_never_freezes_an_open_axis():
    graph = bd.compile(Call(lambda x: x.view(x.size(0), -1) if x.size(2) > 4 else x).eval())
    graph(IMAGES)
    with pytest.raises(bd.Error, match=r"open axis.*shapes="):
        graph.to_proto()
    model = assert_round_trip(graph, noise(5, 3, 12, 2), shapes=(None, 3, 12, None))
    with pytest.raises(ValueError, match="expected shape"):
        load(model)(noise(1, 3, 4, 4))


def test_a_compiled_module_is_saved_as_it_is_now():
    graph = bd.compile(net := network())
    with pytest.raises(RuntimeError, match="call the graph first"):
        graph.to_proto()
    graph(IMAGES)
    net[2] = nn.Tanh()
    net[0].weight.data *= 2
    assert "Tanh" in op_types(assert_round_trip(graph, IMAGES))


def test_a_module_in_training_mode_is_saved_and_recorded_for_inference():
    net = nn.Sequential(network(), nn.Dropout()).train()
    graph = bd.compile(net)
    graph(IMAGES)
    graphs = [load(graph.to_proto()), recorded(net)]
    assert graph.summary((1, 3, 9, 9), optimized=True)
    assert all(layer.training for layer in net.modules())
    assert_close([each(IMAGES) for each in graphs], [graph.eval()(IMAGES)] * 2)


def test_a_message_and_an_open_file_load(graph, tmp_path):
    graph.save(path := tmp_path / "net.onnx")
    with open(path, "rb") as stream:
        for source in (graph.to_proto(), stream):
            np.testing.assert_array_equal(bd.load(source)(IMAGES), graph(IMAGES))


def test_text_form(graph, tmp_path):
    topology, parameters = graph.write_graph(tmp_path / "net")
    assert sorted(os.listdir(tmp_path)) == [parameters.name, topology.name] == ["net_params.pb", "net_topo.pbtxt"]
    np.testing.assert_array_equal(bd.load(topology)(IMAGES), graph(IMAGES))
    onnx.checker.check_model(model := onnx.load(topology), full_check=True)
    assert_close(peer_session(model).run(None, {"image": IMAGES}), [graph(IMAGES)])
    topology.write_bytes(topology.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged ONNX text"):
        bd.load(topology)


def test_a_model_over_the_limit_gets_a_data_file(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_MESSAGE", graph.to_proto().ByteSize() - 1)
    graph.save(path := tmp_path / "net.onnx")
    assert sorted(os.listdir(tmp_path)) == ["net.onnx", "net.onnx.data"]
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(bd.load(path)(IMAGES), graph(IMAGES))
    assert_close(peer_session(str(path)).run(None, {"image": IMAGES}), [graph(IMAGES)])
    with pytest.raises(NotImplementedError, match="2 GB"):
        graph.to_proto()


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("method", ["save", "write_graph"])
def test_a_failed_save_leaves_the_previous_files(graph, tmp_path, monkeypatch, method, failure):
    def fail(_):
        raise failure

    getattr(recorded(nn.Conv2d(3, 8, 3)), method)(tmp_path / "net")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        getattr(graph, method)(tmp_path / "net")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_a_pair_is_whole_wherever_its_save_stops(graph, tmp_path, monkeypatch, renames, has_links):
    def rename_then_stop(*paths):
        if len(done) < renames:
            done.append(rename(*paths))
        if len(done) == renames:
            raise KeyboardInterrupt

    def refuse(*_, **__):
        raise PermissionError

    old, rename, done = recorded(nn.Conv2d(3, 8, 3)), os.replace, []
    topology, _ = old.write_graph(tmp_path / "net")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", rename_then_stop)
        patch.setattr(os, "link", os.link if has_links else refuse)
        graph.write_graph(tmp_path / "net")
    np.testing.assert_array_equal(bd.load(topology)(IMAGES), (graph if renames else old)(IMAGES))


def test_saving_over_a_pair_leaves_only_the_pair(graph, tmp_path):
    recorded(nn.Conv2d(3, 8, 3)).write_graph(tmp_path / "net")
    topology, parameters = graph.write_graph(tmp_path / "net")
    assert set(tmp_path.iterdir()) == {topology, parameters}
    np.testing.assert_array_equal(bd.load(topology)(IMAGES), graph(IMAGES))


def test_destinations(graph, tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "net.onnx", "", None):
        with pytest.raises(bd.Error, match="write"):
            graph.save(path)
    (path := tmp_path / "private.onnx").touch(0o600)
    graph.save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and os.listdir(tmp_path) == [path.name]


def test_what_onnx_cannot_hold_is_refused():
    w = bd.Variable([1.0])
    with bd.Graph() as graph:
        with pytest.raises(RuntimeError, match="no outputs"):
            graph.to_proto()
        graph.output(slope=bd.grad(w * w, w))
        with pytest.raises(NotImplementedError, match="Gradient"):
            graph.to_proto()
        graph.add_node("neg", [w], output=w)
        with pytest.raises(NotImplementedError, match="variables"):
            graph.to_proto()


@pytest.mark.parametrize("name", ["plain.onnx", "folded.onnx", "external.onnx", "text_topo.pbtxt"])
def test_files_of_earlier_versions_open(name):
    case = np.load(FIXTURES / "case.npz")
    assert_close([bd.load(FIXTURES / name)(case["image"])], [case["scores"]])


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True)
    source = recorded(network())
    np.savez(FIXTURES / "case.npz", image=IMAGES, scores=source(IMAGES))
    source.save(FIXTURES / "plain.onnx")
    source.save(FIXTURES / "folded.onnx", optimize=True)
    source.write_graph(FIXTURES / "text")
    files.LARGEST_MESSAGE = 0
    source.save(FIXTURES / "external.onnx")
