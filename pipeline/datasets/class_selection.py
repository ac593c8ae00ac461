"""Resolving the `classes` option against a source's class names, or against the pixel values of its masks."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dermprep.pipeline.datasets.spec import ClassMap, SourceOptions
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.masks.spec import (
    ALL_CLASSES,
    AUTO,
    BLACK_VALUES,
    IGNORE_INDEX,
    MAX_SELECTED_CLASS_COUNT,
    POLARITIES,
    VOC_VOID_COLOR,
    MaskClasses,
    parse_lesion_values,
)
from dermprep.pipeline.source_files import SourceFile, normalize_file_name

SCAN_THREAD_COUNT = 4  # Pillow releases the GIL while it decodes
MAX_FIRST_CLASS_INDEX = 31  # if all values are higher, they are gray levels chosen for display, and 255 is one of them

Classes = Mapping[str, Collection[str]]  # the numbers or colors of each class name
Selection = dict[str, str]  # the name in `MaskClasses` of each selected class or value, in order


def check_class_options(options: SourceOptions) -> None:
    if options.classes is not None and options.lesion not in (None, AUTO, *POLARITIES):
        raise DermprepError(
            f"`classes={options.classes!r}` and `lesion={options.lesion!r}` are mutually exclusive. Omit one."
        )


def select_named_classes(option: str, classes: Classes, spellings: Mapping[str, str]) -> Selection:
    """Return the `classes` that `option` lists by name or by value.

    Parameters
    ----------
    option
        The `classes` option.
    classes
        The selectable classes by case-folded name, in the order that the source lists them.
    spellings
        Each case-folded name as the source writes it.
    """
    keys = {_fold_name(key): key for key in classes}
    if _is_all(option):
        return _create_selection(option, [(key, spellings.get(key, key)) for key in _sort_classes(classes)])
    items = []
    for name, selector in _parse_option(option, keys):
        value = _parse_value(selector)
        matches = (
            [keys[selector]] if selector in keys else [key for key in classes if set(classes[key]) - {""} == {value}]
        )
        if len(matches) != 1:
            names = format_truncated_list([spellings.get(key, key) for key in _sort_classes(classes)], 12)
            raise DermprepError(f"The source has no class {selector!r}. Set `classes=` to some of {names}.")
        items.append((matches[0], name or spellings.get(matches[0], matches[0])))
    return _create_selection(option, items)


def detect_value_classes(option: str, masks: Sequence[SourceFile]) -> tuple[ClassMap, MaskClasses]:
    """Return the classes that `option` selects among the indices or colors of `masks`, which have no class list.

    ``all`` decodes every mask. A list of values decodes masks only until each value is found.
    """
    if not masks:
        raise DermprepError(f"`classes={option!r}` needs masks, and the source has none. Omit it.")
    if _is_all(option):
        selection = _create_selection(option, [(value, value) for value in _find_all_values(masks)])
    else:
        selection = _select_values(option, masks)
    by_color = next(iter(selection)).startswith("#")
    class_map = ClassMap(
        lesion=sorted(selection),
        selected=list(selection),
        encoding="color" if by_color else "index",
        ignore=[VOC_VOID_COLOR] if by_color and VOC_VOID_COLOR not in selection else [],
        ignore_255=not by_color and str(IGNORE_INDEX) not in selection and _has_class_index(selection),
    )
    return class_map, MaskClasses(tuple(selection.values()))


def _is_all(option: str) -> bool:
    return _fold_name(option) == ALL_CLASSES


def _fold_name(name: str) -> str:
    return normalize_file_name(name.strip().casefold())


def _parse_option(option: str, known_names: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """Yield the new name, or "", and the case-folded selector of each item of ``fibrin=1,callus``."""
    for item in [option] if _fold_name(option) in known_names else option.split(","):
        name, _, selector = ("", "", item) if _fold_name(item) in known_names else item.rpartition("=")
        if not selector.strip():
            raise DermprepError(f"`classes={option!r}` has an empty item. Write it as A,B or NAME=VALUE,NAME=VALUE.")
        yield name.strip(), _fold_name(selector)


def _parse_value(selector: str) -> str:
    """Return the index or the ``#rrggbb`` color that `selector` denotes, or ""."""
    values = () if "," in selector else parse_lesion_values(selector)
    if not values:
        return ""
    return f"#{bytes(min(x, 255) for x in values[0]).hex()}" if isinstance(values[0], tuple) else str(values[0])


