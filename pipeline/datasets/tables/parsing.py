"""Parsing a CSV file or a workbook into tables of text, each with a header and rows."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from dermprep.pipeline.csv_io import MISSING_VALUES, decode_text
from dermprep.pipeline.datasets.groups import normalize_group_name
from dermprep.pipeline.datasets.pairing import IMAGE_EXTENSIONS
from dermprep.pipeline.datasets.spec import LabelSchema
from dermprep.pipeline.datasets.tables.columns import ExplicitColumns, count_known_names, resolve_columns
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.source_files import SourceFile

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")
UNSUPPORTED_WORKBOOK_EXTENSIONS = (".xls", ".ods")
MAX_WORKBOOK_BYTES = 512 << 20  # uncompressed
MAX_CSV_BYTES = 1 << 30
HEADER_SEARCH_LINE_COUNT = 30
UNCACHED_FORMULA = "#FORMULA!"  # stands for a formula whose result the workbook does not store

_BOOLEAN_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_SENTINEL = "\uffff"  # appended as a last line, which only an unclosed quote can consume
_IMAGE_EXTENSION = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})\b", re.I)


class Line(NamedTuple):
    number: int
    cells: list[str]
    has_open_quote: bool = False


class Sheet(NamedTuple):
    """A worksheet, or a CSV file, which has no `title`. A CSV file has one of the `parses` for each delimiter."""

    title: str
    parses: list[Iterator[Line]]


@dataclass(eq=False)
class Table:
    """A table whose columns have unique names.

    Attributes
    ----------
    name
        The file's name, followed by the worksheet's title if another worksheet has rows.
    title
        The worksheet's title in that case, and otherwise the file's stem.
    preamble
        The lines above the header.
    rows
        The lines below the header, except its repetitions. Each has at least as many cells as the header.
    """

    file: SourceFile
    name: str
    title: str
    preamble: list[Line]
    header_line: Line
    header: list[str]
    rows: list[Line]
    _columns: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_lines(cls, file: SourceFile, name: str, title: str, lines: Sequence[Line], header_index: int) -> Table:
        header_line = lines[header_index]
        header: list[str] = []
        for number, cell in enumerate(header_line.cells, start=1):
            header.append(cell if cell and cell not in header else f"{cell or 'column'} {number}")
        rows = [line for line in lines[header_index + 1 :] if line.cells != header_line.cells]
        for row in rows:
            row.cells.extend([""] * (len(header) - len(row.cells)))
        return cls(file, name, title, list(lines[:header_index]), header_line, header, rows)

    def move_header_above(self, line: Line, explicit: ExplicitColumns) -> Table:
        """Return this table with the best header above `line`, which has proved to be a row."""
        lines = [*self.preamble, self.header_line, *self.rows]
        if line is lines[0]:
            raise DermprepError(f"{self.name} has no header row. Add one, such as image,label,patient.")
        return Table.from_lines(
            self.file, self.name, self.title, lines, _find_header(lines[: lines.index(line)], explicit)
        )

    def get_column(self, name: str) -> list[str]:
        """Return a column's values, with "" for a missing one. The list is cached, and must not be modified."""
        if name not in self._columns:
            index = self.header.index(name)
            cells = [row.cells[index] for row in self.rows]
            cleaned = {cell: _clean_cell(cell) for cell in set(cells) if cell in MISSING_VALUES or cell[0] == "'"}
            self._columns[name] = [cleaned.get(cell, cell) for cell in cells] if cleaned else cells
        return self._columns[name]

    def format_location(self, row_index: int) -> str:
        return f"{self.name}, line {self.rows[row_index].number}"


def load_tables(file: SourceFile, explicit: ExplicitColumns) -> list[Table]:
    """Return a table for a CSV file, or for each worksheet that has content."""
    sheets = {sheet.title: lines for sheet in read_sheets(file) if (lines := _select_parse(sheet, explicit))}
    if not sheets:
        raise DermprepError(f"{file.name} is empty. Fill it in, or remove it.")
    tables = []
    for title, lines in sheets.items():
        _check_quotes(file, lines)
        has_other_sheets = any(len(other) > 1 or len(lines) == 1 for other in sheets.values() if other is not lines)
        stem = file.name.rpartition("/")[2].rpartition(".")[0]
        names = (f"{file.name} [{title}]", title) if has_other_sheets else (file.name, stem)
        tables.append(Table.from_lines(file, *names, lines, _find_header(lines[:HEADER_SEARCH_LINE_COUNT], explicit)))
    return tables


