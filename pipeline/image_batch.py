"""Listing inputs and checking outputs, for commands that process image files without a store."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from dermprep.pipeline.datasets.directories import list_directory
from dermprep.pipeline.datasets.pairing import Entry, Listing
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath, check_output_directory, resolve_location
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.provenance.outputs import OutputDirectory, check_replaceable
from dermprep.pipeline.provenance.records import ProvenanceRecord
from dermprep.pipeline.source_files import SourceFile, list_files

# Errors that one output path causes. Others, such as a full disk, would fail every image.
_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL, errno.EILSEQ)


@dataclass
class BatchResult:
    """The result of processing each image of a file, directory or zip file.

    Attributes
    ----------
    out : Path
        The output directory.
    written : list of str
        The ids of the images whose outputs were written.
    failed : dict of str to str
        The error message of each other image, by id.
    ignored : dict of str to list of str
        The names of the files that are not inputs, by reason.
    """

    out: Path
    written: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    ignored: dict[str, list[str]] = field(default_factory=dict)

    @contextmanager
    def record_failure(self, image_id: str) -> Iterator[None]:
        """Record and suppress an error that concerns only the image `image_id`."""
        try:
            yield
        except DermprepError as error:
            self.failed[image_id] = str(error)
        except OSError as error:
            if error.errno not in _PATH_ERRNOS:
                raise
            self.failed[image_id] = f"its output file cannot be created ({error.strerror}). Rename the image."


def list_images(path: StrPath, out: StrPath | None = None) -> tuple[list[Entry], BatchResult]:
    """Return the readable images at `path`, and a result that lists every other file.

    Files in the output directory `out` are not inputs, unless `out` is `path` itself.
    """
    if out:
        check_output_directory(out)
    source = resolve_location(path)
    result = BatchResult(Path(out or ""))
    listing = _list_source(source, resolve_location(out) if out else "")
    result.ignored = dict(listing.ignored)
    if masks := [mask.name for entry in listing.entries for mask in entry.masks]:
        result.ignored["taken for a mask"] = masks
    if not listing.entries:
        details = "".join(
            f" Ignored ({reason}): {format_truncated_list(names, 3)}." for reason, names in result.ignored.items()
        )
        raise DermprepError(f"Found no images in {source}. Check the path.{details}")
    result.failed = {entry.id: entry.image_error for entry in listing.entries if entry.image_error}
    return [entry for entry in listing.entries if entry.id not in result.failed], result


def _list_source(source: str, out: str) -> Listing:
    """List the images at `source`, excluding those in the directory `out` if that is nested in it."""
    files: list[SourceFile] = list_files(source)
    if len(files) == 1 and files[0].location == source and not files[0].member:
        return Listing([Entry(Path(files[0].name).stem, files[0])])
    is_nested = out.startswith(source + os.sep)
    outputs = {file for file in files if is_nested and file.location.startswith(out + os.sep)}
    listing = list_directory(
        [file for file in files if file not in outputs], os.path.basename(source).removesuffix(".zip")
    )
    if outputs:
        listing.ignored["inside the output directory"] = sorted(file.name for file in outputs)
    return listing


def prepare_outputs(
    directory: OutputDirectory,
    entries: Sequence[Entry],
    get_output_names: Callable[[Entry], Iterable[str]],
    shared_names: Iterable[str] = (),
    overwrite: bool = False,
) -> None:
    """Check that the outputs for `entries` can be merged into `directory`, before anything is written.

    Parameters
    ----------
    get_output_names
        Returns the names of one image's output files.
    shared_names
        The output files that describe all images.
    overwrite
        Delete conflicting outputs, where the default is to raise. An output conflicts if it is from another model,
        or from another image with the id of one of `entries`. Modified files and copies of images are never deleted.
    """
    image_ids = {name: entry.id for entry in entries for name in get_output_names(entry)}
    image_ids |= dict.fromkeys(shared_names, "")
    existing_names = [name for name in image_ids if os.path.exists(os.path.join(directory.path, name))]
    records = directory.list_files()
    for name, record in _verify_replaceable(directory, existing_names, entries).items():
        records[name] = replace(record, image_id=image_ids[name])
    other_model_names = [name for name, record in records.items() if record.model_id not in ("", directory.model_id)]
    other_image_names = _find_id_conflicts(directory, entries, records)
    if overwrite:
        for name in _verify_replaceable(directory, {*other_model_names, *other_image_names}, entries):
            (directory.path / name).unlink()
    elif other_model_names or other_image_names:
        cause = (
            "another model or other settings"
            if other_model_names
            else "another or an unrecorded image with the same id"
        )
        names = format_truncated_list(other_model_names or other_image_names, 3)
        raise DermprepError(
            f"{directory.path} holds outputs from {cause}: {names}. "
            "Nothing was written. Pass another `out=`, or `overwrite=True` to delete them."
        )


def _verify_replaceable(
    directory: OutputDirectory, names: Collection[str], entries: Sequence[Entry]
) -> dict[str, ProvenanceRecord]:
    """Return the records of the files `names`. Raise unless all are unmodified outputs, and none is an input."""
    input_paths = {os.path.realpath(entry.image.location) for entry in entries} if names else set()
    records = {
        name: record
        for name in names
        if (record := directory.verify_file(name))
        and not (record.file_digest and record.file_digest == record.input_digest)  # a copy may outlive its original
        and os.path.realpath(directory.path / name) not in input_paths
    }
    check_replaceable([directory.path / name for name in names if name not in records], lambda _: False)
    return records


def _find_id_conflicts(
    directory: OutputDirectory, entries: Sequence[Entry], records: Mapping[str, ProvenanceRecord]
) -> list[str]:
    """Return the names in `records` that have the id of one of `entries`, and are not known to be from its image."""
    names_by_id = defaultdict(list)
    for name, record in records.items():
        names_by_id[record.image_id].append(name)
    # Releases up to 0.4 recorded the input of a labelme file, but not its name.
    unnamed_digests = {record.input_digest for record in directory.history.get("", ())}
    conflicts = []
    for entry in entries:
        if names := names_by_id.get(entry.id):
            with suppress(InvalidImageError, OSError):  # an unreadable image is reported when it is processed
                input_digest = compute_digest(entry.image.read_bytes())
                recorded_digests = {records[name].input_digest for name in names} - {""}
                if recorded_digests - {input_digest} or input_digest not in (recorded_digests or unnamed_digests):
                    conflicts += names
    return conflicts
