"""Errors that a user can correct, and helpers that raise or format them. Any other exception is a bug."""

import os
import sys
from collections.abc import Collection
from itertools import islice
from pkgutil import resolve_name
from typing import Any


class DermprepError(Exception):
    """An invalid input or argument. The message names it, and says how to correct it.

    Examples
    --------
    >>> from dermprep.pipeline import export
    >>> try:
    ...     export("cache/isic.zarr", "exported", format="xml")
    ... except DermprepError as error:
    ...     print(error)
    `format='xml'` must be one of folder, coco, nnunet.
    """


class InvalidImageError(DermprepError):
    """The content of an image or mask file is invalid, so a retry with the same bytes would fail again."""


class CorruptStoreError(DermprepError):
    """Stored values do not match the digests in the manifest."""


def format_truncated_list(names: Collection[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the number of the others."""
    omitted_count = len(names) - max_count
    return ", ".join(islice(names, max_count)) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def check_format_version(artifact: object, version: object, max_version: int) -> None:
    """Raise if the format `version` of `artifact` (a store, run or classifier) exceeds `max_version`."""
    if isinstance(version, int) and version > max_version:
        raise DermprepError(
            f"{artifact} has format version {version}, and this dermprep reads up to {max_version}. Upgrade dermprep."
        )


def import_function(reference: str, keyword: str) -> Any:
    """Import the object that a caller's argument names. Never pass a stored value: importing executes code.

    Parameters
    ----------
    reference
        ``module:function``. The working directory is searched after ``sys.path``.
    keyword
        The keyword that received `reference`, as error messages spell it, such as "`network=`".
    """
    module_name, _, function_name = reference.partition(":")
    if not module_name or not function_name:
        raise DermprepError(f"{keyword} {reference} must have the form module:function, such as my_code:my_function.")
    working_directory = os.getcwd()
    sys.path.append(working_directory)
    try:
        return resolve_name(f"{module_name.removesuffix('.py')}:{function_name}")
    except Exception as error:
        raise DermprepError(f"Cannot load {keyword} {reference}: {type(error).__name__}: {error}") from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(working_directory)]  # the last occurrence
