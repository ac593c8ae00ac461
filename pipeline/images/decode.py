"""Decoding image files to EXIF-transposed 8-bit sRGB, in which all channels are defined, and encoding PNG files."""

import io
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin

from dermprep.pipeline.errors import DermprepError, InvalidImageError
from dermprep.pipeline.images.integrity import CorruptImageError, decode_verified_pixels
from dermprep.pipeline.images.resize import resize_area, resize_nearest

ColorConverter = Callable[[np.ndarray], np.ndarray]
Primaries = tuple[tuple[float, float], ...]  # the CIE xy chromaticities of red, green and blue

MAX_PIXELS = 200_000_000
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
_PIXEL_LIMIT_LOCK = threading.RLock()  # guards `Image.MAX_IMAGE_PIXELS`

_D65_WHITE_POINT = (0.3127, 0.3290)  # of all the color spaces below
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_ADOBE_RGB_PRIMARIES = ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))
_PRIMARIES_BY_H273_CODE = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_HDR_TRANSFER_CODES = (16, 18)  # PQ and HLG in ITU-T H.273
_EXIF_UNCALIBRATED_COLOR_SPACE = 0xFFFF
# Lookup tables from an 8-bit value to linear light.
_UNIT_LEVELS = np.arange(256) / 255
_SRGB_TO_LINEAR = np.where(_UNIT_LEVELS <= 0.04045, _UNIT_LEVELS / 12.92, ((_UNIT_LEVELS + 0.055) / 1.055) ** 2.4)
_ADOBE_RGB_TO_LINEAR = _UNIT_LEVELS ** (563 / 256)


class DecodedImage:
    """A decoded image file.

    Parameters
    ----------
    data
        The file's content.
    name
        The file's name, for error messages.
    min_size
        If set, a JPEG is decoded at the smallest DCT scale that keeps this many pixels in each dimension.

    Attributes
    ----------
    height, width
        The full size after EXIF transposition, whatever the decoding scale.
    orientation
        The EXIF orientation, 1 to 8.
    """

    def __init__(self, data: bytes, name: str, min_size: int | None = None) -> None:
        with open_image(data, name) as image:
            width, height = image.size
            draft = image.draft("RGB", (min_size, min_size)) if min_size and image.format in ("JPEG", "MPO") else None
            jpeg_pixels = decode_verified_pixels(image, data)
            self._raw_pixels = _convert_to_rgb(image, name) if jpeg_pixels is None else jpeg_pixels
            exif = read_exif(image)
            self.orientation = get_orientation(exif)
            self._convert_to_srgb = _get_srgb_converter(image, exif) or np.asarray
        row_count, column_count = self._raw_pixels.shape[:2]
        self._extent = (height, width, round(width / draft[1][2])) if draft else (row_count, column_count, 1)
        self.height, self.width = self._transpose_size(*self._extent[:2])

    @property
    def min_decoded_size(self) -> int:
        """The pixel count of the shorter side, at the decoding scale."""
        return min(self._raw_pixels.shape[:2])

    def to_array(self) -> np.ndarray:
        """Return the EXIF-transposed (H, W, 3) sRGB pixels, at the decoding scale."""
        return self._convert_to_srgb(apply_orientation(self._raw_pixels, self.orientation))

    def to_resized_array(self, height: int, width: int) -> np.ndarray:
        """Return the EXIF-transposed sRGB pixels, resized to (`height`, `width`, 3) by area averaging."""
        # Colors are converted last, when there are few pixels.
        raw_pixels = resize_area(self._raw_pixels, *self._transpose_size(height, width), self._extent)
        return self._convert_to_srgb(apply_orientation(raw_pixels, self.orientation))

    def _transpose_size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.orientation >= 5 else (height, width)


class DecodedArray(DecodedImage):
    """A `DecodedImage` of uint8 (H, W, 3) pixels that are already EXIF-transposed sRGB."""

    def __init__(self, rgb: np.ndarray) -> None:
        self._raw_pixels = validate_rgb(rgb)
        self.orientation = 1
        self._convert_to_srgb = np.asarray
        self.height, self.width = self._raw_pixels.shape[:2]
        self._extent = (self.height, self.width, 1)


def decode_working_image(
    data: bytes, name: str, size: int, resample: str, resolutions: Sequence[int | None] = ()
) -> tuple[np.ndarray, DecodedImage]:
    """Return the image stretched to (`size`, `size`, 3), and the file as decoded at `get_decode_size`."""
    image = DecodedImage(data, name, get_decode_size(size, resample, resolutions))
    return resize_to_square(image, size, resample), image


def get_decode_size(size: int, resample: str, resolutions: Sequence[int | None]) -> int | None:
    """Return the pixels to decode on the shorter side, or None for all, for steps that declare `resolutions`."""
    if resample == "nearest" or None in resolutions:
        return None
    return max([2 * size, *filter(None, resolutions)])


