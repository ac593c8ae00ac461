from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from dermprep.model import predict
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.provenance.outputs import OutputDirectory
from tests.helpers import encode_with_orientation, write_file, write_pair

RGB = generate_lesion(200, 60, 80)[0]


def test_mask_follows_exif_orientation(trained_run):
    write_file("images/a.png", RGB)
    write_file("images/b.png", encode_with_orientation(RGB, 6))
    predict(trained_run, "images", "out")
    assert np.array_equal(Image.open("out/a_segmentation.png"), Image.open("out/b_segmentation.png"))


def test_overlay_follows_exif_orientation(trained_run):
    predict(trained_run, write_file("a.png", encode_with_orientation(RGB, 6)), "out", overlays=True)
    assert Image.open("out/a_overlay.png").size == (80, 60)


def test_mask_records_digest_of_its_image(trained_run):
    predict(trained_run, write_file("a.png", RGB), "out")
    record = OutputDirectory("out", "predict").verify_file("a_segmentation.png")
    assert record.input_digest == compute_digest(Path("a.png").read_bytes())


def test_coco_file_merges_calls(trained_run):
    for seed, name in enumerate(["first/c", "second/a", "second/b"], 200):
        write_pair(f"{name}.jpg", None, seed)
    predict(trained_run, "first", "out", format="coco")
    polygons = COCO("out/annotations.json").imgToAnns[1][0]["segmentation"]
    predict(trained_run, "second", "out", format="coco")
    dataset = COCO("out/annotations.json")
    assert (dataset.imgs[3]["file_name"], dataset.imgToAnns[3][0]["segmentation"]) == ("c.jpg", polygons)


@pytest.mark.parametrize(("mask_format", "length"), [("png", 245), ("labelme", 251)])
def test_name_too_long_fails_only_its_image(trained_run, mask_format, length):
    write_file(f"images/{'A' * length}.jpg", RGB)
    write_file("images/c.jpg", RGB)
    result = predict(trained_run, "images", "out", format=mask_format)
    assert (result.written, list(result.failed)) == (["c"], ["A" * length])


def test_longest_valid_name_is_written(trained_run):
    name = "A" * (255 - len("_segmentation.png"))
    assert predict(trained_run, write_file(f"{name}.jpg", RGB), "out").written == [name]
