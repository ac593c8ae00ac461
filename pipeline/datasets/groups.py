"""Patients, lesions and cases: the keys that keep images in one split, however each id is spelled."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

PATIENT = "patient"
ROW = "row"  # the namespace of the images that one table row names


@lru_cache(1 << 16)
def normalize_group_name(name: str) -> str:
    """Return one form for all variants of an id: any case, spacing or Unicode form, and 7, 007 or 7.0."""
    text = unicodedata.normalize("NFKC", name).casefold()
    if not text.isascii():
        text = "".join(char for char in text if unicodedata.category(char) != "Cf")
    text = " ".join(text.split())
    number = re.fullmatch(r"'?0*(\d+)(?:[.,]0*)?", text)  # a spreadsheet's apostrophe marks a number as text
    return number[1] if number else text


@lru_cache(1 << 16)
def get_group_key(namespace: str, name: str) -> str:
    """Return the key of a group. Runs store digests of these keys, so their form must not change."""
    return f"{namespace}:{normalize_group_name(name)}"


def get_group_keys(group: str, explicit_keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the keys of an image's groups. If it has no `explicit_keys`, its `group` is a patient."""
    return explicit_keys or ((get_group_key(PATIENT, group),) if group else ())


def find_key_aliases(keys: Iterable[str]) -> dict[str, str]:
    """Map keys that differ only in punctuation or leading zeros, such as ``p-007`` and ``p7``, to the first one."""
    variants = defaultdict(list)
    for key in keys:
        variants[tuple(re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", key))].append(key)
    return {key: first for first, *others in map(sorted, variants.values()) for key in others}
