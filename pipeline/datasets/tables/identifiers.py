"""Detecting which columns identify patients or lesions, by their names and by their values."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby, islice, pairwise
from typing import Literal

from dermprep.pipeline.datasets.groups import PATIENT, normalize_group_name
from dermprep.pipeline.datasets.names import is_diagnosis_name, parse_split_name
from dermprep.pipeline.datasets.spec import NONE, BlankPolicy, GroupColumn, SourceOptions, TableSpec
from dermprep.pipeline.datasets.tables.columns import (
    GROUP,
    GROUP_ROLES,
    LESION,
    ExplicitColumns,
    get_entity_type,
    is_attribute_name,
    is_identifier_name,
    normalize_name,
    resolve_columns,
)
from dermprep.pipeline.datasets.tables.parsing import UNCACHED_FORMULA, Table

MIN_IDENTIFIER_COUNT = 4  # with fewer distinct values, a column of unknown name is a category
MIN_AMBIGUOUS_COUNT = 6  # the same for plain numbers and words, which are weaker evidence
MAX_TYPICAL_GROUP_SIZE = 20  # images of one patient, in a table too short to compare with the number of patients
VALUE_SAMPLE_SIZE = 200

_ENTITY_ORDER = (PATIENT, LESION, "case", GROUP)
_PLACEHOLDER = re.compile(
    UNCACHED_FORMULA + r"""|unknown|unk|\?|["“”〃„»^↑]|''|ditto|idem|same|(same )?as above""", re.I
)
_INTEGER = re.compile(r"(\d+)(?:\.0+)?")
_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d_])\S+( \d+)?|\w+ \d+|\d+([-_/]\d+)+|0\d+")
_DATE_OR_MEASUREMENT = re.compile(
    r"(\d{4}[-/.:]\d\d?[-/.:]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d\d?:\d\d)(\b.*|T.*)"
    r"|(19|20)\d\d[-/]?(0[1-9]|1[0-2])([0-2]\d|3[01])?"
    r"|(\d\d?[- ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ,]+\d.*"
    r"|-?\d*[.,]\d*[1-9]\d*|[<>]?\d+([.,]\d+)? ?(mm|cm|px|kg|y|yrs?|years?|%|\+)|\d+ ?x ?\d+|[1-9]\d?[05]?-\d\d? ?y\w*",
    re.I,
)
_BODY_SITE = re.compile(
    r"\b(head|neck|face|scalp|ear|nose|lip|cheek|forehead|chest|back|abdomen|trunk|torso|shoulder|(fore)?arm|hand"
    r"|leg|thigh|knee|foot|extremity|acral|genital|palm|sole)s?\b",
    re.I,
)


def get_group_values(table: Table, column_name: str) -> list[str]:
    """Return a column's values, with "" in place of placeholders such as ``unknown`` and ditto marks."""
    values = table.get_column(column_name)
    placeholders = set(filter(_PLACEHOLDER.fullmatch, set(values)))
    return ["" if value in placeholders else value for value in values] if placeholders else values


def fill_down(values: Iterable[str]) -> list[str]:
    """Replace each blank with the nearest value above it."""
    previous = ""
    return [previous := value or previous for value in values]


def detect_group_columns(
    table: Table, spec: TableSpec, explicit: ExplicitColumns, options: SourceOptions, has_known_schema: bool
) -> None:
    """Set `spec.groups` and `spec.ambiguous_identifiers`. Call it after the other roles are assigned.

    With `has_known_schema`, the table belongs to a public dataset, and its column names are trusted.
    """
    roles = {name: role for role in GROUP_ROLES for name in resolve_columns(table.header, explicit.get(role, ""))}
    groups = []
    for name in table.header:
        entity_type = get_entity_type(name)
        if name in roles:
            namespace = roles[name] if roles[name] != GROUP else entity_type or normalize_name(name) or GROUP
            groups.append(GroupColumn(name, namespace))
        elif entity_type and NONE not in (explicit.get(GROUP), explicit.get(entity_type)):
            if reason := _explain_category(table, name, entity_type):
                spec.notes.append(f"{name} is not used as a group: {reason}.")
            else:
                groups.append(GroupColumn(name, entity_type))
    groups.sort(key=lambda column: (*_ENTITY_ORDER, column.namespace).index(column.namespace))
    parent = next((column for column in groups if column.namespace != LESION), None)
    for column in groups:
        can_restart = (
            parent and column is not parent and column.namespace != PATIENT and roles.get(column.name) != GROUP
        )
        if parent and can_restart and _is_shared_by_patients(table, column.name, parent.name):
            column.scope = parent.name
    spec.groups = groups
    has_all_patients = any(x.namespace == PATIENT and all(get_group_values(table, x.name)) for x in groups)
    if not (has_known_schema or has_all_patients or explicit.keys() & {PATIENT, GROUP}):
        _add_unnamed_identifiers(table, spec)
    for column in spec.groups:
        if options.blank_groups == "previous":
            column.blanks = "previous"
        elif not (options.blank_groups or has_known_schema or column.scope or has_all_patients):
            column.blanks = _infer_blank_policy(get_group_values(table, column.name))
        if column.namespace == PATIENT and (blank_count := get_group_values(table, column.name).count("")):
            spec.notes.append(f"{column.name} is blank on {blank_count} of {len(table.rows)} rows.")
        if column.blanks == "same split":
            spec.notes.append(
                f"{column.name} may be written on only the first row of each group, so a row with a blank stays in "
                "the split of the row above. `blank_groups='previous'` or `blank_groups='ungrouped'` overrides this."
            )


