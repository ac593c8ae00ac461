"""Listing a source directory and parsing its tables and annotation files, without deciding what they mean."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from dermprep.pipeline.csv_io import decode_text
from dermprep.pipeline.datasets.attributes import AttributeFile, find_attribute_files
from dermprep.pipeline.datasets.directories import CLASS_FILE, check_single_file_cases, is_brush_file, list_directory
from dermprep.pipeline.datasets.pairing import IMAGE_EXTENSIONS, Listing
from dermprep.pipeline.datasets.paths import ParsedPath, parse_file_paths
from dermprep.pipeline.datasets.registry import LAYOUTS, Layout
from dermprep.pipeline.datasets.spec import NONE, SourceOptions, parse_columns
from dermprep.pipeline.datasets.tables.columns import resolve_columns
from dermprep.pipeline.datasets.tables.join import RowMatcher, find_listed_masks
from dermprep.pipeline.datasets.tables.parsing import (
    UNSUPPORTED_WORKBOOK_EXTENSIONS,
    WORKBOOK_EXTENSIONS,
    Table,
    load_label_table,
    load_tables,
)
from dermprep.pipeline.datasets.tables.review import is_review_table
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import is_url
from dermprep.pipeline.provenance.outputs import was_written
from dermprep.pipeline.source_files import (
    LfsPointerError,
    SourceFile,
    compute_signature,
    expand_archives,
    is_hidden,
    locate_file,
    walk_source,
)

if TYPE_CHECKING:
    from dermprep.pipeline.datasets.annotations.collector import AnnotationCollector

LABEL_FROM_DIRECTORY = "folder"  # as the label in the `columns` option
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", *WORKBOOK_EXTENSIONS, *UNSUPPORTED_WORKBOOK_EXTENSIONS)

_ANY_TABLE_PATTERN = r"(^|/)(?!~\$)[^/]*\.(csv|tsv|xlsx|xlsm|xls|ods)"  # Excel's lock files begin with ~$
_TABLE_WRITING_COMMANDS = ("features", "predict", "evaluate", "compare", "classify", "audit")
_TEXT_EXTENSIONS = (".json", ".txt", ".yaml", ".yml", ".names", ".xml")


@dataclass(kw_only=True)
class SourceContents:
    """The parsed contents of a source directory.

    Attributes
    ----------
    layout
        The public dataset's declaration, or None for a custom directory.
    listing
        The images, paired with the masks that their paths give.
    tables
        The tables whose column roles are to be detected.
    label_tables
        The tables that `layout.label_schema` declares.
    listed_masks
        The file that each value of a mask column names.
    directories
        The parsed path of one image in each directory.
    class_spellings
        Each case-folded name in `class_files`, as its file writes it.
    attributes
        With the `classes` option, the masks of overlapping classes.
    """

    dataset: str
    location: str
    root_name: str
    layout: Layout | None
    files: list[SourceFile]
    listing: Listing
    matcher: RowMatcher
    tables: list[Table]
    explicit_columns: dict[str, str]
    listed_masks: dict[str, SourceFile]
    label_tables: list[Table] = field(default_factory=list)
    text_files: list[SourceFile] = field(default_factory=list)
    class_files: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    annotations: AnnotationCollector | None = None
    directories: dict[str, ParsedPath] = field(default_factory=dict)
    class_spellings: dict[str, str] = field(default_factory=dict)
    attributes: list[AttributeFile] = field(default_factory=list)

    @property
    def has_masks(self) -> bool:
        has_annotations = self.annotations and self.annotations.has_content
        return bool(
            has_annotations or self.attributes or self.listed_masks or any(x.masks for x in self.listing.entries)
        )


def scan_source(dataset: str, location: str, options: SourceOptions) -> SourceContents:
    """List the directory or zip archive at `location`, and parse its tables and annotation files."""
    layout = LAYOUTS.get(dataset)
    root_name = re.sub(r"(?i)\.zip$", "", os.path.basename(location))
    files = list(walk_source(location))
    signature = compute_signature(files)
    files = expand_archives(files, location)
    explicit = parse_columns(options.columns)
    if options.table:
        candidates = [] if options.table == NONE else [_locate_table(files, options.table, location)]
    else:
        candidates = _find_table_files(files, layout.table_pattern if layout else _ANY_TABLE_PATTERN)
    tables = []
    errors = {}
    for file in candidates:
        try:
            tables += [table for table in load_tables(file, explicit) if not is_review_table(table)]
        except DermprepError as error:
            errors[file] = error
    for role, names in parse_columns(layout.columns if layout else None).items():
        if any(resolve_columns(table.header, names) for table in tables):
            explicit.setdefault(role, names)
    listed_masks = find_listed_masks(tables, files, explicit)
    attributes = [] if options.classes is None else find_attribute_files(files)
    claimed = {*candidates, *listed_masks.values(), *(attribute.file for attribute in attributes)}
    unclaimed = [file for file in files if file not in claimed] if claimed else files
    if layout:
        listing = layout.pair_files(unclaimed, root_name)
    else:
        listing = list_directory([file for file in unclaimed if not is_brush_file(file)], root_name, options.group_by)
    listing.signature = signature
    _check_has_images(listing, location, layout)
    contents = SourceContents(
        dataset=dataset,
        location=location,
        root_name=root_name,
        attributes=attributes,
        layout=layout,
        files=files,
        listing=listing,
        matcher=RowMatcher(listing.entries),
        tables=tables,
        explicit_columns=explicit,
        listed_masks=listed_masks,
    )
    for file, table_error in errors.items():
        if layout or options.table or _has_image_names(file, table_error, contents):
            raise DermprepError(
                f"{table_error} To build without it, pass another `table=`, or `table={NONE!r}`."
            ) from table_error
        listing.ignored["a table that names none of the images"].append(file.name)
    if not layout:
        _scan_custom_directory(contents, options)
    elif schema := layout.label_schema:
        label_files = _find_table_files(unclaimed, schema.file_pattern)
        contents.label_tables = [load_label_table(file, schema) for file in label_files]
        listing.parsed_files.update(file.name for file in label_files)
    return contents


def resolve_table_location(table: str, source: str) -> str:
    return table if is_url(table) else posixpath.join(source, table)


def _locate_table(files: list[SourceFile], table: str, source: str) -> SourceFile:
    """Return the file that the `table` option names."""
    location = resolve_table_location(table, source)
    file = next((file for file in files if file.location == location), None)
    file = file or locate_file(location, posixpath.basename(location))
    if file.is_missing:
        raise DermprepError(f"The table {location} does not exist. Pass another `table=`, or `table={NONE!r}`.")
    return file


def _find_table_files(files: list[SourceFile], pattern: str) -> list[SourceFile]:
    """Return the `files` whose names end in a match of `pattern`. An empty `pattern` matches none."""
    if not pattern:
        return []
    regex = re.compile(f"{pattern}$", re.I)
    others = (file for file in files if file.name.rpartition(".")[2].lower() not in IMAGE_EXTENSIONS)
    return [file for file in others if regex.search(file.name) and not is_hidden(file.name) and not _is_output(file)]


def _is_output(file: SourceFile) -> bool:
    """Return whether dermprep wrote `file`. Its scores and features are not metadata of the source."""
    is_local = not (file.member or is_url(file.location))
    return is_local and any(was_written(Path(file.location), command) for command in _TABLE_WRITING_COMMANDS)


def _check_has_images(listing: Listing, location: str, layout: Layout | None) -> None:
    if not listing.entries:
        expected = f" Expected files like {layout.example_path}, or try `dataset='folder'`." if layout else ""
        ignored = "".join(
            f" Ignored ({reason}): {format_truncated_list(names, 3)}." for reason, names in listing.ignored.items()
        )
        raise DermprepError(
            f"Found no images in {location}. Check the path, and that its disk is mounted.{expected}{ignored}"
        )


def _has_image_names(file: SourceFile, error: DermprepError, contents: SourceContents) -> bool:
    """Return whether an unparsable table names the images, or might. Ignoring it could then leak patients."""
    is_workbook = file.name.lower().endswith((*WORKBOOK_EXTENSIONS, *UNSUPPORTED_WORKBOOK_EXTENSIONS))
    if is_workbook or isinstance(error, LfsPointerError) or file.size > 64 << 20:
        return True
    cells = re.finditer(r'[^,;\t|"\r\n]+', decode_text(file.read_bytes()))
    return any(contents.matcher.lookup.match_names([cell[0].strip() for cell in islice(cells, 100_000)]))


def _scan_custom_directory(contents: SourceContents, options: SourceOptions) -> None:
    """Parse the class lists and annotation files. Most sources have none, so their parsers are imported lazily."""
    listing, root_name = contents.listing, contents.root_name
    examples = {entry.image.name.rpartition("/")[0]: entry.image for entry in listing.entries}
    contents.directories = dict(zip(examples, parse_file_paths(list(examples.values()), root_name), strict=True))
    check_single_file_cases(contents.files)
    texts = (file for file in contents.files if file.name.lower().endswith((*_TEXT_EXTENSIONS, "_classes.csv")))
    contents.text_files = [file for file in texts if not is_hidden(file.name)]
    class_files = [file for file in contents.text_files if CLASS_FILE.search(file.name)]
    if class_files and (any(entry.masks for entry in listing.entries) or (options.classes and contents.listed_masks)):
        from dermprep.pipeline.datasets.annotations.formats import read_class_files

        contents.class_files, contents.class_spellings = read_class_files(class_files)
    brush_files = [file for file in contents.files if is_brush_file(file) and not is_hidden(file.name)]
    if contents.text_files or brush_files:
        from dermprep.pipeline.datasets.annotations.collector import AnnotationCollector

        contents.annotations = AnnotationCollector(listing, contents.text_files + brush_files, root_name)
        contents.annotations.read_files()
