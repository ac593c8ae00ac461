import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dermprep.pipeline import store_status
from dermprep.pipeline.datasets.names import DEFAULT_SPLIT_FRACTIONS
from dermprep.pipeline.images.perceptual_hash import compute_perceptual_hash
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.outputs.registry import REQUIRED_OUTPUTS
from dermprep.pipeline.outputs.spec import Parameters
from dermprep.pipeline.splits import assign_splits, find_duplicates, update_duplicates
from dermprep.pipeline.store.manifest import Manifest
from dermprep.pipeline.store.rows import Row
from tests.helpers import read_splits, write_file, write_pair

GROUPS = st.lists(st.sampled_from(["", *"abcdefgh"]), min_size=1, max_size=30)
SEEDS = st.integers(0, 9)


def create_manifest(seed=0):
    return Manifest(Parameters("folder", seed=seed))


def append_rows(manifest, groups, has_mask=True):
    """Append a row for each of `groups`, assign splits, and return the splits of all rows."""
    for group in groups:
        manifest.rows.append(Row(f"i{len(manifest.rows)}", group=group, has_mask=has_mask, outputs=REQUIRED_OUTPUTS))
    assign_splits(manifest, range(len(manifest.rows)), DEFAULT_SPLIT_FRACTIONS, finalize=True)
    return [row.split for row in manifest.rows]


@given(GROUPS, SEEDS)
def test_splits_are_deterministic(groups, seed):
    assert append_rows(create_manifest(seed), groups) == append_rows(create_manifest(seed), groups)


@given(GROUPS, GROUPS, SEEDS)
def test_new_rows_do_not_move_existing_rows(groups, new_groups, seed):
    manifest = create_manifest(seed)
    splits = append_rows(manifest, groups)
    assert append_rows(manifest, new_groups)[: len(groups)] == splits


@given(GROUPS, GROUPS, SEEDS)
def test_each_group_is_in_one_split(groups, new_groups, seed):
    manifest = create_manifest(seed)
    append_rows(manifest, groups)
    append_rows(manifest, new_groups)
    splits_by_group = defaultdict(set)
    for row in manifest.rows:
        splits_by_group[row.group or row.id].add(row.split)
    assert all(splits in [{split} for split in DEFAULT_SPLIT_FRACTIONS] for splits in splits_by_group.values())


def test_seed_changes_the_splits():
    assert append_rows(create_manifest(0), [""] * 100) != append_rows(create_manifest(1), [""] * 100)


@pytest.mark.parametrize("seed", [0, 1])
def test_splits_have_the_default_fractions(seed):
    assert Counter(append_rows(create_manifest(seed), [""] * 100)) == {"train": 70, "validation": 10, "test": 20}


@given(st.integers(3, 12))
def test_every_split_gets_one_of_few_masks(mask_count):
    manifest = create_manifest()
    append_rows(manifest, [""] * 50, has_mask=False)
    assert set(append_rows(manifest, [""] * mask_count)[50:]) == DEFAULT_SPLIT_FRACTIONS.keys()


def test_resized_and_recompressed_copies_share_a_split(build_store):
    for seed in range(12):
        image = Image.fromarray(generate_lesion(seed)[0])
        image.save(write_file(f"data/a{seed}.png", b""))
        image.resize((192, 144)).save(f"data/b{seed}.jpg", quality=85)
    build_store(size=64, outputs="rgb")
    splits = read_splits("store.zarr")
    assert [splits[f"a{seed}"] for seed in range(12)] == [splits[f"b{seed}"] for seed in range(12)]
    assert len(set(splits.values())) == 3


@pytest.mark.parametrize(
    ("key", "expected"),
    [("across_splits", ["test/b (test)", "train/a (train)"]), ("within_splits", ["test/c (test)", "test/d (test)"])],
)
def test_duplicates_in_source_splits_are_reported(build_store, key, expected):
    for name, seed in {"train/a": 0, "test/b": 0, "test/c": 1, "test/d": 1}.items():
        write_pair(f"data/{name}.jpg", None, seed)
    assert getattr(build_store(outputs="rgb").plan, key) == store_status("store.zarr")[key] == [expected]


def test_new_image_that_links_two_splits_is_excluded(build_store):
    for seed in range(6):
        write_pair(f"data/p{seed}/a.jpg", None, seed)
    build_store(group_by="folder", outputs="rgb")
    splits = read_splits("store.zarr")
    patients = {split: image_id.split("/")[0] for image_id, split in splits.items()}
    write_pair(f"data/{patients['train']}/copy.jpg", None, int(patients["test"][1]))
    write_pair(f"data/{patients['validation']}/new.jpg", None, 50)
    assert build_store().failed[f"{patients['train']}/copy"].startswith("excluded")
    assert read_splits("store.zarr") == {**splits, f"{patients['validation']}/new": "validation"}


def test_update_duplicates_equals_a_full_search():
    images = [generate_lesion(seed, 32, 32)[0] for seed in range(6)]
    rng = random.Random(0)

    def create_row():
        image = rng.choice(images)
        row = Row("", perceptual_hash=compute_perceptual_hash(image[:: rng.choice([1, -1])]))
        row.output_digests = {"rgb": rng.randbytes(8).hex()} if rng.random() < 0.8 else {}
        return row

    rows = [create_row() for _ in range(10)]
    for _ in range(30):
        previous_sets = find_duplicates(rows)
        changed = set(rng.sample(range(10), 2))
        for index in changed:
            rows[index] = create_row()
        assert update_duplicates(rows, previous_sets, changed) == find_duplicates(rows) != []
