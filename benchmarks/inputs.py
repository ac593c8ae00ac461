"""Benchmark inputs, as ``images/`` beside ``masks/``, so that dermprep and the baselines read the same files."""

import csv
import io
import json
import math
import os
import shutil
import zipfile
from functools import wraps

import numpy as np
from PIL import Image, ImageOps

from dermprep.pipeline.datasets.annotations.formats import create_coco_document
from dermprep.pipeline.masks.rasterize import trace_polygons
from dermprep.pipeline.masks.rle import RunLengthMask

SIZE_QUANTILE_COUNT = 60
SUBDIRECTORY_NAMES = ("images", "masks")


def _cache_on_disk(write_files):
    """Make `write_files(source, directory, ...)` atomic, skip it if `directory` exists, and return `directory`."""

    @wraps(write_files)
    def ensure_directory(source, directory, *arguments):
        if not directory.exists():
            staging_directory = directory.with_suffix(".partial")
            for name in SUBDIRECTORY_NAMES:
                (staging_directory / name).mkdir(parents=True, exist_ok=True)
            write_files(source, staging_directory, *arguments)
            staging_directory.rename(directory)
        return directory

    return ensure_directory


@_cache_on_disk
def extract_small_images(source, directory):
    for archive_path in source.glob("*.zip"):
        with zipfile.ZipFile(archive_path) as archive:
            for name in archive.namelist():
                image_id = os.path.basename(name)[:12]
                if name.endswith((".jpg", "_segmentation.png")):
                    path = f"images/{image_id}.jpg" if name.endswith(".jpg") else f"masks/{image_id}.png"
                    (directory / path).write_bytes(archive.read(name))


@_cache_on_disk
def link_subset(source, directory, image_count):
    for name in SUBDIRECTORY_NAMES:
        for path in sorted((source / name).iterdir())[:image_count]:
            os.link(path, directory / name / path.name)


@_cache_on_disk
def copy_waterloo_images(source, directory):
    for index, path in enumerate(sorted(source.glob("*/*/*_orig.jpg"))):
        shutil.copy(path, directory / f"images/{index:03}.jpg")
        shutil.copy(path.with_name(path.name.replace("_orig.jpg", "_contour.png")), directory / f"masks/{index:03}.png")


@_cache_on_disk
def write_shifted_copies(source, directory):
    """Write each image ten times, rolled by whole JPEG blocks: distinct pixels, but equal colors and so equal work."""
    for path in (source / "images").iterdir():
        image = Image.open(path)
        for copy_index in range(10):
            shifted = Image.fromarray(np.roll(image, (48 * (copy_index // 4), 48 * (copy_index % 4)), axis=(0, 1)))
            shifted.save(directory / f"images/{copy_index}{path.name}", qtables=image.quantization)
            os.link(source / f"masks/{path.stem}.png", directory / f"masks/{copy_index}{path.stem}.png")


@_cache_on_disk
def write_thumbnails(source, directory, image_count):
    """Write 32x32 random crops of the images in `source`, each with a random gain per color channel."""
    paths = sorted((source / "images").iterdir())
    rng = np.random.default_rng(0)
    for first_index, path in enumerate(paths):
        image = np.asarray(Image.open(path).resize((48, 48)))
        mask = np.asarray(Image.open(source / f"masks/{path.stem}.png").resize((48, 48), Image.Resampling.NEAREST))
        for index in range(first_index, image_count, len(paths)):
            top, left = rng.integers(17, size=2)
            crop = np.s_[top : top + 32, left : left + 32]
            thumbnail = (image[crop] * rng.uniform(0.7, 1, 3)).astype(np.uint8)
            Image.fromarray(thumbnail).save(directory / f"images/ISIC_{index:07}.jpg")
            Image.fromarray(mask[crop]).save(directory / f"masks/ISIC_{index:07}.png")


@_cache_on_disk
def write_full_size_images(data_directory, directory, image_count):
    """Reproduce ISIC 2017's size distribution: resize a similarly sized original to each quantile, and repeat those."""
    with open(data_directory / "isic2017-image-sizes.csv") as file:
        sizes = sorted(((int(row["width"]), int(row["height"])) for row in csv.DictReader(file)), key=math.prod)
    originals = sorted((data_directory / "isic2017-full-size").glob("*_Data/*.jpg"))
    quantile_count = min(SIZE_QUANTILE_COUNT, image_count)
    for quantile_index in range(quantile_count):
        size = sizes[(2 * quantile_index + 1) * len(sizes) // (2 * quantile_count)]
        nearest = sorted(originals, key=lambda path: abs(math.log(math.prod(Image.open(path).size) / math.prod(size))))
        contents = _encode_resized_pair(nearest[quantile_index % 3], size)
        for template, content in zip(("images/{:04}.jpg", "masks/{:04}.png"), contents, strict=True):
            path = directory / template.format(quantile_index)
            path.write_bytes(content)
            for index in range(quantile_index + quantile_count, image_count, quantile_count):
                os.link(path, directory / template.format(index))


@_cache_on_disk
def convert_to_coco(source, directory):
    """Link the images of `source`, and trace their masks into one COCO file of polygons."""
    images = []
    annotations = []
    for index, path in enumerate(sorted((source / "images").iterdir())):
        os.link(path, directory / "images" / path.name)
        mask = RunLengthMask.from_array(np.asarray(Image.open(source / f"masks/{path.stem}.png")) > 127)
        images.append({"id": index, "file_name": path.name, "height": mask.height, "width": mask.width})
        polygons = [polygon.ravel().tolist() for polygon in trace_polygons(mask, through_centers=False)]
        annotations.append({"id": index, "image_id": index, "category_id": 1, "segmentation": polygons})
    (directory / "annotations.json").write_text(json.dumps(create_coco_document(images, annotations)))


def _encode_resized_pair(path, size):
    """Return the JPEG and PNG bytes of an image and its mask, mirrored and resized, with the original JPEG tables."""
    original, image_buffer, mask_buffer = Image.open(path), io.BytesIO(), io.BytesIO()
    pixels = np.asarray(ImageOps.mirror(original).resize(size))
    if size[0] > original.width:  # without added noise, an upsampled image would decode unrealistically fast
        pixels = (pixels + np.random.default_rng(0).integers(-3, 4, (*size[::-1], 1), np.int16)).clip(0, 255)
    Image.fromarray(pixels.astype(np.uint8)).save(image_buffer, "JPEG", qtables=original.quantization)
    mask = Image.open(next(path.parents[1].glob(f"*/{path.stem}_segmentation.png")))
    ImageOps.mirror(mask).resize(size, Image.Resampling.NEAREST).save(mask_buffer, "PNG")
    return image_buffer.getvalue(), mask_buffer.getvalue()
