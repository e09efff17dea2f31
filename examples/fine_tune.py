"""Fine-tune a pretrained ResNet-18 on a folder that has one subfolder of images for each class.

    pip install ".[vision]" tqdm
    python examples/fine_tune.py photos --out tuned
    blockdnn classify new.jpg --model tuned

A fifth of each class is held out for the accuracy.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

import blockdnn as bd
from blockdnn import nn, optim
from blockdnn.nn import functional as F
from blockdnn.vision.classifier import DEFAULT_MODEL
from blockdnn.vision.hub import fetch
from blockdnn.vision.images import Preprocessing, read_image
from blockdnn.vision.resnet import ResNet

BATCH = 16
Sample = tuple[Path, int]


def find_images(folder: Path) -> dict[str, list[Path]]:
    """By class. Hidden files, and those that are not images by their names, are left out."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*/**/*")):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() in suffixes and not any(part.startswith(".") for part in parts):
            found.setdefault(parts[0], []).append(path)
    return found


def split(classes: dict[str, list[Path]], random: np.random.Generator) -> tuple[list[Sample], list[Sample]]:
    training, held_out = [], []
    for label, paths in enumerate(classes.values()):
        samples, count = [(paths[index], label) for index in random.permutation(len(paths))], max(len(paths) // 5, 1)
        held_out += samples[:count]
        training += samples[count:]
    return training, held_out


def batches(samples: list[Sample], order: np.ndarray) -> list[list[Sample]]:
    """Of nearly equal sizes, since a batch of one would disturb the statistics."""
    return [[samples[index] for index in part] for part in np.array_split(order, -(-len(order) // BATCH))]


def read(batch: list[Sample], size: int) -> tuple[np.ndarray, np.ndarray]:
    paths, labels = zip(*batch)
    return np.stack([Preprocessing(size, size)(read_image(path)) for path in paths]), np.array(labels)


def fine_tune(classes: dict[str, list[Path]], arguments: argparse.Namespace) -> nn.Module:
    bd.manual_seed(0)
    training, held_out = split(classes, random := np.random.default_rng(0))
    weights = bd.load_checkpoint(arguments.weights or fetch(DEFAULT_MODEL, "model.safetensors"))
    net = ResNet({name: tensor.numpy() for name, tensor in weights.items()})
    body = [parameter for name, parameter in net.named_parameters() if not name.startswith("fc.")]
    net.fc = nn.Linear(net.fc.in_features, len(classes))
    optimizer = optim.AdamW([{"params": body, "lr": 5e-4}, {"params": net.fc.parameters(), "lr": 1e-2}])
    schedule, model = optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs), bd.compile(net)

    for epoch in range(1, arguments.epochs + 1):
        model.train()
        for batch in tqdm(batches(training, random.permutation(len(training))), f"epoch {epoch}/{arguments.epochs}"):
            images, labels = read(batch, arguments.size)
            mirrored = random.random(len(batch)) < 0.5
            images[mirrored] = images[mirrored, ..., ::-1]
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        pairs = (read(batch, arguments.size) for batch in batches(held_out, np.arange(len(held_out))))
        correct = sum(np.sum(model(images).argmax(1) == labels) for images, labels in pairs)
        print(f"{correct} of {len(held_out)} held-out images are classified correctly")
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tuned"), help="the folder for the model (default: tuned)")
    parser.add_argument("--epochs", type=int, default=5, help="(default: 5)")
    parser.add_argument("--size", type=int, default=224, help="the side that images are scaled to (default: 224)")
    parser.add_argument("--weights", type=Path, help=f"a ResNet as .safetensors (default: download {DEFAULT_MODEL})")
    arguments = parser.parse_args()
    classes = find_images(arguments.folder)
    if len(classes) < 2 or min(map(len, classes.values())) < 2:
        parser.error(f"{arguments.folder} needs at least two subfolders, with at least two images in each")
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        bd.save(fine_tune(classes, arguments).state_dict(), arguments.out / "model.safetensors")
    except bd.Error as error:
        parser.exit(1, f"{error}\n")
    used = Preprocessing(arguments.size, arguments.size)
    settings: dict = {"input_size": [3, used.height, used.width], "mean": used.mean, "std": used.std}
    settings |= {"crop_pct": used.crop_fraction, "interpolation": used.resampling.name.lower()}
    config = {"label_names": list(classes), "pretrained_cfg": settings}
    (arguments.out / "config.json").write_text(json.dumps(config, indent=2))
    print(f"wrote model.safetensors and config.json to {arguments.out}")


if __name__ == "__main__":
    main()
