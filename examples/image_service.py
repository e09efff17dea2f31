"""An image classification service. Needs `pip install flask gunicorn` and the `vision` extra.

    gunicorn --preload --workers 2 --threads 2 --chdir examples 'image_service:create_app()'
    curl --data-binary @photo.jpg http://127.0.0.1:8000/classify

`create_app("model.onnx")` serves a classifier of your own.
"""

import io
import warnings

from flask import Flask, Response, jsonify, request
from PIL import Image
from werkzeug.exceptions import BadRequest, HTTPException

import blockdnn as bd
from blockdnn.vision import DEFAULT_MODEL, SAMPLE_PHOTO, Classifier

MAX_BYTES = 20_000_000
MAX_PIXELS = 64_000_000


def create_app(model: str = DEFAULT_MODEL) -> Flask:
    bd.set_num_threads(1)  # requests run side by side, so each keeps to its own thread
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)

    classifier = Classifier(model)
    classifier.top(SAMPLE_PHOTO)  # packs the weights before the fork, so that the workers share one copy

    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BYTES

    @app.post("/classify")
    def classify() -> Response:
        try:
            top = classifier.top(io.BytesIO(request.get_data()))
        except (OSError, Image.DecompressionBombWarning):
            raise BadRequest(f"the body must be an image file of at most {MAX_PIXELS:,} pixels") from None
        return jsonify([{"label": label, "probability": probability} for label, probability in top])

    @app.errorhandler(HTTPException)
    def explain(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    return app
