"""Reading a source in three stages: detect a `SourceSpec`, follow it, and validate the result."""

from msgspec.structs import replace

from dermprep.pipeline.datasets.attributes import attach_attributes
from dermprep.pipeline.datasets.class_map import (
    apply_class_map,
    attach_encodings,
    detect_classes,
    select_lesion_classes,
)
from dermprep.pipeline.datasets.class_selection import check_class_options, detect_value_classes
from dermprep.pipeline.datasets.directories import read_voc_splits, select_annotator
from dermprep.pipeline.datasets.discovery import LABEL_FROM_DIRECTORY, TABLE_EXTENSIONS, SourceContents, scan_source
from dermprep.pipeline.datasets.groups import find_key_aliases
from dermprep.pipeline.datasets.pairing import Listing
from dermprep.pipeline.datasets.paths import (
    INNERMOST_DIRECTORY,
    apply_path_groups,
    detect_group_pattern,
    detect_label_directory,
    get_directory_label,
)
from dermprep.pipeline.datasets.registry import LAYOUTS
from dermprep.pipeline.datasets.spec import NONE, SourceOptions, SourceSpec
from dermprep.pipeline.datasets.tables.detection import detect_tables
from dermprep.pipeline.datasets.tables.image_list import detect_image_list_spec, read_image_list, scan_image_list
from dermprep.pipeline.datasets.tables.join import join_label_tables, join_tables
from dermprep.pipeline.datasets.validation import validate_directory, validate_tables
from dermprep.pipeline.errors import DermprepError

DATASETS = (*LAYOUTS, "folder")


def check_dataset_name(dataset: str) -> None:
    if dataset not in DATASETS:
        raise DermprepError(f"There is no dataset {dataset!r}. Choose from {', '.join(DATASETS)}.")


def list_source(dataset: str, source: str, options: SourceOptions | None = None, validate: bool = True) -> Listing:
    """Find, pair, label and group the images of a source.

    Parameters
    ----------
    dataset
        A public dataset's name, or ``folder``.
    source
        The absolute path or URL of a directory, a zip file or an image list (a CSV manifest).
    options
        Choices that override detection.
    validate
        Whether to refuse a source that could leak patients. A caller that only locates image files turns it off.
    """
    check_dataset_name(dataset)
    options = options or SourceOptions()
    check_class_options(options)
    if options.group_by and dataset != "folder":
        raise DermprepError(f"`group_by={options.group_by!r}` applies only to `dataset='folder'`. Omit it.")
    if dataset == "folder" and source.lower().endswith(TABLE_EXTENSIONS):
        if options.table not in (None, NONE):
            raise DermprepError(
                f"`table={options.table!r}` can be joined only to a directory. "
                f"With a CSV manifest as `source=`, pass `table={NONE!r}`."
            )
        select_lesion_classes({}, options.lesion)  # an image list names no classes, so `lesion` must not either
        image_list = scan_image_list(source, options)
        spec = detect_image_list_spec(image_list, options)
        listing = read_image_list(image_list, spec)
        if options.classes is not None:
            masks = [mask for entry in listing.entries for mask in entry.masks]
            spec.class_map, spec.mask_classes = detect_value_classes(options.classes, masks)
            attach_encodings(listing.entries, spec.class_map)
        if validate:
            validate_tables(image_list.tables, spec, options)
    else:
        contents = scan_source(dataset, source, options)
        if not (validate or contents.has_masks):  # the caller may have excluded the table that lists the masks
            options = replace(options, classes=None)
        spec = detect_source_spec(contents, options)
        listing = read_source(contents, spec)
        if validate:
            validate_directory(contents, spec, options)
    select_annotator(listing, options.annotator)
    _link_group_aliases(listing)
    return listing


def detect_source_spec(contents: SourceContents, options: SourceOptions) -> SourceSpec:
    """Decide how to read a source directory. Values in `options` override detection."""
    spec = SourceSpec(layout=contents.dataset, unannotated=options.unannotated or "skip")
    explicit = dict(contents.explicit_columns)
    if explicit.get("label") == LABEL_FROM_DIRECTORY and not contents.layout:
        spec.label_directory = INNERMOST_DIRECTORY
        explicit["label"] = NONE
    elif explicit.get("label") != NONE:
        spec.label_directory = detect_label_directory(contents.directories.values())
    has_known_schema = bool(contents.layout and contents.layout.table_pattern and not options.table)
    spec.tables = detect_tables(contents.tables, contents.matcher, explicit, options, has_known_schema)
    if not contents.layout:
        paths = [entry.image.name for entry in contents.listing.entries]
        spec.group_pattern = detect_group_pattern(paths, spec, options)
    spec.annotation_formats = sorted(contents.annotations.formats) if contents.annotations else []
    spec.class_map, spec.mask_classes = detect_classes(contents, options)
    if spec.class_map and explicit.get("label") == NONE:
        spec.class_map.classes_are_labels = False
    return spec


def read_source(contents: SourceContents, spec: SourceSpec) -> Listing:
    """Complete `contents.listing` as `spec` says. A label from a later step overrides one from an earlier step."""
    listing = contents.listing
    listing.spec = spec
    if not contents.layout:
        read_voc_splits(listing, contents.text_files)
        apply_path_groups(listing.entries, spec)
    if spec.label_directory is not None:
        labels = {name: get_directory_label(x, spec.label_directory) for name, x in contents.directories.items()}
        for entry in listing.entries:
            label = labels[entry.image.name.rpartition("/")[0]]
            entry.label = "" if label == entry.group and spec.label_directory != INNERMOST_DIRECTORY else label
    join_label_tables(contents.label_tables, contents.matcher)
    if spec.class_map and not contents.attributes:
        apply_class_map(contents, spec.class_map, spec.unannotated)
    tables = {table.name: table for table in contents.tables}
    join_tables(
        listing, [(tables[table.name], table) for table in spec.tables], contents.matcher, contents.listed_masks
    )
    if spec.class_map and contents.attributes:
        attach_attributes(listing, contents.attributes, spec.class_map, contents.root_name)
    elif spec.class_map and spec.class_map.selected and spec.class_map.encoding != "binary" and contents.listed_masks:
        attach_encodings(listing.entries, spec.class_map)
    return listing


def _link_group_aliases(listing: Listing) -> None:
    if aliases := find_key_aliases({key for entry in listing.entries for key in entry.group_keys}):
        for entry in listing.entries:
            if linked := [aliases[key] for key in entry.group_keys if key in aliases]:
                entry.explicit_group_keys = (*entry.group_keys, *linked)
