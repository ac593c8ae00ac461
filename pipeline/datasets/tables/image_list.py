"""Image lists: a table as the source, with the paths of images and optionally their masks, splits, labels and groups.

Messages, the documentation and `SourceSpec.layout` call an image list a manifest.
"""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dermprep.pipeline.datasets.groups import PATIENT, get_group_key
from dermprep.pipeline.datasets.pairing import Entry, Listing
from dermprep.pipeline.datasets.paths import (
    PATIENT_IDS,
    apply_path_groups,
    assign_image_ids,
    detect_group_pattern,
    extract_group,
    parse_paths,
)
from dermprep.pipeline.datasets.spec import SourceOptions, SourceSpec, TableSpec, parse_columns
from dermprep.pipeline.datasets.tables.columns import IMAGE_PATH_NAME, filter_by_name, resolve_columns
from dermprep.pipeline.datasets.tables.detection import check_explicit_columns, detect_roles, reconcile_tables
from dermprep.pipeline.datasets.tables.join import Record, add_metadata, add_row_group, read_records
from dermprep.pipeline.datasets.tables.parsing import Table, is_file_name, load_tables
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import is_url
from dermprep.pipeline.provenance.records import LOG_NAMES
from dermprep.pipeline.source_files import SourceFile, locate_file, normalize_file_name

_JOIN_HINT = "If it holds ids, pass the images' directory as `source=`, and this file as `table=`."


@dataclass
class ImageList:
    """The sheets that list images. `images` has the files of each row of each table."""

    directory: str
    tables: list[Table]
    keys: list[list[str]]
    images: list[list[list[SourceFile]]]
    other_sheets: list[str]


def scan_image_list(location: str, options: SourceOptions) -> ImageList:
    """Parse the image list at `location`, and locate its images. Their paths are relative to its directory."""
    file = locate_file(location, location.rpartition("/")[2])
    if file.is_missing:
        raise DermprepError(f"{location} does not exist. Check the path, and that its disk is mounted.")
    explicit = parse_columns(options.columns)
    tables = load_tables(file, explicit)
    check_explicit_columns(tables, explicit)
    image_list = ImageList(location.replace("\\", "/").rpartition("/")[0], [], [], [], [])
    for table in tables:
        if "image" in explicit:
            names = resolve_columns(table.header, explicit["image"])
        else:
            names = sorted(filter_by_name(table.header, IMAGE_PATH_NAME), key=lambda name: name.lower() != "image")
        if names:
            _add_table(image_list, table, names, "image" in explicit)
        else:
            image_list.other_sheets.append(table.name)
    if not image_list.tables:
        raise DermprepError(
            f"{location} has no column named image. Add a header row (image,mask,split,label,group), or select the "
            f"column of paths with `columns='image=NAME'`. {_JOIN_HINT}"
        )
    check_explicit_columns(image_list.tables, explicit)
    return image_list


def _add_table(image_list: ImageList, table: Table, column_names: list[str], is_explicit: bool) -> None:
    """The first of `column_names` is a key. So is each other one that names further files that exist."""
    columns: dict[str, list[SourceFile | None]] = {}
    locations: set[str] = set()
    for name in column_names:
        files = [_locate_listed_file(image_list.directory, cell) if cell else None for cell in table.get_column(name)]
        # Text such as "Total" names no file. A missing a.jpg does, and fails by name.
        files = [None if file and file.is_missing and not is_file_name(file.name) else file for file in files]
        existing = {file.location for file in files if file and not file.is_missing}
        if is_explicit or not columns or existing - locations:
            columns[name] = files
            locations |= existing
    image_list.tables.append(table)
    image_list.keys.append(list(columns))
    image_list.images.append([list(dict.fromkeys(filter(None, row))) for row in zip(*columns.values(), strict=True)])


def detect_image_list_spec(image_list: ImageList, options: SourceOptions) -> SourceSpec:
    specs = []
    for table, keys, images in zip(image_list.tables, image_list.keys, image_list.images, strict=True):
        specs.append(TableSpec(name=table.name, header_line=table.header_line.number, join="image", keys=keys))
        row_indices = [index for index, files in enumerate(images) if files]
        detect_roles(table, specs[-1], row_indices, parse_columns(options.columns), options)
    reconcile_tables(dict(zip(image_list.tables, specs, strict=True)), parse_columns(options.columns))
    spec = SourceSpec(layout="manifest", tables=specs)
    paths = [file.name for images in image_list.images for files in images for file in files]
    spec.group_pattern = detect_group_pattern(paths, spec, options)
    return spec


