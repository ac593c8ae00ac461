import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import decode_working_image
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import encode_image

# From linear sRGB, as in CSS Color 4.
SRGB_TO_P3 = np.array([[0.82246, 0.17754, 0], [0.03319, 0.96681, 0], [0.01708, 0.07240, 0.91052]])
SRGB_TO_ADOBE_RGB = np.array([[0.71513, 0.28487, 0], [0, 1, 0], [0, 0.04116, 0.95884]])
P3_COLORANTS = {b"r": (0.51512, 0.24120, -0.00105), b"g": (0.29198, 0.69225, 0.04189), b"b": (0.1571, 0.06657, 0.78407)}
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()

SRGB_PIXELS = generate_lesion(7, 96, 128)[0]
LINEAR_PIXELS = ((SRGB_PIXELS / 255 + 0.055) / 1.055) ** 2.4
P3_PIXELS = (255 * (1.055 * (LINEAR_PIXELS @ SRGB_TO_P3.T) ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
ADOBE_RGB_PIXELS = (255 * (LINEAR_PIXELS @ SRGB_TO_ADOBE_RGB.T) ** (256 / 563)).round().astype(np.uint8)
JPEG_OPTIONS = {"quality": 98, "subsampling": 0}
HEIF_OPTIONS = {"quality": -1, "chroma": 444}  # lossless


def create_p3_profile():
    """Display P3 has the transfer function and white point of sRGB, with other primaries."""
    profile = bytearray(SRGB_PROFILE)
    for color, xyz in P3_COLORANTS.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(color + b"XYZ", 128) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def measure_srgb_error(content):
    """Return the mean absolute difference between the working images of `content` and of `SRGB_PIXELS`."""
    actual, expected = (decode_working_image(data, "a", 32, "area")[0] for data in (content, encode_image(SRGB_PIXELS)))
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("file_format", "options"),
    [("JPEG", JPEG_OPTIONS), ("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {}), ("HEIF", HEIF_OPTIONS)],
)
def test_icc_profile_is_converted_to_srgb(file_format, options):
    assert measure_srgb_error(encode_image(P3_PIXELS, file_format, icc_profile=create_p3_profile(), **options)) < 0.7


def test_nclx_primaries_are_converted_to_srgb():
    content = encode_image(P3_PIXELS, "HEIF", save_nclx_profile=True, color_primaries=12, **HEIF_OPTIONS)
    assert measure_srgb_error(content) < 0.7


def test_adobe_rgb_exif_is_converted_to_srgb():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    assert measure_srgb_error(encode_image(ADOBE_RGB_PIXELS, "JPEG", exif=exif.tobytes(), **JPEG_OPTIONS)) < 0.7


def test_image_without_profile_is_not_converted():
    assert measure_srgb_error(encode_image(P3_PIXELS)) > 2


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"not a profile"], ids=["srgb", "malformed"])
def test_srgb_or_malformed_profile_changes_no_pixel(profile):
    assert measure_srgb_error(encode_image(SRGB_PIXELS, icc_profile=profile)) == 0


def test_hdr_image_is_rejected():
    content = encode_image(SRGB_PIXELS, "HEIF", save_nclx_profile=True, transfer_characteristics=16)
    with pytest.raises(InvalidImageError, match="it is HDR"):
        decode_working_image(content, "a.heic", 32, "area")
