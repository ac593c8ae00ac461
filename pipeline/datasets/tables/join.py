"""Matching table rows to entries, and applying their values. An invalid row fails only the images that it names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import repeat
from typing import NamedTuple

from dermprep.pipeline.datasets.groups import ROW, get_group_key, normalize_group_name
from dermprep.pipeline.datasets.names import is_unknown_label, parse_split_name
from dermprep.pipeline.datasets.pairing import Entry, EntryLookup, Listing, iterate_path_suffixes, merge_entries
from dermprep.pipeline.datasets.spec import GroupColumn, TableSpec
from dermprep.pipeline.datasets.tables.columns import (
    MASK_NAME,
    ExplicitColumns,
    filter_by_name,
    normalize_name,
    resolve_columns,
)
from dermprep.pipeline.datasets.tables.identifiers import fill_down, get_group_values
from dermprep.pipeline.datasets.tables.parsing import Table, is_file_name, parse_flag
from dermprep.pipeline.errors import format_truncated_list
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.source_files import SourceFile

_OPPOSITE_LABELS = {"malignant": "benign", "benign": "malignant"}

Matches = Sequence[Sequence[int]]  # for each row, indices of entries


class Record(NamedTuple):
    """The values of one row. `error` names the table and the line, and the other fields are then empty."""

    split: str = ""
    label: str = ""
    group: str = ""
    group_keys: tuple[str, ...] = ()
    error: str = ""


LocatedRecord = tuple[Table, int, Record]  # with the index of its row


class RowMatcher:
    """Matches rows to `entries`, and caches the result, which detection and reading both need."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.lookup = EntryLookup(entries)
        self.joined: dict[Table, Matches] = {}
        self._image_matches: dict[tuple[Table, str], Matches] = {}

    def match_rows(self, table: Table, spec: TableSpec) -> Matches:
        """Return the entries of each row. A join on columns refers to the tables that were matched before."""
        if table not in self.joined:
            if spec.join == "column":
                self.joined[table] = self.match_shared_columns(table, spec.keys)
            elif spec.join == "path":
                self.joined[table] = self.match_path_parts(table, spec.keys[0])
            elif len(spec.keys) == 1:
                self.joined[table] = self.match_image_names(table, spec.keys[0])
            else:
                rows = zip(*(self.match_image_names(table, name) for name in spec.keys), strict=True)
                self.joined[table] = [list(dict.fromkeys(i for indices in row for i in indices)) for row in rows]
        return self.joined[table]

    def match_image_names(self, table: Table, column_name: str) -> Matches:
        """Return the entries that each cell could name. Several mean that the name is ambiguous."""
        if (table, column_name) not in self._image_matches:
            names = table.get_column(column_name)
            matches = self.lookup.match_names(names)
            for index, candidates in enumerate(matches):
                if len(candidates) > 1:
                    matches[index] = self._resolve_ambiguous_name(table, index, names[index]) or candidates
            self._image_matches[table, column_name] = matches
        return self._image_matches[table, column_name]

    def _resolve_ambiguous_name(self, table: Table, row_index: int, name: str) -> list[int]:
        """Try the table's directory, and then each of the row's cells, as the image's directory."""
        paths = (f"{directory}/{name}" for directory in table.rows[row_index].cells if directory)
        siblings = self.lookup.match_suffix(posixpath.join(posixpath.dirname(table.file.name), name))
        candidates = siblings if len(siblings) == 1 else [i for path in paths for i in self.lookup.match_suffix(path)]
        return candidates[:1] if len(set(candidates)) == 1 else []

    def match_path_parts(self, table: Table, column_name: str) -> Matches:
        """Return the entries whose directory, file name prefix or group each cell names."""
        return [
            self._by_path_part.get(normalize_group_name(value), ()) for value in get_group_values(table, column_name)
        ]

    @cached_property
    def _by_path_part(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for entry_index, entry in enumerate(self.entries):
            *directories, file_name = entry.image.name.split("/")
            prefixes = [file_name[: separator.start()] for separator in re.finditer(r"[_ .-]", file_name)]
            for part in set(map(normalize_group_name, filter(None, [*directories, *prefixes, entry.group]))):
                index[part].append(entry_index)
        return index

    def match_shared_columns(self, table: Table, column_names: Sequence[str]) -> Matches:
        """Return the entries whose rows in an earlier table have the same values in `column_names`."""
        entries_by_key: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for other, matches in self.joined.items():
            names = {normalize_name(name): name for name in other.header}
            if all(normalize_name(name) in names for name in column_names):
                keys = read_join_keys(other, [names[normalize_name(name)] for name in column_names])
                for key, indices in zip(keys, matches, strict=True):
                    entries_by_key[key] += indices
        keys = read_join_keys(table, column_names)
        return [list(dict.fromkeys(entries_by_key.get(key, ()))) if any(key) else () for key in keys]


def read_records(table: Table, spec: TableSpec) -> list[Record]:
    """Return a record for each row of `table`."""

    def zip_columns(columns: Iterable[Sequence[str]]) -> Iterable[tuple[str, ...]]:
        columns = list(columns)
        return zip(*columns, strict=True) if columns else repeat((), len(table.rows))

    rows = zip(
        table.rows,
        zip_columns(map(table.get_column, filter(None, [spec.split, *spec.split_flags]))),
        zip_columns(map(table.get_column, spec.labels or spec.label_flags)),
        zip_columns(_read_group_names(table, column, column.blanks == "previous") for column in spec.groups),
        zip_columns(_read_group_keys(table, column) for column in spec.groups),
        strict=True,
    )
    records = []
    for index, (row, split_values, label_values, group_names, group_keys) in enumerate(rows):
        try:
            if any(row.cells[len(table.header) :]):
                raise ValueError("more cells than the header has. Put names in quotes.")
            split = _parse_split(spec, split_values) or spec.default_split
            label = _parse_flags(spec.label_flags, label_values) if spec.label_flags else _select_label(label_values)
            group = next(filter(None, group_names), "")
            records.append(Record(split, label, group, tuple(filter(None, group_keys))))
        except ValueError as error:
            records.append(Record(error=f"{table.format_location(index)}: {error}"))
    return records


def add_metadata(listing: Listing, table: Table, spec: TableSpec, row_indices: Mapping[int, Sequence[int]]) -> None:
    """Add the metadata columns to `listing`. `row_indices` has the rows of each entry, whose values are joined."""
    for name in spec.metadata:
        if name not in listing.metadata:
            listing.metadata[name] = [""] * len(listing.entries)
        values = listing.metadata[name]
        column_index = table.header.index(name)
        for entry_index, rows in row_indices.items():
            if len(rows) == 1 and not values[entry_index]:
                values[entry_index] = table.rows[rows[0]].cells[column_index]
            else:
                cells = [values[entry_index], *(table.rows[row].cells[column_index] for row in rows)]
                values[entry_index] = "; ".join(dict.fromkeys(filter(None, cells)))


def find_mask_column(table: Table, explicit: ExplicitColumns) -> str:
    """Return the explicit mask column, or one that is named like one and holds file names."""
    if "mask" in explicit:
        return next(iter(resolve_columns(table.header, explicit["mask"])), "")
    names = sorted(filter_by_name(table.header, MASK_NAME), key=lambda name: name.lower() != "mask")
    return next((name for name in names if any(map(is_file_name, table.get_column(name)))), "")


def read_join_keys(table: Table, column_names: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(*(map(normalize_group_name, get_group_values(table, name)) for name in column_names), strict=True))


def find_listed_masks(
    tables: Sequence[Table], files: Sequence[SourceFile], explicit: ExplicitColumns
) -> dict[str, SourceFile]:
    """Return the file that each cell of a mask column names, where exactly one fits."""
    cells = {cell for table in tables if (name := find_mask_column(table, explicit)) for cell in table.get_column(name)}
    by_suffix = defaultdict(list)
    for file in files if cells else ():
        for suffix in iterate_path_suffixes(file.name):
            by_suffix[suffix].append(file)
    masks = {}
    for cell in cells:
        path = cell.replace("\\", "/").removeprefix("./")
        # A bare file name is too weak a match for a path, since the image may have the same one.
        suffixes = (suffix for suffix in iterate_path_suffixes(path) if "/" in suffix or suffix == path)
        if len(candidates := next(filter(None, map(by_suffix.get, suffixes)), [])) == 1:
            masks[cell] = candidates[0]
    return masks


def join_tables(
    listing: Listing, tables: Sequence[tuple[Table, TableSpec]], matcher: RowMatcher, masks: Mapping[str, SourceFile]
) -> None:
    """Set the splits, labels, groups, masks and metadata of `listing` from `tables`. `masks` are by cell."""
    records: dict[int, list[LocatedRecord]] = defaultdict(list)
    for table, spec in tables:
        row_indices = _join_table(listing, table, spec, matcher, records)
        for entry_index, rows in row_indices.items() if spec.mask else ():
            _attach_masks(listing.entries[entry_index], table, spec.mask, rows, masks)
        add_metadata(listing, table, spec, row_indices)
    for index, entry in enumerate(listing.entries):
        if index in records:
            _apply_records(entry, records[index])
        elif tables:
            listing.images_without_row.append(entry.id)


def join_label_tables(tables: Sequence[Table], matcher: RowMatcher) -> None:
    """Set the labels of the entries from the `tables` of `load_label_table`.

    These cover a whole public dataset, of which a source may have any part, so unmatched rows are not reported.
    """
    if tables:
        specs = [TableSpec(name=x.name, header_line=0, join="image", keys=["image"], labels=["label"]) for x in tables]
        join_tables(Listing(list(matcher.entries)), list(zip(tables, specs, strict=True)), matcher, {})


def add_row_group(record: Record, image_names: Sequence[str]) -> Record:
    """Group the images that one row names in different columns: they show the same case."""
    key = get_group_key(ROW, compute_value_digest(image_names))
    return record._replace(group=record.group or image_names[0], group_keys=(*record.group_keys, key))


def _read_group_names(table: Table, column: GroupColumn, fills_blanks: bool) -> list[str]:
    names = get_group_values(table, column.name)
    return fill_down(names) if fills_blanks else names


def _read_group_keys(table: Table, column: GroupColumn) -> list[str]:
    names = _read_group_names(table, column, column.blanks in ("previous", "same split"))
    if column.scope:
        names = [
            "" if patient else name for name, patient in zip(names, get_group_values(table, column.scope), strict=True)
        ]
    keys = {name: get_group_key(column.namespace, name) if name else "" for name in set(names)}
    return list(map(keys.__getitem__, names))


def _parse_split(spec: TableSpec, values: Sequence[str]) -> str:
    """A row with no flag set is for training, or for testing if the flags mark training."""
    text = values[0] if spec.split else ""
    if spec.split_flags and not text:
        flags = list(map(parse_flag, values[bool(spec.split) :]))
        text = " and ".join(split for split, flag in zip(spec.split_flags.values(), flags, strict=True) if flag)
        if not text and False in flags:
            text = next((split for split in ("train", "test") if split not in spec.split_flags.values()), "")
    if text and not parse_split_name(text):
        raise ValueError(f"the split {text!r} is not train, validation or test.")
    return parse_split_name(text)


@lru_cache(4096)
def _select_label(values: tuple[str, ...]) -> str:
    labels = list(filter(None, values))
    return min(labels, key=is_unknown_label) if len(labels) > 1 else "".join(labels)


def _parse_flags(names: Sequence[str], values: Sequence[str]) -> str:
    flags = list(map(parse_flag, values))
    for name, value, flag in zip(names, values, flags, strict=True):
        if value and flag is None:
            raise ValueError(f"{name} is {value!r}, and not 0 or 1.")
    labels = [name for name, flag in zip(names, flags, strict=True) if flag]
    if len(labels) > 1:
        raise ValueError(
            f"it is marked as {' and '.join(labels)}. Keep one, or select a column with `columns='label=NAME'`."
        )
    if labels or None in flags or len(names) > 2:  # with a column for each diagnosis, a row of zeros has none
        return "".join(labels)
    return "other" if len(names) == 2 else _OPPOSITE_LABELS.get(names[0].lower(), f"not {names[0]}")


def _join_table(
    listing: Listing, table: Table, spec: TableSpec, matcher: RowMatcher, records: dict[int, list[LocatedRecord]]
) -> dict[int, list[int]]:
    """Add the table's rows to `records`. Returns the indices of each entry's valid rows."""
    row_indices = defaultdict(list)
    rows = zip(read_records(table, spec), matcher.match_rows(table, spec), strict=True)
    for row_index, (record, entry_indices) in enumerate(rows):
        if record.error and not entry_indices and len(cells := table.rows[row_index].cells) > len(table.header):
            entry_indices = [i for cell in cells if not cell.isdigit() for i in matcher.lookup.match_name(cell)][:1]
        if not entry_indices:
            key = table.get_column(spec.keys[0])[row_index]
            listing.rows_without_image.append(f"{key or 'no id'} ({table.format_location(row_index)})")
        elif len(entry_indices) > 1 and spec.join == "image" and not record.error:
            error = _describe_ambiguity(table, spec, row_index, matcher)
            record = (
                Record(error=error) if error else add_row_group(record, [listing.entries[i].id for i in entry_indices])
            )
        for entry_index in entry_indices:
            records[entry_index].append((table, row_index, record))
            if not record.error:
                row_indices[entry_index].append(row_index)
    return row_indices


def _describe_ambiguity(table: Table, spec: TableSpec, row_index: int, matcher: RowMatcher) -> str:
    for key in spec.keys:
        if len(candidates := matcher.match_image_names(table, key)[row_index]) > 1:
            ids = format_truncated_list([matcher.entries[index].id for index in candidates], 3)
            name = table.get_column(key)[row_index]
            return f"{table.format_location(row_index)}: {name} could be any of {ids}. Write its directory too."
    return ""


def _attach_masks(
    entry: Entry, table: Table, column_name: str, row_indices: Sequence[int], masks: Mapping[str, SourceFile]
) -> None:
    for row_index in row_indices:
        cell = table.get_column(column_name)[row_index]
        if cell in masks and masks[cell] not in entry.masks:
            entry.masks += (masks[cell],)
    cell = table.get_column(column_name)[row_indices[0]]
    if not entry.masks and is_file_name(cell):
        entry.mask_error = (
            f"{table.format_location(row_indices[0])}: {column_name} is {cell}, which names no file or several. "
            "Correct it, or pass `columns='mask=none'`."
        )


def _apply_records(entry: Entry, located: Sequence[LocatedRecord]) -> None:
    """A table's label overrides a directory's. Its groups add to those from the path."""
    records = [record for _, _, record in located]
    error = next((record.error for record in records if record.error), "")
    rows = [
        Entry(entry.id, entry.image, split=x.split, label=x.label, group=x.group, explicit_group_keys=x.group_keys)
        for x in records
    ]
    merged = rows[0]
    conflict = "" if error else merge_entries(merged, rows)
    is_validation_subset = (entry.split, merged.split) == ("train", "validation")
    if not conflict and entry.split and merged.split not in ("", entry.split) and not is_validation_subset:
        conflict = f"its split is {merged.split} here, and {entry.split} by its directory. Keep one."
    if conflict and not error:
        locations = format_truncated_list([table.format_location(row_index) for table, row_index, _ in located], 3)
        has_several_files = len({table.file for table, _, _ in located}) > 1
        error = f"{locations}: {conflict}" + " Or select one table with `table=`." * has_several_files
    if error:
        entry.table_error = error
        return
    entry.split = merged.split or entry.split
    entry.label = merged.label or entry.label
    if merged.explicit_group_keys:
        entry.explicit_group_keys = tuple(dict.fromkeys((*entry.group_keys, *merged.explicit_group_keys)))
        entry.group = merged.group or entry.group
