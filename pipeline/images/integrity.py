"""Detecting corrupt image files that a decoder would accept and decode to wrong pixels."""

import re
import zlib

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

MAX_EXTRANEOUS_BYTES = 255  # cameras leave a few after the last scan; a desynchronized decoder leaves more
_ZEROED_SECTOR = bytes(512)
_LONG_ZERO_RUN = 4 * _ZEROED_SECTOR
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_DEFINE_HUFFMAN_TABLE = b"\xff\xc4"
_PADDING_BYTES = b"\0\xff"
# Warnings of libjpeg.
_CORRUPT_STREAM_PATTERN = re.compile(
    r"premature end of data segment|bad \w+ code|instead of RST|Inconsistent progression"
)
_EXTRANEOUS_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")


class CorruptImageError(ValueError):
    """The compressed pixel data has changed since it was written."""


def is_lossy(image: Image.Image, data: bytes) -> bool:
    """Return whether `image`, opened from the file content `data`, has lossy compression."""
    return image.format in ("JPEG", "MPO", "HEIF") or (image.format == "WEBP" and b"VP8L" not in data[:4096])


def decode_verified_pixels(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Raise `CorruptImageError` if `image`, opened from the file content `data`, is corrupt.

    Verifying an RGB JPEG decodes it, so its (H, W, 3) pixels are returned. For other images the result is None.
    """
    if isinstance(image, JpegImageFile):
        return _verify_jpeg(image, data)
    if image.format == "PNG":
        _verify_png_checksums(data)
    elif is_lossy(image, data):
        _check_zero_runs(image, data)
    return None


def _verify_jpeg(image: JpegImageFile, data: bytes) -> np.ndarray | None:
    """libjpeg only warns of a corrupt stream. Pillow discards its warnings, and simplejpeg raises the first."""
    if image.info.get("progressive"):
        _check_ac_scans(image, data)
    color_space = {"L": "GRAY", "CMYK": "CMYK"}.get(image.mode, "RGB")
    try:
        pixels = simplejpeg.decode_jpeg(data, color_space, min_height=image.height, min_width=image.width)
    except ValueError as warning:
        _check_jpeg_warning(str(warning), image, data)
        return None
    return pixels if pixels.shape == (image.height, image.width, 3) else None


def _check_ac_scans(image: JpegImageFile, data: bytes) -> None:
    """Raise if an AC scan of a progressive JPEG has a long run of zeros, which only DC scans normally have.

    libjpeg would decode the zeros as valid refinement bits.
    """
    stream = data[_find_metadata_end(image, data) :].partition(_END_OF_IMAGE)[0]
    for scan in stream.split(_START_OF_SCAN)[1:]:
        is_ac_scan = scan[2:3] == b"\1" and scan[5:6] != b"\0"  # one component, and a spectral selection above 0
        coded_data = scan.partition(_DEFINE_HUFFMAN_TABLE)[0].rstrip(_PADDING_BYTES)
        if is_ac_scan and _LONG_ZERO_RUN in coded_data:
            raise CorruptImageError("part of its data is zeroed")


def _check_jpeg_warning(warning: str, image: JpegImageFile, data: bytes) -> None:
    """Raise unless libjpeg's `warning` is benign, such as one about padding or a nonstandard header."""
    start = data.find(_START_OF_SCAN, _find_metadata_end(image, data))
    scans = data[start:].partition(_END_OF_IMAGE)[0]
    unpadded_scans = scans.rstrip(_PADDING_BYTES)
    match = _EXTRANEOUS_BYTES_PATTERN.search(warning)
    is_desynchronized = match and int(match[1]) - (len(scans) - len(unpadded_scans)) > MAX_EXTRANEOUS_BYTES
    if _CORRUPT_STREAM_PATTERN.search(warning) or is_desynchronized:
        raise CorruptImageError(warning)
    # A benign first warning hides any later one. libjpeg fills blocks that have no data with 128.
    last_pixel = np.asarray(image)[-1, -1]
    if _ZEROED_SECTOR in unpadded_scans or (last_pixel == 128).all():
        raise CorruptImageError("part of its data is missing")


def _find_metadata_end(image: JpegImageFile, data: bytes) -> int:
    """Return the offset after the last APP segment. An EXIF thumbnail in one has JPEG markers too."""
    end = 0
    for _, segment in image.applist:
        end = data.find(segment, end) + len(segment)
    return end


def _verify_png_checksums(data: bytes) -> None:
    """Verify the CRC of each IDAT chunk, which Pillow skips while decoding."""
    view = memoryview(data)
    start = data.find(b"IDAT") - 4
    while data[start + 4 : start + 8] == b"IDAT":
        end = start + 8 + int.from_bytes(view[start : start + 4])
        if end + 4 <= len(data) and zlib.crc32(view[start + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise CorruptImageError("its checksum does not match")
        start = end + 4


def _check_zero_runs(image: Image.Image, data: bytes) -> None:
    """Raise if a WebP or HEIC file has a long run of zeros outside its metadata. Neither format has a checksum."""
    metadata = [value for value in image.info.values() if isinstance(value, bytes)]
    if data.rstrip(b"\0").count(_LONG_ZERO_RUN) > sum(value.count(_LONG_ZERO_RUN) for value in metadata):
        raise CorruptImageError("part of its data is zeroed")
