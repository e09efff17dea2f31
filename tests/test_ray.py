"""Batch inference on a real Ray cluster of one node, at the loopback address."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from manual import ROOT, run_examples
from PIL import Image
from small_network import image, network, save_classifier, small_graph

import blockdnn as bd
from blockdnn import vision

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, Ray then looks for no outward address
ray = pytest.importorskip("ray")

import pyarrow.parquet  # noqa: E402

from blockdnn.ray import Predictor  # noqa: E402


@pytest.fixture(scope="module")
def cluster():
    if ray.__version__ != "2.47.1":
        pytest.skip("later releases of Ray query cloud metadata addresses: install the test extra's")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "5")  # workers inherit it, and must not follow it
        ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 28, _node_ip_address="127.0.0.1"
        )
    yield
    ray.shutdown()


@pytest.fixture
def model(tmp_path):
    save_classifier(path := tmp_path / "classifier.onnx")
    return path


def test_a_killed_worker_loses_no_row(cluster, tmp_path):
    class Doomed(Predictor):
        """Notes each load, and is killed once, in the middle of the data."""

        def __init__(self, model):
            super().__init__(model, "image")
            with open(tmp_path / "loads", "a") as loads:
                print(os.getpid(), bd.get_num_threads(), file=loads)

        def __call__(self, batch):
            if 9 in batch["id"]:
                if not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.5)  # as a real batch takes: Ray's scheduler polls to learn that the worker is back
            return super().__call__(batch)

    graph, images = small_graph(), image(8, batch=24)
    data = ray.data.from_items([{"id": n, "image": x} for n, x in enumerate(images)], override_num_blocks=6)
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = data.map_batches(Doomed, fn_constructor_args=[graph], batch_size=4, compute=pool, num_cpus=2).take_all()
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(24))
    expected = graph(images)
    np.testing.assert_allclose([row[graph.output_names[0]] for row in rows], expected, atol=1e-5)
    (first, first_threads), (second, second_threads) = map(str.split, (tmp_path / "loads").read_text().splitlines())
    assert first != second and first_threads == second_threads == "2"


def test_the_manuals_example(cluster, model):
    rows = run_examples("docs/scale.md", "Inference on Ray", model=model)["rows"]
    assert len(rows) == 8 and rows[0].keys() == {"id", "image", "y"} and rows[0]["y"].shape == (8,)


def classify_folder(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["classify_folder.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "classify_folder.py"), run_name="__main__")


def test_folder_example_keeps_the_rows_of_unreadable_images(cluster, model, tmp_path, monkeypatch, capsys):
    (photos := tmp_path / "photos" / "inner").mkdir(parents=True)
    for n in range(5):
        Image.new("RGB", (40 + n, 30), (60 * n, 250 - 60 * n, 0)).save(photos / f"{n}.png")
    (photos / "cut.jpg").write_bytes(vision.SAMPLE_PHOTO.read_bytes()[:2000])
    (photos / "gone.jpg").symlink_to("nowhere")
    (photos / "notes.txt").touch()
    classify_folder(monkeypatch, photos.parent, tmp_path / "out", "--model", model)

    rows = pyarrow.parquet.read_table(tmp_path / "out").sort_by("path").to_pylist()
    assert [Path(row["path"]).stem for row in rows] == [*"01234", "cut", "gone"]
    classifier = vision.Classifier(model)
    for row in rows[:5]:
        assert (row["label"], row["probability"], row["error"]) == (*classifier.top(row["path"])[0], "")
    for row in rows[5:]:
        assert row["label"] == "" and np.isnan(row["probability"]) and row["path"] in row["error"]

    for out, extra, cause in [("out", [], "exists already"), ("new", ["--cpus", 3], "2 CPUs")]:
        with pytest.raises(SystemExit):
            classify_folder(monkeypatch, photos, tmp_path / out, "--model", model, *extra)
        assert cause in capsys.readouterr().err


def test_a_module_runs_in_eval_mode_on_rows_of_one_size_or_several():
    rows = np.fromiter([image(8)[0], image(12)[0]], object)
    for column in (rows, image(8, batch=2)):
        _, results = Predictor(network().train(), "image")({"image": column}).values()
        for row, result in zip(column, results, strict=True):
            np.testing.assert_allclose(result, small_graph()(row[None])[0], atol=1e-5)


def test_mistakes_are_named(model):
    x = np.zeros((2, 3, 64, 64), np.float32)
    with bd.Graph() as total:
        total.output(bd.input("x", (None, 3, 64, 64)).sum())
    for predictor, batch, cause in [
        (Predictor(model), {"image": x}, "no column 'x', only 'image'"),
        (Predictor(model), {"x": x, "y": x}, "replace the column 'y'"),
        (Predictor(total), {"x": x}, "the batch's 2 rows"),
    ]:
        with pytest.raises(bd.Error, match=cause):
            predictor(batch)
    with pytest.raises(bd.Error, match="cannot take fuse"):
        Predictor(total, fuse=False)
