"""Building from image and mask files that are corrupt, or have malformed metadata."""

import numpy as np
import pytest

from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import encode_image, read_store_values, write_file


def encode_truncated_jpeg(pixels):
    content = encode_image(pixels, "JPEG")
    return content[: len(content) // 2] + b"\xff\xd9"


def test_corrupt_image_fails_only_its_row(build_store):
    rgb = generate_lesion(7)[0]
    write_file("data/images/intact.jpg", rgb)
    write_file("data/images/truncated.jpg", encode_truncated_jpeg(rgb))
    report = build_store()
    assert (report.built, list(report.failed)) == (1, ["truncated"])
    assert "truncated.jpg is damaged" in report.failed["truncated"]


def test_corrupt_jpeg_mask_fails_its_row(build_store):
    rgb, mask = generate_lesion(7)
    write_file("data/images/a.png", rgb)
    write_file("data/masks/a.jpg", encode_truncated_jpeg(mask.astype(np.uint8) * 255))
    assert "masks/a.jpg is damaged" in build_store().failed["a"]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    "exif",
    [b"Exif\0\0garbage", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"],
    ids=["invalid header", "offset out of range", "truncated directory"],
)
def test_malformed_exif_is_ignored(build_store, exif):
    rgb, mask = generate_lesion(7, 48, 64)
    variants = {"clean": ("PNG", {}), "png": ("PNG", {"exif": exif}), "webp": ("WEBP", {"exif": exif})}
    for image_id, (file_format, options) in variants.items():
        for directory, pixels in (("images", rgb), ("masks", mask.astype(np.uint8) * 255)):
            content = encode_image(pixels, file_format, lossless=True, **options)
            write_file(f"data/{directory}/{image_id}.{file_format}", content)
    assert build_store().failed == {}
    rows = read_store_values("store.zarr")
    assert rows["png"] == rows["webp"] == rows["clean"]
