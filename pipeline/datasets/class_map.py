"""The one `ClassMap` of a source: which annotation classes and mask values are lesion, background and ignore."""

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations

from dermprep.pipeline.datasets.attributes import detect_attribute_classes
from dermprep.pipeline.datasets.class_selection import Classes, detect_value_classes, select_named_classes
from dermprep.pipeline.datasets.directories import CLASS_MASK_DIRECTORY, DECODE_SAMPLE_SIZE
from dermprep.pipeline.datasets.discovery import SourceContents
from dermprep.pipeline.datasets.names import is_diagnosis_name
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.datasets.paths import sample_evenly
from dermprep.pipeline.datasets.spec import ClassMap, SourceOptions
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.masks.spec import (
    ALL_CLASSES,
    BACKGROUND_NAMES,
    BLACK_VALUES,
    IGNORE_INDEX,
    IGNORE_NAMES,
    LESION_CLASSES,
    MAX_CLASS_COUNT,
    POLARITIES,
    ClassEncoding,
    MaskClasses,
    has_class_names,
    parse_lesion_values,
)
from dermprep.pipeline.source_files import SourceFile

MAX_MASK_SAMPLE_SIZE = 32  # blank masks say nothing of the encoding, so more than `DECODE_SAMPLE_SIZE` may be needed

_NON_LESION_WORDS = ("normal", "healthy", "control", "other")
_CLASS_INDICES = frozenset(map(str, range(1, MAX_CLASS_COUNT)))


def detect_classes(contents: SourceContents, options: SourceOptions) -> tuple[ClassMap | None, MaskClasses | None]:
    """Return `SourceSpec.class_map` and `SourceSpec.mask_classes`.

    Without the `classes` option, only a source with annotation files, class lists or a class mask layout has a map.
    """
    masks = [mask for entry in contents.listing.entries for mask in entry.masks]
    if options.classes is not None:
        return _detect_selected_classes(contents, [*masks, *contents.listed_masks.values()], options.classes)
    class_map = _detect_lesion_classes(contents, masks, options.lesion)
    return class_map, LESION_CLASSES if class_map and _can_ignore_pixels(contents, class_map) else None


def select_lesion_classes(candidates: Classes, lesion: str | None, known: Classes | None = None) -> list[str]:
    """Return the names of the classes that the option `lesion` selects among `known`.

    Without the option, `candidates` must be one class, or all be diagnoses of lesions.
    """
    names = sorted(candidates)
    if not names:
        if has_class_names(lesion):
            raise DermprepError(
                f"`lesion={lesion!r}` is not dark, bright, auto, or values and colors such as 1,2 or red or '#ff0000'. "
                "This source names no classes."
            )
        return []
    if lesion is None or lesion in POLARITIES:
        are_diagnoses = all(
            is_diagnosis_name(name) and not any(word in name for word in _NON_LESION_WORDS) for name in names
        )
        if len(names) > 1 and not are_diagnoses:
            raise DermprepError(
                f"The annotations have several classes: {format_truncated_list(names, 12)}. "
                f"Select the lesion classes with `lesion='NAME,NAME'` or `lesion={ALL_CLASSES!r}`, "
                f"or keep them apart with `classes='NAME,NAME'` or `classes={ALL_CLASSES!r}`."
            )
        return names
    known = known or candidates
    selected = set()
    for word in [lesion.strip().casefold()] if lesion.strip().casefold() in known else _split_lesion_option(lesion):
        matches = [word] if word in known else [name for name, values in known.items() if word in values]
        if word == ALL_CLASSES and not matches:
            matches = [
                *names,
                *(name for name in known if name not in BACKGROUND_NAMES | IGNORE_NAMES and "0" not in known[name]),
            ]
        if not matches:
            raise DermprepError(
                f"The annotations have no class {word!r}. Set `lesion=` to some of {format_truncated_list(names, 12)}."
            )
        selected.update(matches)
    return sorted(selected)


def _detect_lesion_classes(
    contents: SourceContents, masks: Sequence[SourceFile], lesion: str | None
) -> ClassMap | None:
    has_class_layout = not contents.layout and any(
        CLASS_MASK_DIRECTORY.search(mask.name) for mask in sample_evenly(masks, 1000)
    )
    class_map, classes, box_classes = _collect_classes(contents, lesion)
    if class_map.other:
        candidates = {name: classes[name] for name in class_map.other}
        _set_lesion_classes(class_map, select_lesion_classes(candidates, lesion, {**box_classes, **classes}), contents)
    elif box_classes:
        _set_lesion_classes(class_map, box_classes, contents)
    elif not (has_class_layout and lesion == ALL_CLASSES):
        select_lesion_classes({}, lesion)
    if (class_map.class_files or has_class_layout) and lesion not in POLARITIES:
        _detect_encoding(class_map, masks, lesion)
    has_annotations = contents.annotations and contents.annotations.has_content
    return class_map if contents.class_files or has_class_layout or has_annotations else None


