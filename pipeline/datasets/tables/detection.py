"""Detecting how each table joins the images, and the role of each of its columns."""

import re
from collections.abc import Iterator, Mapping, Sequence

from dermprep.pipeline.datasets.names import detect_splits, has_melanoma_term, is_diagnosis_name, parse_split_name
from dermprep.pipeline.datasets.spec import NONE, GroupColumn, JoinType, SourceOptions, TableSpec
from dermprep.pipeline.datasets.tables.columns import (
    GENERIC_ID_NAME,
    IMAGE_ID_NAME,
    IMAGE_PATH_NAME,
    LABEL_NAME,
    SPLIT_NAME,
    ExplicitColumns,
    filter_by_name,
    get_entity_type,
    is_attribute_name,
    is_identifier_name,
    normalize_name,
    resolve_columns,
)
from dermprep.pipeline.datasets.tables.identifiers import detect_group_columns, promote_to_patient
from dermprep.pipeline.datasets.tables.join import Matches, RowMatcher, find_mask_column, read_join_keys
from dermprep.pipeline.datasets.tables.parsing import Line, Table, parse_flag
from dermprep.pipeline.errors import DermprepError, format_truncated_list

SAMPLE_ROW_COUNT = 500  # of a long table, to find the columns that name images

# The ISIC Archive's diagnoses, from the level at which melanoma is named up to benign or malignant.
_DIAGNOSIS_LEVELS = ("diagnosis_3", "diagnosis_2", "diagnosis_1", "benign_malignant")
_BROAD_DIAGNOSES = ("benign", "malignant")
_NOT_A_LABEL = re.compile(r"pred|history|hx|prior|previous|family|differential|note|comment", re.I)

Columns = dict[str, list[str]]  # values by column name


def detect_tables(
    tables: list[Table], matcher: RowMatcher, explicit: ExplicitColumns, options: SourceOptions, has_known_schema: bool
) -> list[TableSpec]:
    """Return a spec for each of `tables` that can be joined to the images, in the order in which to join them.

    A table whose header proves to lie on another line is replaced in `tables`.
    """
    specs: dict[Table, TableSpec] = {}

    def add_table(table: Table, join: JoinType, keys: list[str]) -> None:
        spec = TableSpec(name=table.name, header_line=table.header_line.number, join=join, keys=keys)
        row_indices = [index for index, entries in enumerate(matcher.match_rows(table, spec)) if entries]
        # A label for each image is more specific than one for each lesion or patient.
        has_label = join != "image" and any(other.labels or other.label_flags for other in specs.values())
        overrides = {"label": NONE, **explicit} if has_label else explicit
        detect_roles(table, spec, row_indices, overrides, options, has_known_schema)
        specs[table] = spec

    for index, table in enumerate(tables):
        keys = _find_image_columns(table, matcher, explicit)
        if keys and (first_row := _find_row_above_header(table, keys[0], matcher)):
            table = tables[index] = table.move_header_above(first_row, explicit)
            keys = _find_image_columns(table, matcher, explicit)
        if keys and ("image" in explicit or not _is_path_key(table, keys[0], matcher)):
            add_table(table, "image", keys)
    while indirect_join := next(_find_indirect_joins([x for x in tables if x not in specs], matcher), None):
        add_table(*indirect_join)
    reconcile_tables(specs, explicit, has_known_schema)
    return list(specs.values())


def reconcile_tables(
    specs: Mapping[Table, TableSpec], explicit: ExplicitColumns, has_known_schema: bool = False
) -> None:
    """Make the decisions that depend on all tables together."""
    # A short table may have too few rows to show what its column is.
    namespaces = {
        column.name: column.namespace for spec in specs.values() for column in spec.groups if not column.scope
    }
    for table, spec in specs.items():
        missing = namespaces.keys() - (column.name for column in spec.groups)
        spec.groups += [GroupColumn(name, namespaces[name]) for name in table.header if name in missing]
        spec.ambiguous_identifiers = [name for name in spec.ambiguous_identifiers if name not in namespaces]
    promote_to_patient(list(specs.values()))
    _drop_redundant_labels(list(specs.values()), explicit)
    # Files or worksheets that are named after two or more splits give those splits.
    splits = detect_splits(table.title for table in specs)
    if len(set(splits.values())) > 1 and not has_known_schema:
        for table, spec in specs.items():
            spec.default_split = splits.get(table.title, "")


