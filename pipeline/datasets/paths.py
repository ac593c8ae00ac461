"""Parsing the paths in a source directory into roles, ids, splits, labels and groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from dermprep.pipeline.datasets.groups import PATIENT, get_group_key
from dermprep.pipeline.datasets.names import (
    SPLIT_ALIASES,
    detect_splits,
    is_diagnosis_name,
    parse_split_name,
    tokenize_name,
)
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.datasets.spec import NONE, SourceOptions, SourceSpec, parse_columns
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.source_files import SourceFile

INNERMOST_DIRECTORY = -1  # as `SourceSpec.label_directory`
PATIENT_IDS = "patient ids"  # as `SourceSpec.group_pattern`

_IMAGE_DIRECTORY = re.compile(r"images?|imgs?|photos?")
_MASK_DIRECTORY = re.compile(
    r"(binary|lesion|skin|manual|expert|gt|groundtruth|seg|segmentation)*"
    r"(mask|label|labelmap|gt|groundtruth|truth|seg|segmentation|annotation|outline|contour|delineation)s?(png)?"
)
_ANNOTATOR_DIRECTORY = re.compile(r"masks[_ -].+|(annotator|rater|reader|observer|expert)[_ -]?(\d+|[a-z])", re.I)

# Substitutions that turn other tools' layouts into ``images/`` and ``masks/``. Each matches at a directory's start.
_LAYOUT_SUBSTITUTIONS = {
    # nnU-Net
    r"imagesTr/(.+?)(?:_0000)?(\.\w+)$": r"train/images/\1\2",
    r"imagesTs/(.+?)(?:_0000)?(\.\w+)$": r"test/images/\1\2",
    r"labelsTr/": "train/masks/",
    r"labelsTs/": "test/masks/",
    # Pascal VOC and CVAT
    r"JPEGImages/": "images/",
    r"SegmentationClass(?:PNG)?/": "masks/",
    # MMSegmentation
    r"img_dir/": "images/",
    r"ann_dir/": "masks/",
    # Kaggle's PH2
    r"(train|val|test)_?x/": r"\1/images/",
    r"(train|val|test)_?y/Y_": r"\1/masks/X_",
    r"(train|val|test)_?y/": r"\1/masks/",
}
_TOOL_DIRECTORY = re.compile(
    r"(images|labels)T[rs]|JPEGImages|Segmentation\w+|(img|ann)_dir|(train|val|test)_?[xy]", re.I
)
_TRAIN_DIRECTORY = re.compile(r"(?<![^/])train/(?=images/|masks/)", re.I)

_PATIENT_ID = re.compile(r"(?:^|[/_ -])((?:patient|subject|participant|pat)[_ -]?\d+(?=[/_ -])|p\d+(?=/))", re.I)
_ROBOFLOW_COPY = re.compile(r"([^/]+?)(_[a-z]{3,4})?\.rf\.\w{16,}$", re.I)


class ParsedPath(Struct, frozen=True, gc=False):
    """The parts of ``<parents>/<images or masks>/<name>.<extension>``.

    Attributes
    ----------
    role
        ``image``, ``mask``, or "" if no directory gives one.
    name
        The path below the role directory, without its extension.
    split_directory
        The directory that gave `split`.
    """

    role: str
    parents: tuple[str, ...]
    name: str
    split: str
    split_directory: str

    @property
    def key(self) -> str:
        """The path without its role directory and extension, which an image shares with its mask."""
        return self.create_key(self.name)

    @property
    def custom_directories(self) -> list[str]:
        """The directories that name neither a split nor a role."""
        return [name for name in (*self.parents, *self.name.split("/")[:-1]) if not self.is_split_directory(name)]

    def create_key(self, name: str) -> str:
        """Return the key of the file `name` under the same `parents`."""
        return "/".join([*self.parents, name]) if self.parents else name

    def is_split_directory(self, name: str) -> bool:
        return name == self.split_directory or name.lower() in SPLIT_ALIASES


def parse_paths(paths: Sequence[str]) -> list[ParsedPath]:
    """Parse the `paths` of one source. Whether a directory names a split depends on the other directories."""
    directories = {path.rpartition("/")[0] for path in paths}
    names = {name for directory in directories for name in directory.split("/")}
    splits = detect_splits(names)
    splits |= {name: SPLIT_ALIASES[word.lower()] for name in names if (word := _parse_role(name)[1])}
    prefixes = {directory: _parse_directory(directory, splits) for directory in directories}
    parsed = []
    for path in paths:
        directory, _, file_name = path.rpartition("/")
        prefix = prefixes[directory]
        name = prefix.name + (file_name.rpartition(".")[0] or file_name)
        parsed.append(ParsedPath(prefix.role, prefix.parents, name, prefix.split, prefix.split_directory))
    return parsed


def parse_file_paths(files: Sequence[SourceFile], root_name: str) -> list[ParsedPath]:
    """Parse the paths of `files` in a directory named `root_name`, which may have another tool's layout."""
    prefix = "" if _parse_role(root_name)[0] else f"{root_name}/"
    return parse_paths(_normalize_layout([file.name.removeprefix(prefix) for file in files]))