def _detect_selected_classes(
    contents: SourceContents, masks: Sequence[SourceFile], option: str
) -> tuple[ClassMap, MaskClasses]:
    """Resolve the `classes` option `option` against the attribute masks, the class names, or else the pixel values."""
    if contents.attributes:
        return detect_attribute_classes(option, contents.attributes)
    class_map, classes, _ = _collect_classes(contents, None)
    if not class_map.other:
        if not masks and contents.annotations and contents.annotations.errors:
            raise DermprepError(contents.annotations.errors[0])
        return detect_value_classes(option, masks)
    spellings = (contents.annotations.get_spellings() if contents.annotations else {}) | contents.class_spellings
    candidates = {name: values for name, values in classes.items() if name in class_map.other}
    selection = select_named_classes(option, candidates, spellings)
    _set_lesion_classes(class_map, selection, contents)
    class_map.selected = list(selection)
    if class_map.class_files:
        _detect_encoding(class_map, masks, None)
    overlap = any(  # nnU-Net's regions share indices
        not set(listed.get(first, ())).isdisjoint(listed.get(second, ()))
        for listed in class_map.class_files.values()
        for first, second in combinations(selection, 2)
    )
    return class_map, MaskClasses(tuple(selection.values()), overlap)


def _collect_classes(contents: SourceContents, lesion: str | None) -> tuple[ClassMap, Classes, Classes]:
    """Return a class map in which no class is lesion yet, the classes that give masks, and those that have boxes."""
    contour_classes, box_classes = contents.annotations.get_classes() if contents.annotations else ({}, {})
    listed: dict[str, set[str]] = {}
    for class_file in contents.class_files.values():
        for name, values in class_file.items():
            listed.setdefault(name, set()).update(values)
    listed_names = {name for name, values in listed.items() if values != {"0"}} - BACKGROUND_NAMES - IGNORE_NAMES
    known_words = {word for name, values in listed.items() for word in (name, *values)}
    # Values that the class list lacks, or a polarity, override it.
    overrides_class_files = lesion in POLARITIES or (
        parse_lesion_values(lesion) and not known_words.issuperset(_split_lesion_option(str(lesion)))
    )
    class_files = contents.class_files if listed_names and not overrides_class_files else {}
    classes = {
        name: {*contour_classes.get(name, ()), *listed.get(name, ())}
        for name in (*(listed if class_files else ()), *contour_classes)
    }
    class_map = ClassMap(
        background=sorted(
            name for name in classes if name in BACKGROUND_NAMES or (name in listed and listed[name] == {"0"})
        ),
        ignore=sorted(IGNORE_NAMES.intersection(classes)),
        class_files=class_files,
    )
    class_map.other = sorted(classes.keys() - class_map.background - set(class_map.ignore))
    return class_map, classes, box_classes


def _set_lesion_classes(class_map: ClassMap, names: Iterable[str], contents: SourceContents) -> None:
    class_map.lesion = sorted(names)
    for role_names in (class_map.other, class_map.background, class_map.ignore):
        role_names[:] = [name for name in role_names if name not in class_map.lesion]
    if contents.annotations and 1 < len(class_map.lesion) <= 2 * sum(map(is_diagnosis_name, class_map.lesion)):
        class_map.classes_are_labels = any(contents.annotations.get_classes())


def _can_ignore_pixels(contents: SourceContents, class_map: ClassMap) -> bool:
    if class_map.ignore_255 or any(_get_ignore_values(class_map, x) for x in class_map.class_files.values()):
        return True
    annotations = contents.annotations
    return bool(class_map.ignore and annotations and annotations.get_classes()[0].keys() & class_map.ignore)


def _get_ignore_values(class_map: ClassMap, classes: Classes) -> set[str]:
    """Return the values of the ignore classes. Black is background unless `classes` has another background."""
    values = {value for name in class_map.ignore for value in classes.get(name, ())}
    return values - BLACK_VALUES if BACKGROUND_NAMES.isdisjoint(classes) else values


def _split_lesion_option(lesion: str) -> list[str]:
    return [word.strip() for word in lesion.casefold().split(",")]


