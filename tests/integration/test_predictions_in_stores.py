"""Masks from `predict` are never ground truth, and are matched to their images by content."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate, predict
from dermprep.pipeline import DermprepError, feature_table, open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_store_values, strip_metadata, write_file, write_pair, write_prediction


@pytest.fixture
def mask_paths(trained_run):
    """The predicted masks of the three images in ``data/images``."""
    for index in range(3):
        write_file(f"data/images/{index}.png", generate_lesion(200 + index, 60, 80)[0])
    predict(trained_run, "data/images", "predicted")
    return sorted(Path("predicted").glob("*.png"))


@pytest.fixture
def unmasked_store(build_store):
    """A store of one image, ``data/IMG_0001.jpg``."""
    write_pair("data/IMG_0001.jpg", None, 0)
    return build_store().store


def test_prediction_is_not_ground_truth_until_edited(build_store, mask_paths):
    shutil.copy(mask_paths[0], write_file("data/masks/copy.png", b""))
    shutil.copy("data/images/0.png", "data/images/copy.png")
    for suffix, mode in [("png", "L"), ("png", "RGBA"), ("bmp", "1"), ("tif", "RGB")]:
        shutil.copy("data/images/1.png", f"data/images/saved-{mode}.png")
        strip_metadata(mask_paths[1], f"data/masks/saved-{mode}.{suffix}", mode)
    edited_mask = np.array(Image.open(mask_paths[2]))
    edited_mask[25:35, 5:40] = 255
    write_file("data/masks/2.png", edited_mask)
    assert build_store().plan.predicted_masks == ["copy", "saved-1", "saved-L", "saved-RGB", "saved-RGBA"]
    store = open_store("store.zarr")
    assert [store.ids[row] for row in store.select(masked=True)] == ["2"]


def test_evaluate_excludes_own_prediction_without_provenance(build_store, trained_run, mask_paths, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("other user").resolve()))
    strip_metadata(mask_paths[0], "data/masks/0.png")
    write_file("data/masks/1.png", generate_lesion(201, 60, 80)[1])
    summary = evaluate(trained_run, build_store().store, "all", out="scores.csv").summary
    assert (summary["images"], summary["left_out"]) == (1, 1)
    assert summary["jaccard"] < 1


def test_features_reject_mask_of_other_image_with_same_id(unmasked_store, client):
    write_pair("other/IMG_0001.jpg", None, 1)
    write_prediction("masks", "IMG_0001", generate_lesion(1, 48, 64)[1], "other/IMG_0001.jpg")
    with pytest.raises(DermprepError, match="predicted from other"):
        feature_table(unmasked_store, masks="masks", client=client)


def test_features_match_renamed_mask_by_image_digest(unmasked_store, client):
    strip_metadata(write_prediction("masks", "renamed", generate_lesion(0, 48, 64)[1], "data/IMG_0001.jpg"))
    assert feature_table(unmasked_store, masks="masks", client=client).mask_sources == ["predicted"]


def test_masks_argument_does_not_persist_in_store(unmasked_store, client):
    write_prediction("masks", "IMG_0001", generate_lesion(0, 48, 64)[1], "data/IMG_0001.jpg")
    feature_table(unmasked_store, masks="masks", client=client)
    with pytest.raises(DermprepError, match="has a mask"):
        feature_table(unmasked_store, client=client)


def test_features_do_not_update_store_from_changed_source(build_store, client):
    for seed in range(4):
        write_pair(f"data/images/{seed}.jpg", f"data/masks/{seed}.png", seed)
    before = read_store_values(build_store().store)
    Path("data/images/1.jpg").unlink()
    write_pair("data/images/2.jpg", None, 50)
    Path("data/masks/3.png").unlink()
    write_pair("data/images/added.jpg", "data/masks/added.png", 51)
    assert np.flatnonzero(~feature_table("store.zarr", client=client).measured).tolist() == [1, 2]
    after = read_store_values("store.zarr")
    assert after.keys() == before.keys()
    assert all(before[image_id].items() <= after[image_id].items() for image_id in before)
