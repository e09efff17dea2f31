"""The commands that take an ONNX model, and `info`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from against_torch import assert_close, noise

import blockdnn as bd
from blockdnn.cli import main

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[N, 3, H, W] image, float[1] gain) => (float[N, 2, H, W] file, float[1] twice)
<float[2, 3, 1, 1] w = {1, 2, 3, 4, 5, 6}>
{
    [mixer] mixed = Conv(image, w)
    file = Mul(mixed, gain)
    twice = Add(gain, gain)
}
"""
IMAGE = noise(2, 3, 4, 5)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "net.onnx")
    np.save("image.npy", IMAGE.astype(np.float64))
    np.save("gain.npy", [3])
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "empty.npy").touch()


def test_run_saves_outputs_by_name(capsys):
    assert main(["run", "net.onnx", "image.npy", "gain.npy", "-o", "out.npz", "--threads", "1"]) == 0
    with np.load("out.npz") as saved:
        expected = 3 * np.einsum("nchw,kc->nkhw", IMAGE, np.float32([[1, 2, 3], [4, 5, 6]]))
        assert_close([saved["file"], saved["twice"]], [expected, np.float32([6])])
    assert "(2, 2, 4, 5)" in capsys.readouterr().out


def test_bench_compares_with_installed_peers(capsys):
    assert main(["bench", "net.onnx", "--shape", "2x3x8x8", "--shape", "1", "--threads", "1", "--seconds", "0"]) == 0
    title, _, ours, theirs, *_ = capsys.readouterr().out.splitlines()
    assert "image (2, 3, 8, 8)" in title
    assert ours.split()[:2] == ["blockdnn", "1"] and theirs.split()[0] == "onnxruntime"
    assert float(theirs.split()[-1]) < 1e-5


def test_profile_prints_steps_and_writes_a_trace(capsys, tmp_path):
    assert main(["profile", "net.onnx", "--seconds", "0", "--trace", "trace.json"]) == 0
    events, printed = json.loads((tmp_path / "trace.json").read_text())["traceEvents"], capsys.readouterr().out
    assert any(event["name"] == "mixer" and event["args"]["flops"] == 2 * 6 * 224 * 224 for event in events)
    assert all(event["name"] in printed for event in events) and "100.0%" in printed
    assert [event["ts"] + event["dur"] for event in events[:-1]] == [event["ts"] for event in events[1:]]


def test_info_as_a_module():
    printed = subprocess.run([sys.executable, "-m", "blockdnn", "info"], capture_output=True, text=True, check=True)
    rows = dict(line.split(maxsplit=1) for line in printed.stdout.splitlines())
    assert rows.keys() == bd.info().keys() and rows["isa"] in rows["available_isas"].split(", ")
    with bd.threads(3):
        assert (bd.info()["threads"], bd.info()["threads_from"]) == (3, "threads()")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.onnx -o out.npz", "absent.onnx"),
        ("run image.npy -o out.npz", "image.npy"),
        ("run net.onnx image.npy -o out.npz", "['image', 'gain']"),
        ("run net.onnx gain.npy image.npy -o out.npz", "expected shape"),
        ("run net.onnx image.npy absent.npy -o out.npz", "absent.npy"),
        ("run net.onnx image.npy objects.npy -o out.npz", "objects.npy is not"),
        ("run net.onnx image.npy empty.npy -o out.npz", "empty.npy is not"),
        ("run net.onnx image.npy gain.npy -o absent/out.npz", "absent/out.npz"),
        ("profile net.onnx --shape 1 3 8 8", "once for each input"),
        ("profile net.onnx --shape 1,3,9999999,9999999 --shape 1", "memory"),
        ("bench net.onnx --shape 1,4,8,8 --shape 1", "expected shape"),
    ],
)
def test_error_is_one_line(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("blockdnn: error: ") and message in line


@pytest.mark.parametrize("command", ["", "bench net.onnx --shape 1,a", "profile net.onnx --threads 0"])
def test_bad_usage(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "usage:" in capsys.readouterr().err
