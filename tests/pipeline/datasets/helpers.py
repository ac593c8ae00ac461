"""Writers of source directories, and readers of their plans and masks that need no build."""

import csv
import os
from collections import defaultdict

import numpy as np
import openpyxl

from dermprep.pipeline import plan
from dermprep.pipeline.datasets.source import list_source
from dermprep.pipeline.datasets.spec import SourceOptions
from dermprep.pipeline.masks.ground_truth import resolve_ground_truth
from dermprep.pipeline.masks.spec import MaskOptions
from dermprep.pipeline.outputs.registry import BUILT_IN
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.outputs.spec import Parameters
from tests.helpers import write_file

IMAGE_COUNT = 48
IMAGES_PER_PATIENT = 4


def write_placeholder_images(count=IMAGE_COUNT, pattern="images/im{:03}.jpg"):
    for index in range(count):
        write_file(f"data/{pattern.format(index)}", f"image {index}")


def write_placeholder_files(*names):
    for name in names:
        write_file(f"data/{name}", name)


def write_table(rows, name="cases.csv", delimiter=",", encoding="utf-8"):
    with open(write_file(f"data/{name}", ""), "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def write_columns(columns, count=IMAGE_COUNT, name="cases.csv"):
    """Write images and their table. `columns` maps each header to a function of the image's index."""
    write_placeholder_images(count)
    rows = ([f"im{index:03}", *(get_value(index) for get_value in columns.values())] for index in range(count))
    write_table([["image", *columns], *rows], name)


def write_workbook(sheets, merged_ranges=(), path="data/cases.xlsx"):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for merged_range in merged_ranges:
        workbook.worksheets[0].merge_cells(merged_range)
    workbook.save(write_file(path, ""))


def plan_source(dataset="folder", source="data", **options):
    return plan(dataset, source, "store.zarr", **options)


def load_masks(**options):
    """Return the boolean native-size ground truth of each image in ``data``, or None, as a worker computes it."""
    parameters = Parameters("folder", size=32, **options)
    masks = {}
    for entry in list_source("folder", os.path.abspath("data"), parameters.source_options).entries:
        assert entry.error == ""
        truth = SourceImage(entry.get_files(), parameters, BUILT_IN).ground_truth
        masks[entry.id] = truth.rle_mask.to_array() > 0 if truth else None
    return masks


def list_data(dataset="folder", source="data", **options):
    return list_source(dataset, os.path.abspath(source), SourceOptions(**options))


def load_class_masks(image_id="a", **options):
    """Return the boolean (C, H, W) class masks and ignore masks of one image, under the `options` of `list_data`."""
    listing = list_data(**options)
    (entry,) = (entry for entry in listing.entries if entry.id == image_id)
    image = SourceImage(entry.get_files(), Parameters("folder", size=32), BUILT_IN)
    mask_options = MaskOptions(options.get("lesion"), None, options.get("annotator"), listing.spec.mask_classes)
    truth = resolve_ground_truth(image.masks.manual, image.decoded_image, image.rgb, mask_options)
    classes, ignored = (
        np.array([x.to_array() > 0 for x in masks]) for masks in (truth.class_masks, truth.ignore_masks)
    )
    assert np.array_equal(truth.rle_mask.to_array() > 0, classes.any(axis=0))
    assert not (classes & ignored).any()
    return classes, ignored


def get_labels(planned):
    return [row.label for row in planned.rows]


def get_mask_counts(planned):
    return [len(entry.masks) for entry in planned.entries.values()]


def get_patient(index):
    return index // IMAGES_PER_PATIENT


def find_leaked_groups(planned, get_group=get_patient):
    """Return the true groups that lie in several splits. An image's id ends in its index."""
    splits = defaultdict(set)
    for row in planned.rows:
        if row.id not in planned.failed:
            splits[get_group(int(row.id[-3:]))].add(row.split)
    return [group for group, names in splits.items() if len(names) > 1]


def get_group_columns(planned):
    return [column.name for table in planned.source_spec.tables for column in table.groups]
