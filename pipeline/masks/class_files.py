"""The files in which dermprep writes masks with several classes. `prep build --classes all` reads them."""

import re
from collections.abc import Sequence

CLASS_LIST_NAME = "class_names.txt"  # beside label maps, as labelme writes it
ATTRIBUTE_INFIX = "_attribute_"  # between an image's name and an overlapping class's, as in ISIC 2018 Task 2


def encode_class_list(names: Sequence[str]) -> bytes:
    """Return the content of `CLASS_LIST_NAME`: the name of each index on a line."""
    return "".join(f"{name}\n" for name in ("_background_", *names)).encode()


def decode_class_list(content: bytes) -> list[str]:
    """Return the names in `CLASS_LIST_NAME`, from index 1."""
    return [line.strip() for line in content.decode("utf-8-sig", "replace").strip().splitlines()[1:]]


def get_attribute_suffixes(names: Sequence[str]) -> list[str]:
    """Return, for each class in `names`, the distinct end of the stem of its mask files."""
    safe_names = [re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name) for name in names]
    return [
        ATTRIBUTE_INFIX + (name if safe_names.count(name) == 1 else f"{name}-{number}")
        for number, name in enumerate(safe_names, start=1)
    ]
