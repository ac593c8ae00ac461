"""Hair removal on real hairless images with synthetic hairs: ``python -m benchmarks.hair_removal DIRECTORY...``

Hairs are drawn at the native size. The hairy and the clean image are then area-resized, as in a build. The error is the
mean absolute difference from the clean image over all pixels, so changes to clean skin count too.
"""

import argparse
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import ndtr

from benchmarks.baselines.preprocessing_script import inpaint_hair
from dermprep.pipeline.images.resize import resize_area
from dermprep.pipeline.transforms.hair import remove_hair

# ISIC 2017 training and validation images that show no hair, ruler or ink on a contact sheet (model-labelled).
# The parameters of `remove_hair` were chosen on "tuning". The generator's seeds depend on the id.
HAIRLESS_IDS = {
    "tuning": (
        0, 25, 35, 61, 75, 135, 147, 344, 352, 423, 2287, 2476, 5620, 6800, 9973, 10019, 10074, 10093, 10333, 10447,
        10558, 11165, 11304,
    ),
    "report": (
        47, 156, 243, 282, 329, 457, 532, 3174, 3657, 6651, 7796, 8294, 9897, 10000, 10057, 10459, 10573, 11145,
        11353, 14572, 14608,
    ),
}  # fmt: skip
# Each hair's RGB color lies between the two ends of a range.
COLOR_RANGES = {"dark": ((15, 12, 12), (125, 85, 55)), "light": ((215, 195, 160), (245, 240, 235))}
HAIR_COUNT_RANGE = (5, 40)
OPACITY_RANGE = (0.5, 1.0)
# Lengths are fractions of the image's shorter side.
WIDTH_RANGE = (0.002, 0.012)  # log-uniform: 1 to 6 px at 512
LENGTH_RANGE = (0.2, 1.3)
BLUR_SIGMA_RANGE = (0.0005, 0.002)
SEGMENT_LENGTH = 0.015
CURVATURE_STD = 1.5  # radians per shorter side


def draw_hairs(rgb, rng, color_range):
    """Return a copy of `rgb` with curved, tapered, anti-aliased hairs."""
    canvas = rgb.copy()
    darkest, lightest = np.array(color_range)
    for _ in range(rng.integers(*HAIR_COUNT_RANGE, endpoint=True)):
        alpha = rasterize_hair(rgb.shape[:2], rng)
        covered = np.nonzero(alpha > 0.002)
        weights = rng.uniform(*OPACITY_RANGE) * alpha[covered][:, None]
        color = darkest + rng.random() * (lightest - darkest)
        canvas[covered] = np.rint((1 - weights) * canvas[covered] + weights * color)
    return canvas


def rasterize_hair(shape, rng):
    """Return the (H, W) coverage of one random hair, whose cross-section is a box blurred by a Gaussian."""
    size = min(shape)
    segment_count = round(rng.uniform(*LENGTH_RANGE) / SEGMENT_LENGTH)
    progress = np.linspace(0, 1, segment_count)
    curvatures = np.interp(progress, np.linspace(0, 1, 4), rng.normal(0, CURVATURE_STD, 4))
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(curvatures) * SEGMENT_LENGTH
    steps = SEGMENT_LENGTH * size * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    starts = np.cumsum(steps, axis=0) - steps
    starts += rng.uniform(0, shape) - starts[segment_count // 2]
    widths = size * np.exp(rng.uniform(*np.log(WIDTH_RANGE))) * (1 - 0.6 * progress**3)
    sigma = size * rng.uniform(*BLUR_SIGMA_RANGE)
    alpha = np.zeros(shape, np.float32)
    for start, step, width in zip(starts, steps, widths, strict=True):
        margin = width / 2 + 3 * sigma + 1
        top, left = np.clip(np.minimum(start, start + step) - margin, 0, shape).astype(int)
        bottom, right = np.clip(np.maximum(start, start + step) + margin + 1, 0, shape).astype(int)
        y, x = np.arange(top, bottom)[:, None] - start[0], np.arange(left, right) - start[1]
        projection = np.clip((y * step[0] + x * step[1]) / (step @ step), 0, 1)
        distance = np.hypot(y - projection * step[0], x - projection * step[1])
        patch = alpha[top:bottom, left:right]
        np.maximum(patch, ndtr((distance + width / 2) / sigma) - ndtr((distance - width / 2) / sigma), out=patch)
    return alpha


def resize_shorter_side(rgb, size):
    scale = min(size / min(rgb.shape[:2]), 1)
    return resize_area(rgb, round(rgb.shape[0] * scale), round(rgb.shape[1] * scale))


def create_pairs(path, color, seed_count):
    """Yield `seed_count` (clean, hairy) pairs of the image at `path`, at its native size."""
    clean = np.array(Image.open(path).convert("RGB"))
    for seed in range(seed_count):
        rng = np.random.default_rng([zlib.crc32(path.stem.encode()), seed])
        yield clean, draw_hairs(clean, rng, COLOR_RANGES[color])


def compute_error(image, reference):
    return np.abs(image.astype(np.int16) - reference).mean()


def measure_method(method, clean, hairy):
    """Return the error before and after `method`, its change to the clean image, and its CPU time in seconds."""
    change = compute_error(method(clean), clean)
    start = time.process_time()
    restored = method(hairy)
    seconds = time.process_time() - start
    return compute_error(hairy, clean), compute_error(restored, clean), change, seconds


def find_images(directories, subset):
    """Return the paths of the images of `subset` under `directories`."""
    paths = {path.stem: path for directory in directories for path in directory.rglob("*.jpg")}
    ids = [f"ISIC_{number:07}" for number in HAIRLESS_IDS[subset]]
    if missing_ids := [image_id for image_id in ids if image_id not in paths]:
        raise SystemExit(f"The directories lack these images of subset={subset!r}: {', '.join(missing_ids)}")
    return [paths[image_id] for image_id in ids]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="searched recursively for ISIC 2017's JPEG files")
    parser.add_argument("--subset", choices=HAIRLESS_IDS, default="report")
    parser.add_argument("--color", choices=COLOR_RANGES, default="dark")
    parser.add_argument("--sizes", nargs="+", type=int, default=[512], help="shorter sides, in pixels")
    parser.add_argument("--seed-count", type=int, default=3)
    options = parser.parse_args()
    methods = {"remove_hair": remove_hair, "OpenCV DullRazor": inpaint_hair}
    results = {(size, name): [] for size in options.sizes for name in methods}
    for path in find_images(options.directories, options.subset):
        for pair in create_pairs(path, options.color, options.seed_count):
            for size in options.sizes:
                clean, hairy = (resize_shorter_side(image, size) for image in pair)
                for name, method in methods.items():
                    results[size, name].append(measure_method(method, clean, hairy))
    for (size, name), rows in results.items():
        before, after, change, seconds = np.transpose(rows)
        reductions = 1 - after / before
        print(
            f"{size} px, {name}: error {before.mean():.3f} to {after.mean():.3f}, "
            f"reduced by {1 - after.sum() / before.sum():.1%} "
            f"(median {np.median(reductions):.1%}, min {reductions.min():.1%}, {len(rows)} pairs); "
            f"hairless image changed by {change.mean():.3f} (max {change.max():.3f}); "
            f"{1000 * np.median(seconds):.1f} ms"
        )


if __name__ == "__main__":
    main()
