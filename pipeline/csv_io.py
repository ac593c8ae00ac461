"""Decoding and encoding CSV files for exchange with spreadsheet programs."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from dermprep.pipeline.filesystem import StrPath, write_atomically

# Matching is case-sensitive, because Nan and Na are personal names.
MISSING_VALUES = {
    *("", "-", "\\N"),
    *("NA", "na", "<NA>", "N/A", "n/a", "#N/A"),
    *("nan", "NaN", "NULL", "null", "None", "none", "NONE"),
}
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, UTF-16 or Windows-1252. Return "" if none of them applies."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # The library ranks cp1252 first for a table with only a few multi-byte UTF-8 characters.
    return str(max(matches, key=lambda match: match.encoding == "utf_8" and match.multi_byte_usage > 0, default=""))


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the result of `encode_csv` to `path` atomically."""
    write_atomically(path, encode_csv(header, rows))


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return the content of a CSV file, with `escape_csv_value` applied to every value."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([escape_csv_value(value) for value in row] for row in (header, *rows))
    text = buffer.getvalue()
    # Excel needs a byte-order mark to read UTF-8. ASCII files omit it, because many scripts do not expect one.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def escape_csv_value(value: object) -> object:
    """Quote a string that a spreadsheet would evaluate as a formula. Format a float to 9 digits, and NaN as ""."""
    if isinstance(value, str):
        is_formula = value.lstrip().startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER_PATTERN.fullmatch(value)
        return f"'{value}" if is_formula else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    return value