def _detect_encoding(class_map: ClassMap, masks: Sequence[SourceFile], lesion: str | None) -> None:
    """Set `encoding` and `ignore_255`. A class list or a tool's layout does not prove that masks store classes."""
    listed = [
        (name, value) for classes in class_map.class_files.values() for name in classes for value in classes[name]
    ]
    class_values = {value for name, value in listed if name not in class_map.background} or _CLASS_INDICES
    by_color = any(value.startswith("#") for value in class_values)
    has_choice = len(class_map.lesion + class_map.other) > 1 if listed else lesion == ALL_CLASSES
    has_colored_background = by_color and any(name in class_map.background and x != "#000000" for name, x in listed)
    stores_classes = _has_class_values(masks, class_values, by_color)
    if not listed and (numbers := parse_lesion_values(lesion)):
        stores_classes = _CLASS_INDICES.issuperset(map(str, numbers))
    if stores_classes or has_choice or has_colored_background:
        class_map.encoding = "color" if by_color else "index"
        class_map.ignore_255 = stores_classes and not by_color and str(IGNORE_INDEX) not in class_values
        if not listed and lesion:
            class_map.lesion = class_map.lesion or _split_lesion_option(lesion)
    else:
        class_map.class_files = {}


def _has_class_values(masks: Sequence[SourceFile], class_values: Collection[str], by_color: bool) -> bool:
    """Return whether at least half of the non-blank masks in a sample contain one of `class_values`."""
    from dermprep.pipeline.masks.pixels import read_class_values

    votes = []
    for mask in sample_evenly(masks, MAX_MASK_SAMPLE_SIZE):
        with suppress(InvalidImageError, OSError):
            values = read_class_values(mask.read_bytes(), mask.name, by_color)
            has_class = not values.isdisjoint(class_values)
            if has_class and str(IGNORE_INDEX) in values:
                return True
            if has_class or len(values) != 1:
                votes.append(has_class)
        if max(votes.count(True), votes.count(False) - 1) >= DECODE_SAMPLE_SIZE / 2:
            break
    return votes.count(True) >= votes.count(False)


def apply_class_map(contents: SourceContents, class_map: ClassMap, unannotated: str) -> None:
    """Attach a `ClassEncoding` to each class mask, and give each entry the masks of its annotations."""
    listing = contents.listing
    if class_map.encoding != "binary":
        listing.parsed_files.update(class_map.class_files)
        attach_encodings(listing.entries, class_map)
    elif contents.class_files:
        listing.ignored["a class list whose values the masks or `lesion=` do not use"] += contents.class_files
    if class_map.selected and class_map.encoding == "binary" and len(class_map.lesion + class_map.other) > 1:
        listing.drop_masks("a mask image with no class list, beside the annotations that `classes=` selects from")
    if contents.annotations:
        from dermprep.pipeline.datasets.annotations.collector import attach_annotations

        attach_annotations(listing, contents.annotations, class_map, unannotated)


def attach_encodings(entries: Sequence[Entry], class_map: ClassMap) -> None:
    """Attach a `ClassEncoding` to each mask image of `entries` that has none."""
    encodings = {posixpath.dirname(name): _create_encoding(class_map, x) for name, x in class_map.class_files.items()}
    default = next(iter(encodings.values()), None) or _create_encoding(class_map, {})
    for entry in entries:
        entry.masks = tuple(
            mask if mask.annotation else mask.attach_encoding(_find_encoding(mask.name, encodings) or default)
            for mask in entry.masks
        )


def _create_encoding(class_map: ClassMap, classes: Classes) -> ClassEncoding:
    """Return the encoding of the masks under the class list `classes`, which may be empty."""
    lesion_values = {value for name in class_map.lesion for value in classes.get(name, ())}
    ignore_values = _get_ignore_values(class_map, classes)
    if not classes:
        lesion_values = {word for word in class_map.lesion if word == ALL_CLASSES or word.isdecimal()}
        ignore_values = {word for word in class_map.ignore if word.startswith("#")}
    return ClassEncoding(
        lesion_values=",".join(sorted(lesion_values)),
        class_values=",".join(sorted({value for values in classes.values() for value in values})),
        ignore_255=class_map.ignore_255,
        is_single_class=len(class_map.lesion + class_map.other) <= 1 and bool(classes or not class_map.selected),
        ignore_values=",".join(sorted(ignore_values - ({str(IGNORE_INDEX)} if class_map.ignore_255 else set()))),
        selected_values=tuple(",".join(classes.get(name, ())) if classes else name for name in class_map.selected),
    )


def _find_encoding(path: str, encodings: Mapping[str, ClassEncoding]) -> ClassEncoding | None:
    """Return the encoding of the class list in the nearest directory above `path`."""
    while path:
        path = posixpath.dirname(path)
        if path in encodings:
            return encodings[path]
    return None
