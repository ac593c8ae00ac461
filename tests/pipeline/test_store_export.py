import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from dermprep.pipeline import DermprepError, build, export, open_store
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import read_csv, read_store_values, write_file, write_pair

EXPORT_FORMATS = ("folder", "coco", "nnunet")


@pytest.fixture(scope="module")
def labeled_store(client, tmp_path_factory):
    """Twenty images with labels, patients and an `age` that equals the row index. The first has no mask."""
    source = write_lesions(tmp_path_factory.mktemp("export") / "data", 20, height=48, width=64)
    (source / "masks/lesion_0000.png").unlink()
    rows = (f"lesion_{i:04},{'=nevus' if i % 2 else 'scar'},p{i // 2},{i}" for i in range(20))
    write_file(source / "cases.csv", "\n".join(["image,label,patient,age", *rows]))
    return open_store(build("folder", source, source.with_name("store.zarr"), size=32, client=client).store)


@pytest.fixture(scope="module")
def export_directories(labeled_store, tmp_path_factory):
    """The directory of an export with `rgb` and `gray`, by format."""
    directory = tmp_path_factory.mktemp("exports")
    return {
        name: export(str(labeled_store), directory / name, name, channels="rgb,gray").out for name in EXPORT_FORMATS
    }


@pytest.fixture(scope="module")
def training_row(labeled_store):
    return labeled_store.select("train", masked=True)[0]


@pytest.fixture(scope="module", params=EXPORT_FORMATS)
def round_trip(labeled_store, client, tmp_path_factory, request):
    """The format, the result of an export in it, and the report of a build from that export."""
    directory = tmp_path_factory.mktemp("round_trip")
    result = export(str(labeled_store), directory / "out", request.param)
    return request.param, result, build("folder", result.out, directory / "store.zarr", size=32, client=client)


def export_folds(build_store, patients, seeds=None):
    """Export an image for each item of `patients`, and one test image. Return nnU-Net's (train, validation) sets."""
    rows = ["image,mask,patient_id,split"]
    for index, patient in enumerate([*patients, "held out"]):
        write_pair(f"data/{index}.jpg", f"data/{index}_mask.png", (seeds or {}).get(index, index))
        split = "test" if patient == "held out" else "val" if patient == patients[-1] else "train"
        rows.append(f"{index}.jpg,{index}_mask.png,{patient},{split}")
    export(build_store(write_file("data/list.csv", "\n".join(rows)), outputs="rgb").store, "out", "nnunet")
    folds = json.loads(Path("out/splits_final.json").read_text())
    return [(set(map(int, fold["train"])), set(map(int, fold["val"]))) for fold in folds]


def test_only_folder_format_includes_image_without_mask(round_trip):
    export_format, result, _ = round_trip
    assert result.left_out == ([] if export_format == "folder" else ["lesion_0000"])


def test_every_exported_image_builds(round_trip):
    _, result, report = round_trip
    assert (report.failed, len(open_store(report.store))) == ({}, result.images)


@pytest.mark.parametrize("field", ["id", "label", "group", "has_mask", "split"])
def test_round_trip_preserves_row_field(labeled_store, round_trip, field):
    store = open_store(round_trip[2].store)
    expected = [getattr(labeled_store.rows[int(age)], field) for age in store.manifest.metadata["age"]]
    assert [getattr(row, field) for row in store.rows] == expected


def test_round_trip_preserves_values(labeled_store, round_trip):
    expected = read_store_values(str(labeled_store))
    for image_id, values in read_store_values(round_trip[2].store).items():
        for name in ("rgb", "sa", "mask"):
            assert values[name] == expected[image_id][name], (image_id, name)


def test_nonempty_directory_is_rejected(labeled_store, round_trip):
    export_format, result, _ = round_trip
    with pytest.raises(DermprepError, match="Nothing was changed"):
        export(str(labeled_store), result.out, export_format)


def test_command_exports_channel_as_npy_file(labeled_store, training_row, run_cli):
    run_cli("prep", "export", "--store", labeled_store, "--format", "folder", "--out", "out", "--channels", "rgb,gray")
    values = np.load(f"out/train/gray/{labeled_store.ids[training_row]}.npy")
    assert np.array_equal(values, labeled_store.read("gray", training_row))


def test_metadata_escapes_formula(export_directories):
    assert read_csv(export_directories["folder"] / "metadata.csv")[1]["label"] == "'=nevus"


def test_pycocotools_decodes_mask(labeled_store, training_row, export_directories):
    dataset = COCO(export_directories["coco"] / "annotations/instances_train.json")
    mask = dataset.annToMask(dataset.imgToAnns[training_row + 1][0])
    assert np.array_equal(mask, labeled_store.read("mask", training_row))


def test_nnunet_channel_is_lossless_tiff(labeled_store, training_row, export_directories):
    image = Image.open(export_directories["nnunet"] / f"imagesTr/{labeled_store.ids[training_row]}_0003.tif")
    assert np.array_equal(image, labeled_store.read("gray", training_row))


def test_nnunet_description_counts_channels_and_cases(export_directories):
    description = json.loads((export_directories["nnunet"] / "dataset.json").read_text())
    case_count = len(list((export_directories["nnunet"] / "labelsTr").iterdir()))
    assert (len(description["channel_names"]), description["numTraining"]) == (4, case_count)


def test_validation_sets_partition_training_cases(build_store):
    folds = export_folds(build_store, [f"p{index // 2}" for index in range(14)])
    assert sorted(index for _, validation in folds for index in validation) == list(range(14))


@pytest.mark.parametrize("patient_count", [2, 7])
def test_five_folds_are_patient_level_splits(build_store, patient_count):
    folds = export_folds(build_store, [f"p{index // 2}" for index in range(2 * patient_count)])
    assert len(folds) == 5
    for fold in folds:
        train_patients, validation_patients = ({index // 2 for index in indices} for indices in fold)
        assert train_patients
        assert validation_patients
        assert train_patients.isdisjoint(validation_patients)


def test_duplicates_are_in_one_fold(build_store):
    folds = export_folds(build_store, [f"p{index}" for index in range(6)], seeds={1: 0})
    assert {0, 1} in [validation for _, validation in folds]


def test_long_ids_get_distinct_valid_names(build_store):
    for seed in range(2):
        write_pair(f"data/{'a' * 200}/{'b' * 100}{seed}.jpg", f"data/{'a' * 200}/{'b' * 100}{seed}_mask.png", seed)
    export(build_store().store, "out", "nnunet")
    assert len(list(Path("out").glob("images*/*.png"))) == 2
