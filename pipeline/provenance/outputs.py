"""Writing output files with their provenance. A command replaces only its own unmodified outputs."""

import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.filesystem import (
    STAGING_NAME,
    StrPath,
    check_empty_directory,
    check_outside_store,
    is_url,
    write_atomically,
)
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.progress import logger
from dermprep.pipeline.provenance.records import (
    LEGACY_LOG_NAME,
    LOG_NAME,
    PREDICT_COMMAND,
    ProvenanceRecord,
    append_record,
    read_log,
)

# Markers that releases up to 0.4 left on their outputs. They are read, but no longer written.
_CHECKSUM_LIST_NAME = ".dermprep-written"  # one digest of (command, file name, content) per table, page or figure
_DEMO_MARKER_NAME = ".dermprep-demo"
_PIXEL_DIGEST_TAG = "dermprep-picture"  # in overlays and corrected images


class OutputDirectory:
    """The files that `command` writes below `path`. Several threads may write at once.

    `model_id` and `input_digest` go into each record that does not override them.
    """

    def __init__(self, path: StrPath, command: str, model_id: str = "", input_digest: str = "") -> None:
        self.path = Path(path)
        self.command = command
        self.model_id = model_id
        self.input_digest = input_digest
        self._append_lock = threading.Lock()

    @cached_property
    def history(self) -> dict[str, list[ProvenanceRecord]]:
        """The command's records by file name, oldest first. The logs are read on first use."""
        history = defaultdict(list)
        for record in (*_read_legacy_records(self.path), *read_log(self.path / LOG_NAME)):
            if record.command == self.command:
                history[record.name].append(record)
        return dict(history)

    @property
    def has_log(self) -> bool:
        """Whether any command has recorded a file here. Release 0.1 recorded none."""
        return any((self.path / name).exists() for name in (LOG_NAME, _CHECKSUM_LIST_NAME))

    def list_files(self) -> dict[str, ProvenanceRecord]:
        """Return the latest record of each recorded file that exists, modified or not, by name."""
        return {name: records[-1] for name, records in self.history.items() if (self.path / name).is_file()}

    def verify_file(self, name: str) -> ProvenanceRecord | None:
        """Return the record of the file `name`, or None if it is missing, modified or not from this command."""
        path = self.path / name
        if not path.is_file():
            return None
        content = path.read_bytes()
        file_digest = compute_digest(content)
        records = self.history.get(_escape_name(name), [])
        if record := next((record for record in reversed(records) if record.file_digest == file_digest), None):
            return record
        if self.command == PREDICT_COMMAND and path.suffix == ".png":
            from dermprep.pipeline.provenance.masks import verify_embedded_record

            if record := verify_embedded_record(content, name):
                return record
        if _is_legacy_output(path, content, self.command):
            return records[-1] if records else ProvenanceRecord(command=self.command, name=name)
        return None

    def read_unmodified(self, name: str) -> bytes:
        """Return the content of the file `name`, or b"" if it does not exist. Raise if it must not be replaced."""
        path = self.path / name
        if not path.exists():
            return b""
        if not self.verify_file(name):
            raise DermprepError(f"{path} was edited while `{self.command}` ran. Move it, and run the command again.")
        return path.read_bytes()

    def create_record(self, name: str = "", image_id: str = "", input_digest: str = "") -> ProvenanceRecord:
        """Return a record of this command and model for the file `name`."""
        return ProvenanceRecord(
            command=self.command,
            name=name,
            model_id=self.model_id,
            input_digest=input_digest or self.input_digest,
            image_id=image_id,
        )

    def append_record(self, record: ProvenanceRecord) -> None:
        """Add `record` to the directory's log."""
        record = replace(record, name=_escape_name(record.name))
        with self._append_lock:
            self.history.setdefault(record.name, []).append(record)
            append_record(self.path / LOG_NAME, record)

    def write_file(self, record: ProvenanceRecord, content: bytes, *, sync: bool = False) -> None:
        """Write `content` to the file ``record.name``.

        The record is appended first, so a kill or a full disk never leaves a file without one.
        """
        self.append_record(replace(record, file_digest=compute_digest(content)))
        write_atomically(self.path / record.name, content, sync=sync)


def was_written(path: Path, command: str) -> bool:
    """Return whether the file at `path` is exactly as `command` wrote it."""
    return OutputDirectory(path.parent, command).verify_file(path.name) is not None


