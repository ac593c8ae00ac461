import os
import shutil
from pathlib import Path

import pytest
import zarr

from dermprep.pipeline import DermprepError, build, open_store, plan, source_files, store_status
from dermprep.pipeline.building import execute
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_store_files, read_store_values, write_file, write_pair, write_zip
from tests.pipeline.store.helpers import count_row_states, use_temporary_directory


def edit_source():
    """Add an image, replace an image and a mask, and remove an image."""
    write_pair("data/images/added.jpg", "data/masks/added.png", 90)
    write_pair("data/images/lesion_0002.jpg", None, 91)
    write_file("data/masks/lesion_0004.png", generate_lesion(92, 48, 64)[1])
    Path("data/images/lesion_0006.jpg").unlink()


@pytest.fixture(scope="module")
def update_report(template_store, client, tmp_path_factory):
    """The report of a build after `edit_source`."""
    with use_temporary_directory(tmp_path_factory) as directory:
        shutil.copytree(template_store.parent, directory, dirs_exist_ok=True)
        edit_source()
        return build("folder", "data", "store.zarr", client=client)


def test_status_counts_edited_images(store_copy):
    edit_source()
    assert count_row_states() == [21, 17, 1, 3, 0]


def test_status_reports_a_changed_mask(store_copy):
    edit_source()
    assert store_status("store.zarr")["problems"]["stale"]["its mask changed"] == ["lesion_0004"]


def test_update_builds_only_edited_images(update_report):
    assert (update_report.built, update_report.skipped, update_report.removed) == (3, 17, 1)


def test_update_changes_only_the_values_of_edited_images(update_report, template_store):
    before = read_store_values(template_store)
    after = read_store_values(update_report.store)
    assert {name for name in before if before[name] != after.get(name)} == {"lesion_0002", "lesion_0004", "lesion_0006"}


def test_update_appends_a_new_image(update_report):
    assert open_store(update_report.store).ids[-1] == "added"


def test_removed_image_is_not_selected(update_report):
    assert 6 not in open_store(update_report.store).select()


def test_removed_image_loses_its_pixels(update_report):
    assert not zarr.open_array(f"{update_report.store}/rgb")[6].any()


def test_updated_store_equals_a_new_one(update_report, build_store):
    build_store(Path(update_report.store).with_name("data"))
    assert read_store_values(update_report.store) == read_store_values("store.zarr")


@pytest.mark.parametrize(
    "prepare_source",
    [
        lambda: Path("data/images/lesion_0001.jpg").touch() or "data",
        lambda: shutil.copytree("data", "copy"),
        lambda: write_zip(Path("data").resolve(), "data.zip"),
    ],
    ids=["touched", "copied", "zipped"],
)
def test_unchanged_content_starts_no_cluster(store_copy, template_store, build_store, monkeypatch, prepare_source):
    monkeypatch.setattr(execute, "open_cluster", None)
    report = build_store(prepare_source())
    assert (report.built, report.skipped) == (0, 20)
    assert read_store_files("store.zarr") == read_store_files(template_store)


def test_edit_that_keeps_size_and_mtime_is_detected(build_store, monkeypatch):
    monkeypatch.setattr(source_files, "MIN_FILE_AGE_NS", 0)
    path = write_file("data/a.bmp", generate_lesion(0, 48, 64)[0])
    build_store(outputs="rgb")
    stat = path.stat()
    write_file(path, generate_lesion(1, 48, 64)[0])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert build_store().built == 1


@pytest.fixture
def failed_ids(store_copy, build_store):
    write_file("data/images/lesion_0001.jpg", b"broken")
    return list(build_store().failed)


def test_invalid_image_fails_only_its_row(failed_ids):
    assert (failed_ids, count_row_states()) == (["lesion_0001"], [20, 19, 0, 0, 1])


def test_invalid_image_is_not_retried_while_unchanged(failed_ids):
    assert plan("folder", "data", "store.zarr").to_build == []


def test_invalid_image_is_retried_once_replaced(failed_ids, build_store):
    write_pair("data/images/lesion_0001.jpg", None, 1)
    assert (build_store().built, count_row_states()) == (1, [20, 20, 0, 0, 0])


@pytest.fixture(params=["images", "masks"])
def emptied_directory(request, store_copy):
    """Deletes all but three files of a source directory, and returns its name."""
    for path in sorted(Path("data", request.param).iterdir())[3:]:
        path.unlink()
    return request.param


def test_source_without_most_files_is_rejected(emptied_directory, build_store):
    message = f"17 of the store's 20 {emptied_directory} are missing.*`accept_changes=True`"
    with pytest.raises(DermprepError, match=message):
        build_store()
    assert len(read_store_values("store.zarr")) == 20


def test_accept_changes_allows_a_source_without_most_files(emptied_directory, build_store):
    build_store(accept_changes=True)
    assert len(open_store("store.zarr").select(masked=True)) == 3