def detect_roles(
    table: Table,
    spec: TableSpec,
    row_indices: Sequence[int],
    explicit: ExplicitColumns,
    options: SourceOptions,
    has_known_schema: bool = False,
) -> None:
    """Complete a `spec` that has its keys. `row_indices` are the rows that have images."""
    spec.mask = find_mask_column(table, explicit)
    _detect_split_and_labels(table, spec, row_indices, explicit)
    detect_group_columns(table, spec, explicit, options, has_known_schema)
    consumed = {spec.mask, spec.split, *spec.split_flags, *spec.label_flags}
    consumed.update(spec.keys if spec.join != "path" else ())
    stored_as_is = [*spec.labels, *(column.name for column in spec.groups)]
    consumed.update(name for name in stored_as_is if name.lower() in ("label", "group"))
    spec.metadata = [
        name
        for name, cell in zip(table.header, table.header_line.cells, strict=True)
        if name not in consumed and (cell or any(table.get_column(name)))
    ]
    if table.preamble:
        spec.notes.append(f"Its header is line {spec.header_line}, and the lines above are not read.")


def check_explicit_columns(tables: Sequence[Table], explicit: ExplicitColumns) -> None:
    """Raise unless one of `tables` has the columns of each role in `explicit`."""
    for role, names in explicit.items():
        if names != NONE and not any(resolve_columns(table.header, names) for table in tables):
            option = f"{role}={names}"
            if not tables:
                raise DermprepError(
                    f"`columns={option!r}` was passed, but no table names these images. "
                    "Pass one as `table=`, or pass `columns='auto'`."
                )
            table = max(tables, key=lambda table: len(table.rows))
            header = format_truncated_list(table.header, 20)
            raise DermprepError(f"`columns={option!r}`: {table.name} has no such column. It has {header}.")


