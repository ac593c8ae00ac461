"""How a source is to be read: the user's options, and the `SourceSpec` that detection derives from them.

Both are plain data. Readers follow the spec, a dry run prints it, and the store records it.
"""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.masks.spec import LESION_CLASSES, MaskClasses

NONE = "none"  # as the value of `table`, or of a role in `columns`
UNANNOTATED_CHOICES = ("skip", "empty")
BLANK_GROUP_CHOICES = ("previous", "ungrouped")
_ROLES = ("image", "mask", "split", "label", "group", "patient", "lesion")

BlankPolicy = Literal["previous", "same split", "ungrouped", "unresolved"]
JoinType = Literal["image", "path", "column"]
MaskEncoding = Literal["binary", "index", "color"]


class SourceOptions(Struct, frozen=True, kw_only=True):
    """The build options that affect how a source is read. None leaves the choice to detection."""

    group_by: str | None = None
    table: str | None = None  # relative to the source, if it is inside it
    columns: str | None = None
    lesion: str | None = None
    classes: str | None = None
    annotator: str | None = None
    unannotated: str | None = None
    blank_groups: str | None = None


def parse_columns(text: str | None) -> dict[str, str]:
    """Parse the `columns` option, such as ``image=A,label=B``."""
    explicit: dict[str, str] = {}
    for part in re.split(r",(?=\s*\w+\s*=)", text) if text else ():
        role, _, name = (token.strip() for token in part.partition("="))
        if role.lower() not in _ROLES or not name:
            raise DermprepError(
                f"`columns={text!r}` is invalid at {part!r}. "
                f"Write it as image=A,label=B,group=C, with any of {', '.join(_ROLES)}."
            )
        explicit[role.lower()] = "+".join(filter(None, [explicit.get(role.lower()), name]))
    return explicit


class GroupColumn(Struct, omit_defaults=True):
    """A column whose equal values keep images in one split.

    Attributes
    ----------
    name
        The column's name.
    namespace
        The prefix of its group keys, so that patient 7 is not lesion 7.
    blanks
        What a blank cell means. ``previous``: the value above it. ``same split``: no group, but the split of the value
        above it. ``ungrouped``: no group. ``unresolved``: detection cannot tell, and validation refuses the source.
    scope
        The patient column, if this column's numbering restarts for each patient. It then groups only the rows that
        have no patient.
    """

    name: str
    namespace: str
    blanks: BlankPolicy = "ungrouped"
    scope: str = ""


class TableSpec(Struct, omit_defaults=True, kw_only=True):
    """The role of each column of one CSV file or worksheet. Columns with no role are stored as metadata.

    Attributes
    ----------
    join, keys
        How a row finds its images. ``image``: each of the `keys` columns names an image. ``path``: the key is a
        directory or the start of a file name. ``column``: an earlier table has the same values in the `keys` columns.
    split_flags
        The split that each boolean column, such as ``is_test``, stands for.
    default_split
        The split that the table's name gives, as ``train.csv`` does.
    labels, label_flags
        Columns of diagnoses in order of precedence, or one boolean column for each diagnosis.
    ambiguous_identifiers
        Columns that may or may not identify patients. Validation refuses a source that has any.
    notes
        Why a column does not have the role that its name suggests.
    """

    name: str
    header_line: int
    join: JoinType
    keys: list[str]
    mask: str = ""
    split: str = ""
    split_flags: dict[str, str] = {}
    default_split: str = ""
    labels: list[str] = []
    label_flags: list[str] = []
    groups: list[GroupColumn] = []
    metadata: list[str] = []
    ambiguous_identifiers: list[str] = []
    notes: list[str] = []

    def format_roles(self) -> str:
        """Return the roles in the syntax of the `columns` option."""
        roles = {
            "image" if self.join == "image" else "key": self.keys,
            "mask": [self.mask],
            "split": [self.split, *self.split_flags],
            "label": self.labels + self.label_flags,
            "group": [column.name for column in self.groups],
        }
        text = ", ".join(f"{role}={'+'.join(filter(None, names))}" for role, names in roles.items() if any(names))
        text += f"; keeping {format_truncated_list(self.metadata, 8)}" if self.metadata else ""
        return f"Table {self.name}: {text}".replace("\n", " ")


