"""Overlapping classes with one binary mask each, named as in ISIC 2018 Task 2: ``<image>_attribute_<class>.png``."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dermprep.pipeline.datasets.class_selection import select_named_classes
from dermprep.pipeline.datasets.pairing import Entry, EntryLookup, Listing
from dermprep.pipeline.datasets.paths import parse_file_paths
from dermprep.pipeline.datasets.spec import ClassMap
from dermprep.pipeline.errors import format_truncated_list
from dermprep.pipeline.masks.spec import ALL_CLASSES, ClassEncoding, MaskClasses
from dermprep.pipeline.source_files import SourceFile, is_hidden

_ATTRIBUTE_FILE = re.compile(r"(?P<image>.*[^/])_attribute_(?P<name>[^/]+)\.png", re.I)


class AttributeFile(NamedTuple):
    """The mask `file` of the class `name`. `image_path` is its path without the suffix."""

    file: SourceFile
    image_path: str
    name: str


def find_attribute_files(files: Iterable[SourceFile]) -> list[AttributeFile]:
    matches = ((file, _ATTRIBUTE_FILE.fullmatch(file.name)) for file in files if not is_hidden(file.name))
    return [AttributeFile(file, match["image"], match["name"]) for file, match in matches if match]


def detect_attribute_classes(option: str, attributes: Sequence[AttributeFile]) -> tuple[ClassMap, MaskClasses]:
    """Return the classes of `attributes` that the `classes` option `option` selects."""
    spellings = {attribute.name.casefold(): attribute.name for attribute in attributes}
    selection = select_named_classes(option, dict.fromkeys(spellings, ()), spellings)
    other = sorted(spellings.keys() - selection)
    class_map = ClassMap(lesion=sorted(selection), other=other, selected=list(selection))
    return class_map, MaskClasses(tuple(selection.values()), overlap=True)


def attach_attributes(
    listing: Listing, attributes: Sequence[AttributeFile], class_map: ClassMap, root_name: str
) -> None:
    """Replace the masks of each entry of `listing`, a directory named `root_name`, with its `attributes`."""
    listing.drop_masks("not an attribute mask, which `classes=` selects")
    class_indices = class_map.class_indices
    class_index_by_file: dict[int, dict[SourceFile, int]] = defaultdict(dict)  # by entry index
    for attribute, indices in zip(attributes, _match_images(listing.entries, attributes, root_name), strict=True):
        name = attribute.file.name
        if attribute.name.casefold() not in class_indices:
            listing.ignored["an attribute that `classes=` does not list"].append(name)
        elif len(indices) == 1:
            class_index_by_file[indices[0]][attribute.file] = class_indices[attribute.name.casefold()]
        else:
            listing.ignored["a mask that fits several images" if indices else "a mask with no image"].append(name)
            images = format_truncated_list([listing.entries[index].image.name for index in indices], 3)
            for index in indices:
                listing.entries[index].mask_error = f"{name} could be the mask of {images}. Move it beside its image."
    for index, layers in class_index_by_file.items():
        files = listing.drop_copies(list(layers))
        has_annotators = len({layers[file] for file in files}) < len(files)  # each then has a directory
        listing.entries[index].masks = tuple(
            file.attach_encoding(
                ClassEncoding(
                    lesion_values=ALL_CLASSES,
                    layer_group=posixpath.dirname(file.name) + "/" if has_annotators else "attributes",
                    layer_class_index=layers[file],
                    is_partial=True,
                )
            )
            for file in files
        )


def _match_images(entries: Sequence[Entry], attributes: Sequence[AttributeFile], root_name: str) -> list[list[int]]:
    """Return the indices of the `entries` that each of `attributes` could belong to: by path, or else by stem.

    If other attributes pair by path, one in a subdirectory belongs to a missing image of that subdirectory.
    """
    indices_by_key = {entry.path: [index] for index, entry in enumerate(entries)}
    paths = parse_file_paths([SourceFile(f"{attribute.image_path}.png", "") for attribute in attributes], root_name)
    lookup = EntryLookup(entries)
    pairs_by_path = any(path.key in indices_by_key for path in paths)
    matches = []
    for attribute, path in zip(attributes, paths, strict=True):
        indices = indices_by_key.get(path.key, [])
        if not indices and not (pairs_by_path and path.custom_directories):
            indices = lookup.match_suffix(posixpath.basename(attribute.image_path))
        matches.append([index for index in indices if not path.split or entries[index].split in ("", path.split)])
    return matches
