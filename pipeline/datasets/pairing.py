"""The `Listing` of a source: its images paired with their masks by key, and the lookup of images by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from dermprep.pipeline.datasets.groups import ROW, get_group_keys
from dermprep.pipeline.datasets.names import DEFAULT_SPLIT_FRACTIONS
from dermprep.pipeline.datasets.spec import SourceSpec
from dermprep.pipeline.errors import InvalidImageError, format_truncated_list
from dermprep.pipeline.provenance.records import LOG_NAMES
from dermprep.pipeline.source_files import SourceFile, is_hidden

IMAGE_EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "heic", "heif")
FILE_ROLES = IMAGE_ROLE, MASK_ROLE, PREDICTION_ROLE = "image_file", "mask_file", "prediction"
NOT_AN_IMAGE = "not an image"

_IMAGE_EXTENSION = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})$")
_NUMERIC_ID = re.compile(r"'?0*(\d+)(?:[.,]0+)?")


class Entry(Struct, gc=False):
    """One image of a source.

    Attributes
    ----------
    masks
        Several masks are copies of one, or come from several annotators.
    split
        Empty if the source does not assign one.
    explicit_group_keys
        The key of each of its groups, if `group` alone does not determine them.
    path
        Its full key. `id` is a short form, which depends on the other images in the source.
    image_error, mask_error, table_error
        Why its image, masks or table rows cannot be used.
    predicted_mask
        A mask from ``dermprep predict``, which is used only for features.
    """

    id: str
    image: SourceFile
    masks: tuple[SourceFile, ...] = ()
    split: str = ""
    label: str = ""
    group: str = ""
    explicit_group_keys: tuple[str, ...] = ()
    path: str = ""
    image_error: str = ""
    mask_error: str = ""
    table_error: str = ""
    predicted_mask: SourceFile | None = None

    @property
    def error(self) -> str:
        """Why the image cannot be built, or ""."""
        return self.image_error or self.mask_error or self.table_error

    @property
    def group_keys(self) -> tuple[str, ...]:
        return get_group_keys(self.group, self.explicit_group_keys)

    @property
    def has_unreadable_annotation(self) -> bool:
        """Whether its masks are unknown, so that a stored mask must be kept."""
        return bool(self.mask_error) and not self.masks

    def get_files(self) -> dict[str, SourceFile]:
        """Return its files by role. Further masks are ``mask_file:2`` and so on."""
        files_by_role = {IMAGE_ROLE: self.image}
        for number, mask in enumerate(self.masks, start=1):
            files_by_role[MASK_ROLE if number == 1 else f"{MASK_ROLE}:{number}"] = mask
        if self.predicted_mask:
            files_by_role[PREDICTION_ROLE] = self.predicted_mask
        return files_by_role


@dataclass
class Listing:
    """The contents of a source. Each file belongs to an entry, or is ignored for a reason.

    Attributes
    ----------
    ignored
        The names of the unused files, by reason.
    provenance_logs
        The logs of the masks that `predict` wrote into the source.
    split_fractions
        How to divide the images that have no assigned split.
    metadata
        The table columns that have no role, each in the order of `entries`.
    notes
        Messages about what was read.
    signature
        The signature of the source's files. An image list has none, since its files may be anywhere.
    parsed_files
        The names of the tables and annotation files that were used.
    """

    entries: list[Entry] = field(default_factory=list)
    ignored: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    provenance_logs: list[SourceFile] = field(default_factory=list)
    split_fractions: Mapping[str, float] = field(default_factory=lambda: DEFAULT_SPLIT_FRACTIONS)
    metadata: dict[str, list[str]] = field(default_factory=dict)
    rows_without_image: list[str] = field(default_factory=list)
    images_without_row: list[str] = field(default_factory=list)
    spec: SourceSpec | None = None
    notes: list[str] = field(default_factory=list)
    signature: str = ""
    parsed_files: set[str] = field(default_factory=set)

    def filter_image_files(self, files: Iterable[SourceFile]) -> list[SourceFile]:
        """Return the `files` that may be images or masks, and record the others in `ignored`."""
        image_files = []
        for file in files:
            if is_provenance_log(file):
                self.provenance_logs.append(file)
            elif ".." in file.name.split("/"):
                self.ignored["the path leads outside its directory"].append(file.name)
            elif is_hidden(file.name):
                self.ignored["hidden or system file"].append(file.name)
            elif file.name.rpartition(".")[2].lower() not in IMAGE_EXTENSIONS:
                self.ignored[NOT_AN_IMAGE].append(file.name)
            else:
                image_files.append(file)
        return image_files

    def add_pairs(self, images: Iterable[tuple[str, Entry]], masks: Iterable[tuple[str, SourceFile]]) -> None:
        """Add an entry for each key in `images`, with the `masks` that have the same key."""
        entries_by_key = defaultdict(list)
        masks_by_key = defaultdict(list)
        for key, entry in images:
            entries_by_key[key].append(entry)
        for key, file in masks:
            masks_by_key[key].append(file)
        for key, entries in entries_by_key.items():
            entry = entries[0] if len(entries) == 1 else self._merge_duplicates(entries)
            entry.masks = tuple(self.drop_copies(masks_by_key.pop(key, [])))
            entry.image_error = entry.image_error or _describe_missing_file([entry.image])
            entry.mask_error = _describe_missing_file(entry.masks)
            self.entries.append(entry)
        for files in masks_by_key.values():
            self.ignored["a mask with no image"] += [file.name for file in files]
        self.entries.sort(key=lambda entry: entry.id)

    def drop_copies(self, files: list[SourceFile]) -> list[SourceFile]:
        """Keep one copy of a file that is both archived and extracted, or extracted twice."""
        if len(files) < 2:
            return files
        unique: list[SourceFile] = []
        for file in sorted(files, key=lambda file: file.member is not None):
            if any(_is_copy(file, other) for other in unique):
                self.ignored["a second copy"].append(file.name)
            else:
                unique.append(file)
        return unique

    def drop_masks(self, reason: str) -> None:
        """Remove the masks of all entries, and record them in `ignored` under `reason`."""
        for entry in self.entries:
            for mask in entry.masks:
                self.ignored[reason].append(mask.name)
            entry.masks = ()
            entry.mask_error = ""

    def _merge_duplicates(self, entries: list[Entry]) -> Entry:
        """Return one entry for `entries` that have the same key. It has an error unless they are one image."""
        files = self.drop_copies([entry.image for entry in entries])
        entry = next(entry for entry in entries if entry.image is files[0])
        if len(files) > 1:
            names = format_truncated_list([file.name for file in files])
            entry.image_error = f"it has {len(files)} images: {names}. Keep one."
        else:
            entry.image_error = merge_entries(entry, entries)
        return entry


class EntryLookup:
    """Finds the entries that a name in a table or an annotation file refers to. Each index is built on first use."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries

    def match_name(self, name: str) -> list[int]:
        """Return the indices of the entries that `name` could refer to.

        `name` may be an id or the end of a path. It may also end in a whole id, as a path on another machine does, or
        be a number whose leading zeros a spreadsheet has removed.
        """
        key = _normalize_path(name)
        indices = self._by_id.get(key) or self._by_suffix.get(key)
        for suffix in () if indices else iterate_path_suffixes(key):
            indices = indices or self._by_path.get(suffix) or self._by_id.get(suffix)
        if not indices and (number := _NUMERIC_ID.fullmatch(key)):
            indices = self._by_number.get(number[1])
        if indices and len(indices) > 1:
            exact = [i for i in indices if name in (self.entries[i].id, self.entries[i].image.name)]
            return exact or indices
        return indices or []

    def match_names(self, names: Sequence[str]) -> list[list[int]]:
        """Return the result of `match_name` for each of the `names` that one table or annotation file lists.

        A path through directories that the source does not have is matched by its file name, unless another of the
        `names` has the same one. It could otherwise be another patient's ``IMG_0001``.
        """
        matches = list(map(self.match_name, names))
        unmatched = [index for index, match in enumerate(matches) if not match and re.search(r"[/\\]", names[index])]
        paths_by_file_name = defaultdict(set)
        for path in map(_normalize_path, names if unmatched else ()):
            paths_by_file_name[path.rpartition("/")[2]].add(path)
        for index in unmatched:
            directory, _, file_name = _normalize_path(names[index]).rpartition("/")
            candidates = self._by_suffix.get(file_name, [])
            if len(paths_by_file_name[file_name]) == 1 and directory.rpartition("/")[2] not in self._id_directories:
                matches[index] = candidates
        return matches

    def match_suffix(self, path: str) -> list[int]:
        """Return the indices of the entries whose path or id ends in all of `path`."""
        return self._by_suffix.get(_normalize_path(path), [])

    @cached_property
    def _id_directories(self) -> set[str]:
        """The innermost directories that are part of ids, as those of patients are."""
        return {_normalize_path(entry.id).rpartition("/")[0].rpartition("/")[2] for entry in self.entries}

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return self._build_index(lambda entry: [_normalize_path(entry.id)])

    @cached_property
    def _by_path(self) -> dict[str, list[int]]:
        return self._build_index(lambda entry: [_normalize_path(entry.image.name)])

    @cached_property
    def _by_suffix(self) -> dict[str, list[int]]:
        return self._build_index(_list_suffix_keys)

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        return self._build_index(_list_numeric_keys)

    def _build_index(self, get_keys: Callable[[Entry], Iterable[str]]) -> dict[str, list[int]]:
        index = defaultdict(list)
        for i, entry in enumerate(self.entries):
            for key in get_keys(entry):
                index[key].append(i)
        return index


