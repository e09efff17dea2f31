"""Print the five likeliest classes of each photo."""

import argparse
from pathlib import Path

from .. import get_num_threads, threads
from ..engine.errors import UnsupportedError
from ..text import printable
from .arguments import add_threads


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, nargs="*", metavar="IMAGE", help="default: a bundled photo of an espresso")
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a ResNet on the Hugging Face hub, or a local .safetensors or .onnx file (default: timm/resnet18.a1_in1k)",
    )
    add_threads(parser)


def execute(arguments: argparse.Namespace) -> None:
    try:
        from .. import vision
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'classify needs {error.name}: install the extra "blockdnn[vision]"') from None
    for image in arguments.images:
        image.stat()  # report a mistyped name before any download
    with threads(arguments.threads or get_num_threads()):
        classifier = vision.Classifier(arguments.model or vision.DEFAULT_MODEL)
        for image in arguments.images or [vision.SAMPLE_PHOTO]:
            classes = classifier.top(image)
            print(printable(image))
            for label, probability in classes:
                print(f"  {probability:7.2%}  {printable(label)}")
