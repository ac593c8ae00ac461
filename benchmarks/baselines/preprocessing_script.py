"""Border crop, hair removal and Shades of Gray at full resolution, with OpenCV in two processes: ``IMAGE_DIR OUT_DIR``.

Each result is resized to 128 x 128 and saved as PNG.
"""

import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import cv2
import numpy as np

PROCESS_COUNT = 2
OUTPUT_SIZE = (128, 128)
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png"}
BORDER_THRESHOLD = 30
HAIR_THRESHOLD = 35  # the best of 10, 25 and 35 on the tuning images of `benchmarks.hair_removal`
KERNEL_FRACTION = 9 / 512  # of the shorter side
INPAINT_RADIUS = 1
MINKOWSKI_ORDER = 6

cv2.setNumThreads(1)  # the processes already use both cores


def crop_border(rgb):
    """Crop `rgb` to the bounding box of the pixels above `BORDER_THRESHOLD`."""
    _, mask = cv2.threshold(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), BORDER_THRESHOLD, 255, cv2.THRESH_BINARY)
    left, top, width, height = cv2.boundingRect(mask)
    return rgb[top : top + height, left : left + width] if width else rgb


def inpaint_hair(rgb):
    """Threshold the black top-hat and inpaint it: the usual OpenCV form of DullRazor (Lee et al. 1997)."""
    kernel_size = max(round(KERNEL_FRACTION * min(rgb.shape[:2])), 3) | 1
    kernel = cv2.getStructuringElement(cv2.MORPH_RECT, (kernel_size, kernel_size))
    black_hat = cv2.morphologyEx(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.MORPH_BLACKHAT, kernel)
    _, mask = cv2.threshold(black_hat, HAIR_THRESHOLD, 255, cv2.THRESH_BINARY)
    return cv2.inpaint(rgb, cv2.dilate(mask, None), INPAINT_RADIUS, cv2.INPAINT_TELEA)


def correct_color(rgb):
    """Apply Shades of Gray through histograms and a lookup table, with no floating-point copy of `rgb`."""
    levels = np.arange(256.0)
    histograms = np.stack([cv2.calcHist([rgb], [channel], None, [256], [0, 256]).ravel() for channel in range(3)])
    illuminant = np.maximum(histograms @ levels**MINKOWSKI_ORDER, 1) ** (1 / MINKOWSKI_ORDER)
    gains = np.linalg.norm(illuminant) / (np.sqrt(3) * illuminant)
    return cv2.LUT(rgb, np.rint(levels[:, None, None] * gains).clip(0, 255).astype(np.uint8))


def preprocess_file(path, output_directory):
    rgb = correct_color(inpaint_hair(crop_border(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))))
    thumbnail = cv2.resize(rgb, OUTPUT_SIZE, interpolation=cv2.INTER_AREA)
    cv2.imwrite(str(output_directory / f"{path.stem}.png"), cv2.cvtColor(thumbnail, cv2.COLOR_RGB2BGR))


if __name__ == "__main__":
    image_directory, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = sorted(path for path in image_directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES)
    with Pool(PROCESS_COUNT) as pool:
        pool.map(partial(preprocess_file, output_directory=output_directory), paths, chunksize=1)
