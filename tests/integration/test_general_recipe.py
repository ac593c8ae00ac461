"""The `general` recipe from training to scoring, with its second pass and box prompts."""

import shutil
from contextlib import chdir

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from dermprep.model import evaluate, export, load, predict, train
from dermprep.model.runs.run import Run
from dermprep.pipeline import DermprepError
from tests.helpers import write_tiny_encoder


@pytest.fixture(scope="module")
def general_run(lesion_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("general")
    with chdir(directory):
        options = write_tiny_encoder() | {"input_size": 32, "device": "cpu"}
        train(lesion_store, "run", recipe="general", epochs=8, learning_rate=0.01, **options)
    run = Run.from_directory(directory / "run")
    run.results.post_processing = replace(run.post_processing, second_pass=True)
    run.save_records()
    return run.directory


@pytest.fixture(scope="module")
def lesion(lesion_store):
    """An image with a margin of skin that makes its lesion small, the mask, and the mask's box."""
    image_path, mask_path = (min(lesion_store.with_name("data").glob(f"{name}/*")) for name in ("images", "masks"))
    rgb = np.pad(Image.open(image_path), ((60, 30), (40, 90), (0, 0)), "edge")
    mask = np.pad(np.asarray(Image.open(mask_path)) > 0, ((60, 30), (40, 90)))
    rows, columns = np.nonzero(mask)
    return rgb, mask, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


def test_box_prompt_segments_lesion(general_run, lesion):
    rgb, expected, box = lesion
    mask = load(general_run).predict(rgb, box).mask
    assert (mask & expected).sum() / (mask | expected).sum() > 0.7


def test_evaluate_agrees_with_predict(general_run, lesion_store, monkeypatch):
    monkeypatch.setattr("dermprep.model.inference.crops.MAX_SECOND_PASS_AREA_FRACTION", 1)
    predict(general_run, lesion_store.with_name("data") / "images", "masks")
    expected = evaluate("masks", lesion_store).summary["jaccard"]
    assert evaluate(general_run, lesion_store).summary["jaccard"] == pytest.approx(expected, abs=1e-4)


def test_second_pass_without_source_images_is_refused(general_run, lesion_store, tmp_path):
    source = shutil.copytree(lesion_store.with_name("data"), tmp_path / "data")
    for path in sorted((source / "images").iterdir())[1:]:
        path.unlink()
    with pytest.raises(DermprepError, match="has a second pass"):
        evaluate(general_run, lesion_store, source=source)


def test_export_keeps_second_pass_and_box_prompts(general_run, lesion):
    rgb, _, box = lesion
    segmenters = load(general_run), load(export(general_run, "general.onnx"))
    for prompt in (None, box):
        expected, actual = (segmenter.predict(rgb, prompt).probabilities for segmenter in segmenters)
        np.testing.assert_allclose(actual, expected, atol=0.01)
