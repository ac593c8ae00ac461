"""The second pass and box prompts, with a backend that marks dark pixels, so that only geometry is tested."""

import numpy as np
import pytest

from dermprep.model import Segmenter
from dermprep.model.inference.segmenter import SegmenterSpec
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.outputs.spec import Parameters
from dermprep.pipeline.source_files import SourceFile
from tests.helpers import encode_with_orientation


def mark_dark_pixels(arrays):
    return np.clip((180 - arrays["rgb"][:, :1].astype(np.float32)) / 140, 0, 1)


def create_segmenter(second_pass=False, aspect="stretch", backend=mark_dark_pixels, has_box_output=False):
    spec = SegmenterSpec(
        channels=("rgb",),
        parameters=Parameters("folder", size=32, aspect=aspect),
        outputs={},
        has_styles=False,
        has_box_output=has_box_output,
        post_processing=PostProcessing(second_pass=second_pass),
        members=[],
    )
    return Segmenter(spec, backend)


def draw_disks(*disks, shape=(600, 800)):
    """Return an image with dark `disks` of (x, y, radius), and their mask."""
    y, x = np.indices(shape) + 0.5
    mask = np.zeros(shape, bool)
    for center_x, center_y, radius in disks:
        mask |= np.hypot(x - center_x, y - center_y) < radius
    return np.where(mask[..., None], [40, 30, 20], [180, 140, 120]).astype(np.uint8), mask


def compute_jaccard(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("aspect", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("disk", [(431, 277, 22), (210, 15, 25)])
def test_second_pass_sharpens_small_lesion(aspect, disk):
    rgb, expected = draw_disks(disk)
    one, two = (compute_jaccard(create_segmenter(x, aspect).predict(rgb).mask, expected) for x in (False, True))
    assert two > max(one, 0.9)


@pytest.mark.parametrize("disks", [[], [(400, 300, 200)], [(60, 60, 40), (740, 540, 40)]])
def test_second_pass_is_skipped_unless_lesions_fit_small_crop(disks):
    rgb, _ = draw_disks(*disks)
    assert np.array_equal(create_segmenter(True).predict(rgb).mask, create_segmenter().predict(rgb).mask)


def test_second_pass_changes_model_id():
    assert create_segmenter(True).spec.model_id != create_segmenter().spec.model_id


@pytest.mark.parametrize("orientation", [3, 6])
def test_second_pass_decodes_jpeg_at_higher_scale(tmp_path, orientation):
    rgb, expected = draw_disks((1000, 700, 40), shape=(1200, 1600))
    (tmp_path / "a.jpg").write_bytes(encode_with_orientation(rgb, orientation, "JPEG"))
    segmenter = create_segmenter(True)
    image = segmenter.preprocessor.open_image(SourceFile("a.jpg", str(tmp_path / "a.jpg")))
    assert compute_jaccard(segmenter.predict_sources([image])[0].mask, expected) > 0.93


@pytest.mark.parametrize("aspect", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("disk", [(400, 300, 50), (40, 40, 40), (760, 570, 30)])
def test_box_selects_one_of_two_lesions(aspect, disk):
    x, y, radius = disk
    rgb, _ = draw_disks(disk, (470, 380, 35))
    prediction = create_segmenter(aspect=aspect).predict(rgb, box=(x - radius, y - radius, x + radius, y + radius))
    assert compute_jaccard(prediction.mask, draw_disks(disk)[1]) > 0.92


def test_several_boxes_give_union():
    rgb, expected = draw_disks((100, 100, 50), (600, 450, 80))
    segmenter = create_segmenter()
    boxes = [Box(50, 50, 150, 150), Box(370, 520, 530, 680)]
    (prediction,) = segmenter.predict_sources([segmenter.preprocessor.open_image(rgb)], [boxes])
    assert compute_jaccard(prediction.mask, expected) > 0.92


@pytest.mark.parametrize(("box", "has_lesion"), [(None, False), ((350, 250, 450, 350), True)])
def test_box_output_serves_only_prompts(box, has_lesion):
    def mark_in_box_output(arrays):
        return np.concatenate([0 * mark_dark_pixels(arrays), mark_dark_pixels(arrays)], axis=1)

    segmenter = create_segmenter(backend=mark_in_box_output, has_box_output=True)
    assert segmenter.predict(draw_disks((400, 300, 50))[0], box).mask.any() == has_lesion


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((1, 2, 3), "four finite numbers"),
        ((0, 0, np.nan, 9), "four finite numbers"),
        ((0, 0, np.inf, 9), "four finite numbers"),
        ((50, 50, 10, 90), "inverted"),
        ((0.2, 0.2, 0.8, 0.8), "normalized"),
        ((900, 10, 1000, 90), "not inside the image"),
    ],
)
def test_invalid_box_is_refused(box, message):
    with pytest.raises(DermprepError, match=message):
        create_segmenter().predict(draw_disks()[0], box)
