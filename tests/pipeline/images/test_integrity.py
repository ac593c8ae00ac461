import numpy as np
import pytest

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import decode_working_image
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import corrupt_file, encode_image, write_file

JPEG_VARIANTS = ("baseline", "progressive", "restart markers", "grayscale")


@pytest.fixture(scope="module")
def rgb_image():
    return generate_lesion(7, 300, 400)[0]


@pytest.fixture(scope="module")
def jpeg_files(rgb_image):
    return {
        "baseline": encode_image(rgb_image, "JPEG", quality=95),
        "progressive": encode_image(rgb_image, "JPEG", quality=95, progressive=True),
        "restart markers": encode_image(rgb_image, "JPEG", quality=95, restart_marker_rows=1),
        "grayscale": encode_image(rgb_image[..., 0], "JPEG", quality=95),
    }


def decode_pixels(content):
    return decode_working_image(content, "a.image", 32, "area")[0]


def zero_disk_block(content):
    path = write_file("corrupt", content)
    corrupt_file(path)
    return path.read_bytes()


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_jpeg_with_zeroed_block_is_rejected(jpeg_files, variant):
    with pytest.raises(InvalidImageError, match=r"a\.image"):
        decode_pixels(zero_disk_block(jpeg_files[variant]))


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_truncated_jpeg_is_rejected(jpeg_files, variant):
    content = jpeg_files[variant]
    with pytest.raises(InvalidImageError, match=r"a\.image"):
        decode_pixels(content[: len(content) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "HEIF"])
def test_other_format_with_zeroed_block_is_rejected(rgb_image, file_format):
    with pytest.raises(InvalidImageError, match=r"a\.image"):
        decode_pixels(zero_disk_block(encode_image(rgb_image, file_format, quality=98)))


@pytest.mark.parametrize(
    "modify",
    [
        pytest.param(lambda data: data + bytes(8192), id="zero padding"),
        pytest.param(lambda data: data + np.random.default_rng(0).bytes(9000), id="appended video"),
        pytest.param(lambda data: data[:-2] + b"\x01\x02\x03" * 9 + data[-2:], id="extraneous bytes"),
        pytest.param(lambda data: data[:2] + b"\xff\xe5\x20\x02" + bytes(8192) + data[2:], id="zeroed APP segment"),
    ],
)
def test_benign_extra_bytes_change_no_pixel(jpeg_files, modify):
    content = jpeg_files["baseline"]
    assert np.array_equal(decode_pixels(modify(content)), decode_pixels(content))
