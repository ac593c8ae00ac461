"""64-bit XXH3 digests. They detect accidental change, and are not cryptographic."""

from typing import Any

import xxhash


def compute_digest(data: Any) -> str:
    """Return the hexadecimal digest of the contiguous buffer `data`."""
    return xxhash.xxh3_64_hexdigest(data)


def compute_value_digest(*parts: object) -> str:
    """Return the hexadecimal digest of the ``repr`` of `parts`: strings, numbers and containers of them."""
    return compute_digest(ascii(parts).encode())
