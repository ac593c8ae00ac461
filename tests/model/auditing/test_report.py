"""`audit`, with a tiny encoder whose weights are random."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dermprep.model import audit
from dermprep.model.auditing import fingerprints
from dermprep.model.data.leakage import find_matching_indices, identify_images
from dermprep.model.data.samples import create_samples
from dermprep.pipeline import build, open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.browser import get_image_sizes, opened, titles
from tests.helpers import read_csv, read_tree, write_file, write_tiny_encoder
from tests.pipeline.store.helpers import use_temporary_directory

FRAME_COUNT = 30
BUILD_OPTIONS = {"size": 32, "outputs": "rgb"}


@pytest.fixture(scope="module")
def copy_audit(client, tmp_path_factory):
    """The audit of two stores with a rotated copy, a cropped copy and a blank image."""
    with use_temporary_directory(tmp_path_factory) as directory:
        lines = ["image,label,split"]
        for seed in range(20):
            write_file(f"data/{seed}.png", generate_lesion(seed, 60, 80)[0])
            lines.append(f"{seed}.png,nevus,train")
        write_file("data/<b>.png", np.rot90(generate_lesion(3, 60, 80)[0]))
        write_file("data/blank.png", np.full((60, 80, 3), 200, np.uint8))
        write_file("data/list.csv", "\n".join([*lines, "<b>.png,melanoma,test", "blank.png,nevus,test"]))
        write_file("other/cropped.png", generate_lesion(5, 60, 80)[0][2:-2, 3:-3])
        sources = {"a.zarr": "data/list.csv", "b.zarr": "other"}
        stores = [
            build("folder", source, name, client=client, **BUILD_OPTIONS).store for name, source in sources.items()
        ]
        original_files = list(map(read_tree, stores))
        result = audit(stores, "out", client=client, **write_tiny_encoder())
        return SimpleNamespace(
            stores=stores,
            original_files=original_files,
            out=directory / "out",
            cache=os.environ["XDG_CACHE_HOME"],
            result=result,
            pairs={(pair["a"], pair["b"]): pair for pair in result["pairs"]},
        )


@pytest.fixture
def warm_cache(copy_audit):
    shutil.copytree(copy_audit.cache, os.environ["XDG_CACHE_HOME"], dirs_exist_ok=True)


def test_rotated_copy_is_paired_across_splits_and_labels(copy_audit):
    pair = copy_audit.pairs["3", "<b>"]
    assert (pair["crosses_splits"], pair["labels_differ"], pair["crosses_stores"]) == (True, True, False)


def test_cropped_copy_is_paired_across_stores(copy_audit):
    assert copy_audit.pairs["5", "cropped"]["crosses_stores"]


def test_blank_image_is_a_suspect(copy_audit):
    assert ("blank", "blank") in [(row["id"], row["kind"]) for row in read_csv(copy_audit.out / "suspects.csv")]


def test_audit_changes_no_store(copy_audit):
    assert list(map(read_tree, copy_audit.stores)) == copy_audit.original_files


def test_page_shows_a_pair_with_its_escaped_id_and_aspect_ratios(copy_audit):
    with opened(copy_audit.out / "audit.html") as page:
        assert titles(page)[0] == "3 and <b>"
        assert {(224, 168), (168, 224)} <= get_image_sizes(page)


def test_command_prints_the_same_pairs_from_the_cache(copy_audit, warm_cache, run_cli, monkeypatch):
    monkeypatch.setattr(fingerprints, "open_cluster", None)
    options = write_tiny_encoder()
    arguments = [word for store in copy_audit.stores for word in ("--store", store)]
    command = run_cli("audit", *arguments, "--encoder", options["encoder"], "--weights", options["weights"], "--json")
    assert json.loads(command.stdout)["pairs"] == copy_audit.result["pairs"]


def test_second_audit_pairs_a_replaced_image(copy_audit, warm_cache, build_store, client):
    options = {"client": client, **write_tiny_encoder()}
    for seed in (5, 6):
        write_file("other/cropped.png", generate_lesion(seed, 60, 80)[0][2:-2, 3:-3])
        stores = [copy_audit.stores[0], build_store("other", accept_changes=True, outputs="rgb").store]
        assert (str(seed), "cropped") in [(pair["a"], pair["b"]) for pair in audit(stores, "out", **options)["pairs"]]


@pytest.fixture(scope="module")
def frame_audit(client, tmp_path_factory):
    """Audits two stores of the same near-identical frames and 12 other lesions. Returns the directory and result."""
    with use_temporary_directory(tmp_path_factory) as directory:
        rgb = generate_lesion(0, 60, 80)[0]
        for seed in range(FRAME_COUNT):
            noise = np.random.default_rng(seed).normal(0, 1, rgb.shape)
            write_file(f"data/frame{seed}.png", (rgb + noise).clip(0, 255).astype(np.uint8))
        for seed in range(1, 13):
            write_file(f"data/other{seed}.png", generate_lesion(seed, 60, 80)[0])
        build("folder", "data", "a.zarr", client=client, **BUILD_OPTIONS)
        shutil.copytree("a.zarr", "b.zarr")
        return directory, audit(["a.zarr", "b.zarr"], "out", least_score=1, client=client, **write_tiny_encoder())


def test_large_cluster_is_listed_as_a_spanning_tree(frame_audit):
    _, result = frame_audit
    sizes = [pair["cluster_size"] for pair in result["pairs"] if pair["a"].startswith("frame")]
    assert sizes == [2 * FRAME_COUNT] * (2 * FRAME_COUNT - 1)


def test_spanning_tree_groups_the_whole_cluster_in_a_build(frame_audit, build_store):
    directory, _ = frame_audit
    rows = build_store(directory / "data", pairs=str(directory / "out/pairs.csv"), outputs="rgb").plan.rows
    assert {row.group for row in rows if row.id.startswith("frame")} == {"frame0"}


def test_page_shows_few_pairs_of_a_large_cluster(frame_audit):
    directory, _ = frame_audit
    assert (directory / "out/audit.html").read_text().count(f"of {2 * FRAME_COUNT} images") == 11  # 1 across stores


def test_leakage_check_matches_every_frame_to_one_training_frame(frame_audit):
    directory, _ = frame_audit
    images = identify_images(create_samples(open_store(directory / "a.zarr"), range(FRAME_COUNT + 12)))
    frames = [image for image in images if image.id.startswith("frame")]
    assert {images[index] for index in find_matching_indices(images, frames[-1:])} == set(frames)
