"""Classify every image under a folder on Ray, into Parquet files with the columns path, label, probability and error.

    pip install ".[ray,vision]"
    python examples/classify_folder.py photos labels --workers 2

With RAY_ADDRESS set it runs on that cluster, whose nodes must all see both folders.
"""

import argparse
import os
from pathlib import Path

import ray
from PIL import Image

import blockdnn as bd
from blockdnn import vision
from blockdnn.ray import ImageClassifier
from blockdnn.text import printable

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", default=vision.DEFAULT_MODEL, help="as for blockdnn classify")
    parser.add_argument("--workers", type=int, help="default: as many as Ray has CPUs for")
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    arguments = parser.parse_args()

    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = sorted(path for path in arguments.folder.resolve().rglob("*") if path.suffix.lower() in suffixes)
    if not paths:
        parser.error(f"there are no images under {arguments.folder}")
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already")  # Ray would add to it
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    try:
        vision.Classifier(model)  # fails, or downloads, once and not in every worker
    except bd.Error as error:
        parser.error(str(error))

    ray.init(include_dashboard=False, ignore_reinit_error=True)
    cpus = int(ray.cluster_resources().get("CPU", 0))
    workers = arguments.workers or cpus // max(arguments.cpus, 1)
    if min(workers, arguments.cpus) < 1 or workers * arguments.cpus > cpus:
        parser.error(f"--workers times --cpus must be from 1 to the {cpus} CPUs that Ray has")  # or it would wait

    # A file's name need not be text, so it is opened by its bytes.
    rows = [{"path": printable(path), "file": os.fsencode(path)} for path in paths]
    labelled = ray.data.from_items(rows, override_num_blocks=max(len(rows) // BATCH, workers)).map_batches(
        ImageClassifier,
        fn_constructor_kwargs={"model": model, "column": "file"},
        batch_size=min(BATCH, -(-len(rows) // workers)),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=arguments.cpus,
    )
    # The results are small. Collected first, they are written when the workers have freed their CPUs.
    labelled.materialize().drop_columns(["file"]).write_parquet(str(arguments.out.resolve()))
    print(f"wrote {len(rows)} rows to {arguments.out}")


if __name__ == "__main__":
    main()
