"""Classifiers on embeddings, from a store to images with no store. The encoder is tiny, and its weights are random."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dermprep.model import classify
from dermprep.pipeline import build, open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import corrupt_file, read_csv, write_file, write_tiny_encoder
from tests.pipeline.store.helpers import use_temporary_directory


def build_labeled_store(labels, client):
    """Build 36 lesions from two sites, whose tint depends on which of the three `labels` they have."""
    tints = [(0, 0, 70), (0, 0, 0), (0, 70, 0)]
    lines = ["image,mask,label,split,site,patient"]
    for seed in range(36):
        rgb, mask = generate_lesion(600 + seed, 60, 80)
        rgb[mask] = (rgb[mask] + np.array(tints[seed % 3])).clip(0, 255)
        write_file(f"data/{seed}.png", rgb)
        write_file(f"data/{seed}_mask.png", mask)
        patient = 0 if seed == 35 else seed  # patient 0 is in both splits
        split = "test" if seed >= 24 else "train"
        lines.append(f"{seed}.png,{seed}_mask.png,{labels[seed % 3]},{split},s{seed % 2},p{patient}")
    source = write_file("data/list.csv", "\n".join(lines))
    return build("folder", source, "store.zarr", size=32, outputs="rgb", client=client).store


@pytest.fixture(scope="module")
def segmenter_fit(trained_run, client, tmp_path_factory):
    """A classifier on a segmenter's masks. It has been moved, and its original run and weights have been deleted."""
    with use_temporary_directory(tmp_path_factory) as directory:
        store = build_labeled_store(("melanoma", "nevus", "keratosis"), client)
        shutil.copytree(trained_run, "run")
        encoder_options = write_tiny_encoder()
        result = classify(store, "model", segmenter="run", split="test", client=client, **encoder_options)
        shutil.rmtree("run")
        Path(encoder_options["weights"]).unlink()
        shutil.move("model", "moved")
    return SimpleNamespace(store=store, result=result, model=directory / "moved", source=directory / "data")


def test_fit_scores_the_test_split_with_all_features(segmenter_fit):
    assert (segmenter_fit.result["images"], segmenter_fit.result["features"]) == (12, "all, corrected")


def test_fit_reports_the_image_of_a_test_patient_that_it_excludes(segmenter_fit):
    assert segmenter_fit.result["notes"][0].startswith("1 images")


@pytest.mark.parametrize("label", ["melanoma", "nevus", "keratosis"])
def test_fit_separates_each_label(segmenter_fit, label):
    assert segmenter_fit.result["by_label"][label]["auc"] > 0.85


def test_second_fit_reuses_the_stored_outputs(segmenter_fit, trained_run, client, computed_outputs):
    options = {"segmenter": trained_run, "split": "test", "client": client, **write_tiny_encoder()}
    assert classify(segmenter_fit.store, "model", **options)["auc"] == segmenter_fit.result["auc"]
    assert not computed_outputs


def test_moved_classifier_scores_images_with_no_store(segmenter_fit, run_cli):
    shutil.copytree(segmenter_fit.source, "photos", ignore=shutil.ignore_patterns("*_mask.png", "*.csv"))
    write_file("photos/broken.jpg", "not an image")
    noise = np.random.default_rng(0).integers(0, 2, (15, 20, 3), np.uint8)
    write_file("photos/noise.png", noise.repeat(4, 0).repeat(4, 1) * 200)
    command = run_cli("classify", "--model", segmenter_fit.model, "photos", "--out", "a.csv", "--json", status=1)
    result = json.loads(command.stdout)
    rows = {row["id"]: row for row in read_csv("a.csv")}
    assert (result["seen"], list(result["failed"])) == (23, ["broken"])
    for image_id in ("broken", "noise"):
        assert rows[image_id]["warning"]
        assert (rows[image_id]["model_label"], rows[image_id]["probability"]) == ("", "")
    for expected in read_csv(segmenter_fit.model / "scores.csv"):
        assert float(rows[expected["id"]]["score"]) == pytest.approx(float(expected["score"]), abs=1e-3)


def test_classifier_with_corrupt_weights_is_rejected(segmenter_fit, run_cli):
    shutil.copytree(segmenter_fit.model, "model")
    write_file("photos/a.png", generate_lesion(0, 60, 80)[0])
    corrupt_file("model/encoder.safetensors")
    assert "damaged" in run_cli("classify", "--model", "model", "photos", "--out", "a.csv", status=1).output


@pytest.fixture(scope="module")
def site_fit(client, tmp_path_factory):
    """A classifier on embeddings alone, with no melanoma label, that holds out each site in turn."""
    with use_temporary_directory(tmp_path_factory) as directory:
        store = build_labeled_store(("acne", "nevus", "keratosis"), client)
        result = classify(store, "model", hold_out="site", features="embedding", client=client, **write_tiny_encoder())
    return SimpleNamespace(store=store, result=result, model=directory / "model", source=directory / "data")


def test_each_site_is_held_out(site_fit):
    assert {site: scores["images"] for site, scores in site_fit.result["by_site"].items()} == {"s0": 18, "s1": 18}


def test_auc_without_melanoma_is_the_mean_over_labels(site_fit):
    aucs = [scores["auc"] for scores in site_fit.result["by_label"].values()]
    assert site_fit.result["auc"] == pytest.approx(np.mean(aucs))


def test_classifier_without_melanoma_predicts_the_labels_of_a_store(site_fit, run_cli):
    run_cli("classify", "--model", site_fit.model, "--store", site_fit.store, "--out", "a.csv")
    predicted_labels = np.array([row["model_label"] for row in read_csv("a.csv")])
    assert np.mean(predicted_labels == [row.label for row in open_store(site_fit.store).rows]) > 0.8


def test_classifier_without_a_segmenter_rejects_images_with_no_store(site_fit, run_cli):
    command = run_cli("classify", "--model", site_fit.model, site_fit.source, "--out", "a.csv", status=1)
    assert "no segmenter" in command.output
