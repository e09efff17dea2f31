"""examples/image_service.py under gunicorn, on loopback."""

import http.client
import io
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pool_support import resident_megabytes
from small_network import save_classifier

from blockdnn.vision import Classifier

EXAMPLES = Path(__file__).parents[1] / "examples"


def encoded(photo):
    file = io.BytesIO()
    photo.save(file, "png")
    return file.getvalue()


class Service:
    def __init__(self, model, listener):
        self.model, self.port = model, listener.getsockname()[1]
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--threads=2", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", f"image_service:create_app({str(model)!r})"]
        self.master = subprocess.Popen(command, cwd=EXAMPLES, pass_fds=[listener.fileno()])

    def post(self, body, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("POST", "/classify", body, headers)
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def megabytes(self):
        workers = Path(f"/proc/{self.master.pid}/task/{self.master.pid}/children").read_text().split()
        assert len(workers) == 2
        return sum(map(resident_megabytes, workers))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = tmp_path_factory.mktemp("service") / "net.onnx"
    save_classifier(model)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        service = Service(model, listener)
    try:
        yield service
    finally:
        service.master.terminate()
        assert service.master.wait(60) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_requests_get_right_answers_in_flat_memory(service):
    colours = np.random.default_rng(0).integers(256, size=(20, 3)).tolist()
    photos = [encoded(Image.new("RGB", (50 + 7 * i, 90), tuple(colour))) for i, colour in enumerate(colours)]
    classifier = Classifier(service.model)
    tops = [classifier.top(io.BytesIO(photo)) for photo in photos]
    expected = [(200, [{"label": label, "probability": share} for label, share in top]) for top in tops]
    assert len(set(map(tuple, tops))) == len(photos)
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(service.post, photos * 10)) == expected * 10
        before = service.megabytes()
        assert list(clients.map(service.post, photos * 30)) == expected * 30
    assert service.megabytes() - before < 10


def test_bad_requests_are_refused(service):
    for body in (b"", b"not an image", encoded(Image.new("1", (9000, 9000)))):
        status, answer = service.post(body)
        assert status == 400 and "must be an image" in answer["error"]
    assert service.post(b"", **{"Content-Length": "30000000"})[0] == 413