def is_provenance_log(file: SourceFile) -> bool:
    return file.name.endswith(LOG_NAMES)


def is_source_role(role: str) -> bool:
    return get_base_role(role) in (IMAGE_ROLE, MASK_ROLE)


def get_base_role(role: str) -> str:
    """Return `role` without its number, as an output names it among its dependencies."""
    return role.partition(":")[0]


def merge_entries(entry: Entry, entries: list[Entry]) -> str:
    """Fill in `entry` from the `entries` of the same image. Returns a description of their conflict, or ""."""
    if len(entries) == 1:
        return ""
    for name in ("split", "label", "group"):
        values = [getattr(other, name) for other in entries if getattr(other, name)]
        setattr(entry, name, getattr(entry, name) or next(iter(values), ""))
        if name != "group" and len({value.casefold() for value in values}) > 1:
            return f"it is listed with the {name}s {' and '.join(sorted(map(repr, set(values))))}. Keep one."
    key_sets = [{key for key in other.explicit_group_keys if not key.startswith(f"{ROW}:")} for other in entries]
    keys = set().union(*key_sets)
    entry.explicit_group_keys = tuple(dict.fromkeys(key for other in entries for key in other.explicit_group_keys))
    if len({key.partition(":")[0] for key in keys}) < len(keys) > max(map(len, key_sets)):
        return f"it is listed in the groups {' and '.join(sorted(keys))}. Keep one."
    return ""