def _find_image_columns(table: Table, matcher: RowMatcher, explicit: ExplicitColumns) -> list[str]:
    """Return the column that names most images, and each other column that names further ones."""
    if explicit_names := resolve_columns(table.header, explicit.get("image", "")):
        return explicit_names if any(any(matcher.match_image_names(table, name)) for name in explicit_names) else []
    mask_column = find_mask_column(table, explicit)
    candidates = [name for name in table.header if name != mask_column]
    named = filter_by_name(candidates, IMAGE_PATH_NAME) + filter_by_name(
        candidates, f"{IMAGE_ID_NAME}|{GENERIC_ID_NAME}"
    )
    if named and len(_get_entry_indices(matcher.match_image_names(table, named[0]))) == len(matcher.entries):
        return named[:1]
    sample = table.rows[:: len(table.rows) // SAMPLE_ROW_COUNT + 1]

    def count_sample_matches(name: str) -> int:
        """A number counts only under a header that says it names an image."""
        index = table.header.index(name)
        cells = {row.cells[index] for row in sample}
        return sum(
            map(
                bool, matcher.lookup.match_names([x for x in cells if name in named or not re.fullmatch(r"[\d.,]*", x)])
            )
        )

    counts = {name: count_sample_matches(name) for name in dict.fromkeys(named + candidates)}
    # A sample misses the images of a small subset.
    matching = [name for name in counts if counts[name]] or [
        name for name in named or _find_unique_columns(table) if any(matcher.match_image_names(table, name))
    ]
    if not matching:
        return []
    keys = [max(matching, key=lambda name: (name in named, counts[name]))]
    for name in matching:
        if name not in keys and not get_entity_type(name) and not filter_by_name([name], GENERIC_ID_NAME):
            covered = {index for key in keys for index in _get_entry_indices(matcher.match_image_names(table, key))}
            indices = _get_entry_indices(matcher.match_image_names(table, name))
            if 2 * len(indices - covered) > len(indices):
                keys.append(name)
    return sorted(keys, key=table.header.index)


def _find_unique_columns(table: Table) -> list[str]:
    """Return the columns of text whose values mostly differ, as image names do."""
    distinct = {name: set(table.get_column(name)) for name in table.header}
    return [
        name
        for name, values in distinct.items()
        if 2 * len(values) > len(table.rows) and not any(re.fullmatch(r"[\d.,]+", value) for value in values)
    ]


def _get_entry_indices(matches: Matches) -> set[int]:
    return {index for indices in matches for index in indices}


def _find_row_above_header(table: Table, key: str, matcher: RowMatcher) -> Line | None:
    """Return the first line, down to the supposed header, that names an image in the column `key`."""
    index = table.header.index(key)
    lines = (line for line in (*table.preamble, table.header_line) if index < len(line.cells))
    is_column_name = filter_by_name([key], f"{IMAGE_PATH_NAME}|{IMAGE_ID_NAME}")
    return (
        None if is_column_name else next((line for line in lines if matcher.lookup.match_name(line.cells[index])), None)
    )


def _is_path_key(table: Table, name: str, matcher: RowMatcher) -> bool:
    """Return whether a column has one row for each patient or lesion, whose id occurs in most images' paths."""
    values = list(filter(None, table.get_column(name)))
    if not get_entity_type(name) or len(set(values)) < len(values):
        return False
    matches = matcher.match_path_parts(table, name)
    matched_row_count = sum(map(bool, matches))
    covers_images = 2 * len(_get_entry_indices(matches)) >= len(matcher.entries)
    return matched_row_count >= max(min(3, len(values)), 1) and (covers_images or 2 * matched_row_count >= len(values))


def _find_indirect_joins(tables: Sequence[Table], matcher: RowMatcher) -> Iterator[tuple[Table, JoinType, list[str]]]:
    """Yield the tables that have one row for each lesion or patient, with their join type and keys."""
    joined_names = {normalize_name(name) for table in matcher.joined for name in table.header}
    for table in tables:
        keys = [
            name
            for name in table.header
            if normalize_name(name) in joined_names
            and (get_entity_type(name) or (is_identifier_name(name) and not is_attribute_name(name)))
        ]
        rows = [key for key in read_join_keys(table, keys) if any(key)]
        if rows and len(set(rows)) == len(rows) and any(matcher.match_shared_columns(table, keys)):
            yield table, "column", keys
        elif key := next((name for name in table.header if _is_path_key(table, name, matcher)), None):
            yield table, "path", [key]


def _detect_split_and_labels(
    table: Table, spec: TableSpec, row_indices: Sequence[int], explicit: ExplicitColumns
) -> None:
    """Set the split and label roles in `spec`, from the values in the rows `row_indices`, which have images."""
    explicit_names = {role: resolve_columns(table.header, names) for role, names in explicit.items()}
    reserved = {*spec.keys, spec.mask, *(name for names in explicit_names.values() for name in names)}

    def get_values(names: Sequence[str]) -> Columns:
        if len(row_indices) == len(table.rows):
            return {name: table.get_column(name) for name in names}
        return {name: list(map(table.get_column(name).__getitem__, row_indices)) for name in names}

    columns = get_values([name for name in table.header if name not in reserved])
    if "split" in explicit:
        spec.split = next(iter(explicit_names["split"]), "")
    else:
        _detect_split(table.name, spec, columns)
    if "label" in explicit:
        _assign_labels(spec, get_values(explicit_names["label"]))
    else:
        _detect_labels(
            spec, {name: x for name, x in columns.items() if name != spec.split and name not in spec.split_flags}
        )


def _drop_redundant_labels(specs: Sequence[TableSpec], explicit: ExplicitColumns) -> None:
    """A column that only its values suggest as the label is overridden by another table's named or boolean labels."""
    inferred = [
        spec for spec in specs if spec.labels and not filter_by_name(spec.labels, f"{LABEL_NAME}|benignmalignant")
    ]
    if "label" not in explicit and any(spec.labels or spec.label_flags for spec in specs if spec not in inferred):
        for spec in inferred:
            spec.labels = []


def _detect_split(table_name: str, spec: TableSpec, columns: Columns) -> None:
    """A column gives the split by its name, or by holding nothing but split names."""
    if named := [name for name in columns if re.fullmatch(SPLIT_NAME, normalize_name(name))]:
        spec.split = min(named, key=lambda name: name.lower() != "split")
        return
    candidates = {}
    for name, values in columns.items():
        flagged_split = parse_split_name(re.sub(r"^(is|in|for)[_ -]?", "", name, flags=re.I))
        if any(values) and all(map(parse_split_name, filter(None, values))):
            candidates[name] = tuple(map(parse_split_name, values))
        elif flagged_split and _is_boolean(values):
            spec.split_flags[name] = flagged_split
    if len(set(candidates.values())) > 1:
        names = " and ".join(candidates)
        raise DermprepError(f"{table_name} has different splits in {names}. Select one with `columns='split=NAME'`.")
    spec.split = next(iter(candidates), "")


def _assign_labels(spec: TableSpec, columns: Columns) -> None:
    """Several boolean columns, or one that is named after a diagnosis, are flags. Otherwise the values are labels."""
    if all(map(_is_boolean, columns.values())) and (len(columns) > 1 or any(map(is_diagnosis_name, columns))):
        spec.label_flags = list(columns)
    else:
        spec.labels = list(columns)


def _detect_labels(spec: TableSpec, columns: Columns) -> None:
    filled = [name for name, values in columns.items() if any(values)]
    levels = [name for level in _DIAGNOSIS_LEVELS for name in resolve_columns(filled, level)]
    named = [name for name in filter_by_name(filled, LABEL_NAME) if not _NOT_A_LABEL.search(name)]
    named = sorted((name for name in named if name not in levels), key=lambda name: name.lower() != "label")
    if any(name.lower() == "diagnosis_1" for name in levels):
        named = [name for name in named if not re.search(r"\d", name)]
    if names := named[:1] + levels:
        _assign_labels(spec, {name: columns[name] for name in names})
        return
    flags = _find_label_flags(spec, columns)
    text_columns = [] if len(flags) > 1 else [name for name in filled if _has_diagnoses(name, columns[name])]
    if len(text_columns) == 1:
        spec.labels = text_columns
    else:
        spec.label_flags = flags


def _has_diagnoses(name: str, values: Sequence[str]) -> bool:
    distinct = set(values) - {""}
    if _NOT_A_LABEL.search(name) or len(distinct) < 2 or 5 * values.count("") > len(values) or _is_boolean(values):
        return False
    if normalize_name(name) == "disease":
        return True
    are_words = len(distinct) <= 200 and not any(re.search(r"[\d/\\]", value) for value in distinct)
    diagnoses = set(filter(is_diagnosis_name, distinct)) if are_words else set()
    is_finding = all(value.lower() in ("normal", "other", "control", "healthy") for value in diagnoses)
    return not is_finding and 2 * len(diagnoses) > len(distinct)


def _find_label_flags(spec: TableSpec, columns: Columns) -> list[str]:
    """Return the boolean columns that encode one label: one-hot columns, or those named after diagnoses."""
    diagnoses = [name for name, values in columns.items() if is_diagnosis_name(name) and _is_mostly_boolean(values)]
    flags = [name for name, values in columns.items() if name in diagnoses or _is_boolean(values)]
    true_counts = _count_true_flags(columns, flags)
    if len(flags) > 1 and set(true_counts) == {1} and (diagnoses or len(flags) > 2):
        return flags
    specific = [name for name in diagnoses if name.lower() not in _BROAD_DIAGNOSES] or diagnoses
    specific_counts = _count_true_flags(columns, specific)
    has_overlaps = sum(count > 1 for count in specific_counts) > max(len(specific_counts) / 10, 1)
    is_target = any(has_melanoma_term(name) or name.lower() in _BROAD_DIAGNOSES for name in specific)
    # If every row has a flag set, the other boolean columns are classes too, and the diagnoses are only a part.
    is_partial = len(flags) > 2 and not is_target and true_counts.count(0) <= len(true_counts) / 10
    if has_overlaps or (is_partial and specific_counts.count(0) > true_counts.count(0)):
        spec.notes.append(
            "Its boolean columns are multi-label, so none is the label. `columns='label=NAME'` selects one."
        )
        return []
    return specific


def _count_true_flags(columns: Columns, names: Sequence[str]) -> list[int]:
    return [list(map(parse_flag, row)).count(True) for row in zip(*(columns[name] for name in names), strict=True)]


def _is_boolean(values: Sequence[str]) -> bool:
    return any(values) and all(parse_flag(value) is not None for value in filter(None, values))


def _is_mostly_boolean(values: Sequence[str]) -> bool:
    """One mistyped cell fails its row, and does not disqualify the column."""
    return _is_boolean(values) or 2 * sum(parse_flag(value) is not None for value in values) > len(values)
