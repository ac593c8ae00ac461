"""Which pixels of a mask image are foreground, and which files are not masks."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.masks.decode import decode_mask
from tests.helpers import encode_image, encode_palette_image, write_file
from tests.pipeline.datasets.helpers import load_masks
from tests.pipeline.masks.helpers import MASK, RGB, WHITE_MASK, X, colorize_mask, write_pairs

LEFT_HALF = MASK & (X < 0)
CLASSES = MASK.astype(np.uint8) + LEFT_HALF
PALETTE = [0, 0, 0, 0, 128, 0, 255, 0, 0]
CLASS_MASKS = {
    "gray": encode_image(CLASSES),
    "palette": encode_palette_image(CLASSES, PALETTE),
    "rgb": encode_image(np.uint8([(0, 0, 0), (0, 0, 255), (255, 0, 0)])[CLASSES]),
}
EDITED_IMAGES = {
    "flipped": RGB[:, ::-1],
    "darker": RGB // 2,
    "gray": RGB[..., 1],
    "overexposed": ImageEnhance.Brightness(Image.fromarray(RGB)).enhance(2),
    "high contrast": ImageEnhance.Contrast(Image.fromarray(RGB).convert("L")).enhance(10),
}


def test_soft_edges_are_thresholded_at_midrange():
    soft = np.asarray(Image.fromarray(WHITE_MASK).filter(ImageFilter.GaussianBlur(2)))
    assert np.array_equal(decode_mask(encode_image(soft), "x").rle_mask.to_array() > 0, soft > 127)


@pytest.mark.parametrize("levels", [(1, 2), (128, 255), (1, 255)])
def test_several_levels_are_refused(levels):
    classes = np.where(MASK, np.where(X < 0, *levels), 0).astype(np.uint8)
    with pytest.raises(InvalidImageError, match=r"m\.png has several classes"):
        decode_mask(encode_image(classes), "m.png")


@pytest.mark.parametrize("content", CLASS_MASKS.values(), ids=CLASS_MASKS)
def test_multiclass_error_names_lesion_option(content):
    with pytest.raises(InvalidImageError, match="Select the lesion classes with `lesion=`"):
        decode_mask(content, "m.png")


@pytest.mark.parametrize(
    ("mode", "lesion", "expected"),
    [
        ("gray", "2", LEFT_HALF),
        ("gray", "1,2", MASK),
        ("palette", "2", LEFT_HALF),
        ("palette", "red", LEFT_HALF),
        ("rgb", "#ff0000,blue", MASK),
    ],
)
def test_lesion_option_selects_values(mode, lesion, expected):
    write_pairs(a=CLASS_MASKS[mode])
    assert np.array_equal(load_masks(lesion=lesion)["a"], expected)


@pytest.mark.parametrize("edited", EDITED_IMAGES.values(), ids=EDITED_IMAGES)
def test_edited_image_is_not_a_mask(edited):
    write_file("data/x.jpg", RGB)
    write_file("data/x.png", np.ascontiguousarray(edited))
    with pytest.raises(InvalidImageError, match=r"x\.png is a natural image, not a mask"):
        load_masks()


def test_masks_in_unknown_directory_are_not_stored_as_images(build_store):
    write_file("data/photos/a.jpg", RGB)
    masks = [WHITE_MASK, 255 - WHITE_MASK, MASK.astype(np.uint8), colorize_mask((255, 0, 0), (0, 0, 0))]
    for name, mask in zip("abcd", masks, strict=True):
        write_file(f"data/tracings/{name}.png", mask)
    report = build_store()
    assert report.built == 1
    for name in "abcd":
        assert f"tracings/{name}.png is a mask, not a natural image" in report.failed[f"tracings/{name}"]