def assign_image_ids(paths: Sequence[ParsedPath]) -> list[str]:
    """Return each path's `name`, or its `key` if the same name occurs under other parents."""
    name_counts = Counter(name for _, name in {(path.parents, path.name) for path in paths})
    return [path.key if name_counts[path.name] > 1 else path.name for path in paths]


def detect_label_directory(paths: Collection[ParsedPath]) -> int | None:
    """Return the index of the level in `custom_directories` that names classes, if any does.

    A level does if half of its names are diagnoses, or if every split has the same ones. Patient directories do not.
    """
    for index in range(max((len(path.custom_directories) for path in paths), default=0)):
        names_by_split: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            names_by_split[path.split].update(filter(None, [get_directory_label(path, index)]))
        names = set().union(*names_by_split.values())
        are_diagnoses = names == {"0", "1"} or 2 * sum(map(is_diagnosis_name, names)) >= len(names)
        are_shared = len(names_by_split) > 1 and all(x == names for x in names_by_split.values())
        if len(names) > 1 and (are_diagnoses or are_shared):
            return index
    return None


def get_directory_label(path: ParsedPath, index: int) -> str:
    directories = path.custom_directories
    return directories[index] if -len(directories) <= index < len(directories) else ""


def extract_group(path: ParsedPath, group_by: str | None) -> str:
    """Return the patient that the `group_by` option finds in `path`, or "" if the option is None."""
    if group_by is None:
        return ""
    *directories, stem = path.name.split("/")
    if group_by == "folder":
        group = next(
            (name for name in (*directories, *reversed(path.parents)) if not path.is_split_directory(name)), ""
        )
    elif group_by == "name":  # up to the first part with a digit, excluding the last part; or else the first part
        match = re.match(r"\D*\d[^_ -]*(?=[_ -])", stem) or re.match(r"[^_ -]+", stem)
        group = match[0] if match else ""
    else:
        try:
            match = re.search(group_by, path.key)
        except re.error as error:
            raise DermprepError(
                f"`group_by={group_by!r}` is not folder, name or a valid regular expression: {error}."
            ) from error
        group = (match[1] if match.re.groups else match[0]) if match else ""
    if not group:
        raise DermprepError(
            f"`group_by={group_by!r}` finds no patient in {path.name}. Rename it, or use a CSV manifest."
        )
    return group


def detect_group_pattern(paths: Sequence[str], spec: SourceSpec, options: SourceOptions) -> str:
    """Return the `group_by` option; or `PATIENT_IDS` if most `paths` have one, and nothing else names patients."""
    has_patient_column = any(column.namespace == PATIENT for table in spec.tables for column in table.groups)
    if options.group_by or has_patient_column or NONE in map(parse_columns(options.columns).get, ("group", PATIENT)):
        return options.group_by or ""
    sample = sample_evenly(paths, 100)
    return PATIENT_IDS if 2 * sum(bool(_PATIENT_ID.search(path)) for path in sample) > len(sample) else ""


