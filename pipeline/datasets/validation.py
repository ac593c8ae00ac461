"""Checking what was read from a source, whatever its format. Masks are checked once they are decoded, by the build."""

import re
from collections.abc import Sequence

from dermprep.pipeline.datasets.discovery import LABEL_FROM_DIRECTORY, SourceContents
from dermprep.pipeline.datasets.groups import PATIENT
from dermprep.pipeline.datasets.pairing import IMAGE_EXTENSIONS, NOT_AN_IMAGE
from dermprep.pipeline.datasets.spec import NONE, GroupColumn, SourceOptions, SourceSpec, parse_columns
from dermprep.pipeline.datasets.tables.columns import (
    GROUP_ROLES,
    IMAGE_ID_NAME,
    IMAGE_PATH_NAME,
    filter_by_name,
    get_entity_type,
)
from dermprep.pipeline.datasets.tables.detection import check_explicit_columns
from dermprep.pipeline.datasets.tables.parsing import UNCACHED_FORMULA, Table, is_file_name
from dermprep.pipeline.errors import DermprepError, format_truncated_list

_SPREADSHEET_ERRORS = {UNCACHED_FORMULA, "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}
_EXCLUSION_REASONS = {
    "csv tsv xlsx xlsm xls ods": "a table that is not read; `table=` selects one",
    "json jsonl xml": "not in a supported annotation format",
    "dcm dicom nii nrrd mha npy avif jxl jp2 dng cr2 cr3 nef arw psd": "an unsupported image format",
    " ".join(IMAGE_EXTENSIONS): "an image file that has the same name as another, or that no annotation uses",
}


def validate_directory(contents: SourceContents, spec: SourceSpec, options: SourceOptions) -> None:
    """Refuse a source directory whose groups or masks were not read, and give a reason for each unused file."""
    joined_names = {table.name for table in spec.tables}
    joined = [table for table in contents.tables if table.name in joined_names]
    unjoined = [table for table in contents.tables if table.name not in joined_names]
    explicit = parse_columns(options.columns)
    if spec.label_directory is not None and explicit.get("label") == LABEL_FROM_DIRECTORY:
        del explicit["label"]
    check_explicit_columns(contents.tables, explicit)
    _check_unjoined_tables(
        contents, unjoined, is_required=not joined and bool(contents.layout or options.table or explicit)
    )
    check_explicit_columns(joined, explicit)
    _check_required_group(contents, spec, options)
    validate_tables(joined, spec, options)
    _check_no_cvat_xml(contents)
    _record_ignored_files(contents, joined, unjoined)


def validate_tables(tables: Sequence[Table], spec: SourceSpec, options: SourceOptions) -> None:
    """Refuse tables that could put one patient in two splits, or pair masks with the wrong images."""
    by_name = {table.name: table for table in tables}
    has_groups = bool(spec.group_pattern) or any(
        any(by_name[table.name].get_column(column.name)) for table in spec.tables for column in table.groups
    )
    for table_spec in spec.tables:
        table = by_name[table_spec.name]
        for column in table_spec.groups:
            _check_group_column(table, column, may_be_blank=has_groups or bool(options.blank_groups))
        if table_spec.ambiguous_identifiers and not options.group_by:
            name = table_spec.ambiguous_identifiers[0]
            examples = format_truncated_list(dict.fromkeys(filter(None, table.get_column(name))), 3)
            groups = "+".join(column.name for column in table_spec.groups) or NONE
            raise DermprepError(
                f"{table.name}: the values of {format_truncated_list(table_spec.ambiguous_identifiers)} repeat as "
                f"patient ids do ({examples}). If {name} identifies patients, pass `columns={'patient=' + name!r}`. "
                f"If no such column does, pass `columns={'group=' + groups!r}`."
            )
        if table_spec.mask and table_spec.join == "image" and len(table_spec.keys) > 1:
            raise DermprepError(
                f"{table.name} has one mask column, {table_spec.mask}, for the image columns "
                f"{format_truncated_list(table_spec.keys)}. "
                "Give each image its own row, or pass `columns='image=NAME'` or `columns='mask=none'`."
            )


def _check_group_column(table: Table, column: GroupColumn, may_be_blank: bool) -> None:
    values = table.get_column(column.name)
    if not _SPREADSHEET_ERRORS.isdisjoint(values):
        index, value = next((index, value) for index, value in enumerate(values) if value in _SPREADSHEET_ERRORS)
        if value == UNCACHED_FORMULA:
            cause = "a formula with no cached value. Open the workbook in a spreadsheet program and save it"
        else:
            cause = f"the spreadsheet error {value}. Correct it"
        raise DermprepError(
            f"{table.format_location(index)}: {column.name} is {cause}, or pass `columns='group=none'`."
        )
    if column.blanks == "unresolved":
        raise DermprepError(
            f"{table.name}: {column.name} is blank on {values.count('')} of {len(values)} rows and never repeats, so "
            "each id may stand for several rows. Fill in the blanks; or pass `blank_groups='previous'` if a blank "
            "means the id above it, or `blank_groups='ungrouped'` if those images have no id."
        )
    is_patient_column = get_entity_type(column.name) == PATIENT
    if is_patient_column and not may_be_blank and not any(values):
        raise DermprepError(
            f"{table.name}: {column.name} is blank on every row, so one patient could be in two splits. "
            "Fill it in, or pass `blank_groups='ungrouped'`."
        )


def _check_unjoined_tables(contents: SourceContents, tables: Sequence[Table], is_required: bool) -> None:
    """A table of images and their patients that matches no image is a mismatch of names, not an unrelated file."""
    entries = contents.listing.entries
    for table in tables:
        lists_images = filter_by_name(table.header, f"{IMAGE_PATH_NAME}|{IMAGE_ID_NAME}") or any(
            is_file_name(cell) for row in table.rows[:1] for cell in row.cells
        )
        has_groups = lists_images and table.rows and any(map(get_entity_type, table.header))
        if is_required or (has_groups and not any(entry.group for entry in entries)):
            raise DermprepError(
                f"No column of {table.name} names these images, whose ids are like "
                f"{format_truncated_list([entry.id for entry in entries[:3]])}. Select one with "
                f"`columns='image=NAME'`. To build without it, pass another `table=`, or `table={NONE!r}`."
            )


def _check_required_group(contents: SourceContents, spec: SourceSpec, options: SourceOptions) -> None:
    layout = contents.layout
    if not layout or not layout.table_pattern or options.table == NONE:
        return
    if not contents.tables:
        raise DermprepError(
            f"{contents.location} lacks the table of {spec.layout}, without which one lesion could be in two splits. "
            f"Put it beside the images, or pass it as `table=`. To build without it, pass `table={NONE!r}`."
        )
    if not layout.required_group or parse_columns(options.columns).keys() & GROUP_ROLES:
        return
    tables = {table.name: table for table in contents.tables}
    covered: set[int] = set()
    for table_spec in spec.tables:
        table = tables[table_spec.name]
        columns = (column for column in table_spec.groups if column.namespace in (layout.required_group, PATIENT))
        if any(any(table.get_column(column.name)) for column in columns):
            covered.update(index for indices in contents.matcher.joined[table] for index in indices)
    unsplit = [index for index, entry in enumerate(contents.listing.entries) if not entry.split]
    if 2 * len(covered.intersection(unsplit)) < len(unsplit):
        raise DermprepError(
            f"{spec.layout} needs a {layout.required_group}_id column to split by, and "
            f"{format_truncated_list(tables, 3)} gives none for {len(set(unsplit) - covered)} of {len(unsplit)} "
            f"images. Add the dataset's metadata table to {contents.location}. "
            "To split image by image, which leaks, pass `columns='group=none'`."
        )


def _check_no_cvat_xml(contents: SourceContents) -> None:
    if any(entry.masks for entry in contents.listing.entries):
        return
    for file in contents.text_files:
        if file.name.lower().endswith(".xml") and re.search(
            rb"(?s)<annotations>.*?<(polygon|mask|ellipse) ", file.read_bytes()
        ):
            raise DermprepError(
                f"{file.name} is CVAT's native XML format, which is not read. Export the task as COCO 1.0 or as "
                "Segmentation mask 1.1. To build without masks, remove the file."
            )


def _record_ignored_files(contents: SourceContents, joined: Sequence[Table], unjoined: Sequence[Table]) -> None:
    """Make `listing.ignored` name each file that is not used, once, with its reason."""
    listing = contents.listing
    listing.ignored.pop(NOT_AN_IMAGE, None)
    accounted = {name for names in listing.ignored.values() for name in names}
    accounted.update(
        listing.parsed_files, (file.name for file in listing.provenance_logs), (x.file.name for x in joined)
    )
    for entry in listing.entries:
        accounted.add(entry.image.name)
        for mask in entry.masks:
            accounted.add(mask.name)
    for table in unjoined:
        if table.file.name not in listing.parsed_files:
            listing.ignored["a table that names none of the images"].append(table.name)
            accounted.add(table.file.name)
    listed_masks = {file.name for file in contents.listed_masks.values()}
    reasons = {extension: reason for text, reason in _EXCLUSION_REASONS.items() for extension in text.split()}
    for file in contents.files:
        if file.name not in accounted:
            reason = reasons.get(file.name.lower().removesuffix(".gz").rpartition(".")[2], NOT_AN_IMAGE)
            listing.ignored["a mask with no image" if file.name in listed_masks else reason].append(file.name)
