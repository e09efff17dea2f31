"""Checkpoints keep their values, and no way in which a save ends loses data or leaves files behind."""

import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from onnx_support import load, make_model, noise

import blockdnn as bd
from blockdnn import nn, writing
from blockdnn.cli import main
from blockdnn.onnx.export import files

ONES = np.ones(512, np.float32)


def make_scaling_model(factor):
    return make_model("y = Mul(x, w)", x=ONES, w=ONES * factor)[0]


def list_names(directory):
    return sorted(os.listdir(directory))


def test_checkpoint_keeps_every_dtype(tmp_path):
    exact = np.array([1799403803.25, 1e300])
    arrays = {name: np.arange(3).astype(name) for name in ("bool", "int8", "uint16", "float16", "int32", "uint64")}
    arrays |= {"float64": exact, "é": exact.astype(">f8")[::-1], "scalar": np.array(0.1), "empty": np.zeros((0, 2))}
    bd.save(arrays | {"torch": torch.tensor(exact, requires_grad=True)}, path := tmp_path / "state")
    stored, loaded = safetensors.numpy.load_file(path), bd.load_checkpoint(path)
    for name, expected in (arrays | {"torch": exact}).items():
        assert (stored[name].dtype.name, stored[name].shape) == (expected.dtype.name, expected.shape)
        assert stored[name].tolist() == loaded[name].tolist() == expected.tolist()


def test_bfloat16_and_float64_weights_load_into_a_module(tmp_path):
    state = {"weight": torch.tensor(noise(3, 2)).bfloat16() * 1e30, "bias": torch.arange(3).double()}
    safetensors.torch.save_file(state, path := tmp_path / "weights")
    (layer := nn.Linear(2, 3)).load_state_dict(bd.load_checkpoint(path))
    assert [layer.weight.tolist(), layer.bias.tolist()] == [tensor.tolist() for tensor in state.values()]


def test_unsupported_checkpoint_dtype_is_named(tmp_path):
    safetensors.torch.save_file({"w": torch.zeros(2).to(torch.float8_e4m3fn)}, tmp_path / "weights")
    with pytest.raises(bd.Error, match="'w' has the unsupported dtype F8_E4M3"):
        bd.load_checkpoint(tmp_path / "weights")


@pytest.mark.parametrize("structure", ["50", "resnet", "[3, 4]", '{"depth": 50}', '{"tensor": "a"}'])
def test_foreign_metadata_does_not_hide_tensors(structure, tmp_path):
    safetensors.numpy.save_file({"a": ONES, "b": ONES}, tmp_path / "weights", {"structure": structure, "format": "pt"})
    assert list(bd.load_checkpoint(tmp_path / "weights")) == ["a", "b"]


def test_checkpoint_in_the_released_encoding_opens(tmp_path):
    structure = json.dumps({"dict": [["net", {"list": [{"tensor": "net.0"}, 3]}]]})
    safetensors.numpy.save_file({"net.0": ONES[:1]}, tmp_path / "state", {"structure": structure, "format": "pt"})
    tensor, number = bd.load_checkpoint(tmp_path / "state")["net"]
    assert (tensor.tolist(), number) == ([1], 3)


@pytest.mark.parametrize("has_data_file", [False, True])
def test_save_writes_through_a_symbolic_link(has_data_file, tmp_path, monkeypatch):
    if has_data_file:
        monkeypatch.setattr(files, "LARGEST_MESSAGE", 0)
    (tmp_path / "store").mkdir()
    load(make_scaling_model(2)).save(target := tmp_path / "store" / "v1.onnx")
    (link := tmp_path / "latest.onnx").symlink_to("store/v1.onnx")
    load(make_scaling_model(3)).save(link)
    assert link.is_symlink() and list_names(tmp_path) == ["latest.onnx", "store"]
    assert list_names(target.parent) == ["v1.onnx", "v1.onnx.data"][: 1 + has_data_file]
    assert bd.load(link)(ONES)[0] == bd.load(target)(ONES)[0] == 3


def test_data_file_that_would_not_be_loaded_is_refused(tmp_path):
    (tmp_path / "store").mkdir()
    topology, parameters = load(make_scaling_model(2)).write_graph(tmp_path / "store" / "net")
    (tmp_path / topology.name).symlink_to(topology)
    (tmp_path / parameters.name).write_bytes(parameters.read_bytes())
    with pytest.raises(bd.Error, match=r"would load .* instead of its data file"):
        load(make_scaling_model(3)).write_graph(tmp_path / "net")
    parameters.unlink()
    parameters.symlink_to(tmp_path / parameters.name)
    with pytest.raises(bd.Error, match="is a link that leaves"):
        load(make_scaling_model(3)).write_graph(tmp_path / "store" / "net")