def load_label_table(file: SourceFile, schema: LabelSchema) -> Table:
    """Return the ids and labels of a CSV file in the format `schema`, as the columns ``image`` and ``label``."""
    (sheet,) = read_sheets(file)
    for lines in map(list, sheet.parses):
        if rows := list(_extract_labels(lines, schema)):
            _check_quotes(file, lines)
            return Table.from_lines(file, file.name, "", [Line(0, ["image", "label"]), *rows], 0)
    raise DermprepError(f"{file.name} has no diagnoses in this dataset's format. Replace or remove it.")


def read_sheets(file: SourceFile) -> list[Sheet]:
    """Return the sheets of `file`, without their blank lines."""
    name = file.name.lower()
    if name.endswith(UNSUPPORTED_WORKBOOK_EXTENSIONS):
        raise DermprepError(f"{file.name} has an unsupported workbook format. Save it as .xlsx or CSV.")
    if name.endswith(WORKBOOK_EXTENSIONS):
        return _read_workbook(file)
    _check_size(file.name, file.size, MAX_CSV_BYTES)
    text = decode_text(file.read_bytes()).replace("\ufeff", "").replace("\x1a", "")
    lines = io.StringIO(f"{text}\n{_SENTINEL}", newline="").readlines()
    return [Sheet("", [_parse_csv(lines, delimiter) for delimiter in ",;\t|"])]


def is_file_name(value: str) -> bool:
    return bool(re.search(r"\.[A-Za-z]{3,4}$|[/\\]\S+$", value))


@lru_cache(1024)
def parse_flag(value: str) -> bool | None:
    """Parse 1, 1.0, 1,0, true or yes, and their opposites. Returns None for anything else."""
    try:
        return {0.0: False, 1.0: True}.get(float(value.replace(",", ".")))
    except ValueError:
        return _BOOLEAN_WORDS.get(value.lower())


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise DermprepError(f"{name} holds {size >> 20} MiB, over the limit of {limit >> 20} MiB. Drop some columns.")


def _check_quotes(file: SourceFile, lines: Sequence[Line]) -> None:
    if unclosed := next((line for line in lines if line.has_open_quote), None):
        raise DermprepError(f"{file.name}, line {unclosed.number}: a quote is never closed. Close it, or delete it.")


def _extract_labels(lines: Sequence[Line], schema: LabelSchema) -> Iterator[Line]:
    """Yield the id and the label of each line that has an id, and values that `schema` maps to a label."""
    is_id = re.compile(schema.id_pattern, re.I).fullmatch
    header_indices: list[int] = []
    for number, cells, _ in lines:
        if image_id := next(filter(is_id, cells), None):
            indices = header_indices or [cells.index(image_id) + offset for offset in schema.columns.values()]
            values = [normalize_group_name(cells[index]) for index in indices if index < len(cells)]  # 1.0 becomes 1
            if label := schema.labels.get(",".join(values)):
                yield Line(number, [image_id, label])
        elif not header_indices:
            header_indices = list(map(cells.index, resolve_columns(cells, "+".join(schema.columns))))


def _parse_csv(lines: list[str], delimiter: str) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for raw_cells in reader:
            cells = list(map(str.strip, raw_cells))
            if any(cells) and cells != [_SENTINEL]:
                yield Line(number, cells, reader.line_num > number and _has_open_quote(cells, delimiter))
            number = reader.line_num + 1
    except csv.Error:  # a cell exceeds csv.field_size_limit()
        yield Line(number, [], has_open_quote=True)


def _has_open_quote(cells: list[str], delimiter: str) -> bool:
    """A quoted cell may span lines, but not reach the end of the file or contain another image's row."""
    separator = re.compile(re.escape(delimiter) + "(?! )")
    for cell in cells:
        for continuation in cell.splitlines()[1:]:
            is_row = len(separator.findall(continuation)) >= max(len(cells) - 1, 1)
            if continuation == _SENTINEL or is_row or _IMAGE_EXTENSION.search(continuation):
                return True
    return False