def resize_to_square(image: DecodedImage, size: int, resample: str) -> np.ndarray:
    """Return the (`size`, `size`, 3) pixels of `image`. `resample` is "area" or "nearest"."""
    return resize_nearest(image.to_array(), size, size) if resample == "nearest" else image.to_resized_array(size, size)


def validate_rgb(rgb: np.ndarray) -> np.ndarray:
    """Return `rgb` as an array, or raise unless it is a non-empty uint8 (H, W, 3) image."""
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise DermprepError(f"`rgb` must be a uint8 array of shape (H, W, 3), not {rgb.dtype} of shape {rgb.shape}.")
    return rgb


@contextmanager
def open_image(data: bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """Yield the Pillow image of the file content `data`, with only its header parsed.

    Raises `InvalidImageError`, with the file's `name`, if the image exceeds `MAX_PIXELS` or decoding fails, here or in
    the caller's block.
    """
    size_message = f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it."
    try:
        image = _parse_header(data)
        if image.width * image.height > MAX_PIXELS:
            raise InvalidImageError(size_message)
        image.decodermaxblock = len(data)  # libjpeg uses a slower path near the end of each input buffer
        with _override_pixel_limit(image):
            yield image
    except Image.DecompressionBombError as error:
        raise InvalidImageError(size_message) from error
    except Image.UnidentifiedImageError as error:
        reason = "is not a JPEG, PNG, BMP, TIFF, WebP, GIF or HEIC image" if data else "is empty"
        raise InvalidImageError(f"{name} {reason}. Replace or remove it.") from error
    except CorruptImageError as error:
        raise InvalidImageError(f"{name} is damaged ({error}). Replace or remove it.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InvalidImageError(f"{name} cannot be decoded ({str(error).strip()}). Replace or remove it.") from error


def read_exif(image: Image.Image) -> Image.Exif:
    """Return the EXIF data of a decoded `image`. Malformed data is ignored, as in image viewers."""
    try:
        exif = image.getexif()
        exif.get(ExifTags.Base.Orientation)  # tags are parsed on first access
    except Exception:  # Pillow's parser raises many exception types
        return Image.Exif()
    return exif


def get_orientation(exif: Image.Exif) -> int:
    """Return the EXIF orientation, 1 to 8, that the decoder has not applied."""
    value = exif.get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip (H, W, ...) `pixels` as the EXIF `orientation` specifies."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def encode_png(pixels: np.ndarray, tags: dict[str, str], palette: np.ndarray | None = None) -> bytes:
    """Encode uint8 `pixels` as PNG with fast compression, and with `tags` as text chunks.

    With a uint8 (colors, 3) `palette`, the (H, W) `pixels` are its indices.
    """
    buffer = io.BytesIO()
    image = Image.fromarray(pixels)
    if palette is not None:
        image.putpalette(palette.tobytes().ljust(3 * 256, b"\xff"))
    image.save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE, pnginfo=create_text_chunks(tags))
    return buffer.getvalue()


def create_text_chunks(tags: dict[str, str]) -> PngImagePlugin.PngInfo:
    """Return `tags` in the form that Pillow's ``pnginfo=`` takes."""
    chunks = PngImagePlugin.PngInfo()
    for key, value in tags.items():
        chunks.add_text(key, value)
    return chunks


class _ZeroCopyBytesIO(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """Return a read-only view. Pillow needs only its length, and a writable view would copy the whole file."""
        return memoryview(self.getvalue())


def _parse_header(data: bytes) -> ImageFile.ImageFile:
    """Like `Image.open`, but without Pillow's pixel limit, and without registering a process-wide HEIC plugin."""
    Image.preinit()
    with suppress(SyntaxError, IndexError, TypeError, struct.error):  # Pillow's plugins raise these for a bad header
        for file_format in PILLOW_FORMATS:
            if file_format not in Image.OPEN:
                Image.init()
            create_image, accepts_prefix = Image.OPEN[file_format]
            if accepts_prefix and accepts_prefix(data[:16]) is True:
                return create_image(_ZeroCopyBytesIO(data), "")
        # Pillow has no HEIC decoder. pi-heif, the build of this package without the GPL x265 encoder, is discontinued
        # at libheif 1.23.0, in which a crafted file can execute code (CVE-2026-84383).
        from pillow_heif import HeifImageFile

        return HeifImageFile(_ZeroCopyBytesIO(data))
    raise Image.UnidentifiedImageError


@contextmanager
def _override_pixel_limit(image: Image.Image) -> Iterator[None]:
    """Increase Pillow's pixel limit while a large TIFF is decoded, because that plugin checks it again on loading."""
    if image.format != "TIFF":
        yield
        return
    pixel_count = image.width * image.height
    with _PIXEL_LIMIT_LOCK:
        original_limit = Image.MAX_IMAGE_PIXELS
        if original_limit is not None and pixel_count > original_limit:
            Image.MAX_IMAGE_PIXELS = pixel_count
            try:
                yield
            finally:
                Image.MAX_IMAGE_PIXELS = original_limit
            return
    yield


def _convert_to_rgb(image: Image.Image, name: str) -> np.ndarray:
    """Decode `image`, of any Pillow mode, to uint8 (H, W, 3)."""
    if image.mode == "RGB":
        return np.asarray(image)
    if image.mode == "CMYK":
        return np.asarray(_convert_cmyk_to_srgb(image))
    if image.mode.startswith(("I", "F")):  # `Image.convert` would clip these to 255
        gray = np.asarray(image)
        if image.mode == "F" or gray.min() < 0 or gray.max() > 65535:
            raise InvalidImageError(f"{name} has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
        return np.repeat(((gray.astype(np.uint32) + 128) // 257).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _convert_cmyk_to_srgb(image: Image.Image) -> Image.Image:
    transform = _build_icc_transform(bytes(image.info.get("icc_profile") or b""))
    return transform.apply(image) if transform and transform.input_mode == "CMYK" else image.convert("RGB")


def _get_srgb_converter(image: Image.Image, exif: Image.Exif) -> ColorConverter | None:
    """Return the function that converts the uint8 (H, W, 3) pixels of `image` to sRGB, or None if they are sRGB."""
    nclx_profile = image.info.get("nclx_profile") or {}
    if nclx_profile.get("transfer_characteristics") in _HDR_TRANSFER_CODES:
        raise ValueError("it is HDR, which has no unique sRGB rendering; export it as an SDR JPEG")
    if icc_profile := image.info.get("icc_profile"):
        return _create_icc_converter(bytes(icc_profile)) if image.mode != "CMYK" else None
    if primaries := _PRIMARIES_BY_H273_CODE.get(nclx_profile.get("color_primaries", 0)):
        return partial(_convert_primaries, primaries=primaries, linear_table=_SRGB_TO_LINEAR)
    if _is_adobe_rgb(exif):
        return partial(_convert_primaries, primaries=_ADOBE_RGB_PRIMARIES, linear_table=_ADOBE_RGB_TO_LINEAR)
    return None


@lru_cache(16)
def _create_icc_converter(icc_profile: bytes) -> ColorConverter | None:
    """Return the converter for an RGB or grayscale profile, or None if the profile is equivalent to sRGB."""
    transform = _build_icc_transform(icc_profile)
    if transform is None or transform.input_mode == "CMYK":
        return None

    def apply_transform(pixels: np.ndarray) -> np.ndarray:
        if transform.input_mode == "L" and np.ptp(pixels, axis=2).any():  # a grayscale profile on a color image
            return pixels
        return np.array(transform.apply(Image.fromarray(pixels).convert(transform.input_mode)))

    # The many sRGB profiles differ by rounding, which must not change any pixel.
    color_grid = np.moveaxis(np.mgrid[16:256:34, 16:256:34, 16:256:34], 0, -1).reshape(1, -1, 3).astype(np.uint8)
    test_colors = np.ascontiguousarray(color_grid[..., [0, 0, 0]] if transform.input_mode == "L" else color_grid)
    max_change = np.abs(apply_transform(test_colors).astype(int) - test_colors).max()
    return None if max_change <= 1 else apply_transform


@lru_cache(16)
def _build_icc_transform(icc_profile: bytes) -> Any:
    """Return the transform from `icc_profile` to sRGB, or None for a malformed profile, which viewers also ignore."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space.strip()]
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, ImageCms.PyCMSError:
        return None


def _is_adobe_rgb(exif: Image.Exif) -> bool:
    """Cameras embed no profile for Adobe RGB, and mark it with the interoperability index R03."""
    try:
        color_space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
        return (
            color_space == _EXIF_UNCALIBRATED_COLOR_SPACE
            and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
        )
    except Exception:  # Pillow's parser raises many exception types
        return False


def _convert_primaries(pixels: np.ndarray, primaries: Primaries, linear_table: np.ndarray) -> np.ndarray:
    """Convert uint8 `pixels` to sRGB from the color space with these `primaries` and this transfer function."""
    matrix = np.linalg.solve(_compute_xyz_matrix(_SRGB_PRIMARIES), _compute_xyz_matrix(primaries)).astype(np.float32)
    linear_srgb = linear_table.astype(np.float32)[pixels] @ matrix.T
    return np.searchsorted((_SRGB_TO_LINEAR[1:] + _SRGB_TO_LINEAR[:-1]) / 2, linear_srgb).astype(np.uint8)


def _compute_xyz_matrix(primaries: Primaries) -> np.ndarray:
    """Return the (3, 3) matrix from linear RGB to CIE XYZ."""
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65_WHITE_POINT))
    matrix = np.column_stack(columns)
    return matrix * np.linalg.solve(matrix, white)