def check_replaceable(
    paths: Iterable[Path], is_replaceable: Callable[[Path], bool], remedy: str = "Pass another `out=`."
) -> None:
    """Raise if any of `paths` exists and is not a file that satisfies `is_replaceable`."""
    if protected_paths := [
        str(path) for path in paths if path.exists() and not (path.is_file() and is_replaceable(path))
    ]:
        raise DermprepError(
            "This would overwrite an input, or a file that this command did not write or that was edited since: "
            f"{format_truncated_list(protected_paths)}. Nothing was written. {remedy}"
        )


def check_output_file(out: StrPath, command: str, overwrite: bool = False) -> None:
    """Raise unless `command` may write the file `out`."""
    if is_url(os.fspath(out)) or Path(out).is_dir():
        raise DermprepError(f"`out={os.fspath(out)!r}` is not a local file.")
    check_outside_store(out)
    remedy = "Pass another `out=`, or `overwrite=True`."
    check_replaceable([Path(out)], lambda path: overwrite or was_written(path, command), remedy)


def write_output(
    out: StrPath, content: bytes, command: str, *, overwrite: bool = False, model_id: str = "", input_digest: str = ""
) -> None:
    """Write the single file `out` with its provenance, if `check_output_file` allows it."""
    check_output_file(out, command, overwrite)
    directory = OutputDirectory(Path(out).parent, command, model_id, input_digest)
    directory.write_file(directory.create_record(Path(out).name), content, sync=True)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path`, and wait until no other process on this machine is writing to it.

    The lock is on the directory itself, so it leaves no file among the user's. Windows and some network file systems
    cannot lock a directory, and are not locked.
    """
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that is writing to %s.", path)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def stage_directory(directory: OutputDirectory) -> Iterator[Path]:
    """Yield a staging directory, whose content is moved into the empty `directory` if the block succeeds.

    After an error or a kill, `directory` still counts as empty. Its top-level files are recorded.
    """
    staging_path = directory.path / STAGING_NAME
    with lock_directory(directory.path):
        check_empty_directory(directory.path, "empty")
        shutil.rmtree(staging_path, ignore_errors=True)
        try:
            staging_path.mkdir()
            yield staging_path
            # Files go last, because a file such as dataset.json marks the directory as complete.
            paths = sorted(staging_path.iterdir(), key=Path.is_file)
            for path in filter(Path.is_file, paths):
                file_digest = compute_digest(path.read_bytes())
                directory.append_record(replace(directory.create_record(path.name), file_digest=file_digest))
            _move_or_roll_back(paths, directory.path)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)


def _move_or_roll_back(paths: Iterable[Path], destination: Path) -> None:
    """Move all of `paths` into `destination`, or none of them."""
    with ExitStack() as rollback:
        for path in paths:
            if (destination / path.name).is_dir():  # `check_empty_directory` found no file in it
                shutil.rmtree(destination / path.name)
            rollback.callback(path.rename(destination / path.name).rename, path)
        rollback.pop_all()


def _escape_name(name: str) -> str:
    """Escape the surrogates that stand for invalid UTF-8 in a file name, which JSON cannot hold."""
    return name.encode(errors="backslashreplace").decode()


def _read_legacy_records(directory: Path) -> Iterator[ProvenanceRecord]:
    """Yield the records that the markers in `directory` imply, oldest first. None has a `file_digest`."""
    if (directory / _DEMO_MARKER_NAME).exists():
        yield ProvenanceRecord(command="demo")
    records = read_log(directory / LEGACY_LOG_NAME)
    for record in records:
        image_id = record.name.removesuffix("_segmentation.png")  # polygons were recorded with no name
        yield replace(record, image_id=image_id)
        if image_id:
            yield replace(record, image_id=image_id, name=f"{image_id}_overlay.png", mask_digest="")
    for last in records[-1:]:  # each call replaced the files that describe the whole directory
        for name in ("predictions.csv", "review.html", *([] if last.name else ["annotations.json"])):
            yield ProvenanceRecord(name=name, model_id=last.model_id)


def _is_legacy_output(path: Path, content: bytes, command: str) -> bool:
    """Return whether an earlier release's `command` wrote exactly this `content` to `path`."""
    with suppress(FileNotFoundError):
        checksum = compute_value_digest(command, path.name, compute_digest(content))
        if checksum.encode() in path.with_name(_CHECKSUM_LIST_NAME).read_bytes():
            return True
    if command in (PREDICT_COMMAND, "correct") and path.suffix == ".png":
        from dermprep.pipeline.images.decode import open_image

        with suppress(InvalidImageError), open_image(content, path.name) as image:
            return _PIXEL_DIGEST_TAG in image.info and image.info[_PIXEL_DIGEST_TAG] == compute_digest(image.tobytes())
    return False
