"""The polarity and alignment of a mask, and the fusion of several."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from dermprep.pipeline import DermprepError
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import encode_image, encode_with_orientation, undo_orientation, write_file, write_pair
from tests.pipeline.datasets.helpers import load_masks
from tests.pipeline.masks.helpers import MASK, RGB, WHITE_MASK, X, Y, write_pairs

ANNOTATOR_MASKS = {name: np.roll(MASK, shift, axis=1) for name, shift in (("ann", 0), ("bob", 5), ("cy", -3))}
VOTE_COUNTS = np.sum(list(ANNOTATOR_MASKS.values()), axis=0)


@pytest.fixture(params=["masks/{}/a.png", "masks_{}/a.png", "masks/a_{}.png", "masks/a_mask_{}.png"])
def annotator_source(request):
    write_file("data/images/a.jpg", RGB)
    for name, mask in ANNOTATOR_MASKS.items():
        write_file(f"data/{request.param.format(name)}", mask)


def test_unfilled_contour_is_refused():
    rgb, mask = generate_lesion(7, 384, 512)
    write_pairs(image=rgb, a=np.asarray(Image.fromarray(mask).convert("L").filter(ImageFilter.FIND_EDGES)))
    with pytest.raises(InvalidImageError, match="not filled in"):
        load_masks()


def test_smaller_mask_is_upsampled():
    write_pairs(a=WHITE_MASK[::2, ::2])
    assert np.array_equal(load_masks()["a"], MASK[::2, ::2].repeat(2, 0).repeat(2, 1))


def test_larger_mask_is_downsampled():
    write_pairs(a=WHITE_MASK.repeat(3, axis=0).repeat(3, axis=1))
    assert np.array_equal(load_masks()["a"], MASK)


def test_mask_with_another_aspect_ratio_is_refused():
    write_pairs(a=WHITE_MASK[:, :96])
    with pytest.raises(InvalidImageError, match="is 96x96 but its image is 128x96"):
        load_masks()


@pytest.mark.parametrize("orientation", ["upright", "stored"])
def test_mask_orientation_option_overrides_inference(orientation):
    mask = np.hypot(X - 0.4, Y) < 0.3
    write_pairs(image=encode_with_orientation(RGB, 3), a=mask)
    expected = mask if orientation == "upright" else mask[::-1, ::-1]
    assert np.array_equal(load_masks(mask_orientation=orientation)["a"], expected)


def test_unrotated_mask_is_aligned_by_its_size():
    write_pairs(image=encode_with_orientation(RGB, 6), a=encode_image(undo_orientation(WHITE_MASK, 6)[0]))
    assert np.array_equal(load_masks()["a"], MASK)


def test_lossless_copy_of_a_mask_is_preferred():
    write_file("data/images/a.jpg", RGB)
    for extension in ("bmp", "jpg"):
        write_file(f"data/masks/a.{extension}", WHITE_MASK)
    assert np.array_equal(load_masks()["a"], MASK)


def test_disagreement_error_names_both_masks():
    write_pair("data/images/a.jpg", "data/masks/a.png", 1)
    write_pair("data/images/a.jpg", "data/masks/a_mask.png", 0)
    with pytest.raises(InvalidImageError, match=r"masks/a\.png, masks/a_mask\.png"):
        load_masks()


def test_several_annotators_require_annotator_option(annotator_source):
    with pytest.raises(InvalidImageError, match="`annotator=`"):
        load_masks()


@pytest.mark.parametrize(
    ("annotator", "expected"),
    [("bob", ANNOTATOR_MASKS["bob"]), ("majority", VOTE_COUNTS >= 2), ("union", VOTE_COUNTS > 0)],
    ids=["bob", "majority", "union"],
)
def test_annotator_option_selects_or_fuses_masks(annotator_source, annotator, expected):
    assert np.array_equal(load_masks(annotator=annotator)["a"], expected)


def test_unknown_annotator_is_refused(annotator_source):
    with pytest.raises(DermprepError, match="No mask has dan"):
        load_masks(annotator="dan")
