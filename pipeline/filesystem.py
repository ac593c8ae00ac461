"""File access by local path or fsspec URL, and validation of output directories.

Only URLs go through fsspec. For local paths, its `LocalFileSystem` would double the time of a random read from a store
(51 to 107 µs for a 128 x 128 RGB row), and its import would slow `prep status` from 175 to 222 ms. Its `pipe_file` is
also not atomic, neither for replacing a file nor for creating one exclusively.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from dermprep.pipeline.errors import DermprepError

MANIFEST_NAME = "ledger.json"  # a directory with this file is a store
HIDDEN_PREFIX = ".dermprep-"
STAGING_NAME = f"{HIDDEN_PREFIX}staging"
PARTIAL_SUFFIX = ".partial"
_TEMPORARY_NAME_PATTERN = re.compile(rf"|\.DS_Store|.+\.[0-9a-f]{{8}}\{PARTIAL_SUFFIX}")
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)

StrPath = str | os.PathLike[str]


def is_url(location: str) -> bool:
    return "://" in location


def resolve_location(location: StrPath) -> str:
    """Return the absolute form of a path or URL, which does not depend on the process's working directory."""
    location = os.fspath(location).removeprefix("file://")
    return location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))


@contextmanager
def open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec filesystem of `url`, with no listings cache, and the path in it.

    Backend-specific exceptions in the block are converted to `OSError`.
    """
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise DermprepError(f"Cannot open {url}: {error}") from error
    try:
        yield filesystem, path
    except OSError, DermprepError:
        raise
    except Exception as error:
        raise OSError(f"{url}: {error}") from error


def read_bytes(location: str) -> bytes:
    """Return the content of the file at a path or URL."""
    if not is_url(location):
        with open(location, "rb") as file:
            return file.read()
    with open_filesystem(location) as (filesystem, path):
        return filesystem.cat_file(path)


def is_existing_location(location: str) -> bool:
    """Return whether a path or URL exists."""
    if not is_url(location):
        return os.path.exists(location)
    with open_filesystem(location) as (filesystem, path):
        return filesystem.exists(path)


def find_free_path(name: str) -> Path:
    """Return the first of NAME, NAME-2, NAME-3, ... that does not exist."""
    return next(path for number in count(1) if not (path := Path(f"{name}-{number}" if number > 1 else name)).exists())


def write_atomically(path: StrPath, data: bytes, *, sync: bool = False) -> None:
    """Replace the local file `path` atomically, creating its parents. With `sync`, even across a power failure."""
    directory, name = os.path.split(path)
    os.makedirs(directory or ".", exist_ok=True)
    # `name` is truncated so that the temporary name is valid whenever `name` is.
    temporary_path = os.path.join(directory, f"{name[:32]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        with open(temporary_path, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary_path)
        if isinstance(error, OSError):
            error.filename = os.fspath(path)
        raise


class Directory:
    """The files below one path or URL. A key is a file's relative POSIX path, such as ``rgb/c/0``."""

    def __init__(self, location: StrPath) -> None:
        self.location = resolve_location(location)
        self.remote = is_url(self.location)

    def __str__(self) -> str:
        return self.location

    def get_location(self, key: str) -> str:
        """Return the path or URL of `key`."""
        return f"{self.location}/{key}"

    def read_bytes(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""
        try:
            return read_bytes(self.get_location(key))
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_range(self, key: str, offset: int, length: int) -> bytes:
        """Return at most `length` bytes of `key`, starting at `offset`."""
        if self.remote:
            with open_filesystem(self.get_location(key)) as (filesystem, path):
                return filesystem.cat_file(path, start=offset, end=offset + length)
        descriptor = os.open(
            self.get_location(key), _READ_FLAGS
        )  # creating a file object would cost as much as the read
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)
        finally:
            os.close(descriptor)

    def write_bytes(self, key: str, data: bytes, *, sync: bool = False) -> None:
        """Replace the content of `key`. A local write is atomic, and `sync` is as in `write_atomically`."""
        if not self.remote:
            return write_atomically(self.get_location(key), data, sync=sync)
        with open_filesystem(self.get_location(key)) as (filesystem, path):
            filesystem.pipe_file(path, data)

    def create_exclusively(self, key: str, data: bytes) -> bool:
        """Write `key` unless it exists, and return whether it was written."""
        try:
            if self.remote:
                with open_filesystem(self.get_location(key)) as (filesystem, path):
                    filesystem.pipe_file(path, data, mode="create")
            else:
                with open(self.get_location(key), "xb") as file:
                    file.write(data)
        except FileExistsError:
            return False
        return True

    def delete_file(self, key: str) -> None:
        """Delete `key` if it exists."""
        if not self.remote:
            return Path(self.get_location(key)).unlink(missing_ok=True)
        with open_filesystem(self.get_location(key)) as (filesystem, path), suppress(FileNotFoundError):
            filesystem.rm_file(path)

    def list_keys(self) -> Iterator[str]:
        """Yield the key of every file."""
        if self.remote:
            yield from (key for key, _ in self.get_sizes())
            return
        for parent, _, names in os.walk(self.location):
            prefix = f"{parent}/"[len(self.location) + 1 :].replace(os.sep, "/")
            yield from (prefix + name for name in names)

    def get_sizes(self) -> Iterator[tuple[str, int]]:
        """Yield the key and the size in bytes of every file."""
        if self.remote:
            with open_filesystem(self.location) as (filesystem, path):
                for name, details in filesystem.find(path, detail=True).items():
                    yield name[len(path) + 1 :], details["size"]
            return
        for key in self.list_keys():
            try:
                yield key, os.stat(self.get_location(key)).st_size
            except FileNotFoundError:  # a running build renames its temporary files
                continue


