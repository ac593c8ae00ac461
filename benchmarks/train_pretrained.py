"""Train the packaged model from ISIC 2017 and PAD-UFES-20, into WORK/pretrained. Run it again to resume."""

import argparse
import csv
import json
import logging
import shutil
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from PIL import Image, ImageDraw

from dermprep.model import keep_freed_memory, share, train
from dermprep.pipeline import build

# Model-labelled polygons by image id, as x, y, x, y and so on in fractions of the width and height. A vision-language
# model drew them on images of even patient ids, without seeing any other mask.
CONTOURS_PATH = Path(__file__).with_name("pad_ufes_20_contours.json")
VALIDATION_PATIENT_MODULUS = 32
STORE_SIZE = 256
EPOCH_COUNT = 5
INPUT_SIZE = 128
THRESHOLD = 0.35  # chosen on ISIC's validation split, Waterloo, and the even ids of HAM10000 and PAD-UFES-20


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.train_pretrained", description=__doc__)
    parser.add_argument("isic", type=Path, help="the directory of ISIC 2017")
    parser.add_argument("pad", type=Path, help="the directory of PAD-UFES-20's unpacked images")
    parser.add_argument("--work", type=Path, default="cache/pretrained", help="the directory for stores and the run")
    parser.add_argument("--epochs", type=int, default=EPOCH_COUNT)
    parser.add_argument("--input-size", type=int, default=INPUT_SIZE)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dermprep").setLevel(logging.INFO)
    keep_freed_memory()
    sources = {"isic2017": options.isic, "pad-ufes-20": write_labelled_source(options.pad, options.work / "pad")}
    stores = [
        build(dataset, source, options.work / f"{dataset}.zarr", size=STORE_SIZE, outputs="rgb").store
        for dataset, source in sources.items()
    ]
    trained = train(
        stores,
        options.work / "run",
        recipe="general",
        channels="rgb",
        epochs=options.epochs,
        input_size=options.input_size,
        resume=True,
    )
    (run,) = trained.runs
    run.results.post_processing = replace(run.post_processing, threshold=THRESHOLD, cleanup="largest")
    run.save_records()
    shutil.rmtree(run.directory / "evaluations")  # they are of the former post-processing
    share(run.directory, options.work / "pretrained")


def write_labelled_source(image_directory: Path, output_directory: Path) -> Path:
    """Write each image of `CONTOURS_PATH` with its mask, and a table of patients and splits."""
    table_path = output_directory / "metadata.csv"
    if table_path.exists():
        return output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    image_paths = {path.stem: path for path in image_directory.rglob("PAT_*")}
    rows = [("img_id", "patient_id", "split")]
    for image_id, polygons in json.loads(CONTOURS_PATH.read_text()).items():
        if image_id not in image_paths:
            raise SystemExit(f"{image_directory} lacks {image_id}.png.")
        with Image.open(shutil.copy(image_paths[image_id], output_directory)) as image:
            mask = Image.new("1", image.size)
        for polygon in polygons:
            ImageDraw.Draw(mask).polygon((np.reshape(polygon, (-1, 2)) * mask.size - 0.5).ravel().tolist(), 1)
        mask.save(output_directory / f"{image_id}_mask.png")
        patient = int(image_id.split("_")[1])
        rows.append((image_id, f"PAT_{patient}", "train" if patient % VALIDATION_PATIENT_MODULUS else "validation"))
    with table_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return output_directory


if __name__ == "__main__":
    main()