def _create_selection(option: str, items: Sequence[tuple[str, str]]) -> Selection:
    selection = dict(items)
    if len({name.casefold() for name in selection.values()}) < len(items):
        raise DermprepError(f"`classes={option!r}` lists a class or a name twice. List each once.")
    if len(items) > MAX_SELECTED_CLASS_COUNT:
        raise DermprepError(
            f"`classes={option!r}` selects {len(items)} classes, over the limit of {MAX_SELECTED_CLASS_COUNT}. "
            f"List some of {format_truncated_list(selection.values(), 12)}."
        )
    return selection


def _sort_classes(classes: Classes) -> list[str]:
    """Order `classes` by index, or as listed if they have colors, or else by name with numbers compared by value."""
    if all(any(value.startswith("#") for value in values) for values in classes.values()):
        return list(classes)
    names = sorted(classes, key=lambda name: [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))])
    indices = {name: [int(value) for value in classes[name] if value.isdecimal()] for name in names}
    return sorted(names, key=lambda name: min(indices[name])) if all(indices.values()) else names


def _has_class_index(values: Collection[str]) -> bool:
    return any(value.isdecimal() and 0 < int(value) <= MAX_FIRST_CLASS_INDEX for value in values)


def _select_values(option: str, masks: Sequence[SourceFile]) -> Selection:
    items = []
    for name, selector in _parse_option(option):
        if not (value := _parse_value(selector)):
            raise DermprepError(
                f"The source names no classes, so it has no class {selector!r}. Set `classes=` to {ALL_CLASSES}, to "
                "indices or colors such as 1,2 or red,#00ff00, or to names for them such as fibrin=1,callus=2."
            )
        items.append((value, name or selector))
    selection = _create_selection(option, items)
    if len({value.startswith("#") for value in selection}) > 1:
        raise DermprepError(f"`classes={option!r}` mixes indices and colors. List only one type.")
    missing = set(selection)
    observed: dict[str, str] = {}
    for colors in _iterate_value_colors(masks):
        observed |= colors
        missing.difference_update(colors, colors.values())
        if not missing:
            return selection
    raise DermprepError(
        f"No mask has the value {format_truncated_list(sorted(missing))} of `classes={option!r}`. The values of the "
        f"lossless masks are: {format_truncated_list(sorted(observed), 12) or 'none'}."
    )


def _find_all_values(masks: Sequence[SourceFile]) -> list[str]:
    """Return the indices or colors in all `masks`, without those of the background and of ignore pixels."""
    pairs = {pair for colors in _iterate_value_colors(masks) for pair in colors.items()}
    indices, colors = {value for value, _ in pairs}, {color for _, color in pairs}
    # An encoder may reorder each file's palette, so indices are classes only if their colors agree across files.
    palette = {(value, color) for value, color in pairs if value.isdecimal() and color != "#" + f"{int(value):02x}" * 3}
    is_consistent = len(palette) == len(dict(palette)) == len({color for _, color in palette})
    has_black_index = any(color in BLACK_VALUES for _, color in palette)
    if all(map(str.isdecimal, indices)) and is_consistent and not has_black_index:
        values = sorted(indices - BLACK_VALUES - ({str(IGNORE_INDEX)} if _has_class_index(indices) else set()), key=int)
    else:
        values = sorted(colors - {"#000000" if "#000000" in colors else "#ffffff", VOC_VOID_COLOR})
    if not values:
        raise DermprepError(
            f"`classes={ALL_CLASSES!r}` finds no class: masks such as {masks[0].name} are blank, smoothed or lossy. "
            "Save them as PNG with one value for each class, or omit `classes=`."
        )
    return values


def _iterate_value_colors(masks: Sequence[SourceFile]) -> Iterator[dict[str, str]]:
    """Yield the result of `read_value_colors` for each of `masks`. The build reports those that are unreadable."""
    from dermprep.pipeline.masks.pixels import read_value_colors

    def read_mask(mask: SourceFile) -> dict[str, str]:
        with suppress(InvalidImageError, OSError):
            return read_value_colors(mask.read_bytes(), mask.name)
        return {}

    with ThreadPoolExecutor(SCAN_THREAD_COUNT) as executor:
        yield from executor.map(read_mask, masks, buffersize=SCAN_THREAD_COUNT)