def check_output_directory(out: StrPath) -> None:
    """Raise unless `out` is a local directory outside any store, or can be created as one."""
    if is_url(os.fspath(out)) or Path(out).is_file():
        raise DermprepError(f"`out={os.fspath(out)!r}` is not a local directory.")
    check_outside_store(out)


def check_empty_directory(out: StrPath, description: str, leftover: str = HIDDEN_PREFIX) -> None:
    """Apply `check_output_directory` and `check_unused_directory` to `out`."""
    check_output_directory(out)
    check_unused_directory(Directory(out), description, leftover, "`out=`")


def check_unused_directory(directory: Directory, description: str, ignored_prefix: str, keyword: str) -> None:
    """Raise unless `directory` is outside any store, and is missing or contains only temporary files.

    Parameters
    ----------
    description
        What the caller would have accepted, such as ``"a run"``. It follows "is not" in the error message.
    ignored_prefix
        Files whose names start with this count as temporary.
    keyword
        The keyword that received `directory`, as error messages spell it, such as "`store=`".
    """
    remedy = f"Pass a new or empty directory as {keyword}."
    if os.path.isfile(directory.location):
        raise DermprepError(f"{directory} is a file, not {description}. {remedy}")
    if not directory.remote:
        check_outside_store(directory.location, keyword)
    for key, _ in directory.get_sizes():
        name = key.rpartition("/")[2]
        is_temporary = key.startswith(f"{STAGING_NAME}/") or _TEMPORARY_NAME_PATTERN.fullmatch(name)
        if not (is_temporary or name.startswith(ignored_prefix)):
            raise DermprepError(f"{directory} is not {description}, and holds {key}. Nothing was changed. {remedy}")


def check_outside_store(path: StrPath, keyword: str = "`out=`") -> None:
    """Raise if `path`, the value of `keyword`, is a store or is inside one."""
    resolved_path = Path(path).resolve()
    for directory in (resolved_path, *resolved_path.parents):
        if (directory / MANIFEST_NAME).is_file() and any(directory.glob("*/zarr.json")):
            raise DermprepError(
                f"{keyword} {os.fspath(path)} is inside the store {directory}. "
                f"Nothing was written. Pass another {keyword}."
            )
