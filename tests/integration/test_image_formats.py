"""The same image and mask, in each supported file format."""

import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from dermprep.pipeline import build, open_store
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import DecodedImage, decode_working_image
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import (
    encode_image,
    encode_palette_image,
    encode_with_orientation,
    read_native_mask,
    read_store_values,
    undo_orientation,
    write_file,
)
from tests.pipeline.masks.helpers import MASK, RGB, WHITE_MASK


def encode_raw_png(width, height, depth, color_type, rows=b""):
    """Pillow cannot write 16-bit color, or a header that contradicts the data."""
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    parts = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def encode_16_bit_rgb(pixels):
    return encode_raw_png(*pixels.shape[1::-1], 16, 2, b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))


IMAGES = {
    "bmp.bmp": encode_image(RGB, "BMP"),
    "tiff.TIF": encode_image(RGB, "TIFF", compression="tiff_lzw"),
    "webp.webp": encode_image(RGB, "WEBP", lossless=True),
    "png_content.JPG": encode_image(RGB),
    "naïve name.png": encode_image(RGB),
    "rgba.png": encode_image(Image.fromarray(RGB).convert("RGBA")),
    "cmyk.tiff": encode_image(Image.fromarray(RGB).convert("CMYK"), "TIFF"),
    "16_bit.png": encode_16_bit_rgb(RGB.astype(np.uint16) * 257),
    "rotated_tiff.tif": encode_with_orientation(RGB, 6, "TIFF"),
    **{f"rotated{orientation}.png": encode_with_orientation(RGB, orientation) for orientation in range(2, 9)},
}
MASKS = {
    "ones": encode_image(MASK.astype(np.uint8)),
    "bit": encode_image(MASK),
    "16_bit": encode_image(MASK.astype(np.uint16) * 65535),
    "16_bit_ones": encode_image(MASK.astype(np.uint16)),
    "16_bit_rgb": encode_16_bit_rgb(np.dstack([MASK] * 3) * 65535),
    "16_bit_rgb_ones": encode_16_bit_rgb(np.dstack([MASK] * 3) * 1),
    "rgb": encode_image(np.dstack([WHITE_MASK] * 3)),
    "red": encode_image(np.dstack([WHITE_MASK, 0 * WHITE_MASK, 0 * WHITE_MASK])),
    "rgba": encode_image(Image.fromarray(WHITE_MASK).convert("RGBA")),
    "layer": encode_image(np.dstack([0 * WHITE_MASK] * 3 + [WHITE_MASK])),
    "palette": encode_palette_image(MASK, [0, 0, 0, 128, 0, 0]),
    "inverted_palette": encode_palette_image(~MASK, [255, 255, 255, 0, 0, 0]),
    "jpeg": encode_image(WHITE_MASK, "JPEG", quality=85),
    "rotated": encode_with_orientation(WHITE_MASK, 8),
}


def test_every_lossless_format_gives_the_same_row(build_store):
    mask_file = encode_image(WHITE_MASK)
    pairs = {name: (image, mask_file) for name, image in {"reference.png": encode_image(RGB), **IMAGES}.items()}
    pairs |= {f"mask {name}.png": (encode_image(RGB), mask) for name, mask in MASKS.items()}
    pairs["unrotated mask.png"] = encode_with_orientation(RGB, 6), encode_image(undo_orientation(WHITE_MASK, 6)[0])
    for name, (image, mask) in pairs.items():
        write_file(f"data/images/{name}", image)
        write_file(f"data/masks/{name.rpartition('.')[0]}.png", mask)
    assert build_store().failed == {}
    rows = read_store_values("store.zarr")
    assert len(rows) == len(pairs)
    assert [name for name, row in rows.items() if row != rows["reference"]] == []
    assert np.array_equal(read_native_mask("store.zarr", "reference"), MASK)


@pytest.mark.parametrize(
    "data",
    [
        encode_image(RGB, "JPEG", quality=95),
        encode_image(RGB, "JPEG", quality=95, progressive=True),
        encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95),
        encode_with_orientation(RGB, 6, "JPEG"),
        encode_image(RGB, "HEIF", quality=90),
        encode_with_orientation(RGB, 6, "HEIF"),
        encode_image(Image.fromarray(RGB).quantize(256)),
    ],
    ids=["jpeg", "progressive", "cmyk", "rotated jpeg", "heic", "rotated heic", "palette"],
)
def test_lossy_format_decodes_close_to_original(data):
    pixels, image = decode_working_image(data, "x", 32, "area")
    assert (image.height, image.width) == (96, 128)
    assert np.abs(pixels.astype(int) - decode_working_image(encode_image(RGB), "x", 32, "area")[0]).mean() < 2


def test_16_bit_gray_is_scaled_not_clipped():
    assert np.array_equal(
        DecodedImage(encode_image(RGB[..., 0].astype(np.uint16) * 257), "x").to_array(), RGB[..., [0, 0, 0]]
    )


def test_reduced_decoding_is_within_one_level_of_full_decoding():
    data = encode_image(generate_lesion(2, 1101, 1503)[0], "JPEG", quality=92)
    full = DecodedImage(data, "x").to_resized_array(128, 128)
    assert 0 < np.abs(decode_working_image(data, "x", 128, "area")[0].astype(int) - full).mean() < 1


def test_nearest_resampling_keeps_pixel_values():
    assert np.array_equal(decode_working_image(encode_image(RGB), "x", 32, "nearest")[0], RGB[1::3, 2::4])


@pytest.fixture(scope="module")
def mixed_report(client, tmp_path_factory):
    """The report of a build of four invalid files and three valid ones, two of which have no color."""
    directory = tmp_path_factory.mktemp("mixed")
    jpeg = encode_image(RGB, "JPEG")
    contents = {"truncated": jpeg[: len(jpeg) // 2], "empty": b"", "text": b"<html>"}
    contents |= {"huge": encode_raw_png(20000, 10001, 8, 2)}
    contents |= {"valid": jpeg, "black": encode_image(0 * RGB), "gray": encode_image(RGB[..., 0])}
    for name, content in contents.items():
        write_file(directory / f"data/{name}.jpg", content)
    return build("folder", directory / "data", directory / "store.zarr", size=32, client=client)


@pytest.mark.parametrize("name", ["truncated", "empty", "text", "huge"])
def test_invalid_file_fails_by_name(mixed_report, name):
    assert f"{name}.jpg" in mixed_report.failed[name]


def test_valid_files_are_built_beside_invalid_ones(mixed_report):
    assert (mixed_report.built, len(mixed_report.failed)) == (3, 4)


def test_oversized_image_error_names_the_limit(mixed_report):
    assert "200 megapixels" in mixed_report.failed["huge"]


def test_black_and_gray_images_give_finite_channels(mixed_report):
    store = open_store(mixed_report.store)
    assert [name for name in store.channels if not np.isfinite(store.read_rows(name, store.select())).all()] == []


def test_image_below_the_pixel_limit_gives_no_warning():
    with warnings.catch_warnings(action="error"), pytest.raises(InvalidImageError, match="cannot be decoded"):
        DecodedImage(encode_raw_png(19000, 10000, 1, 0)[:-20], "x")