def supports_anonymous_files(directory):
    try:
        os.close(os.open(directory, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        return False
    return True


@pytest.mark.parametrize("is_anonymous", [True, False])
def test_killed_save_leaves_no_file_for_long(is_anonymous, tmp_path):
    if is_anonymous and not supports_anonymous_files(tmp_path):
        pytest.skip("the file system has no O_TMPFILE")
    bd.save(1, path := tmp_path / "state")
    script = f"""
import os, sys, numpy, blockdnn
if not {is_anonymous}:
    vars(os).pop("O_TMPFILE", None)
os.fsync = lambda _: os.kill(os.getpid(), 9)
blockdnn.save(numpy.ones(9999), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert bd.load_checkpoint(path) == 1 and len(list_names(tmp_path)) == (1 if is_anonymous else 2)
    bd.save(2, path)
    assert list_names(tmp_path) == ["state"]


def test_running_save_keeps_its_temporary_file(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with writing.replacing(path := tmp_path / "state") as stream:
        stream.write(b"outer")
        stream.flush()
        bd.save(1, path)
    assert path.read_bytes() == b"outer" and list_names(tmp_path) == ["state"]


def test_next_save_removes_the_interim_data_of_an_interrupted_one(tmp_path, monkeypatch):
    def replace_and_interrupt(*paths, replace=os.replace):
        replace(*paths)
        raise KeyboardInterrupt

    topology, parameters = load(make_scaling_model(2)).write_graph(tmp_path / "net")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_and_interrupt)
        load(make_scaling_model(3)).write_graph(tmp_path / "net")
    assert bd.load(topology)(ONES)[0] == 3 and len(list_names(tmp_path)) == 3
    load(make_scaling_model(4)).write_graph(tmp_path / "net")
    assert bd.load(topology)(ONES)[0] == 4 and set(tmp_path.iterdir()) == {topology, parameters}


@pytest.mark.parametrize("command", ["run net.onnx x.npy -o", "summary net.onnx --svg", "profile net.onnx --trace"])
def test_failed_command_keeps_the_previous_output(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(make_scaling_model(2), "net.onnx")
    np.save("x.npy", ONES)
    (tmp_path / "output").write_text("previous")
    options = ["--shape", "512", "--seconds", "0"] if command.startswith("profile") else []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main([*command.split(), "output", *options])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot write output: File too large" in capsys.readouterr().err
    assert (tmp_path / "output").read_text() == "previous" and list_names(tmp_path) == ["net.onnx", "output", "x.npy"]
    assert main([*command.split(), os.devnull, *options]) == 0


def save_with_external_data(factor, directory):
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(make_scaling_model(factor), directory / "net.onnx", save_as_external_data=True, location="net.data")
    return directory / "net.onnx"


@pytest.mark.parametrize("data_store", ["blobs/bb", "models--owner--name/blobs", "other/blobs"])
@pytest.mark.parametrize("model_store", ["blobs/aa", "models--owner--name/blobs"])
def test_external_data_in_the_hub_cache(model_store, data_store, tmp_path):
    path = save_with_external_data(2, tmp_path / "models--owner--name" / "snapshots" / "revision" / "onnx")
    for link, store in ((path, model_store), (path.with_name("net.data"), data_store)):
        (tmp_path / store).mkdir(parents=True, exist_ok=True)
        link.symlink_to(link.rename(tmp_path / store / f"digest{link.suffix}"))
    if data_store == "other/blobs":
        with pytest.raises(bd.Error, match="is a link that leaves"):
            bd.load(path)
    else:
        assert bd.load(path)(ONES)[0] == 2


def test_data_directory_overrides_that_of_the_model(tmp_path):
    path, other = save_with_external_data(2, tmp_path / "own"), save_with_external_data(3, tmp_path / "other").parent

    def load_graph(source, data_directory):
        options = bd.onnx.SessionOptions()
        options.add_session_config_entry(bd.onnx.settings.DATA_DIRECTORY_KEY, str(data_directory))
        return bd.onnx.InferenceSession(source, options)._graph

    assert [load_graph(source, other)(ONES)[0] for source in (path, path.read_bytes())] == [3, 3]
    assert load_graph(path, "")(ONES)[0] == 2
    with pytest.raises(bd.Error, match=r"net\.data is missing"):
        load_graph(path, tmp_path)
