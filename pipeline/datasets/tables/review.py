"""Reading the decisions that ``review.html`` saves. They identify an image and its mask by digest, never by name."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from dermprep.pipeline.datasets.tables.columns import ExplicitColumns, resolve_columns
from dermprep.pipeline.datasets.tables.parsing import Table, load_tables
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.source_files import locate_file

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
IMAGE_DIGEST_COLUMN = "image_digest"
REVIEW_COLUMNS = ("id", "decision", *BOX_COLUMNS, IMAGE_DIGEST_COLUMN, "mask_digest")
DECISIONS = ACCEPTED, REJECTED, UNDECIDED = "accepted", "rejected", "undecided"

_DECISION_COLUMNS = "+".join(name for name in REVIEW_COLUMNS if name not in BOX_COLUMNS)
_DIGEST_PREFIX = "xxh3:"  # without it, a spreadsheet would convert a digest such as 12e45 to a number
_DIGEST_PATTERN = re.compile(rf"\b{_DIGEST_PREFIX}([0-9a-f]{{16}})\b")


class MaskKey(NamedTuple):
    """Identifies one predicted mask of one image file."""

    image_digest: str
    mask_digest: str


class Decision(NamedTuple):
    """The row of one image. `value` is one of `DECISIONS`. A mask with several classes has several `mask_digests`."""

    image_id: str
    value: str
    image_digest: str
    mask_digests: tuple[str, ...]


def format_digests(digests: Sequence[str]) -> str:
    """Return the value of a digest column."""
    return " ".join(_DIGEST_PREFIX + digest for digest in digests)


def parse_digests(value: str) -> tuple[str, ...]:
    """The inverse of `format_digests`."""
    return tuple(_DIGEST_PATTERN.findall(value.lower()))


def is_review_table(table: Table) -> bool:
    return bool(resolve_columns(table.header, _DECISION_COLUMNS))


def load_option_tables(keyword: str, path: StrPath, columns: ExplicitColumns) -> list[Table]:
    """Return the tables in the file `path`, the argument for `keyword`. `columns` helps to find their headers."""
    location = resolve_location(path)
    file = locate_file(location, posixpath.basename(location))
    if file.is_missing:
        raise DermprepError(f"`{keyword}={str(path)!r}` is not a file. Check the path.")
    return load_tables(file, columns)


def read_decisions(path: StrPath) -> list[Decision]:
    """Return the decision for each mask in the table at `path`. Raises if any row is invalid."""
    tables = list(filter(is_review_table, load_option_tables("review", path, {"review": _DECISION_COLUMNS})))
    if not tables:
        raise DermprepError(
            f"`review={str(path)!r}` must have the columns {_DECISION_COLUMNS.replace('+', ', ')}. "
            "Pass the file that review.html saves."
        )
    decisions: dict[Decision, Decision] = {}  # by the decision without its value. An image has a row for each box
    for table in tables:
        for location, decision in _parse_rows(table):
            earlier = decisions.setdefault(decision._replace(value=""), decision)
            if earlier != decision:
                raise DermprepError(
                    f"{location}: {decision.image_id} is {decision.value} here, and {earlier.value} above. Keep one."
                )
    return list(decisions.values())


def apply_decisions(accepted_masks: Collection[MaskKey], decisions: Sequence[Decision]) -> set[MaskKey]:
    """Return `accepted_masks` with the `decisions` applied. A mask that has none keeps its state.

    If identical copies of an image have different decisions, a rejection overrides an acceptance.
    """
    keys: dict[str, set[MaskKey]] = {value: set() for value in DECISIONS}
    for decision in decisions:
        keys[decision.value].update(MaskKey(decision.image_digest, digest) for digest in decision.mask_digests)
    return ((set(accepted_masks) - keys[UNDECIDED]) | keys[ACCEPTED]) - keys[REJECTED]


def format_decision_counts(decisions: Sequence[Decision]) -> str:
    counts = Counter(decision.value for decision in decisions)
    return ", ".join(f"{counts[value]} {value}" for value in DECISIONS)


def _parse_rows(table: Table) -> Iterator[tuple[str, Decision]]:
    """Yield the location and the decision of each row."""
    columns = map(table.get_column, resolve_columns(table.header, _DECISION_COLUMNS))
    for index, (image_id, text, image_text, mask_text) in enumerate(zip(*columns, strict=True)):
        location = table.format_location(index)
        value = text.lower() or UNDECIDED
        image_digests, mask_digests = parse_digests(image_text), parse_digests(mask_text)
        if value not in DECISIONS:
            raise DermprepError(f"{location}: the decision {text!r} must be {', '.join(DECISIONS)} or blank.")
        if image_digests and mask_digests:
            yield location, Decision(image_id, value, image_digests[0], mask_digests)
        elif value != UNDECIDED:
            raise DermprepError(
                f"{location}: {image_id} lacks a valid image_digest or mask_digest. Save the file from review.html."
            )