def _read_workbook(file: SourceFile) -> list[Sheet]:
    import openpyxl

    _check_size(file.name, file.size, MAX_WORKBOOK_BYTES)
    content = io.BytesIO(file.read_bytes())
    try:
        archive = zipfile.ZipFile(content)
        _check_size(file.name, sum(part.file_size for part in archive.infolist()), MAX_WORKBOOK_BYTES)
        # Read-only mode exposes neither merged ranges nor formulas. The full model does, but loads slowly.
        parts = (archive.read(name) for name in archive.namelist() if "worksheets/" in name)
        needs_full_model = any(re.search(rb"<(\w+:)?(mergeCell|f)[ >/]", part) for part in parts)
        full_model = openpyxl.load_workbook(content) if needs_full_model else None
        return [
            Sheet(sheet.title, [iter(_read_worksheet(sheet, full_model[sheet.title] if full_model else None))])
            for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        ]
    except DermprepError:
        raise
    except Exception as error:  # each of openpyxl's parsers raises its own exception types
        raise DermprepError(f"{file.name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from error


def _read_worksheet(sheet: Any, full_sheet: Any) -> list[Line]:
    """Return the cached values of `sheet`. `full_sheet`, if any, has its formulas and merged ranges."""
    sheet.reset_dimensions()  # some programs record a wrong size, and rows past it would be lost
    rows = []
    for row in sheet.iter_rows():
        rows.append([_format_value(cell.value) for cell in row])
        for index, cell in enumerate(row) if full_sheet is not None else ():
            # A cached empty string has the type "str". Padding cells have no coordinates.
            is_uncached = cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
            if is_uncached and full_sheet.cell(cell.row, cell.column).data_type == "f":
                rows[-1][index] = UNCACHED_FORMULA
    lines = {number: Line(number, cells) for number, cells in enumerate(rows, start=1) if any(cells)}
    for merged in full_sheet.merged_cells.ranges if full_sheet is not None else ():
        first = lines.get(merged.min_row)
        if first and merged.min_col <= len(first.cells):
            for line in filter(None, map(lines.get, range(merged.min_row + 1, merged.max_row + 1))):
                line.cells.extend([""] * (merged.min_col - len(line.cells)))
                line.cells[merged.min_col - 1] = first.cells[merged.min_col - 1]
    return list(lines.values())


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).strip()


def _clean_cell(cell: str) -> str:
    """An apostrophe that stops a spreadsheet from evaluating text is not part of the value."""
    if cell in MISSING_VALUES:
        return ""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _select_parse(sheet: Sheet, explicit: ExplicitColumns) -> list[Line]:
    """Return the lines under the delimiter that yields the most known column names, and then splits most lines."""

    def score_parse(head: list[Line]) -> tuple[tuple[int, int], int]:
        best_names = max((_count_names(line, explicit) for line in head), default=(0, 0))
        return best_names, sum(len(line.cells) > 1 for line in head)

    heads = [list(islice(parse, HEADER_SEARCH_LINE_COUNT)) for parse in sheet.parses]
    best = heads.index(max(heads, key=score_parse))
    return list(chain(heads[best], sheet.parses[best]))


def _count_names(line: Line, explicit: ExplicitColumns) -> tuple[int, int]:
    return sum(bool(resolve_columns(line.cells, names)) for names in explicit.values()), count_known_names(line.cells)


def _find_header(lines: Sequence[Line], explicit: ExplicitColumns) -> int:
    """Return the index of the line with the most known names, and then of the first widest one.

    A title may contain a known name, so a line that fills less than half of the usual width ranks last.
    """
    filled_counts = [sum(map(bool, line.cells)) for line in lines]
    usual_count = sorted(filled_counts)[len(lines) // 2]

    def score_line(index: int) -> tuple[object, ...]:
        explicit_count, known_count = _count_names(lines[index], explicit)
        is_wide = 2 * filled_counts[index] > usual_count
        width = max((number for number, cell in enumerate(lines[index].cells, start=1) if cell), default=0)
        return explicit_count, is_wide or known_count > 1, known_count, min(width, usual_count), -index

    return max(range(len(lines)), key=score_line)