def promote_to_patient(tables: Sequence[TableSpec]) -> None:
    """Where no table has a patient column, let the first other identifier that is not a lesion id be the patient."""
    columns = [column for table in tables for column in table.groups]
    namespaces = [column.namespace for column in columns if column.namespace != LESION]
    if namespaces and PATIENT not in namespaces:
        for column in columns:
            if column.namespace == namespaces[0]:
                column.namespace = PATIENT


def _explain_category(table: Table, name: str, entity_type: str) -> str:
    """Return why a column that is named like an identifier holds categories instead, or ""."""
    values = [value for value in get_group_values(table, name) if value]
    distinct = {value.casefold() for value in set(values)}
    if distinct and distinct <= {"yes", "no", "true", "false"}:
        return "its values are boolean"
    if entity_type == PATIENT:
        return ""
    if len(distinct) <= 2 and len(values) > 4 and (entity_type == GROUP or not is_identifier_name(name)):
        return f"it has only {len(distinct)} distinct values"
    if distinct and not is_identifier_name(name) and _has_attribute_values(distinct):
        return "its values are diagnoses, body sites, splits, dates or measurements"
    return ""


def _has_attribute_values(distinct_values: Collection[str]) -> bool:
    def is_attribute_value(value: str) -> bool:
        is_word = not re.search(r"\d", value)
        is_category = is_word and (is_diagnosis_name(value) or _BODY_SITE.search(value) or parse_split_name(value))
        return bool(is_category or _DATE_OR_MEASUREMENT.fullmatch(value) or value.count(" ") > 3)

    sample = list(islice(sorted(distinct_values), 0, None, len(distinct_values) // VALUE_SAMPLE_SIZE + 1))
    return 2 * sum(map(is_attribute_value, sample)) >= len(sample)


def _collect_values(keys: Iterable[str], values: Iterable[str]) -> dict[str, set[str]]:
    """Return the distinct values of each key, over the rows that have both."""
    collected = defaultdict(set)
    for key, value in set(zip(keys, values, strict=True)):
        if key and value:
            collected[normalize_group_name(key)].add(normalize_group_name(value))
    return collected


def _is_shared_by_patients(table: Table, name: str, patient_column: str) -> bool:
    """Return whether a column restarts for each patient (lesion 1, 2, 3), or has a few levels (study arm A, B, C)."""
    values, patients = get_group_values(table, name), get_group_values(table, patient_column)
    patients_by_value = _collect_values(values, patients)
    patient_count = len(set(patients) - {""})
    if 0 < len(patients_by_value) <= min(MIN_IDENTIFIER_COUNT, patient_count / 2):
        return True
    is_widespread = max(map(len, patients_by_value.values()), default=0) > max(patient_count / 3, 3)
    return is_widespread and any(len(distinct) > 1 for distinct in _collect_values(patients, values).values())


def _add_unnamed_identifiers(table: Table, spec: TableSpec) -> None:
    named = [column for column in spec.groups if not column.scope]
    assigned = {*spec.keys, spec.mask, spec.split, *spec.split_flags, *spec.labels, *spec.label_flags}
    has_patients = any(column.namespace == PATIENT and any(table.get_column(column.name)) for column in named)
    for name in table.header:
        if name in assigned or get_entity_type(name) or is_attribute_name(name):
            continue
        values = get_group_values(table, name)
        if values and values[0] and "" in values and _infer_blank_policy(values) == "same split":
            values = fill_down(values)
        # An image that has several rows repeats all of its values, so it counts once.
        pairs = dict.fromkeys(zip(table.get_column(spec.keys[0]), values, strict=True))
        column_type = _classify_values([value for _, value in pairs if value], is_identifier_name(name))
        if column_type == "identifier":
            spec.groups.append(GroupColumn(name, normalize_name(name) or GROUP))
            spec.notes.append(
                f"{name} is used as a group: its values repeat like ids. `columns='group=NAME'` overrides it."
            )
        elif (
            column_type == "ambiguous"
            and not has_patients
            and all(_is_constant_within(table, name, x.name) for x in named)
        ):
            spec.ambiguous_identifiers.append(name)


def _is_constant_within(table: Table, name: str, group_column: str) -> bool:
    """A patient's id cannot vary within a lesion or a case."""
    values = _collect_values(get_group_values(table, group_column), get_group_values(table, name)).values()
    return sum(len(distinct) > 1 for distinct in values) <= len(values) / 50


def _classify_values(values: Sequence[str], has_identifier_name: bool) -> Literal["identifier", "ambiguous", "other"]:
    """Classify a column's non-blank values, in row order. An identifier has many values, each on a few rows."""
    counts = Counter(values)
    row_count, distinct_count = len(values), len(counts)
    has_small_groups = row_count <= distinct_count * max(distinct_count, MAX_TYPICAL_GROUP_SIZE)
    if not MIN_IDENTIFIER_COUNT <= distinct_count < row_count or not has_small_groups or _has_attribute_values(counts):
        return "other"
    are_codes = sum(bool(_CODE.fullmatch(value)) for value in counts) >= 0.8 * distinct_count
    if has_identifier_name or (are_codes and distinct_count > MIN_IDENTIFIER_COUNT):
        return "identifier" if 2 * max(counts.values()) <= row_count else "ambiguous"
    if distinct_count < MIN_AMBIGUOUS_COUNT:
        return "other"
    # Equal measurements meet by chance. Equal ids lie on adjacent rows, fill a range, or are too sparse for chance.
    repeat_count = row_count - distinct_count
    if repeat_count > 1 and sum(a == b for a, b in pairwise(values)) >= 0.8 * repeat_count:
        return "ambiguous"
    numbers = {int(match[1]) for value in counts if len(value) < 30 and (match := _INTEGER.fullmatch(value))}
    if len(numbers) >= 0.8 * distinct_count:
        span = max(numbers) - min(numbers) + 1
        chance_repeat_count = row_count**2 / (2 * span)
        is_rating = distinct_count <= (11 if 0 in numbers else 7)  # which fills its range too
        is_serial = sum(number + 1 in numbers for number in numbers) >= 0.75 * distinct_count and not is_rating
        return "ambiguous" if is_serial or repeat_count > 5 * chance_repeat_count + 1 else "other"
    return "ambiguous" if 4 * max(counts.values()) <= row_count and 4 * repeat_count >= row_count else "other"


def _infer_blank_policy(values: Sequence[str]) -> BlankPolicy:
    """Distinguish missing ids from ids that are written once for several rows.

    Where both readings fit, keeping a blank row with the row above is safe under either one.
    """
    runs = [(value, len(list(rows))) for value, rows in groupby(values)]
    counts = Counter(filter(None, values))
    gaps = [(previous, length) for (previous, _), (value, length) in pairwise(runs) if not value]
    if not gaps:
        return "ungrouped"
    follows_every_id = len(gaps) > 1 and 4 * len(gaps) >= 3 * counts.total()
    follows_unique_ids = 4 * sum(counts[previous] == 1 for previous, _ in gaps) >= 3 * len(gaps)
    all_unique = len(counts) == counts.total()
    if follows_every_id and (values[0] or all_unique):
        return "same split" if values[0] else "unresolved"
    # One gap at the end is usually a batch that was added without ids.
    max_gap = MIN_IDENTIFIER_COUNT if len(gaps) == 1 and not values[-1] else MAX_TYPICAL_GROUP_SIZE
    if follows_unique_ids and max(length for _, length in gaps) <= max_gap:
        return "same split"
    return "unresolved" if all_unique and len(gaps) > 2 else "ungrouped"