def apply_path_groups(entries: Sequence[Entry], spec: SourceSpec) -> None:
    """Add the groups that need no option: patient ids such as ``patient_07/``, and Roboflow's augmented copies."""
    if spec.group_pattern == PATIENT_IDS:
        _group_by_patient_ids(entries)
    _group_augmented_copies(entries)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> Sequence[Item]:
    return items[:: -(-len(items) // max_count) or 1]


def _normalize_layout(paths: Sequence[str]) -> Sequence[str]:
    """Return `paths` with other tools' directories renamed to ``images`` and ``masks``."""
    directories = {path.rpartition("/")[0] for path in paths}
    if not any(_TOOL_DIRECTORY.fullmatch(name) for directory in directories for name in directory.split("/")):
        return paths
    pairs = [(path, _substitute_tool_directories(path)) for path in paths]
    changed = [old for old, new in pairs if old != new]
    if changed and all(re.search(r"train_?[xy]/", path, re.I) for path in changed):  # Kaggle's PH2 has no splits
        return [old if old == new else _TRAIN_DIRECTORY.sub("", new) for old, new in pairs]
    return [new for _, new in pairs]


def _substitute_tool_directories(path: str) -> str:
    for pattern, replacement in _LAYOUT_SUBSTITUTIONS.items():
        path = re.sub(rf"(?<![^/]){pattern}", replacement, path, flags=re.I)
    return path


def _parse_directory(directory: str, splits: Mapping[str, str]) -> ParsedPath:
    """Return the parsed path of a file in `directory` whose name is empty. `splits` is by directory name."""
    names = directory.split("/") if directory else []
    if len(names) > 1 and names[0] == names[1]:  # an archive that was extracted into a directory of the same name
        del names[0]
    # In TestData/train/ the exact name takes precedence. Among equally exact names, the outer one does.
    split_directory = min(
        (name for name in names if name in splits),
        key=lambda name: (name.lower() not in SPLIT_ALIASES, not parse_split_name(name)),
        default="",
    )
    roles = [_parse_role(name) for name in names]
    index = next((i for i, (role, _) in enumerate(roles) if role), None)
    if index is None:
        role = ""
        parents = []
        children = names
    else:
        while index + 1 < len(roles) and roles[index + 1][0]:  # images/images, or images/masks
            del names[index], roles[index]
        role = roles[index][0]
        parents = [*names[:index], *filter(None, [roles[index][1]])]
        children = names[index + 1 :]
    return ParsedPath(role, tuple(parents), "/".join([*children, ""]), splits.get(split_directory, ""), split_directory)


@lru_cache(4096)
def _parse_role(name: str) -> tuple[str, str]:
    """Return the role of a directory such as ``images`` or ``train_masks``, and the split word in its `name`."""
    words = tokenize_name(name)
    remainder = "".join(word for word in words if word not in SPLIT_ALIASES)
    split_word = next((word for word in words if word in SPLIT_ALIASES), "")
    for role, pattern in (("mask", _MASK_DIRECTORY), ("image", _IMAGE_DIRECTORY)):
        if pattern.fullmatch(remainder):
            start = name.lower().find(split_word)
            return role, name[start : start + len(split_word)]
    return "mask" if _ANNOTATOR_DIRECTORY.fullmatch(name) else "", ""


def _group_by_patient_ids(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if match := _PATIENT_ID.search(entry.image.name):
            entry.explicit_group_keys = (get_group_key(PATIENT, match[1]), *entry.explicit_group_keys)
            entry.group = match[1]


def _group_augmented_copies(entries: Sequence[Entry]) -> None:
    """Roboflow names each copy of ``x.jpg`` ``x_jpg.rf.<hash>.jpg``. Stores record the namespace ``photograph``."""
    for entry in entries:
        if ".rf." in entry.image.name and (match := _ROBOFLOW_COPY.search(entry.image.name.rpartition(".")[0])):
            entry.explicit_group_keys = (*entry.group_keys, get_group_key("photograph", match[1]))
            entry.group = entry.group or match[1]
