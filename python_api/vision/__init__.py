"""Image classification with pretrained networks. Needs the `vision` extra."""

from .classifier import DEFAULT_MODEL, SAMPLE_PHOTO, Classifier
from .images import Preprocessing, read_image
from .resnet import ResNet

__all__ = ["DEFAULT_MODEL", "SAMPLE_PHOTO", "Classifier", "Preprocessing", "ResNet", "read_image"]
