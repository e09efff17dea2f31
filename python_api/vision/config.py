"""The config.json beside a classifier, as timm writes it: with a `pretrained_cfg` section or, in older files, flat."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..engine.errors import ModelError, UnsupportedError
from .images import Preprocessing

DATA = Path(__file__).parent / "data"

# Other variants, such as resnetblur50 and resnetaa50, can have the same weight names and shapes as these.
PLAIN_RESNET = re.compile(r"(?i)((tv|ssl|swsl|ig|gluon|wide)_)?(resnet\d*(_2|_v1b)?|resnext\d+_\d+x\d+d)(\..*)?")
RESNET_DEFAULTS = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu", "aa_layer": None}
# Arguments that the weights' shapes show, or that matter only in training.
IRRELEVANT_ARGUMENTS = re.compile(r"num_classes|in_chans|layers|channels|cardinality|base_width|drop_.*|zero_init_last")


def read_config(path: Path, is_resnet: bool) -> tuple[Preprocessing, list[str]]:
    """Return the preprocessing and the class names; ImageNet's if `path` does not exist.

    With `is_resnet`, a configuration of any other architecture than `ResNet` is an error.
    """
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
        if is_resnet:
            _check_plain_resnet(config, path)
        return _parse_preprocessing(config), _parse_labels(config)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a usable timm configuration: {error!r}") from None


def _check_plain_resnet(config: Mapping[str, Any], path: Path) -> None:
    arguments = {"global_pool": config.get("global_pool") or "avg", **(config.get("model_args") or {})}
    differences = [
        f"{name}={value!r}"
        for name, value in arguments.items()
        if not IRRELEVANT_ARGUMENTS.fullmatch(name) and (name, value) not in RESNET_DEFAULTS.items()
    ]
    if not PLAIN_RESNET.fullmatch(architecture := config.get("architecture", "resnet")):
        differences.insert(0, f"architecture={architecture!r}")
    if differences:
        raise UnsupportedError(
            f"{path} has {', '.join(differences)}, but safetensors weights run only as a plain ResNet, ResNeXt or "
            "Wide ResNet; export the model to ONNX"
        )


def _parse_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    default = Preprocessing()
    flat = {
        "input_size": (3, default.height, default.width),
        "crop_pct": default.crop_fraction,
        "interpolation": default.resampling.name,
        "mean": default.mean,
        "std": default.std,
        **config,
    }
    settings = config.get("pretrained_cfg", flat)
    _, height, width = map(int, settings["input_size"])
    mean, std = (tuple(map(float, np.broadcast_to(settings[key], 3))) for key in ("mean", "std"))
    resampling = Image.Resampling[settings["interpolation"].upper()]
    if min(height, width, settings["crop_pct"], *std) <= 0:
        raise ValueError("input_size, crop_pct and std must be positive")
    if (mode := settings.get("crop_mode") or "center") not in ("center", "squash") or settings["crop_pct"] > 1:
        raise ValueError(f"crop_mode={mode!r} with crop_pct={settings['crop_pct']} needs padding, which is unsupported")
    return Preprocessing(height, width, settings["crop_pct"], resampling, mean, std, mode == "center")


def _parse_labels(config: Mapping[str, Any]) -> list[str]:
    """timm has a list or a mapping from indices, under `labels` in older files. Transformers has `id2label`."""
    labels = config.get("label_names") or config.get("labels") or config.get("id2label")
    if not labels:
        return (DATA / "imagenet_classes.txt").read_text("utf-8").splitlines()
    if isinstance(labels, Mapping):
        count = config.get("num_classes") or max(map(int, labels)) + 1
        return [str(labels.get(str(index), f"class {index}")) for index in range(count)]
    return [str(label) for label in labels]
