"""Reading a table of box prompts, and checking its boxes against their images."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from dermprep.pipeline.csv_io import escape_csv_value
from dermprep.pipeline.datasets.pairing import Entry, EntryLookup
from dermprep.pipeline.datasets.tables.columns import GENERIC_ID_NAME, IMAGE_ID_NAME, IMAGE_PATH_NAME, filter_by_name
from dermprep.pipeline.datasets.tables.parsing import Table
from dermprep.pipeline.datasets.tables.review import BOX_COLUMNS, IMAGE_DIGEST_COLUMN, load_option_tables, parse_digests
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.decode import DecodedImage
from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.source_files import SourceFile

MAX_OVERHANG_FRACTION = 0.1  # of the image's width or height. A box that extends less far past an edge is clipped
MIN_BOX_SIZE = 2  # pixels

_COLUMN_ALIASES = (
    BOX_COLUMNS,
    ("xmin", "ymin", "xmax", "ymax"),
    ("min_x", "min_y", "max_x", "max_y"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
)
_THOUSANDS_PATTERN = re.compile(r"[1-9],\d{3}")


class BoxRow(NamedTuple):
    """One row of the table. `box` is not yet clipped. `image_digest` is "" unless ``review.html`` saved the row."""

    location: str
    box: Box
    image_digest: str


def read_box_rows(path: StrPath, entries: Sequence[Entry], failed_ids: Collection[str] = ()) -> dict[str, list[BoxRow]]:
    """Return the rows of the table at `path` by image id. A row with no coordinates is skipped.

    Raises unless each other row has a valid box, and names exactly one of `entries` or `failed_ids`.
    """
    tables = load_option_tables("boxes", path, {"+".join(names): "+".join(names) for names in _COLUMN_ALIASES})
    box_tables = [table for table in tables if _find_box_columns(table) and _list_id_columns(table)]
    if not box_tables:
        raise DermprepError(
            f"`boxes={str(path)!r}` must have the columns id, {', '.join(BOX_COLUMNS)}. "
            f"It has {format_truncated_list(tables[0].header, 10)}."
        )
    entries = [*entries, *(Entry(image_id, SourceFile(image_id, "")) for image_id in failed_ids)]
    rows_by_id = defaultdict(list)
    unknown_names = []
    for table in box_tables:
        rows = dict(_parse_rows(table))
        column_name, matches = _match_images(table, entries)
        for index, row in rows.items():
            name = table.get_column(column_name)[index] or "no id"
            image_ids = [entries[entry_index].id for entry_index in matches[index]]
            if len(image_ids) > 1:
                raise DermprepError(
                    f"{row.location}: {name} could be any of {format_truncated_list(image_ids, 3)}. Write its whole id."
                )
            if image_ids:
                rows_by_id[image_ids[0]].append(row)
            else:
                unknown_names.append(f"{name} ({row.location})")
    if unknown_names:
        raise DermprepError(
            f"`boxes={str(path)!r}` names images that were not found: {format_truncated_list(unknown_names, 3)}. "
            f"The images' ids are like {format_truncated_list([entry.id for entry in entries], 2)}. "
            "Correct or delete those rows."
        )
    return dict(rows_by_id)


def clip_boxes(entry: Entry, rows: Sequence[BoxRow]) -> tuple[Box, ...]:
    """Return the distinct boxes of `rows`, clipped to the image of `entry`. Raises if one does not fit that image."""
    with suppress(InvalidImageError, OSError):  # an unreadable image is reported when it is processed
        content = entry.image.read_bytes()
        image_digest = compute_digest(content)
        for row in rows:
            if row.image_digest not in ("", image_digest):
                raise DermprepError(
                    f"{row.location}: the box was drawn on another file than {entry.image.name}. "
                    "Pass the images that were reviewed, or delete the row."
                )
        image = DecodedImage(content, entry.image.name, min_size=1)
        return tuple(sorted({clip_box(row.box, row.location, entry.id, image.height, image.width) for row in rows}))
    return tuple(row.box for row in rows)


def format_box(box: Box) -> str:
    """Return the coordinates of `box` in the order of `BOX_COLUMNS`."""
    return " ".join(map(str, get_coordinates(box)))


def get_coordinates(box: Box) -> tuple[int, int, int, int]:
    """Return the values of `BOX_COLUMNS` for `box`."""
    return box.left, box.top, box.right, box.bottom


def clip_box(box: Box, location: str, image_id: str, height: int, width: int) -> Box:
    """Return `box` within an image of (`height`, `width`). Raises, naming `location`, if it extends far outside."""
    clipped = box.clip_to(Box(0, 0, height, width))
    overhang = max(-box.top / height, -box.left / width, box.bottom / height - 1, box.right / width - 1)
    if overhang > MAX_OVERHANG_FRACTION or min(clipped.shape) < MIN_BOX_SIZE:
        raise DermprepError(
            f"{location}: the box {format_box(box)} is not inside {image_id}, which is {width}x{height}. "
            f"Give {', '.join(BOX_COLUMNS)} in pixels of the image, after its EXIF orientation is applied."
        )
    return clipped


def _normalize_column_name(name: str) -> str:
    """Return the letters and digits of `name`, without a prefix such as ``bbox_`` or a unit of pixels."""
    return re.sub(r"^b?box|(px|pixels?)$", "", re.sub(r"[\W_]", "", name.lower()))


def _find_box_columns(table: Table) -> list[str]:
    """Return the names that `table` has for `BOX_COLUMNS`, or [] unless it has all four."""
    names = {_normalize_column_name(name): name for name in reversed(table.header)}
    key_lists = (list(map(_normalize_column_name, aliases)) for aliases in _COLUMN_ALIASES)
    return next(([names[key] for key in keys] for keys in key_lists if names.keys() >= set(keys)), [])


def _list_id_columns(table: Table) -> list[str]:
    """Return the columns that may name the images. A plain ``id`` is last, since it may number the boxes."""
    patterns = (IMAGE_PATH_NAME, IMAGE_ID_NAME, GENERIC_ID_NAME)
    return [name for pattern in patterns for name in filter_by_name(table.header, pattern)]


def _match_images(table: Table, entries: Sequence[Entry]) -> tuple[str, list[list[int]]]:
    """Return the id column that matches most rows, and for each row the indices of the `entries` that it may name."""
    lookup = EntryLookup(entries)
    exact_matches = defaultdict(list)  # for ids that `Table.get_column` alters, such as NA
    for index, entry in enumerate(entries):
        exact_matches[str(escape_csv_value(entry.id)).strip()].append(index)
    matches = {}
    for name in _list_id_columns(table):
        column_index = table.header.index(name)
        pairs = zip(table.rows, lookup.match_names(table.get_column(name)), strict=True)
        matches[name] = [exact_matches.get(row.cells[column_index], indices) for row, indices in pairs]
    return max(matches.items(), key=lambda item: sum(map(bool, item[1])))


def _parse_rows(table: Table) -> Iterator[tuple[int, BoxRow]]:
    """Yield each row that has coordinates, with its index."""
    names = _find_box_columns(table)
    digest_texts = table.get_column(IMAGE_DIGEST_COLUMN) if IMAGE_DIGEST_COLUMN in table.header else None
    for index, texts in enumerate(zip(*map(table.get_column, names), strict=True)):
        location = table.format_location(index)
        if any(table.rows[index].cells[len(table.header) :]):
            raise DermprepError(f"{location}: more cells than the header has. Put values with commas in quotes.")
        if any(texts):
            values = [_parse_coordinate(text, f"{location}: {name}") for name, text in zip(names, texts, strict=True)]
            digests = parse_digests(digest_texts[index]) if digest_texts else ()
            yield index, BoxRow(location, create_box(values, location), "".join(digests))


def _parse_coordinate(text: str, description: str) -> float:
    """Parse a number with a decimal point or a decimal comma. `description` names the cell, for error messages."""
    if _THOUSANDS_PATTERN.fullmatch(text):
        raise DermprepError(f"{description} is {text!r}, which is ambiguous. Write it without a thousands separator.")
    with suppress(ValueError):
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    raise DermprepError(f"{description} is {repr(text) if text else 'blank'}, and must be a number of pixels.")


def create_box(values: Sequence[float], location: str) -> Box:
    """Return the box of the finite `values` of `BOX_COLUMNS`. Raises, naming `location`, if they are not a box."""
    left, top, right, bottom = map(round, values)
    description = f"{location}: the box {' '.join(f'{value:g}' for value in values)}"
    if 0 < max(values) < MIN_BOX_SIZE:
        raise DermprepError(f"{description} seems normalized to 0..1. Multiply it by the image's width and height.")
    if right < left or bottom < top:
        raise DermprepError(f"{description} is inverted. Give {', '.join(BOX_COLUMNS)}, and not a width and a height.")
    if min(right - left, bottom - top) < MIN_BOX_SIZE:
        raise DermprepError(
            f"{description} is empty, or under {MIN_BOX_SIZE} pixels wide or high. "
            "For an image with no box, omit the coordinates."
        )
    return Box(top, left, bottom, right)
