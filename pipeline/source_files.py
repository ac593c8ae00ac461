"""Listing and reading the files of a source: a local directory, a zip archive or an fsspec URL.

Only URLs go through fsspec. For local paths its import adds 0.13 s to every command, ``find(detail=True)`` takes twice
as long as `os.scandir` here (122 against 56 ms for 10,000 files), and its timestamps lack nanoseconds.
"""

import os
import re
import struct
import time
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from dermprep.pipeline.errors import DermprepError, InvalidImageError
from dermprep.pipeline.filesystem import is_url, open_filesystem, read_bytes
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.masks.spec import Annotation, ClassEncoding, encode_for_digest

MAX_ZIP_MEMBER_BYTES = 512 << 20  # uncompressed
MAX_FILE_BYTES = 2 << 30
MIN_FILE_AGE_NS = 2 * 10**9  # a file modified more recently could change again with the same timestamps


class LfsPointerError(InvalidImageError):
    """A checkout has a Git LFS pointer instead of a file's content."""


class ZipMember(Struct, frozen=True, gc=False):
    """A file's record in its archive's central directory.

    With it a worker reads a member in 0.1 ms. Parsing a directory of 2,000 members again takes 10 ms with `zipfile`,
    and 22 ms with fsspec.
    """

    header_offset: int
    compressed_size: int
    compression_method: int
    crc: int
    is_encrypted: bool


class SourceFile(Struct, frozen=True, gc=False):
    """A reference to one file of a source, or to one image's shapes in an annotation file.

    Attributes
    ----------
    name
        The path relative to the source, in which a zip archive counts as a directory.
    location
        The absolute path or URL of the file, or of its archive. Empty if `annotation` holds shapes.
    signature
        A digest of the file's metadata, which changes whenever its content does. Empty if there is no reliable one.
    missing
        Whether an image list or a symbolic link refers to the file, but it does not exist.
    annotation
        For a mask: its shapes, or the meaning of the file's pixel values.
    """

    name: str
    location: str
    size: int = 0
    signature: str = ""
    member: ZipMember | None = None
    is_missing: bool = False
    annotation: Annotation | ClassEncoding | None = None

    @classmethod
    def from_annotation(cls, name: str, annotation: Annotation) -> Self:
        return cls(name, "", signature=compute_digest(encode_for_digest(annotation)), annotation=annotation)

    def attach_encoding(self, encoding: ClassEncoding) -> SourceFile:
        """Return a copy that is decoded with `encoding`, and whose signature and digest depend on it."""
        signature = self.signature and self.signature + compute_digest(encode_for_digest(encoding))
        return replace(self, signature=signature, annotation=encoding)

    def compute_content_digest(self, content: bytes) -> str:
        """Return the digest that a store records for this file, of its `annotation` and its bytes `content`."""
        return compute_digest(content if self.annotation is None else encode_for_digest(self.annotation) + content)

    def read_bytes(self) -> bytes:
        """Return the file's bytes. Shapes have none."""
        if isinstance(self.annotation, Annotation):
            return b""
        limit = MAX_ZIP_MEMBER_BYTES if self.member else MAX_FILE_BYTES
        if self.size > limit:
            advice = "a file in a zip. Extract or shrink it" if self.member else "a file. Shrink it"
            raise InvalidImageError(
                f"{self.name} is {self.size >> 20} MiB, over the limit of {limit >> 20} MiB for {advice}."
            )
        content = self._read_member(self.member) if self.member else read_bytes(self.location)
        _check_not_lfs_pointer(self.name, content)
        return content

    def _read_member(self, member: ZipMember) -> bytes:
        if member.is_encrypted:
            raise InvalidImageError(f"{self.name} is in a zip with a password. Extract {self.location}.")
        info = zipfile.ZipInfo(self.name)
        info.compress_type = member.compression_method
        info.compress_size = member.compressed_size
        info.CRC = member.crc
        info.file_size = self.size
        try:
            # `zipfile` does not bound the output size of the other methods.
            if member.compression_method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise NotImplementedError("it is neither stored nor deflated")
            with _open_location(self.location, member.compressed_size + 4096) as file:
                file.seek(member.header_offset)
                file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)  # skip the name and extra field
                return zipfile.ZipExtFile(file, "r", info).read(self.size)
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError) as error:
            raise InvalidImageError(
                f"{self.name} cannot be extracted ({error}). Extract or replace {self.location}."
            ) from error


def list_files(source: str) -> list[SourceFile]:
    """List a file, a zip archive, or a directory and the archives in it, sorted by name."""
    return expand_archives(walk_source(source), source)


def walk_source(source: str, sort_names: bool = True) -> Iterator[SourceFile]:
    """Yield each file of `source`, without expanding archives.

    With `sort_names`, each directory's files are created in name order. For a caller that keeps them, the memory
    locality in later passes saves more than the sorting costs.
    """
    try:
        yield from _walk_url(source) if is_url(source) else _walk_local(source, sort_names)
    except FileNotFoundError as error:
        raise DermprepError(f"{source} does not exist. Check the path, and that its disk is mounted.") from error


def expand_archives(files: Iterable[SourceFile], source: str) -> list[SourceFile]:
    """Replace each zip archive in `files` with its members, and sort the result by name."""
    expanded: list[SourceFile] = []
    for file in files:
        if file.name.lower().endswith(".zip") and not is_hidden(file.name):
            expanded += _list_members(file, "" if file.location == source else file.name[:-4])
        else:
            expanded.append(file)
    return sorted(expanded, key=lambda file: file.name)