def read_image_list(image_list: ImageList, spec: SourceSpec) -> Listing:
    listing = Listing(spec=spec)
    rows = _read_rows(image_list, spec, listing)
    files = [row.image for row in rows]
    if not any(table.rows for table in image_list.tables):
        raise DermprepError(f"{image_list.tables[0].name} has a header and no rows. List the images in it.")
    if all(file.is_missing for file in files):
        examples = [file.location for file in files] or image_list.tables[0].get_column(image_list.keys[0][0])
        raise DermprepError(
            f"None of the {len(examples)} images in {image_list.tables[0].name} exists: "
            f"{format_truncated_list(examples, 3)}. Its paths are relative to its directory. "
            f"Check them, and that their disk is mounted. {_JOIN_HINT}"
        )
    paths = parse_paths([_strip_path_anchors(file.name) for file in files])
    directories_give_splits = not any(row.record.split for row in rows) and len({x.split for x in paths}) > 1
    images = []
    masks = []
    row_indices: dict[tuple[Table, str], list[int]] = defaultdict(list)
    for row, path, image_id in zip(rows, paths, assign_image_ids(paths), strict=True):
        record = row.record
        split = path.split if directories_give_splits else record.split
        entry = Entry(
            image_id, row.image, split=split, label=record.label, explicit_group_keys=record.group_keys, path=path.key
        )
        entry.group = record.group
        if spec.group_pattern not in ("", PATIENT_IDS):
            group = extract_group(path, spec.group_pattern)
            has_patient = any(key.startswith(PATIENT) for key in entry.explicit_group_keys)
            entry.group = record.group if has_patient else group
            entry.explicit_group_keys += (get_group_key("path" if has_patient else PATIENT, group),)
        images.append((image_id, entry))
        row_indices[row.table, image_id].append(row.row_index)
        if row.mask:
            masks.append((image_id, row.mask))
    directories = sorted({posixpath.dirname(mask.location) for _, mask in masks})
    logs = (locate_file(f"{directory}/{name}", name) for directory in directories for name in LOG_NAMES)
    listing.provenance_logs = [log for log in logs if not log.is_missing]
    listing.add_pairs(images, masks)
    apply_path_groups(listing.entries, spec)
    for table, table_spec in zip(image_list.tables, spec.tables, strict=True):
        rows_by_entry = {
            i: indices for i, x in enumerate(listing.entries) if (indices := row_indices.get((table, x.id)))
        }
        add_metadata(listing, table, table_spec, rows_by_entry)
    if image_list.other_sheets:
        listing.ignored["a worksheet with no image column"] = image_list.other_sheets
    return listing


class _ImageRow(NamedTuple):
    table: Table
    row_index: int
    record: Record
    image: SourceFile
    mask: SourceFile | None


def _read_rows(image_list: ImageList, spec: SourceSpec, listing: Listing) -> list[_ImageRow]:
    """Return each image that a row names, and add the other rows to `listing.rows_without_image`."""
    rows = []
    for table, table_spec, images in zip(image_list.tables, spec.tables, image_list.images, strict=True):
        for index, (record, files) in enumerate(zip(read_records(table, table_spec), images, strict=True)):
            mask_path = table.get_column(table_spec.mask)[index] if table_spec.mask else ""
            key = table.get_column(table_spec.keys[0])[index]
            if record.error and (files or any(map(is_file_name, table.rows[index].cells))):
                raise DermprepError(record.error)
            if not files and not key and is_file_name(mask_path):
                raise DermprepError(
                    f"{table.format_location(index)}: the image cell is empty. Fill it in, or delete the row."
                )
            if not files:
                listing.rows_without_image.append(f"{key or 'no id'} ({table.format_location(index)})")
                continue
            if len(files) > 1:
                record = add_row_group(record, [file.name for file in files])
            mask = _locate_listed_file(image_list.directory, mask_path) if mask_path else None
            rows += [_ImageRow(table, index, record, file, mask) for file in files]
    return rows


def _locate_listed_file(directory: str, cell: str) -> SourceFile:
    path = posixpath.normpath(cell.replace("\\", "/"))
    if is_url(directory):
        location = cell if is_url(cell) else f"{directory}/{path}"
    else:
        location = path if re.match(r"/|[A-Za-z]:/", path) else posixpath.normpath(f"{directory}/{path}")
    name = location.removeprefix(f"{directory}/") if location.startswith(f"{directory}/") else path
    return locate_file(location, normalize_file_name(name))


def _strip_path_anchors(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "..") and not part.endswith(":"))
