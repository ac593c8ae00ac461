"""A store has the requested outputs, and `plan`, `store_status` and `build` agree on the work that adds others."""

import shutil
from pathlib import Path

import pytest
import xarray

from dermprep.pipeline import DermprepError, build, open_store, plan, store_status
from dermprep.pipeline.figures import write_preview
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import read_store_values, read_tree, write_file, write_pair

IMAGE_COUNT = 4
DRY_RUN_COMMAND = ("prep", "build", "--dataset", "folder", "--store", "store.zarr", "--outputs", "gray", "--dry-run")


def write_small_source(directory):
    return write_lesions(directory, IMAGE_COUNT, height=48, width=64)


@pytest.fixture
def small_source(tmp_path):
    return write_small_source(tmp_path / "data")


@pytest.fixture(scope="module")
def complete_store(client, tmp_path_factory):
    """A store with the default outputs, of the same images as `small_source`."""
    directory = tmp_path_factory.mktemp("complete")
    return build("folder", write_small_source(directory / "data"), directory / "a.zarr", size=32, client=client).store


@pytest.fixture(scope="module")
def rgb_store(client, tmp_path_factory):
    """A store of the default size with only `rgb` and the masks. Its source is the sibling directory `data`."""
    directory = tmp_path_factory.mktemp("rgb")
    source = write_lesions(directory / "data", 16)
    return Path(build("folder", source, directory / "a.zarr", outputs="rgb", client=client).store)


@pytest.fixture
def build_outdated_store(build_store, small_source):
    """Build a store, then change one image of its source, and add an image and an unrelated file."""
    build_store(outputs="rgb")
    write_pair("data/images/lesion_0002.jpg", None, 77)
    write_pair("data/images/new.jpg", "data/masks/new.png", 78)
    write_file("data/notes.txt", "x")


def test_rgb_store_is_ready_with_only_rgb_and_masks(rgb_store):
    status = store_status(rgb_store)
    assert (list(status["outputs"]), status["ready"]) == (["rgb", "mask", "native_mask"], 16)


def test_rgb_store_has_under_30_percent_of_default_size(rgb_store, build_store):
    build_store(rgb_store.with_name("data"), size=128)
    assert store_status(rgb_store)["bytes"] < 0.3 * store_status("store.zarr")["bytes"]


def test_xarray_does_not_list_omitted_output(rgb_store):
    assert "gray" not in xarray.open_zarr(rgb_store)


def test_rgb_store_can_be_previewed(rgb_store):
    write_preview(rgb_store, "preview.png", count=1)
    assert Path("preview.png").exists()


def test_default_build_keeps_selection(build_store, small_source):
    build_store(outputs="rgb")
    assert (build_store().built, open_store("store.zarr").channels) == (0, ["rgb"])


@pytest.mark.parametrize("is_source_deleted", [False, True])
def test_added_output_is_the_only_one_computed(build_store, small_source, computed_outputs, is_source_deleted):
    build_store(outputs=["rgb", "gray"])
    if is_source_deleted:
        shutil.rmtree(small_source)
    computed_outputs.clear()
    assert (build_store(None, outputs="v_star").built, computed_outputs) == (IMAGE_COUNT, {"v_star"})
    assert open_store("store.zarr").channels == ["rgb", "v_star", "gray"]


@pytest.mark.parametrize("is_source_deleted", [False, True])
def test_outputs_added_from_stored_pixels_equal_those_of_one_build(
    build_store, small_source, complete_store, computed_outputs, is_source_deleted
):
    build_store(outputs=["rgb", "gray"])
    if is_source_deleted:
        shutil.rmtree(small_source)
    computed_outputs.clear()
    build_store(None, outputs="all")
    assert not computed_outputs & {"rgb", "gray", "mask", "native_mask"}
    assert read_store_values("store.zarr") == read_store_values(complete_store)


def test_output_is_built_without_storing_its_dependencies(build_store, small_source, complete_store):
    build_store(outputs="sa")
    store = open_store("store.zarr")
    assert set(store.outputs) == {"rgb", "sa", "mask", "native_mask"}
    assert (store.read("sa", 3) == open_store(complete_store).read("sa", 3)).all()


def test_missing_channel_error_has_command_that_adds_it(build_store, source_directory, run_cli):
    build_store(outputs="rgb")
    options = ["--store", "store.zarr", "--recipe", "scratch", "--width", 2, "--epochs", 1, "--channels", "rgb,gray"]
    command = run_cli("train", *options, status=1).stderr.split("`")[-2].split()
    assert command[-2:] == ["--outputs", "gray"]
    run_cli(*command)
    assert "validation Jaccard" in run_cli("train", *options).stdout


def test_unknown_output_is_rejected_before_store_is_created(build_store, small_source):
    with pytest.raises(DermprepError, match=r"no output 'hue'.*r_norm"):
        build_store(outputs="rgb,hue")
    assert not Path("store.zarr").exists()


def test_planning_does_not_modify_store(build_outdated_store, run_cli):
    expected = read_tree("store.zarr")
    plan("folder", store="store.zarr")
    store_status("store.zarr")
    run_cli(*DRY_RUN_COMMAND)
    assert read_tree("store.zarr") == expected


def test_plan_and_status_report_same_problems(build_outdated_store):
    assert plan("folder", store="store.zarr").problems == store_status("store.zarr")["problems"]


def test_dry_run_counts_work_by_output(build_outdated_store, run_cli):
    assert f"rgb (2), gray ({IMAGE_COUNT + 1}), mask (2)" in run_cli(*DRY_RUN_COMMAND).stdout


def test_build_completes_planned_work(build_outdated_store, build_store):
    assert plan("folder", store="store.zarr").to_build == ["lesion_0002", "new"]
    assert build_store().plan.to_build == ["lesion_0002", "new"]
    assert plan("folder", store="store.zarr").work == {}
