"""Building and rebuilding a store from annotation files."""

import os

import numpy as np

from dermprep.pipeline import open_store
from tests.helpers import read_native_mask, read_store_values
from tests.pipeline.datasets.annotations.helpers import (
    LEFT,
    RIGHT,
    create_polygon,
    draw_with_pillow,
    draw_with_pycocotools,
    write_coco,
    write_labelme,
)

ANNOTATIONS = {name: [create_polygon(LEFT)] for name in "abc"}


def test_editing_one_polygon_recomputes_only_that_mask(build_store, computed_outputs):
    write_coco(ANNOTATIONS)
    build_store()
    computed_outputs.clear()
    write_coco({"c": ANNOTATIONS["c"], "b": [create_polygon(RIGHT)], "a": ANNOTATIONS["a"]}, indent=2)
    assert build_store().plan.to_build == ["b"]
    assert computed_outputs == {"mask", "native_mask"}
    assert np.array_equal(read_native_mask("store.zarr", "b"), draw_with_pycocotools(RIGHT))


def test_selecting_other_classes_recomputes_masks(build_store):
    write_labelme("a", ("mole", "polygon", LEFT), ("ruler", "polygon", RIGHT))
    build_store(lesion="mole")
    build_store(lesion="all")
    assert np.array_equal(read_native_mask("store.zarr", "a"), draw_with_pillow(LEFT, RIGHT))


def test_invalid_annotation_keeps_stored_values(build_store):
    write_coco(ANNOTATIONS)
    build_store()
    before = read_store_values("store.zarr")
    write_coco({**ANNOTATIONS, "b": [("lesion", [[1, 2, 3, 4, 5, 6, 7]])]})
    assert list(build_store().failed) == ["b"]
    write_coco(ANNOTATIONS)
    assert build_store().built == 0
    assert read_store_values("store.zarr") == before


def test_truncated_json_fails_only_its_images_and_keeps_their_masks(build_store):
    for split in ("train", "valid"):
        write_coco({"a": ANNOTATIONS["a"]}, f"data/{split}/_annotations.coco.json", f"data/{split}")
    build_store()
    os.truncate("data/valid/_annotations.coco.json", 90)
    assert list(build_store().failed) == ["valid/a"]
    assert "mask" in open_store("store.zarr").rows[1].output_digests
