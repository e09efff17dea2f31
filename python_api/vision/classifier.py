"""A pretrained classifier with its preprocessing and class names."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from .. import compile, load
from ..engine.errors import FileError, ModelError
from ..nn import functional as F
from ..safetensors_io import read_safetensors
from .config import DATA, read_config
from .hub import fetch
from .images import ImageInput, read_image
from .resnet import ResNet

SAMPLE_PHOTO = DATA / "espresso.jpg"
DEFAULT_MODEL = "timm/resnet18.a1_in1k"


class Classifier:
    """`model` is a ResNet on the Hugging Face hub, a local .safetensors file of one, or any classifier as .onnx.

    Preprocessing and class names come from timm's config.json beside the model, if there is one.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        path = Path(model)
        if path.is_dir():
            path /= "model.safetensors"
        if path.suffix in (".onnx", ".safetensors") or path.exists():
            config = path.with_name("config.json")
        else:
            config, path = fetch(str(model), "config.json"), fetch(str(model), "model.safetensors")
        self.preprocessing, self.labels = read_config(config, is_resnet=path.suffix == ".safetensors")
        if path.suffix == ".safetensors":
            self.graph = compile(ResNet(_read_weights(path)).eval(), **options)
        else:
            self.graph = load(path, **options)
        self.preprocessing = self._input.fitted(self.preprocessing)

    @cached_property
    def _input(self) -> ImageInput:
        if resnet := getattr(self.graph, "module", None):
            return ImageInput(1, False, resnet.conv1.in_channels == 1, (None, None))
        if len(inputs := self.graph.net.inputs) != 1 or len(inputs[0].shape or range(4)) != 4:
            raise ModelError("a classifier must take one batch of images")
        return ImageInput.of(inputs[0])

    def probabilities(self, path: str | os.PathLike[str]) -> np.ndarray:
        """The probability of each class for the photo at `path`."""
        batch = self._input.make_batch([read_image(path)], self.preprocessing)
        scores = self.graph(batch.repeat(self._input.batch, 0))
        if self._input.batch > 1 and not isinstance(scores, tuple) and scores.shape[:1] == (self._input.batch,):
            scores = scores[0]
        if isinstance(scores, tuple) or scores.squeeze().ndim != 1:
            raise ModelError("the model is not a classifier: it must give one output, with a score for each class")
        if scores.dtype.kind != "f":
            raise ModelError(f"the model's scores are {scores.dtype}, whose scale is unknown; it must output floats")
        scores = scores.ravel().astype(np.float32)
        ends_in_softmax = scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3
        return scores if ends_in_softmax else F.softmax(scores, 0).numpy()

    def top(self, path: str | os.PathLike[str], count: int = 5) -> list[tuple[str, float]]:
        """The likeliest classes of the photo at `path`, as names with probabilities."""
        probabilities = self.probabilities(path)
        named = len(self.labels) == len(probabilities)
        return [
            (self.labels[index] if named else f"class {index}", float(probabilities[index]))
            for index in np.argsort(-probabilities, kind="stable")[:count]
        ]


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    try:
        return read_safetensors(path)[0]
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}") from None