class LabelSchema(Struct, frozen=True, kw_only=True):
    """The format of a public dataset's label table, which is declared instead of detected.

    Attributes
    ----------
    file_pattern
        Matches the end of the table's file name.
    id_pattern
        Matches an image id. Lines without one, such as a legend, are not rows.
    columns
        The name of each label column, and its offset from the id column in a table that lacks those names.
    labels
        The label for each combination of values in `columns`, which are case-folded and comma-separated.
    """

    file_pattern: str
    id_pattern: str
    columns: Mapping[str, int]
    labels: Mapping[str, str]


class ClassMap(Struct, omit_defaults=True, kw_only=True):
    """The meaning of every annotation class and mask value in a source. Class names are case-folded.

    Attributes
    ----------
    lesion, other, background, ignore
        Class names. Only `lesion` classes are foreground.
    encoding
        How mask images store classes. A ``binary`` mask has two values, and is thresholded at half its range.
    class_files
        For each file that lists classes, such as nnU-Net's ``dataset.json``, the pixel values of each class name.
    ignore_255
        Whether index 255 is ignore, as in Pascal VOC and MMSegmentation.
    classes_are_labels
        Whether the lesion classes are diagnoses, so that an image's class is also its label.
    selected
        The `lesion` classes that the `classes` option keeps apart, in the order of `MaskClasses.names`.
    """

    lesion: list[str] = []
    other: list[str] = []
    background: list[str] = []
    ignore: list[str] = []
    encoding: MaskEncoding = "binary"
    class_files: dict[str, dict[str, list[str]]] = {}
    ignore_255: bool = False
    classes_are_labels: bool = False
    selected: list[str] = []

    @property
    def class_indices(self) -> dict[str, int]:
        """The index in `MaskClasses.names` of each `lesion` class."""
        return {name: index for index, name in enumerate(self.selected)} or dict.fromkeys(self.lesion, 0)

    def format_classes(self) -> str:
        roles = {
            "lesion": [] if self.selected else self.lesion,
            "not lesion": [] if self.selected else self.other,
            "background": self.background + (self.other if self.selected else []),
            "ignore": self.ignore + ["255"] * self.ignore_255,
        }
        parts = [f"{role}={format_truncated_list(names, 8)}" for role, names in roles.items() if names]
        if self.encoding != "binary":
            parts.append(
                f"masks store a class {self.encoding}"
                + f", from {format_truncated_list(self.class_files, 2)}" * bool(self.class_files)
            )
        return "; ".join(parts)


class SourceSpec(Struct, omit_defaults=True, kw_only=True):
    """Everything that detection decided about a source.

    Attributes
    ----------
    layout
        A public dataset's name, ``folder``, or ``manifest`` for an image list.
    group_pattern
        A regular expression that finds the patient in an image's path, or ``folder`` or ``name``.
    label_directory
        The index of the directory that names an image's class, among those that name no split or role.
    unannotated
        Whether an image that an annotation file lists with no shape has no mask (``skip``) or an empty one.
    mask_classes
        The classes that the `classes` option selects. Without it, `LESION_CLASSES` if the masks can have ignore pixels.
    """

    layout: str
    tables: list[TableSpec] = []
    class_map: ClassMap | None = None
    group_pattern: str = ""
    label_directory: int | None = None
    annotation_formats: list[str] = []
    unannotated: str = "skip"
    mask_classes: MaskClasses | None = None

    def format_lines(self) -> list[str]:
        """Return the decisions that a user should check, one on each line."""
        lines = []
        for table in self.tables:
            lines += [table.format_roles(), *(f"  {note}" for note in table.notes)]
        if self.group_pattern:
            lines.append(f"Groups: from paths, by {self.group_pattern}")
        if self.label_directory is not None:
            lines.append("Labels: from directory names")
        if self.annotation_formats:
            lines.append(f"Annotations: {', '.join(self.annotation_formats)}; unannotated={self.unannotated}")
        if self.mask_classes and self.mask_classes != LESION_CLASSES:
            relation = "overlapping" if self.mask_classes.overlap else "exclusive"
            lines.append(f"Mask classes ({relation}): {', '.join(self.mask_classes.names)}")
        if self.class_map and (classes := self.class_map.format_classes()):
            lines.append(f"Classes: {classes}")
        return lines