def locate_file(location: str, name: str) -> SourceFile:
    """Return a reference to the file at the path or URL `location`, which need not exist."""
    if not is_url(location):
        return _locate_local_file(location, name)
    with suppress(OSError, ValueError), open_filesystem(location) as (fs, path):
        return _create_remote_file(name, location, fs.info(path))
    return SourceFile(name, location, is_missing=True)


def compute_signature(files: Iterable[SourceFile]) -> str:
    """Return a digest of the names and signatures of `files`, or "" if one of them has no signature."""
    total = 0  # a sum does not depend on the order of the listing
    for file in files:
        if not file.signature:
            return ""
        total += int(compute_digest(f"{file.signature} {file.name}".encode()), 16)
    return f"{total:x}"


def normalize_file_name(name: str) -> str:
    """Return `name` as NFC text. macOS decomposes accents, and some file systems hold invalid UTF-8."""
    return name if name.isascii() else unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name or "__MACOSX/" in name


def is_web_page(prefix: bytes) -> bool:
    """Return whether `prefix` starts an HTML page, which servers send if a file has moved or needs a login."""
    return bool(re.match(rb"\W*<(!doctype|!--|\?xml|html|head|body|meta|script|title|h1|p>|div)", prefix, re.I))


def _check_not_lfs_pointer(name: str, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs."):
        raise LfsPointerError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )


@contextmanager
def _open_location(location: str, block_size: int = 1 << 20) -> Iterator[Any]:
    file: IO[bytes]
    if is_url(location):
        with open_filesystem(location) as (fs, path), fs.open(path, block_size=block_size) as file:
            yield file
    else:
        with open(location, "rb") as file:
            yield file


def _locate_local_file(location: str, name: str) -> SourceFile:
    try:
        return _create_local_file(name, location, os.stat(location))
    except OSError, ValueError:
        return SourceFile(name, location, is_missing=True)


def _create_local_file(name: str, location: str, stat: os.stat_result) -> SourceFile:
    # On Windows st_ctime is the creation time, so an edit that restores the modification time would be undetected.
    is_reliable = time.time_ns() - max(stat.st_ctime_ns, stat.st_mtime_ns) > MIN_FILE_AGE_NS and os.name != "nt"
    identity = b"%d %d %d %d" % (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
    signature = compute_digest(identity) if is_reliable else ""
    return SourceFile(normalize_file_name(name), location, stat.st_size, signature)


def _create_remote_file(name: str, location: str, info: dict[str, Any]) -> SourceFile:
    etag = info.get("ETag") or info.get("etag")
    signature = compute_digest(f"{etag} {info['size']}".encode()) if etag else ""
    return SourceFile(normalize_file_name(name), location, info["size"], signature)


def _walk_local(source: str, should_sort: bool) -> Iterator[SourceFile]:
    if not os.path.isdir(source):
        yield _create_local_file(os.path.basename(source), source, os.stat(source))
        return
    pending = [(source, "", frozenset[str]())]
    while pending:
        directory, name_prefix, ancestors = pending.pop()
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # a symbolic link cycle
            continue
        names = []
        with os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir():
                    names.append(entry.name)
                elif not entry.name.endswith(".zarr") and entry.name not in (".git", "lost+found"):
                    pending.append((entry.path, f"{name_prefix}{entry.name}/", ancestors | {real_path}))
        location_prefix = os.path.join(directory, "")
        for name in sorted(names) if should_sort else names:
            yield _locate_local_file(location_prefix + name, name_prefix + name)


def _walk_url(source: str) -> Iterator[SourceFile]:
    with open_filesystem(source) as (fs, root):
        infos = fs.find(root, detail=True)
        if not infos:
            raise FileNotFoundError(source)
    for path, info in infos.items():
        relative_path = path[len(root) :]
        if not path.endswith("/"):
            name = relative_path.lstrip("/") or path.rpartition("/")[2]
            yield _create_remote_file(name, source + relative_path, info)


def _list_members(archive: SourceFile, directory: str) -> Iterator[SourceFile]:
    """Yield the files in `archive`, named as if it were extracted into `directory`."""
    try:
        with _open_location(archive.location) as file:
            infos = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile as error:
        with _open_location(archive.location) as file:
            prefix = file.read(512)
        _check_not_lfs_pointer(archive.location, prefix)
        reason = "is a web page, not a zip file" if is_web_page(prefix) else "is not a complete zip file"
        raise DermprepError(f"{archive.location} {reason}. Download it again, or remove it.") from error
    archive_directory = archive.name[:-4].rpartition("/")[2] + "/"
    for info in infos:
        name = info.filename.replace("\\", "/")
        if name.endswith("/"):
            continue
        if not name.isascii() and not info.flag_bits & 0x800:  # macOS writes UTF-8 names without setting the flag
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        name = normalize_file_name(name).removeprefix("./").removeprefix(archive_directory).lstrip("/")
        is_encrypted = bool(info.flag_bits & 1)
        member = ZipMember(info.header_offset, info.compress_size, info.compress_type, info.CRC, is_encrypted)
        signature = archive.signature and f"{archive.signature}{info.header_offset:x}"
        name = f"{directory}/{name}" if directory else name
        yield SourceFile(name, archive.location, info.file_size, signature, member)
