"""int8 and 16-bit networks: speed beside the peers, and accuracy on the labelled photos of --photos."""

from functools import cache, partial

import numpy as np
import pytest
import zoo
from engines import ONNX_ENGINES, onnx_call
from quantizers import int8_file

import blockdnn as bd
from blockdnn.cli import peers
from blockdnn.vision import SAMPLE_PHOTO, Preprocessing, read_image
from blockdnn.vision.folders import photos_in

CLASSIFIERS = ["resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet_b0"]
OTHERS = ["unet", "detector", "ocr_det"]
CALIBRATION_PHOTOS = 64


def batches_of(paths, crop=1.0):
    return [Preprocessing(crop_fraction=crop)(read_image(path))[None] for path in paths]


@pytest.fixture(scope="session")
def calibration(request):
    """Without --photos, crops of the bundled one, which are good enough for timing."""
    if folder := request.config.getoption("photos"):
        return batches_of(photos_in(folder, CALIBRATION_PHOTOS))
    return [x for crop in np.linspace(0.3, 1, 8) for x in batches_of([SAMPLE_PHOTO], crop)]


@pytest.fixture(scope="session")
def unseen(request):
    """The photos that calibration leaves out, and their classes."""
    if not (folder := request.config.getoption("photos")):
        pytest.skip("accuracy needs --photos")
    paths = sorted(set(photos_in(folder)) - set(photos_in(folder, CALIBRATION_PHOTOS)))
    return batches_of(paths), np.array([int(path.name.partition("_")[0]) for path in paths])


@pytest.fixture(scope="session")
def int8(calibration, request, tmp_path_factory):
    """`int8(name, engine)` is the path of the network as that engine quantises it."""
    models, folder = request.config.getoption("models"), tmp_path_factory.mktemp("int8")
    return lambda name, engine: int8_file(engine, zoo.onnx_file(name, models), calibration, folder)


@pytest.fixture(scope="session")
def exact(unseen, request):
    @cache
    def results(name):
        return results_of(bd.load(zoo.onnx_file(name, request.config.getoption("models"))), unseen[0])

    return results


def results_of(call, batches):
    return np.concatenate([np.array(call(x)) for x in batches])


def engine_results(engine, path, batches, threads):
    run = peers.ENGINES[engine](path, {"x": batches[0].shape}, threads)
    return results_of(lambda x: run({"x": x})[0], batches)


def timed_input(name, request):
    batch, size = request.config.getoption("batch"), request.config.getoption("size") or zoo.USUAL_SIZES[name]
    return f"{name} {batch}x{size}x{size}", zoo.photos(batch, size)


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", CLASSIFIERS + OTHERS)
def test_int8_speed(name, engine, thread_count, measure, int8, request):
    case, x = timed_input(name, request)
    assert np.isfinite(measure("int8", case, engine, onnx_call(engine, int8(name, engine), x, thread_count))).all()


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", CLASSIFIERS + OTHERS)
def test_half_speed(name, engine, thread_count, measure, models, request):
    """The peers compute in fp32."""
    (case, x), path = timed_input(name, request), zoo.onnx_file(name, models)
    call = (
        partial(bd.load(path, precision="half"), x)
        if engine == "blockdnn"
        else onnx_call(engine, path, x, thread_count)
    )
    assert np.isfinite(measure("half beside fp32 peers", case, engine, call)).all()


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_int8_accuracy(name, engine, unseen, exact, int8, score):
    batches, labels = unseen
    expected, got = exact(name).argmax(1), engine_results(engine, int8(name, engine), batches, bd.get_num_threads())
    before, after, agreement = (
        100 * np.mean(x) for x in (expected == labels, got.argmax(1) == labels, got.argmax(1) == expected)
    )
    score("top-1 in int8 (%)", name, {"fp32": before, engine: after})
    score("agreement with fp32 (%)", name, {engine: agreement})
    assert engine != "blockdnn" or (before - after <= 1 and agreement >= 96)


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", OTHERS)
def test_int8_error(name, engine, unseen, models, int8, score):
    batches = unseen[0][::14]
    expected = results_of(bd.load(zoo.onnx_file(name, models)), batches)
    got = engine_results(engine, int8(name, engine), batches, bd.get_num_threads())
    error = np.sqrt(np.square(got - expected).mean() / expected.var())
    score("RMS error in int8 (% of the standard deviation)", name, {engine: 100 * error})
    assert np.isfinite(error)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_half_accuracy(name, unseen, exact, models, score):
    got = results_of(bd.load(zoo.onnx_file(name, models), precision="half"), unseen[0])
    agreement = 100 * np.mean(got.argmax(1) == exact(name).argmax(1))
    score("agreement with fp32 (%)", name, {"blockdnn half": agreement})
    assert agreement >= 99