def iterate_path_suffixes(path: str) -> Iterator[str]:
    """Yield ``a/b/c``, ``b/c`` and ``c``."""
    while path:
        yield path
        path = path.partition("/")[2]


def _describe_missing_file(files: Iterable[SourceFile]) -> str:
    for file in files:
        if file.is_missing:
            return f"{file.name} cannot be read (it does not exist). Restore or remove it."
    return ""


def _is_copy(file: SourceFile, other: SourceFile) -> bool:
    if file.name.rpartition("/")[2] != other.name.rpartition("/")[2]:
        return False
    if file == other or (file.member is not None and other.member is None):
        return True
    with suppress(InvalidImageError, OSError):
        return file.size == other.size and file.read_bytes() == other.read_bytes()
    return False


def _normalize_path(path: str) -> str:
    """Return `path` case-folded, in NFC form, with forward slashes and without an image extension."""
    folded = path.lower() if path.isascii() else unicodedata.normalize("NFC", path).casefold()
    return _IMAGE_EXTENSION.sub("", folded.replace("\\", "/").removeprefix("./"))


def _list_suffix_keys(entry: Entry) -> set[str]:
    path, image_id = _normalize_path(entry.image.name), _normalize_path(entry.id)
    return {*iterate_path_suffixes(path), *iterate_path_suffixes(image_id)}


def _list_numeric_keys(entry: Entry) -> list[str]:
    number = _NUMERIC_ID.fullmatch(entry.id.rpartition("/")[2])
    return [number[1]] if number else []
