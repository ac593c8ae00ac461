"""IoU on smartphone images, without and with box prompts whose edges are off by up to 10%."""

import argparse

import numpy as np

from dermprep.model import keep_freed_memory, load
from dermprep.model.data.samples import select_scorable_samples
from dermprep.model.inference.crops import parse_box
from dermprep.pipeline import open_store
from dermprep.pipeline.building.extend import find_source_images

from .timing import print_row

MAX_EDGE_ERROR = 0.1  # as a fraction of the box's width or height
MAX_SMALL_AREA_FRACTION = 0.05


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.smartphone", description=__doc__)
    parser.add_argument("run", help="a run that was trained on none of the store's patients")
    parser.add_argument("store", help="all of its images that have a lesion are scored")
    options = parser.parse_args()
    keep_freed_memory()
    segmenter = load(options.run)
    store = open_store(options.store)
    files = find_source_images(store.manifest, None)
    rng = np.random.default_rng(0)
    rows = []
    for sample in select_scorable_samples(store, "all"):
        truth = sample.read_segmentation().foreground.to_array() > 0
        if not truth.any():
            continue
        image = segmenter.preprocessor.open_image(files[sample.record.id])
        box = draw_inexact_box(truth, rng)
        masks = [x.mask for x in segmenter.predict_sources([image, image], [[], [parse_box(box, *truth.shape)]])]
        masks.append(draw_ellipse(box, truth.shape))
        rows.append([truth.mean(), *((mask & truth).sum() / (mask | truth).sum() for mask in masks)])
    table = np.array(rows)
    print("| lesions | images | no prompt | box prompt | ellipse in the box |\n" + "|---" * 5 + "|")
    for name, selected in {"all": table, "under 5%": table[table[:, 0] < MAX_SMALL_AREA_FRACTION]}.items():
        print_row(name, len(selected), *(f"{value:.3f}" for value in selected[:, 1:].mean(axis=0)))


def draw_inexact_box(mask, rng):
    """Return the (x_min, y_min, x_max, y_max) of `mask`, with a uniform error on each edge, within the image."""
    rows, columns = np.nonzero(mask)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    errors = rng.uniform(-MAX_EDGE_ERROR, MAX_EDGE_ERROR, 4) * np.tile(box[2:] - box[:2], 2)
    return np.clip(box + errors, 0, np.tile(mask.shape[::-1], 2))


def draw_ellipse(box, shape):
    x_min, y_min, x_max, y_max = box
    y, x = np.ogrid[: shape[0], : shape[1]]
    return np.hypot((2 * x + 1 - x_min - x_max) / (x_max - x_min), (2 * y + 1 - y_min - y_max) / (y_max - y_min)) < 1


if __name__ == "__main__":
    main()
